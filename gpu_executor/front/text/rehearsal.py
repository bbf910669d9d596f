"""Runs a tenant's tokenizer rules on a text in a sandbox, so that the front meets none that never end or panic."""

import json
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from tokenizers import Tokenizer

from loradock.errors import InvalidArgument
from loradock.names import quote
from loradock.sandbox import LimitReached, ProgramFailed, Sandbox
from loradock.text.tokenizer_change import added_tokens

MAX_GROWTH = 32

Rehearse = Callable[[Tokenizer, str], None]  # to be called with each tokenizer and text before they meet


def no_rehearsal(tokenizer: Tokenizer, text: str) -> None:
    """Does nothing. It is for rules that are the base's, or harmless."""


def rehearse_in(sandbox: Sandbox, rules: dict[str, Any], tokenizer: Tokenizer, text: str) -> None:
    """Runs the tokenizer's `rules` on the text in the sandbox. They see only what lies between its added tokens."""
    added = [asdict(token) for token in added_tokens(tokenizer).values()]
    try:
        sandbox.call(_run_rules, rules, added, text)
    except LimitReached as error:
        raise InvalidArgument(f"On this prompt, the adapter's tokenizer {error}.", "BAD_TOKENIZER") from error
    except ProgramFailed as error:
        message = f"The rules of the adapter's tokenizer fail on this prompt: {quote(str(error), 300)}."
        raise InvalidArgument(message, "BAD_TOKENIZER") from error


def _run_rules(rules: dict[str, Any], added: list[dict[str, Any]], text: str) -> None:
    model = {"type": "WordLevel", "vocab": {"": 0}, "unk_token": ""}
    parts = {name: rules[name] for name in ("normalizer", "pre_tokenizer")}
    tokenizer = Tokenizer.from_str(json.dumps({"version": "1.0", "model": model, "added_tokens": added, **parts}))
    tokenizer.encode(text)
    normalized = tokenizer.normalizer.normalize_str(text) if tokenizer.normalizer else text
    if len(normalized) > MAX_GROWTH * (len(text) + 1):
        raise ValueError(f"they make it over {MAX_GROWTH} times as long")
