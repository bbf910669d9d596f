"""Reads the base model's text handling from its folder, as transformers does."""

import json
import logging
import os
import shutil
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from jinja2 import TemplateError

from gpu_executor.front.text import rendering
from gpu_executor.front.text.handling import TextHandling
from gpu_executor.front.text.tokenizer import Tokenizer, rule_steps
from gpu_executor.front.torchless import torch_hidden
from loradock.adapter_files import TOKENIZER_CONFIG_FILE, TOKENIZER_FILE, text_files_in
from loradock.errors import FailedPrecondition
from loradock.model.families import describe
from loradock.model_files import ModelFiles
from loradock.text import tekken, templates
from loradock.text.generation import GenerationConfig, end_token_ids

log = logging.getLogger(__name__)

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", tekken.TEKKEN_FILE)
MAX_TEMPLATE_SIZE = 256 << 10  # as for an adapter's
_UNAPPLIED_OPTIONS = ("split_special_tokens", "clean_up_tokenization_spaces", "auto_map", "response_schema")


def read_base_text(
    files: ModelFiles, exact_tokenizer: bool = False, fallback_format: str = "auto", chat_template: Path | None = None
) -> TextHandling:
    """Returns the base's text handling, and logs a warning for whatever in its folder is not applied.

    `chat_template` is the file of --chat-template.
    """
    config = files.config()
    try:
        generation = GenerationConfig.read(files.read_json("generation_config.json"))
    except ValueError as error:
        raise FailedPrecondition(f"generation_config.json of {files}: {error}.") from error
    if generation.unapplied:
        log.warning("generation_config.json has settings that are not applied", extra={"keys": generation.unapplied})
    model = describe(config)
    defaults: dict[str, Any] = {
        "vocab_size": model.vocab_size,
        "image_token_ids": (model.vision.token_id, model.vision.placeholder_id) if model.vision else (),
        "listed_end_ids": generation.end_token_ids + end_token_ids(config),
        "sampling": generation.sampling,
    }
    if not any((files.folder / name).is_file() for name in _TOKENIZER_FILES):
        if chat_template:
            raise FailedPrecondition(f"--chat-template needs a tokenizer, and {files} has none. Leave the flag out.")
        return TextHandling(None, **defaults)

    with torch_hidden():
        loaded = _load_tokenizer(files, exact_tokenizer)
    loaded.backend_tokenizer.encode_special_tokens = False
    tokenizer = Tokenizer(loaded.backend_tokenizer)
    _warn_of_unapplied(files, tokenizer)
    text = TextHandling(
        tokenizer,
        chat_templates=_chat_templates(files, loaded.chat_template, chat_template),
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

        if tekken.has_only_tekken(files.folder):
            with TemporaryDirectory() as folder:
                _convert_tekken(files, Path(folder))
                return transformers.PreTrainedTokenizerFast.from_pretrained(folder, trust_remote_code=False)
        if exact:
            return transformers.PreTrainedTokenizerFast.from_pretrained(files.folder, trust_remote_code=False)
        # Where mistral-common is installed, a tekken.json would give a tokenizer with no backend and no template.
        return transformers.AutoTokenizer.from_pretrained(files.folder, trust_remote_code=False, mistral_format=False)
    except Exception as error:  # transformers and tokenizers raise many kinds, plain Exception among them
        cause = " ".join(str(error).split())[:300]
        raise FailedPrecondition(f"Cannot load the tokenizer of {files}: {cause}") from error


def _convert_tekken(files: ModelFiles, folder: Path) -> None:
    """Fills `folder` with the base's text files, with a tokenizer.json in place of its tekken.json."""
    for name in text_files_in(files.folder):
        (folder / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(files.folder / name, folder / name)
    (folder / TOKENIZER_FILE).write_text(json.dumps(tekken.as_tokenizer_json(files.read_json(tekken.TEKKEN_FILE))))
    (folder / TOKENIZER_CONFIG_FILE).write_text(
        json.dumps(tekken.NAMED_TOKENS | files.read_json(TOKENIZER_CONFIG_FILE))
    )


def _chat_templates(files: ModelFiles, loaded: str | dict[str, str] | None, given: Path | None) -> dict[str, str]:
    found = loaded or files.read_json("chat_template.json").get("chat_template") or {}  # where processors keep it
    named = {"default": found} if isinstance(found, str) else found
    if given is None:
        return named
    if "default" in named:  # the store takes an adapter's copy of it for no difference
        raise FailedPrecondition(
            f"--chat-template is for a base that has no chat template, and {files} has one, which its adapters were "
            "trained with. Leave the flag out, or put the other template in a copy of the base's folder."
        )
    return named | {"default": _read_template(given)}


def _read_template(path: Path) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_TEMPLATE_SIZE + 1)
        if not 0 < len(content) <= MAX_TEMPLATE_SIZE:
            raise ValueError(f"it must have from 1 to {MAX_TEMPLATE_SIZE:,} bytes")
        template = content.decode("utf-8-sig")
        templates.check_syntax(template)
    except (OSError, ValueError, TemplateError) as error:
        raise FailedPrecondition(f"Cannot use --chat-template {path}: {error}. Give a Jinja file.") from error
    return template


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
