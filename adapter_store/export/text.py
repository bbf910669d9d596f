"""Writes a text profile as transformers' files, which are the base's with the profile's changes."""

import json
from dataclasses import asdict, replace
from typing import Any

from adapter_store.export.peft_adapter import cannot_export
from adapter_store.reading.base_model import BaseModel
from adapter_store.text.folder import TextFolder, read_base
from adapter_store.text.tokenizer import SavedTokenizer, TokenModel
from adapter_store.text.tokens import EXTRA_TOKEN_KEYS
from loradock.adapter_files import (
    GENERATION_FILE,
    MERGES_FILE,
    PREPROCESSOR_FILE,
    PROCESSOR_FILE,
    SENTENCEPIECE_FILE,
    SWIFT_ARGS_FILE,
    TEMPLATE_FILE,
    TEMPLATE_FOLDER,
    TOKENIZER_CONFIG_FILE,
    TOKENIZER_FILE,
    VOCAB_FILE,
    template_name,
)
from loradock.formats.profile import ModelChange, TextProfile, TokenizerChange
from loradock.formats.task_head import TaskHead
from loradock.image_settings import QWEN_SIZES, base_image_settings, is_for_the_prompt

_SAMPLING_KEYS = ("do_sample", "temperature", "top_k", "top_p", "min_p", "repetition_penalty")
_PLAIN_CLASS = "PreTrainedTokenizerFast"  # it follows tokenizer.json, where a model's own class has rules of its own


def text_files(profile: TextProfile, base: BaseModel) -> dict[str, bytes]:
    """Returns the files' contents by name. A text generator that handles text as its base does has none."""
    files = {}
    if profile.sampling is not None or profile.end_token_ids is not None:
        files[GENERATION_FILE] = as_json(_generation_config(profile, base))
    if profile.chat_templates or profile.named_tokens or profile.response_template or profile.tokenizer:
        files |= _tokenizer_files(profile, read_base(base.files.folder))
    elif (profile.task_head or profile.image_settings) and (
        of_base := read_base(base.files.folder)
    ).tokenizer:  # their loaders look for one
        files |= _tokenizer_files(profile, of_base)
    if profile.image_settings and base.model.vision:
        files |= _image_files(
            base_image_settings(base.files, base.model.vision.processor) | profile.image_settings, base
        )
    if profile.system_prompt is not None:  # transformers has no place for it, so it goes where ms-swift keeps it
        files[SWIFT_ARGS_FILE] = as_json({"tuner_type": "lora", "system": profile.system_prompt})
    return files


def as_json(content: dict[str, Any] | list[Any]) -> bytes:
    return json.dumps(content, indent=2).encode() + b"\n"


def _image_files(settings: dict[str, Any], base: BaseModel) -> dict[str, bytes]:
    """Keeps what else the base's files say, such as the processor's class and its settings for video."""
    outer = base.files.read_json(PROCESSOR_FILE)
    pixels = outer.pop("image_processor", None) or base.files.read_json(PREPROCESSOR_FILE)
    pixels = {key: value for key, value in pixels.items() if key not in QWEN_SIZES}
    for key, value in settings.items():
        (outer if is_for_the_prompt(key) else pixels)[key] = value
    return {PREPROCESSOR_FILE: as_json(pixels), PROCESSOR_FILE: as_json(outer)}


def _generation_config(profile: TextProfile, base: BaseModel) -> dict[str, Any]:
    config = base.files.read_json(GENERATION_FILE)
    if profile.end_token_ids is not None:
        config["eos_token_id"] = list(profile.end_token_ids)
    if profile.sampling is None:
        return config
    config = {key: value for key, value in config.items() if key not in _SAMPLING_KEYS} | profile.sampling
    if "temperature" in config:
        config["do_sample"] = config["temperature"] > 0
        if not config["do_sample"]:
            del config["temperature"]
    return config


def _tokenizer_files(profile: TextProfile, base: TextFolder) -> dict[str, bytes]:
    if base.tokenizer is None:
        raise cannot_export("it changes the tokenizer, and the store's base model has none")
    change = profile.tokenizer or TokenizerChange()
    tokenizer = _changed_tokenizer(base.tokenizer, change)
    config = _tokenizer_config(profile, base, tokenizer)
    if change.rules or change.model:
        config["tokenizer_class"] = _PLAIN_CLASS
    files = _vocabulary_files(base, change, tokenizer)
    templates = profile.chat_templates or {name: template.text for name, template in base.templates.items()}
    template_files = {_template_file(name): text.encode() for name, text in templates.items()}
    if all(file == TEMPLATE_FILE or template_name(file) for file in template_files):
        files |= template_files
    else:  # a name that is no safe name for a file
        config["chat_template"] = [{"name": name, "template": text} for name, text in templates.items()]
    return files | {TOKENIZER_CONFIG_FILE: as_json(config)}


def _template_file(name: str) -> str:
    return TEMPLATE_FILE if name == "default" else f"{TEMPLATE_FOLDER}/{name}.jinja"


def _vocabulary_files(base: TextFolder, change: TokenizerChange, tokenizer: SavedTokenizer) -> dict[str, bytes]:
    if tokenizer.rules is None and change.model is None:  # the base has only the files that came before tokenizer.json
        older = (VOCAB_FILE, MERGES_FILE, SENTENCEPIECE_FILE)
        return {name: base.files[name].read_bytes() for name in older if name in base.files}
    return {TOKENIZER_FILE: json.dumps(tokenizer.to_json()).encode()}


def _tokenizer_config(profile: TextProfile, base: TextFolder, tokenizer: SavedTokenizer) -> dict[str, Any]:
    config = {key: value for key, value in base.config.items() if key != "chat_template"}
    config |= base.named_tokens | profile.named_tokens
    if profile.task_head and "pad_token" not in profile.named_tokens:
        config["pad_token"] = _pad_token(profile.task_head, config, tokenizer)
    if profile.chat_templates:
        config.pop("response_template", None)
    if profile.response_template:
        config["response_template"] = profile.response_template
    config["added_tokens_decoder"] = {
        str(id): {name: value for name, value in asdict(token).items() if name != "id"}
        for id, token in sorted(tokenizer.added_tokens.items())
    }
    # transformers would add again any token that these still mention.
    contents = {token.content for token in tokenizer.added_tokens.values()}
    for name in base.named_tokens:
        if config[name] not in contents:
            config[name] = None
    for key in EXTRA_TOKEN_KEYS:
        listed = config.pop(key, None)
        if isinstance(listed, list):
            config[key] = [token for token in listed if _content(token) in contents]
    return config


def _pad_token(head: TaskHead, config: dict[str, Any], tokenizer: SavedTokenizer) -> str | None:
    """Returns a token with which batches can be padded. Only a sequence classifier's answers depend on which it is."""
    if head.task != "classify":
        return config.get("pad_token") or config.get("eos_token")
    added = None if head.pad_token_id is None else tokenizer.added_tokens.get(head.pad_token_id)
    return added.content if added else None


def _content(token: str | dict[str, Any]) -> str:
    return token if isinstance(token, str) else token["content"]


def _changed_tokenizer(base: SavedTokenizer, change: TokenizerChange) -> SavedTokenizer:
    removed = set(change.removed_token_ids)
    kept = {id: token for id, token in base.added_tokens.items() if id not in removed}
    return replace(
        base,
        model=_changed_model(base.model, change.model) if change.model else base.model,
        added_tokens=kept | {token.id: token for token in change.added_tokens},
        rules=change.rules or base.rules,
    )


def _changed_model(base: TokenModel, change: ModelChange) -> TokenModel:
    tokens = base.tokens | {id: token for id, token, *_ in change.entries}
    ids = sorted(id for id in tokens if id < change.size)
    scores = None
    if change.options["type"] == "Unigram":
        by_id = dict(enumerate(base.scores or ())) | {id: score for id, _, score in change.entries}
        scores = [by_id[id] for id in ids]
    merges = [*(base.merges or ())[: change.kept_merges], *((left, right) for left, right in change.merges)]
    return TokenModel({id: tokens[id] for id in ids}, scores, merges, change.options)
