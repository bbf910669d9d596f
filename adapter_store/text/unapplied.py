"""Warnings of whatever in an adapter's folder may change the answer and is not applied."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from adapter_store.reading.findings import some
from adapter_store.text.folder import TextFolder, processor_templates, same_file
from adapter_store.text.rules import added_ends
from adapter_store.text.tokens import EXTRA_TOKEN_KEYS, names_a_token
from loradock.adapter_files import (
    MERGES_FILE,
    MODEL_CONFIG_FILE,
    PROCESSOR_TEMPLATE_FILE,
    SENTENCEPIECE_FILE,
    TOKENIZER_CONFIG_FILE,
    TOKENIZER_FILE,
    VOCAB_FILE,
)
from loradock.names import quote

_APPLIED = {"added_tokens_decoder", "chat_template", "response_template", *EXTRA_TOKEN_KEYS}
# They concern padding, truncation, offsets, or where the files came from.
_NO_EFFECT = {
    *("model_max_length", "max_len", "max_length", "stride", "truncation_side", "truncation_strategy", "truncation"),
    *("padding", "padding_side", "pad_to_multiple_of", "pad_token_type_id", "model_input_names", "trim_offsets"),
    *("backend", "is_local", "local_files_only", "name_or_path", "from_slow", "use_fast", "trust_remote_code"),
    *("tokenizer_file", "special_tokens_map_file", "vocab_file", "merges_file", "vocab_size", "processor_class"),
    *("errors", "use_default_system_prompt"),
}
_BUILD_RULES = {"add_prefix_space", "legacy", "do_lower_case", "tokenizer_class"}
_PLAIN_CLASSES = ("PreTrainedTokenizer", "TokenizersBackend")  # they take tokenizer.json as it is
_MODEL_NO_EFFECT = {
    *("architectures", "transformers_version", "dtype", "torch_dtype", "use_cache", "initializer_range"),
    *("attention_dropout", "bos_token_id", "pad_token_id", "vocab_size", "transformers.js_config"),
}
_SHOWN = 8


def listing(names: Iterable[str]) -> str:
    return some([quote(name, 60) for name in sorted(names)], _SHOWN)


def other_files(names: Sequence[str]) -> Iterator[str]:
    if names:
        yield f"These files of the folder may hold weights, code or text handling, and are not used: {listing(names)}."


def tokenizer_files(base: TextFolder, folder: TextFolder) -> Iterator[str]:
    if keys := [key for key in folder.config if _is_unapplied(key, base, folder)]:
        yield f"{TOKENIZER_CONFIG_FILE} sets {listing(keys)} differently from the base's, which is not applied."
    files = folder.files
    texts = {template.text for template in folder.templates.values()}
    if any(template.text not in texts for template in processor_templates(files).values()):
        yield f"{PROCESSOR_TEMPLATE_FILE} holds another chat template than the tokenizer's, which is the one served."
    if folder.templates and "default" not in folder.templates:
        yield "None of the folder's chat templates is named 'default', so a plain chat has none."
    if TOKENIZER_FILE in files or VOCAB_FILE in files:
        return
    if SENTENCEPIECE_FILE in files and not same_file(SENTENCEPIECE_FILE, files, base.files):
        yield f"{SENTENCEPIECE_FILE} has the base's pieces. Its scores and normalisation are not applied."
    if MERGES_FILE in files:
        yield f"{MERGES_FILE} is not applied, since the folder has no {VOCAB_FILE}."


def model_config(base: Mapping[str, Any], own: Mapping[str, Any]) -> Iterator[str]:
    """Releases differ in which defaults they write, so most keys count only where both files have them."""
    ours = _flat(base)
    theirs = _flat(own)
    keys = [key for key in theirs.keys() & ours.keys() if theirs[key] != ours[key]]
    keys = [key for key in keys if key not in _MODEL_NO_EFFECT and not key.startswith("_")]
    keys += [key for key in ("quantization_config", "auto_map") if own.get(key) and key not in base]
    if keys:
        yield f"{MODEL_CONFIG_FILE} differs from the base's in {listing(keys)}. The base's is the one served."


def _flat(config: Mapping[str, Any]) -> dict[str, Any]:
    """With the rotary settings as transformers 4 spelt them."""
    flat = dict(config)
    rope = flat.pop("rope_parameters", None) or flat.get("rope_scaling")
    if isinstance(rope, dict):
        scaling = {("rope_type" if key == "type" else key): value for key, value in rope.items()}
        flat |= {key: scaling.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in scaling}
        flat["rope_scaling"] = None if scaling.get("rope_type", "default") == "default" else scaling
    elif "rope_theta" in flat:
        flat.setdefault("rope_scaling", None)
    return flat


def _is_unapplied(key: str, base: TextFolder, folder: TextFolder) -> bool:
    value = folder.config[key]
    ours = base.config.get(key)
    if key in _APPLIED or key in _NO_EFFECT or key.startswith("_") or names_a_token(key, value):
        return False
    if value is None or value == ours:
        return False
    rules = folder.tokenizer.rules if folder.tokenizer else None
    if key in ("add_bos_token", "add_eos_token") and rules:
        before, after = added_ends(rules)
        return bool(value) != (before if key == "add_bos_token" else after)
    serves_own_rules = base.tokenizer is not None and rules != base.tokenizer.rules
    if key in _BUILD_RULES and serves_own_rules:  # tokenizer.json holds what they led to
        return False
    if key == "tokenizer_class":
        return ours is not None and str(value).removesuffix("Fast") not in (
            *_PLAIN_CLASSES,
            str(ours).removesuffix("Fast"),
        )
    return bool(value or ours)
