"""Wraps one vocabulary with its rules: the base's, or an adapter's where that differs."""

import json
import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import tokenizers

from loradock.errors import FailedPrecondition
from loradock.formats.profile import AddedToken, TokenizerChange
from loradock.names import quote
from loradock.text import tokenizer_change
from loradock.text.byte_level import BYTE_OF_CHARACTER

BROKEN = "\ufffd"  # what the bytes of an unfinished character decode to
BYTES_PER_ADDED_TOKEN = 1200  # 25,000, which fill a profile, were measured to take 29 MiB

_FALLBACK_BYTE = re.compile("<0x([0-9A-F]{2})>")


def rule_steps(rule: dict[str, Any] | None) -> list[dict[str, Any]]:
    """Returns the steps of a rule of tokenizer.json, without its nesting and without what changes only offsets."""
    if rule is None:
        return []
    if rule.get("type") != "Sequence":
        return [{key: value for key, value in rule.items() if key != "trim_offsets"}]
    (parts,) = (value for key, value in rule.items() if key != "type")
    return [step for part in parts for step in rule_steps(part)]


def mismatch(cause: Exception) -> FailedPrecondition:
    """Returns the error for an adapter's change that cannot be made to the base's tokenizer."""
    return FailedPrecondition(
        f"The adapter's tokenizer does not fit this executor's: {quote(str(cause), 300)}. Give the store and the "
        "executor the same --model.",
        "MODEL_MISMATCH",
    )


class Tokenizer:
    """Encodes and decodes, from any thread. `encode` lets other threads run while it works."""

    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        backend.no_truncation()
        backend.no_padding()
        self.backend = backend
        self._describe(backend, tokenizer_change.added_tokens(backend))
        # SentencePiece drops the space that a text starts with. What continues a text is decoded behind this.
        self.anchor: list[int] = backend.encode("a", add_special_tokens=False).ids
        self._anchor_length = len(backend.decode(self.anchor, skip_special_tokens=False))

    def _describe(self, rules: tokenizers.Tokenizer, added_tokens: dict[int, AddedToken]) -> None:
        self.rules = rules  # only its normalizer, pre-tokenizer, post-processor and decoder count
        self.added_tokens = added_tokens
        self.added_ids = {token.content: id for id, token in added_tokens.items()}
        self.special_ids = frozenset(id for id, token in added_tokens.items() if token.special)
        self.own_ids: frozenset[int] = frozenset()  # those that mean something else than in the base
        self._like: Tokenizer | None = None  # it decodes all other ids alike, so its pieces serve
        self._pieces: dict[int, str] = {}

    def changed(self, change: TokenizerChange) -> "Tokenizer":
        other = Tokenizer(tokenizer_change.apply(self.backend, change))
        other._derive_from(self, change)
        return other

    def _derive_from(self, base: "Tokenizer", change: TokenizerChange) -> None:
        ids = {token.id for token in change.added_tokens} | set(change.removed_token_ids)
        if change.model:
            ids |= {entry[0] for entry in change.model.entries}
            ids |= set(range(change.model.size, base.backend.get_vocab_size(with_added_tokens=False)))
        self.own_ids = frozenset(ids)
        if self.steps("decoder") == base.steps("decoder"):
            self._like = base

    def steps(self, name: str) -> list[dict[str, Any]]:
        """Returns the steps of one of `RULES`."""
        rule = getattr(self.rules, name)
        return [] if rule is None else rule_steps(json.loads(rule.__getstate__()))

    def id_to_token(self, token_id: int) -> str | None:
        return self.backend.id_to_token(token_id)

    def token_to_id(self, token: str) -> int | None:
        return self.backend.token_to_id(token)

    def encode(self, text: str, add_special_tokens: bool = True, second: str | None = None) -> list[int]:
        one = text if second is None else (text, second)
        return self.backend.encode_batch_fast([one], add_special_tokens=add_special_tokens)[0].ids

    def decode(self, token_ids: Sequence[int], at_start: bool = False) -> str:
        """Returns the text that the tokens add to a text, or that they begin. Ids that the tokenizer lacks add none."""
        if at_start:
            return self.backend.decode_batch([token_ids], skip_special_tokens=False)[0]
        return self.backend.decode([*self.anchor, *token_ids], skip_special_tokens=False)[self._anchor_length :]

    def piece(self, token_id: int) -> str:
        """Returns `decode([token_id])`, and remembers it."""
        if self._like is not None and token_id not in self.own_ids:
            return self._like.piece(token_id)
        piece = self._pieces.get(token_id)
        if piece is None:
            piece = self._pieces[token_id] = self.decode([token_id])
        return piece

    def piece_bytes(self, token_id: int) -> bytes:
        """Returns the token's exact bytes, also where they are part of a character."""
        piece = self.piece(token_id)
        if BROKEN not in piece:
            return piece.encode()
        token = self.id_to_token(token_id) or ""
        if match := _FALLBACK_BYTE.fullmatch(token):
            return bytes.fromhex(match[1])
        if all(character in BYTE_OF_CHARACTER for character in token):
            return bytes(map(BYTE_OF_CHARACTER.__getitem__, token))
        return piece.encode()

    @cached_property
    def fallback_byte_ids(self) -> frozenset[int]:
        """Returns SentencePiece's tokens for single bytes. A run of them is decoded as a whole."""
        if {"type": "ByteFallback"} not in self.steps("decoder"):
            return frozenset()
        ids = (self.token_to_id(f"<0x{byte:02X}>") for byte in range(256))
        return frozenset(id for id in ids if id is not None)
