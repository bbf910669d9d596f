"""Manages each kind of KV page: those of layers that see the whole context, and those of layers with a window.

`KvManager` makes the same calls on each group that a model has. Lengths and positions here are counted in pages.
"""

from abc import ABC, abstractmethod
from array import array
from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple

from gpu_executor.core.runner.step import NO_PAGE, EngineLimits, first_page_in, pages_for, window_pages_for
from gpu_executor.core.scheduler.page_pool import PagePool
from gpu_executor.core.scheduler.request import Request, Tenant
from loradock_kernels.tuning import PAGE_TOKENS

_STEPS_AHEAD = 2  # a prefill's next chunk is scheduled before the last one is collected
_POOL_AHEAD = 0.25  # but one request takes at most this fraction of a window's pages for those chunks


class Shortage(NamedTuple):
    """The pages that a waiting request needs of one group, and how many of them are missing."""

    group: "PagedGroup"
    needed: int
    missing: int


class CacheGroup(ABC):
    """What a request holds of one kind of memory, from its start to its release."""

    @abstractmethod
    def advance(self, request: Request, published: range) -> None:
        """Offers these newly filled pages to the prefix cache, and frees what no later token reads."""

    @abstractmethod
    def withdraw(self, request: Request, first_page: int) -> None:
        """Takes all that the request has read or written from this page on out of the prefix cache."""

    @abstractmethod
    def release(self, request: Request) -> None:
        """Takes back the request's part. No uncollected step names the request."""


class PagedGroup(CacheGroup):
    def __init__(self, num_pages: int) -> None:
        self.pool = PagePool(num_pages)

    @abstractmethod
    def from_cache(self, page_hashes: Sequence[bytes]) -> int:
        """Returns the length of the longest prefix after which a request can start with this group's cache."""

    @abstractmethod
    def cached(self, page_hashes: Sequence[bytes]) -> Sequence[int]:
        """Returns what a request shares if it starts after this prefix, whose length `from_cache` has allowed."""

    @abstractmethod
    def from_running(self, source: Request, length: int) -> Sequence[int] | None:
        """Returns what a request shares if it starts after `length` pages of a running one, or None if it cannot."""

    @abstractmethod
    def allocate(self, request: Request, start: int, shared: Sequence[int]) -> None:
        """Gives the request its pages. The caller has checked that there is no shortage."""

    @abstractmethod
    def can_grow(self, request: Request) -> bool: ...

    @abstractmethod
    def grow(self, request: Request) -> None:
        """Makes room for the page at the request's capacity. The caller has checked `can_grow`."""

    @abstractmethod
    def pages_of(self, request: Request) -> Sequence[int]:
        """Returns the pages that the request holds."""

    @abstractmethod
    def first_run(self, request: Request, start: int) -> range:
        """Returns which of its pages a request holds when it starts at page `start`."""

    def held_by_tenant(self, requests: Sequence[Request]) -> dict[Tenant, int]:
        pages: dict[Tenant, set[int]] = {}
        for request in requests:
            pages.setdefault(request.tenant, set()).update(self.pages_of(request))
        return {tenant: len(own) for tenant, own in pages.items()}

    def shortage(self, request: Request, start: int, shared: Sequence[int], spare: int) -> Shortage | None:
        """Returns what is missing for the request to start at page `start` and leave `spare` pages available."""
        needed = self.pool.cost(len(self.first_run(request, start)) - len(shared), shared)
        missing = needed + spare - self.pool.available
        return Shortage(self, needed, missing) if missing > 0 else None

    def _find(self, page_hashes: Sequence[bytes]) -> list[int]:
        return [NO_PAGE if (page := self.pool.find(one)) is None else page for one in page_hashes]


class FullGroup(PagedGroup):
    """The pages of layers that attend to the whole context. A request holds them all until it is released."""

    def pages_of(self, request: Request) -> Sequence[int]:
        return request.kv.page_table

    def first_run(self, request: Request, start: int) -> range:
        return range(pages_for(len(request.tokens)))

    def held_by_tenant(self, requests: Sequence[Request]) -> dict[Tenant, int]:
        """Reads each tenant's own count, because these pages may be very many."""
        return {request.tenant: request.tenant.num_pages for request in requests}

    def from_cache(self, page_hashes: Sequence[bytes]) -> int:
        return len(list(takewhile(lambda page: page is not None, map(self.pool.find, page_hashes))))

    def cached(self, page_hashes: Sequence[bytes]) -> Sequence[int]:
        return self._find(page_hashes)

    def from_running(self, source: Request, length: int) -> Sequence[int] | None:
        return source.kv.page_table[:length]

    def allocate(self, request: Request, start: int, shared: Sequence[int]) -> None:
        available = self.pool.available
        count = len(self.first_run(request, start)) - len(shared)
        request.kv.page_table = array("i", self.pool.take(count, shared))
        request.tenant.num_pages += available - self.pool.available

    def can_grow(self, request: Request) -> bool:
        return self.pool.available > 0 or not self._is_full(request)

    def grow(self, request: Request) -> None:
        if self._is_full(request):
            request.kv.page_table.extend(self.pool.take(1))
            request.tenant.num_pages += 1

    def advance(self, request: Request, published: range) -> None:
        kv = request.kv
        for index in published:
            self.pool.publish(kv.page_table[index], kv.page_hashes[index])

    def withdraw(self, request: Request, first_page: int) -> None:
        self.pool.withdraw(request.kv.page_table[first_page:])

    def release(self, request: Request) -> None:
        request.tenant.num_pages -= self.pool.release(request.kv.page_table)
        request.kv.page_table = array("i")

    def _is_full(self, request: Request) -> bool:
        """Returns False while the request is short only of a window's pages."""
        return request.kv.capacity == len(request.kv.page_table) * PAGE_TOKENS


class WindowGroup(PagedGroup):
    """The pages of layers with a sliding window. A request holds a run of them, which moves on as the request does.

    Pages behind the window are freed when a step is collected, and not when the next is scheduled, because only then
    can they go to the prefix cache first. A prefill therefore holds two steps' pages ahead.
    """

    def __init__(self, limits: EngineLimits) -> None:
        super().__init__(limits.window_pages)
        self._window = limits.window
        ahead = min(_STEPS_AHEAD * pages_for(limits.max_step_tokens), int(_POOL_AHEAD * limits.window_pages))
        self._longest_run = min(window_pages_for(limits.window) + ahead, limits.window_pages)

    def pages_of(self, request: Request) -> Sequence[int]:
        kv = request.kv
        return kv.window_page_table[kv.window_run.start : kv.window_run.stop] if kv.window_page_table else ()

    def first_run(self, request: Request, start: int) -> range:
        first = self._first_read_at(start)
        return range(first, min(first + self._longest_run, pages_for(len(request.tokens))))

    def from_cache(self, page_hashes: Sequence[bytes]) -> int:
        """Returns the length of the longest prefix whose last window is cached. Earlier pages are not needed."""
        length = 0
        after_gap = 0
        for end, page in enumerate(self._find(page_hashes), 1):
            if page == NO_PAGE:
                after_gap = end
            elif after_gap <= self._first_read_at(end):
                length = end
        return length

    def cached(self, page_hashes: Sequence[bytes]) -> Sequence[int]:
        return self._find(page_hashes[self._first_read_at(len(page_hashes)) :])

    def from_running(self, source: Request, length: int) -> Sequence[int] | None:
        pages = self._table(source)[self._first_read_at(length) : length]
        return None if NO_PAGE in pages else pages

    def allocate(self, request: Request, start: int, shared: Sequence[int]) -> None:
        kv = request.kv
        kv.window_run = run = self.first_run(request, start)
        kv.window_page_table = array("i", [NO_PAGE]) * len(kv.page_table)
        kv.window_page_table[run.start : run.stop] = array("i", self.pool.take(len(run) - len(shared), shared))

    def can_grow(self, request: Request) -> bool:
        return self.pool.available > 0

    def grow(self, request: Request) -> None:
        self._extend(request, 1)

    def advance(self, request: Request, published: range) -> None:
        """Moves the run on. A prefill at once takes as many pages as it frees, so that it need not wait for them."""
        kv = request.kv
        table = self._table(request)
        run = kv.window_run
        for index in published:
            if index in run:
                self.pool.publish(table[index], kv.page_hashes[index])
        first = max(first_page_in(self._window, request.num_computed_tokens), run.start)
        self.pool.release(table[run.start : first])
        table[run.start : first] = array("i", [NO_PAGE]) * (first - run.start)
        kv.window_run = range(first, run.stop)
        wanted = min(first + self._longest_run, len(kv.page_table)) - run.stop
        self._extend(request, max(min(wanted, self.pool.available), 0))

    def withdraw(self, request: Request, first_page: int) -> None:
        self.pool.withdraw(self._find(request.kv.page_hashes[first_page:]))

    def release(self, request: Request) -> None:
        self.pool.release(self.pages_of(request))
        request.kv.window_page_table = None
        request.kv.window_run = range(0)

    def _first_read_at(self, page: int) -> int:
        """Returns the first page that the first token of this page reads."""
        return first_page_in(self._window, page * PAGE_TOKENS)

    def _extend(self, request: Request, count: int) -> None:
        run = request.kv.window_run
        self._table(request)[run.stop : run.stop + count] = array("i", self.pool.take(count))
        request.kv.window_run = range(run.start, run.stop + count)

    def _table(self, request: Request) -> "array[int]":
        assert request.kv.window_page_table is not None
        return request.kv.window_page_table
