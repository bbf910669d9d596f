"""Reads the named and added tokens that a folder's small files list, with transformers' order of precedence."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from adapter_store.text.files import expect, read_object, reading, too_large
from adapter_store.text.tokenizer import SavedTokenizer, added_token
from loradock.adapter_files import ADDED_TOKENS_FILE, SPECIAL_TOKENS_FILE, TOKENIZER_CONFIG_FILE
from loradock.formats.profile import AddedToken

MAX_NAMED_TOKENS = 1000
MAX_LISTED_TOKENS = 100_000
EXTRA_TOKEN_KEYS = ("extra_special_tokens", "additional_special_tokens", "model_specific_special_tokens")
# In the order in which transformers gives ids to those that are new.
_STANDARD_NAMES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")

Written = dict[str, Any]  # a token's `content` and options


@dataclass(frozen=True)
class ListedTokens:
    named: dict[str, Written | None]  # None where a name is unset; a name that is not mentioned is absent
    extra: list[Written]  # special, and without a name
    overriding: dict[int, AddedToken]  # added_tokens_decoder, which counts for more than tokenizer.json
    legacy: dict[int, AddedToken]  # added_tokens.json, which counts for less

    def __post_init__(self) -> None:
        if len(self.named) > MAX_NAMED_TOKENS:
            raise too_large("The named tokens", f"there are over {MAX_NAMED_TOKENS:,}")
        if len(self.extra) + len(self.overriding) + len(self.legacy) > MAX_LISTED_TOKENS:
            raise too_large("The added tokens", f"there are over {MAX_LISTED_TOKENS:,}")

    @classmethod
    def read(cls, files: Mapping[str, Path], config: Mapping[str, Any]) -> "ListedTokens":
        """Reads the tokens from the files. `config` is the content of tokenizer_config.json."""
        with reading(TOKENIZER_CONFIG_FILE):
            named, extra = _special_tokens(config)
            if "added_tokens_decoder" in config:
                decoder = config["added_tokens_decoder"]
                return cls(named, extra, {int(id): added_token(int(id), token) for id, token in decoder.items()}, {})
        with reading(SPECIAL_TOKENS_FILE):
            more_named, more_extra = _special_tokens(read_object(files, SPECIAL_TOKENS_FILE))
        named |= more_named
        extra += more_extra
        special = {token["content"] for token in (*named.values(), *extra) if token}
        with reading(ADDED_TOKENS_FILE):
            legacy = {
                id: added_token(id, {"content": content, "special": content in special})
                for content, id in read_object(files, ADDED_TOKENS_FILE).items()
            }
        return cls(named, extra, {}, legacy)

    @property
    def names(self) -> dict[str, str | None]:
        return {name: token["content"] if token else None for name, token in self.named.items()}

    def added_to(self, tokenizer: SavedTokenizer) -> SavedTokenizer:
        added = self.legacy | tokenizer.added_tokens | self.overriding
        ids = {token.content: id for id, token in added.items()}
        next_id = max(len(tokenizer.model.tokens), max(added, default=-1) + 1)
        named = [self.named.get(name) for name in dict.fromkeys([*_STANDARD_NAMES, *self.named])]
        for token in filter(None, [*named, *self.extra]):
            content = token["content"]
            if content in ids:
                continue
            ids[content] = tokenizer.model.ids.get(content, next_id)
            added[ids[content]] = added_token(ids[content], token | {"special": True})
            if ids[content] == next_id:
                next_id += 1
        for token in filter(None, named):
            id = ids[token["content"]]
            added[id] = replace(added[id], special=True)
        return replace(tokenizer, added_tokens=added)


def names_a_token(key: str, value: object) -> bool:
    return key.endswith("_token") and (key in _STANDARD_NAMES or isinstance(value, str | dict))


def _special_tokens(config: Mapping[str, Any]) -> tuple[dict[str, Written | None], list[Written]]:
    named = {key: _written(value) for key, value in config.items() if names_a_token(key, value)}
    extra: list[Written] = []
    for key in EXTRA_TOKEN_KEYS:
        listed = config.get(key) or []
        if isinstance(listed, dict):
            named |= {name: _written(value) for name, value in listed.items()}
        else:
            extra += filter(None, map(_written, expect(listed, list)))
    return named, extra


def _written(token: str | Written | None) -> Written | None:
    if token is None:
        return None
    written = token if isinstance(token, dict) else {"content": token}
    return written if expect(written["content"], str) else None
