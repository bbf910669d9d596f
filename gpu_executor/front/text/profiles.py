"""Finds each adapter version's text handling. What it keeps is bounded, and keyed by tenant and content.

The store has an RPC for the profile alone, because tokenising needs it long before the engine asks for the weights.
"""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from weakref import WeakValueDictionary

from gpu_executor.front.adapters.record import ResolvedVersion
from gpu_executor.front.text.handling import TextHandling
from gpu_executor.front.text.remote_tokenizers import RemoteTokenizer, TokenizerWorkers, is_large
from gpu_executor.front.text.tenant_cache import TenantCache
from gpu_executor.front.text.tokenizer import BYTES_PER_ADDED_TOKEN, Tokenizer, mismatch
from loradock.errors import LoradockError
from loradock.formats.profile import TextProfile, TokenizerChange, profile_digest
from loradock.serving.lanes import Lane
from loradock.settings import KIB, MIB

_STORED_BYTES = 64 * MIB  # a usual profile has a few KiB
_READY_BYTES = 512 * MIB
_BYTES_PER_HANDLING = 128 * KIB  # an allowance; one with SmolLM2's 17 control tokens was measured at 6 KiB
_BYTES_PER_OWN_TOKEN = 300  # its id and its text, in a set and two dictionaries

_Key = tuple[str, str]  # tenant and digest


@dataclass
class _SharedLoad:
    task: asyncio.Task[TextHandling | LoradockError]
    waiting: int = 0


class Profiles:
    def __init__(self, base: TextHandling, fetch: Callable[[ResolvedVersion], Awaitable[bytes]]) -> None:
        self.base = base
        self.tokenizers: WeakValueDictionary[_Key, Tokenizer] = WeakValueDictionary()  # by the change's digest
        self._without_profile = base.with_profile(TextProfile(), base.tokenizer)
        self._fetch = fetch
        self._stored: TenantCache[bytes] = TenantCache(_STORED_BYTES)
        self._ready: TenantCache[TextHandling] = TenantCache(_READY_BYTES)
        self._loading: dict[tuple[str, str, str], _SharedLoad] = {}
        self._threads = Lane("profile", 4, max_per_tenant=1)
        self._workers = TokenizerWorkers(base.tokenizer) if base.tokenizer else None

    def remember(self, tenant: str, profile: bytes) -> None:
        """Keeps a pulled adapter's profile, so that a pinned or preloaded one can serve if the store is unreachable."""
        self._stored.put(tenant, profile_digest(profile), profile, len(profile))

    async def find(self, version: ResolvedVersion) -> TextHandling:
        """Returns the version's handling. Requests share one load, which is dropped when the last of them has left."""
        if not version.profile_digest:
            return self._without_profile
        if handling := self._ready.get(version.tenant, version.profile_digest):
            return handling
        key = (version.tenant, version.profile_digest, version.name)  # one name's delete fails no other's request
        if key not in self._loading:
            self._loading[key] = _SharedLoad(asyncio.create_task(self._load(version)))
        load = self._loading[key]
        load.waiting += 1
        try:
            outcome = await asyncio.shield(load.task)
        finally:
            load.waiting -= 1
            if not load.waiting:
                del self._loading[key]
                load.task.cancel()
        if isinstance(outcome, LoradockError):
            raise type(outcome)(outcome.message, outcome.reason)
        return outcome

    def close(self) -> None:
        if self._workers:
            self._workers.close()

    async def _load(self, version: ResolvedVersion) -> TextHandling | LoradockError:
        tenant = version.tenant
        try:
            stored = self._stored.get(tenant, version.profile_digest) or await self._fetch(version)
            self._stored.put(tenant, version.profile_digest, stored, len(stored))
            profile = await self._threads.start(TextProfile.decode, stored)
            tokenizer = await self._tokenizer(tenant, profile.tokenizer, stored)
            handling = await self._threads.start(self._handling, profile, tokenizer)
        except LoradockError as error:
            return error
        self._ready.put(tenant, version.profile_digest, handling, _size(handling, stored))
        return handling

    def _handling(self, profile: TextProfile, tokenizer: Tokenizer | None) -> TextHandling:
        if profile.tokenizer:  # a vocabulary and its merges take tens of MiB as lists, and are in the tokenizer now
            profile = replace(profile, tokenizer=replace(profile.tokenizer, model=None))
        handling = self.base.with_profile(profile, tokenizer)
        _ = handling.hidden_ids  # it searches the templates, which should not happen on the event loop
        if tokenizer and (profile.chat_templates or profile.tokenizer):
            _ = handling.control_tokens  # and so does this
        return handling

    async def _tokenizer(self, tenant: str, change: TokenizerChange | None, stored: bytes) -> Tokenizer | None:
        base = self.base.tokenizer
        if change is None:
            return base
        if base is None or self._workers is None:
            raise mismatch(ValueError("its base has no tokenizer"))
        if not is_large(change):
            return await self._threads.start(self._local_tokenizer, tenant, base, change)
        built = await self._workers.build(tenant, stored)
        key = (tenant, built[0])
        tokenizer = self.tokenizers.get(key)
        if tokenizer is None:
            tokenizer = await self._threads.start(RemoteTokenizer, base, change, self._workers, tenant, stored, built)
            self.tokenizers[key] = tokenizer
        return tokenizer

    def _local_tokenizer(self, tenant: str, base: Tokenizer, change: TokenizerChange) -> Tokenizer:
        key = (tenant, profile_digest(TextProfile(tokenizer=change).encode()))
        tokenizer = self.tokenizers.get(key)
        if tokenizer is None:
            try:
                tokenizer = self.tokenizers[key] = base.changed(change)
            except Exception as error:  # tokenizers raises plain Exception
                raise mismatch(error) from error
        return tokenizer


def _size(handling: TextHandling, stored: bytes) -> int:
    """Estimates the memory that a handling takes. A tokenizer counts for each handling that shares it."""
    size = _BYTES_PER_HANDLING + 2 * len(stored)
    if handling.profile.tokenizer and (tokenizer := handling.tokenizer):
        size += BYTES_PER_ADDED_TOKEN * len(tokenizer.added_tokens) + _BYTES_PER_OWN_TOKEN * len(tokenizer.own_ids)
    return size
