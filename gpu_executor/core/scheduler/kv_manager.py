"""Owns each request's KV pages and states, and finds the prefix that a request need not compute.

A prefix comes from the prefix cache, or from a running request: one with the same prompt id, such as another sample of
the prompt, or another Activated LoRA on the same text. Without the prefix cache, requests with a prompt id still
publish their pages, under hashes that only they can make. One that starts after the others have ended finds them that
way, so no waiting request ever holds a page.
"""

import hashlib
from array import array
from bisect import bisect_left
from collections.abc import Sequence
from functools import partial
from operator import attrgetter, itemgetter
from typing import NamedTuple

from gpu_executor.core.runner.step import EngineLimits, StateMemory
from gpu_executor.core.scheduler.cache_groups import (
    CacheGroup,
    FullGroup,
    PagedGroup,
    Shortage,
    StateGroup,
    WindowGroup,
)
from gpu_executor.core.scheduler.request import Request
from loradock_kernels.tuning import PAGE_TOKENS


class CachedPrefix(NamedTuple):
    num_pages: int
    num_published_pages: int  # the others are written by a step that is not collected yet
    shared: list[Sequence[int]]  # for each cache group


class KvManager:
    def __init__(self, limits: EngineLimits, states: StateMemory | None, prefix_cache: bool) -> None:
        self.groups: list[CacheGroup] = [FullGroup(limits.kv_pages)]
        if limits.window:
            self.groups.append(WindowGroup(limits))
        if states is not None:
            self.groups.append(StateGroup(states))
        self.has_states = states is not None
        real_groups = self.groups[1:] if limits.all_layers_slide else self.groups
        self._pools = [group.pool for group in real_groups if isinstance(group, PagedGroup)]
        self._prefix_cache = prefix_cache
        self._shares_prefixes = all(group.shares_prefixes for group in self.groups)
        self._no_prefix = CachedPrefix(0, 0, [()] * len(self.groups))
        self._samples: dict[int, list[Request]] = {}  # the requests that hold pages, by prompt id
        self._activated: list[Request] = []  # the requests of Activated LoRAs that hold pages

    @property
    def num_used_pages(self) -> int:
        return sum(pool.count - pool.available for pool in self._pools)

    def find_prefix(self, request: Request) -> CachedPrefix:
        """Returns the longest prefix of the request that every group can supply."""
        if not self._shares_prefixes:
            return self._no_prefix
        hashed = self._hash_pages(request, len(request.tokens) - 1)
        reusable = request.kv.page_hashes[: min(hashed, request.num_reusable_tokens // PAGE_TOKENS)]
        found = [self._from_cache(reusable)]
        if request.prompt_id in self._samples:
            found.append(self._from_running(self._samples[request.prompt_id], reusable))
        # Several Activated LoRAs are often asked about one text at once, before any of it is cached.
        if self._activated and (of_base := reusable[: request.adapter_from // PAGE_TOKENS]):
            found.append(self._from_running(self._activated, of_base))
        return max(found, key=attrgetter("num_pages"))

    def shortage(self, request: Request, prefix: CachedPrefix, spare: int) -> Shortage | None:
        """Returns what is missing for the request to start and leave `spare` pages in each group."""
        for group, shared in zip(self.groups, prefix.shared, strict=True):
            if shortage := group.shortage(request, prefix.num_pages, shared, spare):
                return shortage
        return None

    def allocate(self, request: Request, prefix: CachedPrefix) -> None:
        """Gives the request its pages. The caller has checked that there is no shortage."""
        for group, shared in zip(self.groups, prefix.shared, strict=True):
            group.allocate(request, prefix.num_pages, shared)
        request.kv.num_published_pages = prefix.num_published_pages
        _update_capacity(request)
        if request.adapter_from:
            self._activated.append(request)
        if request.prompt_id is not None:
            self._samples.setdefault(request.prompt_id, []).append(request)

    def grow(self, request: Request) -> bool:
        """Raises the request's capacity by a page. Returns False, and changes nothing, if a group has none left."""
        for group in self.groups:
            if not group.can_grow(request):
                return False
        for group in self.groups:
            group.grow(request)
        request.kv.capacity += PAGE_TOKENS
        return True

    def advance(self, request: Request) -> None:
        """Offers the request's newly computed pages to later requests, and moves its window on."""
        kv = request.kv
        published = range(kv.num_published_pages, self._hash_pages(request, request.num_computed_tokens))
        for group in self.groups:
            group.advance(request, published)
        kv.num_published_pages = request.num_computed_tokens // PAGE_TOKENS
        _update_capacity(request)

    def withdraw(self, request: Request) -> None:
        """Keeps later requests from the request's keys and values, which may be damaged."""
        for group in self.groups:
            group.withdraw(request)

    def forget_hashes(self, request: Request) -> None:
        """Makes the waiting request's pages be hashed again, because its `rope_offset` has changed."""
        request.kv.page_hashes = []

    def release(self, request: Request) -> None:
        """Takes back the request's pages, and zeroes its state. The request still has its row."""
        for group in self.groups:
            group.release(request)
        if request.adapter_from:
            self._activated.remove(request)
        if request.prompt_id is not None:
            samples = self._samples[request.prompt_id]
            samples.remove(request)
            if not samples:
                del self._samples[request.prompt_id]

    def _from_cache(self, page_hashes: Sequence[bytes]) -> CachedPrefix:
        for group in self.groups:
            page_hashes = page_hashes[: group.from_cache(page_hashes)]
        return CachedPrefix(len(page_hashes), len(page_hashes), [group.cached(page_hashes) for group in self.groups])

    def _from_running(self, sources: Sequence[Request], page_hashes: Sequence[bytes]) -> CachedPrefix:
        """Shares the most of these pages that one of the sources has, even those that the step being planned writes.

        That is safe because each layer stores all of a step's keys and values before it attends. So the samples of
        one prompt share its full pages from the first step on, with no copy.
        """
        lengths = [(_num_common_pages(page_hashes, source), source) for source in sources]
        for length, source in sorted(lengths, key=itemgetter(0), reverse=True):
            shared = [pages for group in self.groups if (pages := group.from_running(source, length)) is not None]
            if len(shared) == len(self.groups):  # a source's window may have moved on
                return CachedPrefix(length, 0, shared)
        return self._no_prefix

    def _hash_pages(self, request: Request, num_tokens: int) -> int:
        """Hashes those full pages of the request's first tokens that may be cached, and returns how many they are.

        A hash covers the tenant, the salt, the adapter's digest and all tokens so far. The pages before an Activated
        LoRA's invocation get the hashes that they have for the base model.
        """
        if not self._shares_prefixes or not (self._prefix_cache or request.prompt_id is not None):
            return 0
        if not (self._prefix_cache and request.cache_answer):
            num_tokens = min(num_tokens, request.prompt_length)
        count = min(num_tokens, request.max_cached_tokens) // PAGE_TOKENS
        page_hashes = request.kv.page_hashes
        if len(page_hashes) < count:
            prompt_id = None if self._prefix_cache else request.prompt_id
            scope = (request.tenant.name, request.cache_salt, prompt_id, request.rope_offset)
            of_base = min(request.adapter_from // PAGE_TOKENS, count)
            _extend_hashes(page_hashes, (scope, None, 0), request.tokens, of_base)
            _extend_hashes(page_hashes, (scope, request.adapter, request.adapter_from), request.tokens, count)
        return count


def _update_capacity(request: Request) -> None:
    kv = request.kv
    kv.capacity = (len(kv.page_table) if kv.window_page_table is None else kv.window_run.stop) * PAGE_TOKENS


def _extend_hashes(page_hashes: list[bytes], scope: object, tokens: list[int], count: int) -> None:
    salt = hashlib.sha256(repr(scope).encode()).digest()  # so that a long cache salt is not read again for each page
    for page in range(len(page_hashes), count):
        before = page_hashes[-1] if page_hashes else b""
        content = array("i", tokens[page * PAGE_TOKENS : (page + 1) * PAGE_TOKENS]).tobytes()
        page_hashes.append(hashlib.sha256(before + salt + content).digest())


def _num_common_pages(page_hashes: Sequence[bytes], source: Request) -> int:
    """Returns how many of these first pages the running request has too, and has scheduled."""
    theirs = source.kv.page_hashes
    limit = min(len(page_hashes), len(theirs), source.num_scheduled_tokens // PAGE_TOKENS)
    # A hash covers all pages before it, so the pages that agree come first.
    return bisect_left(range(limit), True, key=partial(_differ, page_hashes, theirs))


def _differ(one: Sequence[bytes], other: Sequence[bytes], page: int) -> bool:
    return one[page] != other[page]
