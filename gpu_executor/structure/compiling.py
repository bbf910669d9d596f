"""Compiles a caller's grammar, to see that it can be. That may be slow or crash, so it belongs in a sandbox."""

import json

from llguidance import LLMatcher, LLParserLimits
from llguidance.gbnf_to_lark import gbnf_to_lark, is_lark_syntax

_MAX_MESSAGE_LENGTH = 600
_UNCHECKED_TOKENS = "no tokenizer - can't validate"  # the engine's matcher checks them


def prepare(grammar: str) -> str:
    """From what `grammar.py` writes to what `LLMatcher` takes. Raises ValueError with the cause."""
    document = json.loads(grammar)
    for part in document["grammars"]:
        if "lark_or_gbnf" in part:
            part["lark_grammar"] = _lark(part.pop("lark_or_gbnf"))
    prepared = json.dumps(document)
    limits = LLParserLimits(verbose_errors=False)
    _, messages = LLMatcher.validate_grammar_with_warnings(prepared, limits=limits)
    for message in messages:  # warnings too, which say that a rule would not be enforced
        if not message.startswith(_UNCHECKED_TOKENS):
            raise ValueError(message.strip()[:_MAX_MESSAGE_LENGTH])
    return prepared


def _lark(text: str) -> str:
    text = text.removeprefix("\ufeff").replace("\r\n", "\n")
    if is_lark_syntax(text):
        return text
    try:
        return gbnf_to_lark(text)
    except Exception as error:
        raise ValueError(f"it has no Lark rule `start`, and is not valid GBNF: {error}") from error
