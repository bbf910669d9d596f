"""Reads the base model's text handling from its folder, as transformers does."""

import logging
import os
from contextlib import suppress
from typing import Any

from gpu_executor.text import rendering
from gpu_executor.text.handling import TextHandling
from gpu_executor.text.tokenizer import Tokenizer, rule_steps
from gpu_executor.torchless import torch_hidden
from loradock.errors import FailedPrecondition
from loradock.model.families import describe
from loradock.model_files import ModelFiles
from loradock.text.generation import GenerationConfig, end_token_ids

log = logging.getLogger(__name__)

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tekken.json")
_UNAPPLIED_OPTIONS = ("split_special_tokens", "clean_up_tokenization_spaces", "auto_map", "response_schema")


def read_base_text(files: ModelFiles, exact_tokenizer: bool = False, fallback_format: str = "auto") -> TextHandling:
    """It logs a warning for whatever in the folder's text files is not applied."""
    config = files.config()
    try:
        generation = GenerationConfig.read(files.read_json("generation_config.json"))
    except ValueError as error:
        raise FailedPrecondition(f"generation_config.json of {files}: {error}.") from error
    if generation.unapplied:
        log.warning("generation_config.json has settings that are not applied", extra={"keys": generation.unapplied})
    defaults: dict[str, Any] = {
        "vocab_size": describe(config).vocab_size,
        "listed_end_ids": generation.end_token_ids + end_token_ids(config),
        "sampling": generation.sampling,
    }
    if not any((files.folder / name).is_file() for name in _TOKENIZER_FILES):
        return TextHandling(None, **defaults)

    with torch_hidden():
        loaded = _load_tokenizer(files, exact_tokenizer)
    loaded.backend_tokenizer.encode_special_tokens = False
    tokenizer = Tokenizer(loaded.backend_tokenizer)
    _warn_of_unapplied(files, tokenizer)
    text = TextHandling(
        tokenizer,
        chat_templates=_chat_templates(files, loaded.chat_template),
        named_tokens={name: text for name, text in loaded.special_tokens_map.items() if isinstance(text, str)},
        response_template=getattr(loaded, "response_template", None),
        fallback_format=fallback_format,
        **defaults,
    )
    for template in text.chat_templates.values():
        with suppress(Exception):  # a broken one fails the chats that need it
            rendering.load(template, tuple(text.named_tokens.items()), fallback_format)
    return text


def _load_tokenizer(files: ModelFiles, exact: bool) -> Any:
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # the other cores are the engine's
    try:
        import transformers.utils.chat_parsing  # now, so that no request waits for it

        if exact:
            return transformers.PreTrainedTokenizerFast.from_pretrained(files.folder, trust_remote_code=False)
        # Where mistral-common is installed, a tekken.json would give a tokenizer with no backend and no template.
        return transformers.AutoTokenizer.from_pretrained(files.folder, trust_remote_code=False, mistral_format=False)
    except Exception as error:  # transformers and tokenizers raise many kinds, plain Exception among them
        cause = " ".join(str(error).split())[:300]
        raise FailedPrecondition(f"Cannot load the tokenizer of {files}: {cause}") from error


def _chat_templates(files: ModelFiles, loaded: str | dict[str, str] | None) -> dict[str, str]:
    found = loaded or files.read_json("chat_template.json").get("chat_template") or {}  # where processors keep it
    return {"default": found} if isinstance(found, str) else found


def _warn_of_unapplied(files: ModelFiles, tokenizer: Tokenizer) -> None:
    config = files.read_json("tokenizer_config.json")
    if options := [name for name in _UNAPPLIED_OPTIONS if config.get(name)]:
        log.warning("tokenizer_config.json has settings that are not applied", extra={"keys": options})
    written = files.read_json("tokenizer.json")
    for name in ("normalizer", "pre_tokenizer") if written else ():
        if rule_steps(written.get(name)) != tokenizer.steps(name):
            log.warning(
                f"transformers replaces the {name} of tokenizer.json with its own, and so do we; "
                "--exact-tokenizer follows the file"
            )
