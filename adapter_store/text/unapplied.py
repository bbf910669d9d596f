"""Finds the settings of an adapter's tokenizer files that change the answer and are not applied."""

from collections.abc import Iterator, Mapping

from adapter_store.text.folder import TextFolder, processor_templates, same_file
from adapter_store.text.rules import Rule, added_ends, steps
from adapter_store.text.tokens import EXTRA_TOKEN_KEYS, names_a_token
from loradock.adapter_files import (
    MERGES_FILE,
    PROCESSOR_TEMPLATE_FILE,
    SENTENCEPIECE_FILE,
    TOKENIZER_CONFIG_FILE,
    TOKENIZER_FILE,
    VOCAB_FILE,
)
from loradock.ignoring import Unapplied

_APPLIED = {"added_tokens_decoder", "chat_template", "response_template", *EXTRA_TOKEN_KEYS}
_NO_EFFECT = {
    # They concern padding, truncation, offsets, or where the files came from.
    *("model_max_length", "max_len", "max_length", "stride", "truncation_side", "truncation_strategy", "truncation"),
    *("padding", "padding_side", "pad_to_multiple_of", "pad_token_type_id", "model_input_names", "trim_offsets"),
    *("backend", "is_local", "local_files_only", "name_or_path", "from_slow", "use_fast", "trust_remote_code"),
    *("tokenizer_file", "special_tokens_map_file", "vocab_file", "merges_file", "vocab_size", "processor_class"),
    *("errors", "use_default_system_prompt"),
    # transformers saves whatever a script passed to `from_pretrained`, also where only a model or a call reads it.
    *("device_map", "dtype", "torch_dtype", "cache_dir", "revision", "attn_implementation", "max_seq_length"),
    *("return_tensors", "return_token_type_ids", "return_attention_mask", "add_special_tokens", "verbose"),
    # They tidy or parse an answer that is complete. transformers 5 does not clean up the text of a BPE tokenizer.
    *("clean_up_tokenization_spaces", "spaces_between_special_tokens", "response_schema", "tool_parser_type"),
}
_BUILD_RULES = {"add_prefix_space", "legacy", "do_lower_case", "tokenizer_class", "fix_mistral_regex"}
_PLAIN_CLASSES = ("PreTrainedTokenizer", "TokenizersBackend")  # they take tokenizer.json as it is
_SAVE_AGAIN = f"Load and save the tokenizer with transformers 5, which writes a {TOKENIZER_FILE}."


def tokenizer_files(base: TextFolder, folder: TextFolder) -> Iterator[Unapplied]:
    if keys := tuple(key for key in folder.config if _is_unapplied(key, base, folder)):
        yield Unapplied(TOKENIZER_CONFIG_FILE, "The tokenizer would not work as it did in training.", keys)
    files = folder.files
    known = [*folder.templates.values(), *processor_templates(base.files).values()]
    texts = {template.text for template in known}
    if any(template.text not in texts for template in processor_templates(files).values()):
        cause = "it holds another chat template than the tokenizer's, which is the one served. Keep one of them."
        yield Unapplied(PROCESSOR_TEMPLATE_FILE, cause)
    if TOKENIZER_FILE in files or VOCAB_FILE in files:
        return
    if SENTENCEPIECE_FILE in files and not same_file(SENTENCEPIECE_FILE, files, base.files):
        cause = "it has the base's pieces, with scores or a normalisation of its own, which are not applied."
        yield Unapplied(SENTENCEPIECE_FILE, f"{cause} {_SAVE_AGAIN}")
    if MERGES_FILE in files and not same_file(MERGES_FILE, files, base.files):
        yield Unapplied(MERGES_FILE, f"it is not applied, since the folder has no {VOCAB_FILE}. {_SAVE_AGAIN}")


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
        has_token = bool((base.named_tokens | folder.named_tokens).get(key.removeprefix("add_")))
        return bool(value and has_token) != (before if key == "add_bos_token" else after)
    serves_own_rules = base.tokenizer is not None and rules != base.tokenizer.rules
    if key in _BUILD_RULES and serves_own_rules:  # tokenizer.json holds what they led to
        return False
    if key == "add_prefix_space" and rules:
        return bool(value) != _adds_prefix_space(rules)
    if key in ("legacy", "tokenizer_class", "fix_mistral_regex") and TOKENIZER_FILE in folder.files:
        return False  # they only choose the rules, which the trainer then saved
    if key == "tokenizer_class":
        return ours is not None and str(value).removesuffix("Fast") not in (
            *_PLAIN_CLASSES,
            str(ours).removesuffix("Fast"),
        )
    return bool(value or ours)


def _adds_prefix_space(rules: Mapping[str, Rule | None]) -> bool:
    encoding = [step for name in ("normalizer", "pre_tokenizer") for step in steps(name, rules[name])]
    return any(
        step.get("type") == "Prepend" or step.get("add_prefix_space") or step.get("prepend_scheme", "never") != "never"
        for step in encoding
    )
