"""Finds the settings of an adapter's tokenizer files that change the answer and are not applied."""

from collections.abc import Iterator, Mapping

from adapter_store.text.folder import TextFolder, processor_templates, same_file
from adapter_store.text.rules import Rule, added_ends, steps
from loradock.adapter_files import (
    MERGES_FILE,
    PROCESSOR_TEMPLATE_FILE,
    SENTENCEPIECE_FILE,
    TOKENIZER_CONFIG_FILE,
    TOKENIZER_FILE,
    VOCAB_FILE,
)
from loradock.ignoring import Unapplied

_BUILD_RULES = {"add_prefix_space", "legacy", "do_lower_case", "tokenizer_class", "fix_mistral_regex"}
# The options by which transformers' tokenizers change ids or text. It also saves whatever else a script passed to
# `from_pretrained`, which concerns padding, images or nothing. It does not clean up the text of a BPE tokenizer.
_OPTIONS = {
    *_BUILD_RULES,
    *(
        "add_bos_token",
        "add_eos_token",
        "split_special_tokens",
        "auto_map",
        "sp_model_kwargs",
        "add_dummy_prefix_space",
    ),
    *("strip_accents", "keep_accents", "remove_space", "split_by_punct", "tokenize_chinese_chars", "never_split"),
    "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output",
}
_PLAIN_CLASSES = ("PreTrainedTokenizer", "TokenizersBackend")  # they take tokenizer.json as it is
_SAVE_AGAIN = f"Load and save the tokenizer with transformers 5, which writes a {TOKENIZER_FILE}."


def tokenizer_files(base: TextFolder, folder: TextFolder) -> Iterator[Unapplied]:
    if keys := tuple(key for key in sorted(_OPTIONS & folder.config.keys()) if _is_unapplied(key, base, folder)):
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
