"""Runs a tenant's tokenizer rules on a text, in a sandbox. What is quick there is safe to do in the front."""

import json
from typing import Any

MAX_GROWTH = 32


def rehearse_rules(rules: dict[str, Any], added_tokens: list[dict[str, Any]], text: str) -> None:
    """`added_tokens` are as in tokenizer.json. The rules see only what lies between them."""
    from tokenizers import Tokenizer

    model = {"type": "WordLevel", "vocab": {"": 0}, "unk_token": ""}
    parts = {name: rules[name] for name in ("normalizer", "pre_tokenizer")}
    tokenizer = Tokenizer.from_str(
        json.dumps({"version": "1.0", "model": model, "added_tokens": added_tokens, **parts})
    )
    try:
        tokenizer.encode(text)
        normalized = tokenizer.normalizer.normalize_str(text) if tokenizer.normalizer else text
    except BaseException as panic:  # that of a pattern that backtracks too far is no Exception
        raise ValueError(str(panic)) from None
    if len(normalized) > MAX_GROWTH * (len(text) + 1):
        raise ValueError(f"they make it over {MAX_GROWTH} times as long")
