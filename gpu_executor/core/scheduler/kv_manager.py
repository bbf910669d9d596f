"""Owns each request's KV pages and states, and finds the prefix that a request need not compute.

A prefix comes from the prefix cache, or from a running request: one with the same prompt id, such as another sample of
the prompt, or another Activated LoRA on the same text. Without the prefix cache, requests with a prompt id still
publish their pages. One that starts after the others have ended finds them that way, so no waiting request ever holds a
page. With recurrent states, a prefix ends where one was saved: see state_group.py.
"""

from collections.abc import Sequence
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple

from gpu_executor.core.runner.step import Chunk, Device
from gpu_executor.core.scheduler.cache_groups import CacheGroup, FullGroup, PagedGroup, Shortage, WindowGroup
from gpu_executor.core.scheduler.page_hashes import PageHasher, num_common_pages
from gpu_executor.core.scheduler.request import Request, State
from gpu_executor.core.scheduler.state_group import SavedState, StateGroup
from gpu_executor.protocol import Counters
from loradock_kernels.tuning import PAGE_TOKENS


class CachedPrefix(NamedTuple):
    num_pages: int
    num_published_pages: int  # the others are written by a step that is not collected yet
    shared: list[Sequence[int]]  # for each group of pages
    saved: SavedState = SavedState(0)  # it may end inside the page after those
    num_cached_pages: int = 0  # with those that are of no use without a state

    @property
    def num_tokens(self) -> int:
        return self.saved.position or self.num_pages * PAGE_TOKENS


class KvManager:
    def __init__(self, device: Device[Any], prefix_cache: bool, counters: Counters) -> None:
        limits = device.limits
        self._device = device
        self._counters = counters
        self._hasher = PageHasher(prefix_cache)
        self._full = FullGroup(limits.kv_pages)
        self.paged: list[PagedGroup] = [self._full, WindowGroup(limits)] if limits.window else [self._full]
        self.states = None
        self._groups: list[CacheGroup] = [*self.paged]
        if device.states is not None:
            assert not limits.window, "no family has both, and a saved state keeps no window's pages"
            self.states = StateGroup(limits.states, device.states, self._full.pool, self._hasher)
            self._groups.append(self.states)
        self._pools = [group.pool for group in (self.paged[1:] if limits.all_layers_slide else self.paged)]
        self._no_prefix = CachedPrefix(0, 0, [()] * len(self.paged))
        self._samples: dict[int, list[Request]] = {}  # the requests that hold pages, by prompt id
        self._activated: list[Request] = []  # the requests of Activated LoRAs that hold pages

    @property
    def num_used_pages(self) -> int:
        return sum(pool.count - pool.available for pool in self._pools)

    @property
    def num_saved_states(self) -> int:
        return self.states.pool.num_cached if self.states else 0

    def find_prefix(self, request: Request) -> CachedPrefix | None:
        """Returns the longest prefix of the request that every group can supply, or None if it should wait a step."""
        hashed = self._hasher.hash_pages(request, len(request.tokens) - 1)
        reusable = request.kv.page_hashes[: min(hashed, request.num_reusable_tokens // PAGE_TOKENS)]
        prefix = self._longest_prefix(request, reusable)
        while prefix and request.images and (run := request.images.run_cut_at(prefix.num_tokens)):
            prefix = self._longest_prefix(request, reusable[: run.start // PAGE_TOKENS])
        return prefix

    def _longest_prefix(self, request: Request, reusable: Sequence[bytes]) -> CachedPrefix | None:
        if self.states:
            num_cached_pages = self._full.from_cache(reusable)
            saved = self.states.find(request, num_cached_pages)
            if self.states.must_wait(request, saved):
                return None
            prefix = self._from_cache(reusable[: saved.position // PAGE_TOKENS])
            return prefix._replace(saved=saved, num_cached_pages=num_cached_pages)
        found = [self._from_cache(reusable)]
        if request.prompt_id in self._samples:
            found.append(self._from_running(self._samples[request.prompt_id], reusable))
        # Several Activated LoRAs are often asked about one text at once, before any of it is cached.
        if self._activated and (of_base := reusable[: request.adapter_from // PAGE_TOKENS]):
            found.append(self._from_running(self._activated, of_base))
        return max(found, key=attrgetter("num_pages"))

    def shortage(self, request: Request, prefix: CachedPrefix, spare: int) -> Shortage | None:
        """Returns what is missing for the request to start and leave `spare` pages in each group."""
        for group, shared in zip(self.paged, prefix.shared, strict=True):
            if shortage := group.shortage(request, prefix.num_pages, shared, spare):
                return shortage
        return None

    def allocate(self, request: Request, prefix: CachedPrefix) -> None:
        """Gives the request its pages and its state. The caller has checked that there is no shortage."""
        begun_page = None
        if self.states:  # first, since taking pages may evict the saved state
            self.states.start(request, prefix.saved, prefix.num_cached_pages)
            self._counters.stateless_tokens += max(prefix.num_cached_pages * PAGE_TOKENS - prefix.num_tokens, 0)
            if prefix.num_tokens % PAGE_TOKENS:
                begun_page = self._full.pool.find(prefix.saved.page_hash)
        for group, shared in zip(self.paged, prefix.shared, strict=True):
            group.allocate(request, prefix.num_pages, shared)
        if begun_page is not None:  # even if it was just evicted, no step has overwritten it yet
            self._device.copy_page(begun_page, request.kv.page_table[prefix.num_pages])
        request.kv.num_published_pages = prefix.num_published_pages
        _update_capacity(request)
        if request.adapter_from:
            self._activated.append(request)
        if request.prompt_id is not None:
            self._samples.setdefault(request.prompt_id, []).append(request)

    def next_prefill_chunk(self, request: Request, limit: int) -> Chunk:
        """Returns the request's unscheduled tokens before position `limit`, or fewer. The caller schedules them."""
        if self.states is None:
            return request.next_prefill_chunk(limit)
        chunk = request.next_prefill_chunk(self.states.chunk_limit(request, limit))
        return chunk._replace(states=self.states.route(request, chunk.position, chunk.position + len(chunk.ids)))

    def grow(self, request: Request) -> bool:
        """Raises the request's capacity by a page. Returns False, and changes nothing, if a group has none left."""
        for group in self.paged:
            if not group.can_grow(request):
                return False
        for group in self.paged:
            group.grow(request)
        request.kv.capacity += PAGE_TOKENS
        return True

    def grow_for_drafts(self, request: Request, count: int, spare: int) -> int:
        """Returns for how many of `count` more tokens the request has room, if it leaves `spare` pages to others."""
        end = request.num_scheduled_tokens
        while request.kv.capacity < end + count and all(group.pool.available > spare for group in self.paged):
            self.grow(request)
        return min(count, request.kv.capacity - end)

    def advance(self, request: Request) -> None:
        """Offers the request's newly computed pages and states to later requests, and moves its window on."""
        kv = request.kv
        published = range(kv.num_published_pages, self._hasher.hash_pages(request, request.num_computed_tokens))
        for group in self._groups:
            group.advance(request, published)
        kv.num_published_pages = request.num_computed_tokens // PAGE_TOKENS
        _update_capacity(request)

    def withdraw(self, request: Request) -> None:
        """Keeps later requests from the request's keys, values and states, which may be damaged."""
        request.kv.is_damaged = True
        for group in self._groups:
            group.withdraw(request, 0)

    def forget_hashes(self, request: Request) -> None:
        """Makes the waiting request's pages be hashed again, because its `rope_offset` has changed."""
        request.kv.page_hashes = []

    def release(self, request: Request) -> None:
        """Takes back the request's pages and states. It still has its count of computed tokens."""
        # After an error, a step in flight may have taken in a sampled token that the request never got.
        if self.states and not request.kv.is_damaged and request.num_computed_tokens <= len(request.tokens):
            self.advance(request)
            self.states.save_live(request)
        if request.state is State.ENDED and not request.cache_answer:  # they were kept only for a preemption
            for group in self._groups:
                group.withdraw(request, request.prompt_length // PAGE_TOKENS)
        for group in self._groups:
            group.release(request)
        if request.adapter_from:
            self._activated.remove(request)
        if request.prompt_id is not None:
            samples = self._samples[request.prompt_id]
            samples.remove(request)
            if not samples:
                del self._samples[request.prompt_id]

    def _from_cache(self, page_hashes: Sequence[bytes]) -> CachedPrefix:
        for group in self.paged:
            page_hashes = page_hashes[: group.from_cache(page_hashes)]
        return CachedPrefix(len(page_hashes), len(page_hashes), [group.cached(page_hashes) for group in self.paged])

    def _from_running(self, sources: Sequence[Request], page_hashes: Sequence[bytes]) -> CachedPrefix:
        """Shares the most of these pages that one of the sources has, even those that the step being planned writes.

        That is safe because each layer stores all of a step's keys and values before it attends. So the samples of
        one prompt share its full pages from the first step on, with no copy.
        """
        lengths = [(num_common_pages(page_hashes, source), source) for source in sources]
        for length, source in sorted(lengths, key=itemgetter(0), reverse=True):
            shared = [pages for group in self.paged if (pages := group.from_running(source, length)) is not None]
            if len(shared) == len(self.paged):  # a source's window may have moved on
                return CachedPrefix(length, 0, shared)
        return self._no_prefix


def _update_capacity(request: Request) -> None:
    kv = request.kv
    kv.capacity = (len(kv.page_table) if kv.window_page_table is None else kv.window_run.stop) * PAGE_TOKENS
