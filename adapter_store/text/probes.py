"""Holds what runs in a sandbox, which is all code that gives an upload's text files to Jinja or to native code.

Each function imports its own library, so that a sandbox starts quickly.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from loradock.formats.profile import TextProfile
from loradock.text.response_template import check_tenant_template

MAX_RENDERED_LENGTH = 1_000_000
MAX_GROWTH = 32  # tokens for each byte of a text, and characters for each token's own

_SYSTEM = {"role": "system", "content": "Be brief."}
_QUESTION = {"role": "user", "content": "What is 12 + 30?"}
_CALL = {"id": "call00001", "type": "function", "function": {"name": "add", "arguments": {"a": 12, "b": 30}}}
_TOOL = {
    "type": "function",
    "function": {"name": "add", "description": "Adds numbers.", "parameters": {"type": "object", "properties": {}}},
}
_CHATS: list[dict[str, Any]] = [
    {"messages": [_QUESTION]},
    {"messages": [_SYSTEM, _QUESTION]},
    {"messages": [_QUESTION, {"role": "assistant", "content": "42"}], "add_generation_prompt": False},
    {
        "messages": [
            _QUESTION,
            {"role": "assistant", "content": "", "tool_calls": [_CALL]},
            {"role": "tool", "tool_call_id": "call00001", "name": "add", "content": "42"},
        ],
        "tools": [_TOOL],
    },
]
_TEXTS = [
    "",
    "a",  # an executor encodes it as it builds the tokenizer, outside any sandbox
    "Hello, World! It's 2048.50 km to Zürich; isn't it?",
    "  two spaces,\ta tab\r\n\nand lines \n",
    "ﬁ e\u0301 ß 東京 Привет مرحبا 🙂",
    # A long run that ends in something else is what makes a careless pattern backtrack.
    *(run * 500 + end for run in ("a", "Ab", "1", " ", "\n", "a ", "-") for end in ("!", "x")),
]


def try_template(template: str, named_tokens: Mapping[str, str]) -> tuple[bool, str]:
    """Returns whether the template's output stays within the limit, and its error if it answers no chat at all."""
    from loradock.text.templates import render

    errors = []
    for chat in _CHATS:
        variables = {**named_tokens, "add_generation_prompt": True, "tools": None, "documents": None, **chat}
        try:
            if render(template, variables, MAX_RENDERED_LENGTH) is None:
                return False, ""
        except (MemoryError, RecursionError, OverflowError):  # the last is Jinja's limit on `range`
            raise
        except Exception as error:
            errors.append(str(error)[:200] or type(error).__name__)
    return True, errors[0] if len(errors) == len(_CHATS) else ""


def shows_system_message(template: str, named_tokens: Mapping[str, str]) -> bool:
    """Returns whether the template takes a system message, and writes its text."""
    from loradock.text.templates import render

    variables = {**named_tokens, "add_generation_prompt": True, "tools": None, "documents": None}
    text = render(template, variables | {"messages": [_SYSTEM, _QUESTION]}, MAX_RENDERED_LENGTH)
    return _SYSTEM["content"] in (text or "")


def try_response_template(template: Mapping[str, Any]) -> None:
    """Checks the template's size, outline and patterns. The rest needs transformers, which only executors have."""
    import regex

    check_tenant_template(template)
    if "start_anchor" not in template and "start_anchor_pattern" not in template:
        raise ValueError("it has no start_anchor")
    fields = template.get("fields")
    if not fields or not isinstance(fields, dict) or not all(isinstance(field, dict) for field in fields.values()):
        raise ValueError("its fields must be an object that holds one object for each field")
    for part in (template, *fields.values()):
        for key in ("start_anchor_pattern", "open_pattern", "close_pattern"):
            regex.compile(part.get(key, ""))


def try_rules(rules: Mapping[str, Any], more_texts: list[str]) -> None:
    """Runs the rules on hard texts, with one token for each byte, so that the time is the rules' own."""
    from tokenizers import Tokenizer

    vocab = {f"<0x{byte:02X}>": byte for byte in range(256)}
    model = {"type": "BPE", "vocab": vocab, "merges": [], "byte_fallback": True}
    tokenizer = Tokenizer.from_str(json.dumps({"version": "1.0", "model": model, **rules}))
    for text in (*_TEXTS, *more_texts):
        most = MAX_GROWTH * (len(text.encode()) + 1)
        decoded = tokenizer.decoder.decode([text]) if tokenizer.decoder else text
        if len(tokenizer.encode(text).ids) > most or len(decoded) > most:
            raise ValueError(f"they make a text over {MAX_GROWTH} times as long")


def try_change(base: Mapping[str, Any], profile: str, own_file: str | None, added_tokens: list[Any]) -> None:
    """Raises unless the base with the profile's change works like the folder's own file with `added_tokens`."""
    from tokenizers import Tokenizer

    from loradock.text.tokenizer_change import apply

    change = TextProfile.decode(profile.encode()).tokenizer
    assert change
    served = apply(Tokenizer.from_str(json.dumps(base)), change)
    own = served
    if own_file:
        overrides = {"added_tokens": added_tokens, "padding": None, "truncation": None}
        own = Tokenizer.from_str(json.dumps(json.loads(Path(own_file).read_bytes()) | overrides))
    if served.get_vocab() != own.get_vocab():
        raise ValueError("its vocabulary has gaps, or gives one token two ids")
    for text in (*_TEXTS, *(f"a {token.content} b{token.content}" for token in change.added_tokens[:100])):
        ids = served.encode(text).ids
        if any(served.id_to_token(id) is None for id in ids):
            raise ValueError("its post-processor adds an id that is no token")
        if ids != own.encode(text).ids or served.decode(ids, False) != own.decode(ids, False):
            raise ValueError(f"the text {text[:40]!r} would not be tokenised as the file does it")


def read_pieces(path: str) -> tuple[list[str], list[float]]:
    """Returns the pieces of a tokenizer.model, and their scores."""
    from sentencepiece import SentencePieceProcessor

    try:
        model = SentencePieceProcessor(model_file=path)
    except (RuntimeError, OSError):
        raise ValueError("it is no SentencePiece model") from None
    ids = range(model.get_piece_size())
    return [model.id_to_piece(id) for id in ids], [model.get_score(id) for id in ids]
