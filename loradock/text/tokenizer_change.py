"""Makes an adapter's tokenizer from its base's and the difference between them."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from typing import Any

import tokenizers
from tokenizers.models import Model

from loradock.formats.profile import RULES, AddedToken, ModelChange, TokenizerChange


def added_tokens(tokenizer: tokenizers.Tokenizer) -> dict[int, AddedToken]:
    return {
        id: AddedToken(
            id, token.content, token.special, token.normalized, token.single_word, token.lstrip, token.rstrip
        )
        for id, token in sorted(tokenizer.get_added_tokens_decoder().items())
    }


def apply(base: tokenizers.Tokenizer, change: TokenizerChange) -> tokenizers.Tokenizer:
    """Unless `change.model` is set, the result shares the base's vocabulary and merges, and takes a few KiB.

    Raises ValueError if an added token would not get its id.
    """
    model = _changed_model(base, change.model) if change.model else base.model
    tokenizer = with_rules(model, base if change.rules is None else holder(change.rules))
    tokens = added_tokens(base)
    for id in change.removed_token_ids:
        tokens.pop(id, None)
    tokens |= {token.id: token for token in change.added_tokens}
    add_tokens(tokenizer, [tokens[id] for id in sorted(tokens)])
    for token in tokens.values():
        if (found := tokenizer.token_to_id(token.content)) != token.id:
            raise ValueError(f"the token {token.content[:60]!r} should have the id {token.id}, and would get {found}")
    return tokenizer


def with_rules(model: Model, source: tokenizers.Tokenizer) -> tokenizers.Tokenizer:
    """Returns a tokenizer without added tokens. It copies neither the model nor the rules."""
    tokenizer = tokenizers.Tokenizer(model)
    for name in RULES:
        setattr(tokenizer, name, getattr(source, name))
    return tokenizer


def add_tokens(tokenizer: tokenizers.Tokenizer, tokens: Iterable[AddedToken]) -> None:
    """Adds the tokens. Those that the model lacks get the next free ids, in this order."""
    options = [{name: value for name, value in asdict(token).items() if name != "id"} for token in tokens]
    tokenizer.add_tokens([tokenizers.AddedToken(**one) for one in options])


def holder(parts: Mapping[str, Any]) -> tokenizers.Tokenizer:
    """Returns an empty tokenizer with these parts. The library reads rules and models from JSON in no other way."""
    empty_model = {"type": "BPE", "vocab": {}, "merges": []}
    return tokenizers.Tokenizer.from_str(json.dumps({"version": "1.0", "model": empty_model, **parts}))


def _changed_model(base: tokenizers.Tokenizer, change: ModelChange) -> Model:
    model = json.loads(base.to_str())["model"]
    vocab = model["vocab"]
    entries = {id: [token] for token, id in vocab.items()} if isinstance(vocab, dict) else dict(enumerate(vocab))
    entries |= {id: entry for id, *entry in change.entries}
    ids = sorted(id for id in entries if id < change.size)
    changed = dict(change.options)
    if changed["type"] == "Unigram":
        changed["vocab"] = [entries[id] for id in ids]
    else:
        changed["vocab"] = {entries[id][0]: id for id in ids}
    if changed["type"] == "BPE":
        changed["merges"] = model.get("merges", [])[: change.kept_merges] + change.merges
    return holder({"model": changed}).model
