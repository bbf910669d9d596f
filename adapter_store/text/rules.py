"""Gives the rules of tokenizer.json one spelling, whichever release of the library saved them.

Rules that give the same ids and the same text are spelt alike. Offsets, type ids and pairs of texts are never served.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from loradock.formats.profile import RULES

Rule = dict[str, Any]

_STEPS = {
    "normalizer": "normalizers",
    "pre_tokenizer": "pretokenizers",
    "post_processor": "processors",
    "decoder": "decoders",
}
_BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": True, "trim_offsets": True, "use_regex": True}
_DEFAULTS: dict[str, Rule] = {"Split": {"invert": False}, "Punctuation": {"behavior": "Isolated"}}
_PLAIN_DECODERS = ("ByteLevel", "ByteFallback", "Fuse", "Strip", "Metaspace", "WordPiece")
_FIRST_TEXT = {"Sequence": {"id": "A", "type_id": 0}}
_SECOND_TEXT = {"Sequence": {"id": "B", "type_id": 0}}


def canonical_rules(tokenizer: Mapping[str, Any]) -> dict[str, Rule | None]:
    return {name: _canonical(name, tokenizer.get(name)) for name in RULES}


def added_ends(rules: Mapping[str, Rule | None]) -> tuple[bool, bool]:
    """Returns whether the post-processor puts a token before a text, and whether after it."""
    templates = [step["single"] for step in steps("post_processor", rules["post_processor"]) if "single" in step]
    before = any(template[:1] != [_FIRST_TEXT] for template in templates)
    after = any(template[-1:] != [_FIRST_TEXT] for template in templates)
    return before, after


def is_unbounded(decoder_step: Rule) -> bool:
    """Returns whether a text that no test foresaw could make the step slow, or grow with each such step."""
    if decoder_step.get("type") == "Replace":
        old = decoder_step["pattern"].get("String")
        return not old or len(decoder_step["content"].encode()) > len(old.encode())
    if decoder_step.get("type") == "BPEDecoder":  # it replaces its suffix with a space
        return not decoder_step["suffix"]
    return decoder_step.get("type") not in _PLAIN_DECODERS


def _canonical(name: str, rule: Rule | None) -> Rule | None:
    if rule is None:
        return None
    kept = [step for written in steps(name, rule) if (step := _canonical_step(name, written))]
    if len(kept) == 1:
        return kept[0]
    if not kept and name != "decoder":  # with no decoder at all, spaces are put between the tokens
        return None
    return {"type": "Sequence", _STEPS[name]: kept}


def steps(name: str, rule: Rule | None) -> Iterator[Rule]:
    if rule is None:
        return
    if rule.get("type") != "Sequence":
        yield rule
        return
    for step in rule[_STEPS[name]]:
        yield from steps(name, step)


def _canonical_step(name: str, step: Rule) -> Rule | None:
    """Returns the step in its one spelling, or None if it does nothing."""
    match name, step.get("type"):
        case "post_processor", "ByteLevel":
            return None
        case "post_processor", "TemplateProcessing":
            return _template_processing(step)
        case "decoder", "ByteLevel":
            return dict(_BYTE_LEVEL)
        case "pre_tokenizer", "ByteLevel":
            return _BYTE_LEVEL | step | {"trim_offsets": True}
        case _, "Metaspace":
            scheme = step.get("prepend_scheme", "always") if step.get("add_prefix_space", True) else "never"
            split = name == "decoder" or step.get("split") is not False
            return {"type": "Metaspace", "replacement": step["replacement"], "prepend_scheme": scheme, "split": split}
    return _DEFAULTS.get(step.get("type", ""), {}) | step


def _template_processing(step: Rule) -> Rule | None:
    single = [{kind: {"id": piece["id"], "type_id": 0} for kind, piece in item.items()} for item in step["single"]]
    if single == [_FIRST_TEXT]:
        return None
    used = [item["SpecialToken"]["id"] for item in single if "SpecialToken" in item]
    return {
        "type": "TemplateProcessing",
        "single": single,
        "pair": [_FIRST_TEXT, _SECOND_TEXT],
        "special_tokens": {token: step["special_tokens"][token] for token in used},
    }
