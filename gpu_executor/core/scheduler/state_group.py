"""Gives each request of a DeltaNet model its live recurrent state, and saves a few states for later requests.

A state cannot be cut at a page, and is as large as thousands of tokens of KV. So a request can start only where a state
was saved, and it saves one only where a later request will probably want to start:

- where its prompt leaves one that was seen before, as at the end of a system prompt;
- before an Activated LoRA's invocation;
- where the front expects the next turn to differ, or else at the prompt's end;
- where it ends or is preempted. Its live state then becomes the saved one, with the page that it has begun.

The first three are rounded down to a page. A saved state has the hash of the page that it ends in, and is evicted with
that page. Live and saved states come from one pool, so that states which no request needs now are there for saving.
"""

from collections.abc import Sequence
from typing import NamedTuple

from gpu_executor.core.runner.step import MAX_SAVES, StateMemory, StateRoute
from gpu_executor.core.scheduler.cache_groups import CacheGroup
from gpu_executor.core.scheduler.page_hashes import PageHasher, num_common_pages
from gpu_executor.core.scheduler.page_pool import PagePool
from gpu_executor.core.scheduler.request import PlannedSave, Request
from loradock_kernels.tuning import PAGE_TOKENS

# A state that spares fewer tokens is saved only where the prompt asks for it. A template's first page is often shared.
_LEAST_GAIN = 2 * PAGE_TOKENS
_SHARED_WORTH = 4  # a state that two prompts have in common stays so many times as long as another


class SavedState(NamedTuple):
    """Where a request can start."""

    position: int
    page_hash: bytes = b""  # of the page that it ends in


class StatePool(PagePool):
    """Counts who holds each state, and zeroes one when it comes free.

    It evicts by GreedyDual: a state stays for as long as it is worth, counted from its last use. So a stream of short
    prompts does not push out the state of a long chat.
    """

    def __init__(self, count: int, memory: StateMemory) -> None:
        super().__init__(count)
        self._memory = memory
        self._worth = [0] * count
        self._expiry = [0] * count
        self._clock = 0  # the expiry of the last state that was evicted

    def save(self, state: int, page_hash: bytes, worth: int) -> None:
        self._worth[state] = worth
        self.publish(state, page_hash)

    def forget(self, page_hash: bytes) -> None:
        self.withdraw([self.find(page_hash)])

    def release(self, pages: Sequence[int]) -> int:
        for state in pages:
            self._expiry[state] = self._clock + self._worth[state]
        return super().release(pages)

    def _next_victim(self) -> int:
        victim = min(self._idle, key=self._expiry.__getitem__)
        self._clock = self._expiry[victim]
        return victim

    def _set_free(self, page: int) -> None:
        self._memory.clear(page)
        super()._set_free(page)


class StateGroup(CacheGroup):
    def __init__(self, count: int, memory: StateMemory, pages: PagePool, hasher: PageHasher) -> None:
        self.pool = StatePool(count, memory)
        self._pages = pages
        self._hasher = hasher
        self._holders: list[Request] = []
        pages.on_withdrawn = self.pool.forget

    # Starting a request

    def find(self, request: Request, num_cached_pages: int) -> SavedState:
        """Returns the last state that the request can start from, if so many of its first pages are cached."""
        page_hashes = request.kv.page_hashes
        start = num_cached_pages * PAGE_TOKENS
        last = min(start + PAGE_TOKENS - 1, request.num_reusable_tokens, self._hasher.num_cacheable_tokens(request))
        for end in range(last, start, -1):
            if self.pool.find(page_hash := self._hasher.hash_up_to(request, end)) is not None:
                return SavedState(end, page_hash)
        for page in reversed(range(num_cached_pages)):
            if self.pool.find(page_hashes[page]) is not None:
                return SavedState((page + 1) * PAGE_TOKENS, page_hashes[page])
        return SavedState(0)

    def must_wait(self, request: Request, saved: SavedState) -> bool:
        """Returns whether the request should wait for the steps in flight, which save a later state or hold all."""
        if self.pool.cost(1, self._states_of(saved)) > self.pool.available:
            return True
        page_hashes = request.kv.page_hashes
        return any(
            saved.position < save.position <= min(request.num_reusable_tokens, len(page_hashes) * PAGE_TOKENS)
            and page_hashes[save.position // PAGE_TOKENS - 1] == save.page_hash
            for holder in self._holders
            for save in holder.kv.planned_saves
        )

    def start(self, request: Request, saved: SavedState, num_cached_pages: int) -> None:
        """Gives the request its live state, and plans what it saves. The caller has checked `must_wait`."""
        kv = request.kv
        *restored, live = self.pool.take(1, self._states_of(saved))
        kv.state_route = StateRoute(restored[0] if restored else live, live)
        kv.restored_state = restored[0] if restored else None
        kv.restored_hash = saved.page_hash
        kv.last_saved_at = saved.position

        last_page = self._hasher.hash_pages(request, len(request.tokens) - 1)
        prefilling = (holder for holder in self._holders if holder.num_in_flight_tokens > 1)
        shared = max([num_cached_pages, *(num_common_pages(kv.page_hashes, holder) for holder in prefilling)])
        positions = (*(request.save_at or [len(request.tokens) - 1]), request.adapter_from)
        worths = {min(position // PAGE_TOKENS, last_page): 1 for position in positions}
        if shared * PAGE_TOKENS >= saved.position + _LEAST_GAIN:
            worths[shared] = _SHARED_WORTH
        kv.planned_saves = [
            PlannedSave(position, kv.page_hashes[pages - 1], position * worth)
            for pages, worth in sorted(worths.items())
            if (position := pages * PAGE_TOKENS) > saved.position
        ]
        self._holders.append(request)

    def _states_of(self, saved: SavedState) -> list[int]:
        return [] if (state := self.pool.find(saved.page_hash)) is None else [state]

    # Running it

    def chunk_limit(self, request: Request, limit: int) -> int:
        """Returns where the request's next chunk must end at the latest, since it can save only so many states."""
        ahead = [save.position for save in request.kv.planned_saves if save.state is None]
        return min(limit, ahead[MAX_SAVES] - 1) if len(ahead) > MAX_SAVES else limit

    def route(self, request: Request, start: int, end: int) -> StateRoute:
        """Returns the states of the request's chunk with these positions. A save that finds no room is left out."""
        kv = request.kv
        assert kv.state_route is not None
        source, live, _ = kv.state_route
        saves = []
        for save in [save for save in kv.planned_saves if start < save.position <= end]:
            if self.pool.available and self.pool.find(save.page_hash) is None:
                (save.state,) = self.pool.take(1)
                saves.append((save.position - start, save.state))
            else:
                kv.planned_saves.remove(save)
        kv.state_route = StateRoute(live, live)
        return StateRoute(source, live, tuple(saves))

    def advance(self, request: Request, published: range) -> None:
        kv = request.kv
        self._release_restored(request)
        while kv.planned_saves and kv.planned_saves[0].position <= request.num_computed_tokens:
            save = kv.planned_saves.pop(0)
            assert save.state is not None
            self.pool.save(save.state, save.page_hash, save.worth)
            self.pool.release([save.state])
            kv.last_saved_at = save.position

    # Ending it

    def withdraw(self, request: Request, first_page: int) -> None:
        for page_hash in request.kv.page_hashes[first_page:]:
            self.pool.forget(page_hash)
        if first_page == 0:
            self.pool.forget(request.kv.restored_hash)

    def save_live(self, request: Request) -> None:
        """Makes the live state a saved one, if that spares enough tokens. The request's full pages are published."""
        kv = request.kv
        assert kv.state_route is not None
        position = request.num_computed_tokens
        if not kv.last_saved_at + _LEAST_GAIN <= position <= self._hasher.num_cacheable_tokens(request):
            return
        page_hash = self._hasher.hash_up_to(request, position)
        self._pages.publish(kv.page_table[(position - 1) // PAGE_TOKENS], page_hash)
        self.pool.save(kv.state_route.live, page_hash, position)

    def release(self, request: Request) -> None:
        kv = request.kv
        assert kv.state_route is not None
        self._release_restored(request)
        self.pool.release([kv.state_route.live, *(save.state for save in kv.planned_saves if save.state is not None)])
        kv.state_route = None
        kv.planned_saves = []
        self._holders.remove(request)

    def _release_restored(self, request: Request) -> None:
        if request.kv.restored_state is not None:
            self.pool.release([request.kv.restored_state])
            request.kv.restored_state = None
