"""Finds each adapter version's text handling. What it keeps is bounded, and keyed by tenant and content."""

import asyncio
from collections.abc import Awaitable, Callable
from weakref import WeakValueDictionary

from cachetools import LRUCache

from gpu_executor.adapters.record import ResolvedVersion
from gpu_executor.text.handling import TextHandling
from gpu_executor.text.tokenizer import Tokenizer
from loradock.errors import FailedPrecondition, LoradockError
from loradock.names import quote
from loradock.serving.lanes import Lane
from loradock.settings import MIB
from loradock.text.profile import TextProfile, TokenizerChange, profile_digest

_PROFILE_BYTES = 64 * MIB  # as stored; a usual one has a few KiB
_HANDLINGS = 256
_OWN_MODEL_WEIGHT = 64  # one with a vocabulary and merges of its own counts as so many
_ADDED_TOKENS_PER_WEIGHT = 500  # 25,000, which fill a profile, were measured to take 29 MiB

_Key = tuple[str, str]  # tenant and digest


class Profiles:
    def __init__(self, base: TextHandling, fetch: Callable[[ResolvedVersion], Awaitable[bytes]]) -> None:
        self.base = base
        self.tokenizers: WeakValueDictionary[_Key, Tokenizer] = WeakValueDictionary()  # by the change's digest
        self._without_profile = base.with_profile(TextProfile(), base.tokenizer)
        self._fetch = fetch
        self._stored: LRUCache[_Key, bytes] = LRUCache(_PROFILE_BYTES, len)
        self._handlings: LRUCache[_Key, TextHandling] = LRUCache(_HANDLINGS, _weight)
        self._loading: dict[tuple[_Key, str], asyncio.Task[TextHandling | LoradockError]] = {}
        self._thread = Lane("profile", 1)

    def remember(self, tenant: str, profile: bytes) -> None:
        """From a pulled adapter, so that one that is pinned or preloaded can serve while the store is away."""
        self._stored[tenant, profile_digest(profile)] = profile

    async def find(self, version: ResolvedVersion) -> TextHandling:
        if not version.profile_digest:
            return self._without_profile
        key = (version.tenant, version.profile_digest)
        if key in self._handlings:
            return self._handlings[key]
        # By name too, so that one name's delete fails no other's request.
        load = (key, version.name)
        if load not in self._loading:
            self._loading[load] = asyncio.create_task(self._load(key, version))
            self._loading[load].add_done_callback(lambda _: self._loading.pop(load))
        outcome = await asyncio.shield(self._loading[load])
        if isinstance(outcome, LoradockError):
            raise type(outcome)(outcome.message, outcome.reason)
        return outcome

    async def _load(self, key: _Key, version: ResolvedVersion) -> TextHandling | LoradockError:
        try:
            stored = self._stored.get(key) or await self._fetch(version)
            self._stored[key] = stored
            handling = await self._thread.start(self._build, version.tenant, stored)
        except LoradockError as error:
            return error
        self._handlings[key] = handling
        return handling

    def _build(self, tenant: str, stored: bytes) -> TextHandling:
        profile = TextProfile.decode(stored)
        tokenizer = self._tokenizer(tenant, profile.tokenizer) if profile.tokenizer else self.base.tokenizer
        handling = self.base.with_profile(profile, tokenizer)
        _ = handling.hidden_ids  # it searches the templates, which should not happen on the event loop
        return handling

    def _tokenizer(self, tenant: str, change: TokenizerChange) -> Tokenizer:
        key = (tenant, profile_digest(TextProfile(tokenizer=change).encode()))
        tokenizer = self.tokenizers.get(key)
        if tokenizer is None:
            try:
                tokenizer = self.base.need_tokenizer("another").changed(change)
            except Exception as error:  # tokenizers raises plain Exception
                raise FailedPrecondition(
                    f"The adapter's tokenizer does not fit this executor's: {quote(str(error), 300)}. Give the store "
                    "and the executor the same --model.",
                    "MODEL_MISMATCH",
                ) from error
            self.tokenizers[key] = tokenizer
        return tokenizer


def _weight(handling: TextHandling) -> int:
    change = handling.profile.tokenizer
    if change is None:
        return 1
    return (_OWN_MODEL_WEIGHT if change.model else 1) + len(change.added_tokens) // _ADDED_TOKENS_PER_WEIGHT
