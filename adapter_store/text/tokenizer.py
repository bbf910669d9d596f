"""Reads a tokenizer as plain data, from any of the files that may hold one. No native code sees an upload here."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from adapter_store.text.files import MAX_VALUES, expect, read_object, read_text, reading, too_large
from adapter_store.text.rules import Rule, canonical_rules
from loradock.adapter_files import MERGES_FILE, TOKENIZER_FILE, VOCAB_FILE
from loradock.formats.profile import AddedToken
from loradock.text.tekken import TEKKEN_FILE, as_tokenizer_json

MAX_TOKEN_ID = 2**22  # sixteen times the largest vocabulary in use; the library walks every id below the highest
_BPE_DEFAULTS = {
    "dropout": None,
    "unk_token": None,
    "continuing_subword_prefix": None,
    "end_of_word_suffix": None,
    "fuse_unk": False,
    "byte_fallback": False,
    "ignore_merges": False,
}


@dataclass(frozen=True)
class TokenModel:
    """Holds the `model` of tokenizer.json. None stands for what the files leave to transformers' classes."""

    tokens: dict[int, str]
    scores: list[float] | None = None  # by id, for Unigram and SentencePiece
    merges: list[tuple[str, str]] | None = None
    options: dict[str, Any] | None = None

    @cached_property
    def ids(self) -> dict[str, int]:
        return {token: id for id, token in self.tokens.items()}

    def to_json(self) -> dict[str, Any]:
        options = self.options or {"type": "BPE"}
        if options["type"] == "Unigram":
            return options | {"vocab": list(zip(self.tokens.values(), self.scores or (), strict=True))}
        if options["type"] == "BPE":
            return options | {"vocab": self.ids, "merges": self.merges or []}
        return options | {"vocab": self.ids}


@dataclass(frozen=True)
class SavedTokenizer:
    model: TokenModel
    added_tokens: dict[int, AddedToken] = field(default_factory=dict)
    rules: dict[str, Rule | None] | None = None  # None without a tokenizer.json

    def to_json(self) -> dict[str, Any]:
        added = [asdict(self.added_tokens[id]) for id in sorted(self.added_tokens)]
        return {"version": "1.0", "added_tokens": added, "model": self.model.to_json(), **(self.rules or {})}


def read_tokenizer_json(files: Mapping[str, Path]) -> SavedTokenizer:
    content = read_object(files, TOKENIZER_FILE)
    with reading(TOKENIZER_FILE):
        return _saved(content)


def read_tekken(folder: Path) -> SavedTokenizer:
    """Reads a base's tekken.json, as its executors do."""
    content = read_object({TEKKEN_FILE: folder / TEKKEN_FILE}, TEKKEN_FILE)
    with reading(TEKKEN_FILE):
        return _saved(as_tokenizer_json(content))


def _saved(content: Mapping[str, Any]) -> SavedTokenizer:
    added = {token["id"]: added_token(token["id"], token) for token in content.get("added_tokens") or ()}
    return SavedTokenizer(_model(content["model"]), added, canonical_rules(content))


def read_vocab_and_merges(files: Mapping[str, Path]) -> TokenModel:
    with reading(VOCAB_FILE):
        tokens = _tokens(read_object(files, VOCAB_FILE))
    if MERGES_FILE not in files:
        return TokenModel(tokens)
    text = read_text(files, MERGES_FILE).replace("\r\n", "\n")
    if text.count("\n") > MAX_VALUES / 2:
        raise too_large(MERGES_FILE, f"it has over {MAX_VALUES // 2:,} lines")
    with reading(MERGES_FILE):
        merges = [_merge(line) for line in text.split("\n") if line and not line.startswith("#version")]
    return TokenModel(tokens, merges=merges)


def added_token(id: int, written: Mapping[str, Any]) -> AddedToken:
    special = bool(written.get("special"))
    return AddedToken(
        id=_token_id(id),
        content=expect(written["content"], str),
        special=special,
        normalized=bool(written.get("normalized", not special)),
        single_word=bool(written.get("single_word")),
        lstrip=bool(written.get("lstrip")),
        rstrip=bool(written.get("rstrip")),
    )


def _model(written: Mapping[str, Any]) -> TokenModel:
    vocab = written["vocab"]
    options = {key: value for key, value in written.items() if key not in ("vocab", "merges")}
    if isinstance(vocab, list):
        tokens = {id: expect(token, str) for id, (token, _) in enumerate(vocab)}
        scores = [float(score) for _, score in vocab]
        return TokenModel(tokens, scores, [], {"byte_fallback": False, **options, "type": "Unigram"})
    if "merges" in written:
        options = {key: options.get(key) or default for key, default in _BPE_DEFAULTS.items()} | {"type": "BPE"}
    elif options["type"] not in ("WordPiece", "WordLevel"):
        raise ValueError("its model lacks merges or scores")
    return TokenModel(_tokens(vocab), None, [_merge(merge) for merge in written.get("merges", ())], options)


def _tokens(vocab: Mapping[str, int]) -> dict[int, str]:
    tokens = {_token_id(id): token for token, id in vocab.items()}
    if len(tokens) < len(vocab):
        raise ValueError("two tokens have the same id")
    return tokens


def _token_id(id: int) -> int:
    if not 0 <= expect(id, int) < MAX_TOKEN_ID:
        raise ValueError(f"token ids must be from 0 to {MAX_TOKEN_ID - 1:,}")
    return id


def _merge(written: str | list[str]) -> tuple[str, str]:
    left, right = written.split(" ", 2) if isinstance(written, str) else written
    return expect(left, str), expect(right, str)
