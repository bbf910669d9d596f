"""Counts who holds each page of a KV cache, and keeps released pages for prompts that repeat a prefix."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence


class PagePool:
    def __init__(self, count: int) -> None:
        self.count = count
        self.on_withdrawn: Callable[[bytes], None] = lambda page_hash: None  # also if the page is evicted
        self._free = list(reversed(range(count)))
        self._holders = [0] * count
        self._page_by_hash: dict[bytes, int] = {}
        self._hash_by_page: dict[int, bytes] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()  # cached and held by nobody, next to be evicted first

    @property
    def available(self) -> int:
        return len(self._free) + len(self._idle)

    @property
    def num_cached(self) -> int:
        return len(self._page_by_hash)

    def holders(self, page: int) -> int:
        return self._holders[page]

    def find(self, page_hash: bytes) -> int | None:
        return self._page_by_hash.get(page_hash)

    def cost(self, count: int, shared: Sequence[int]) -> int:
        """Returns how many fewer pages would be available after `take`."""
        idle = [page for page in shared if page in self._idle]
        return count + len(idle)

    def take(self, count: int, shared: Sequence[int] = ()) -> list[int]:
        """Holds the `shared` pages and `count` new ones. The caller has checked that enough are available."""
        for page in shared:
            self._idle.pop(page, None)
        pages = list(shared)
        for _ in range(count):
            if not self._free:
                self.withdraw([self._next_victim()])
            pages.append(self._free.pop())
        for page in pages:
            self._holders[page] += 1
        return pages

    def release(self, pages: Sequence[int]) -> int:
        """Lets go of the pages, and returns how many of them nobody holds any more."""
        before = self.available
        for page in reversed(pages):  # a prefix is useless without its start, so its end is evicted first
            self._holders[page] -= 1
            if self._holders[page] == 0:
                if page in self._hash_by_page:
                    self._idle[page] = None
                else:
                    self._set_free(page)
        return self.available - before

    def publish(self, page: int, page_hash: bytes) -> None:
        """Offers a page, which a request holds and writes no more, to later requests.

        It replaces an idle page with the same content, which would be evicted before the pages that follow it.
        """
        if (other := self._page_by_hash.get(page_hash)) is not None:
            if other not in self._idle:
                return
            del self._idle[other], self._hash_by_page[other]
            self._set_free(other)
        self._page_by_hash[page_hash] = page
        self._hash_by_page[page] = page_hash

    def withdraw(self, pages: Iterable[int | None]) -> None:
        """Takes the pages out of the prefix cache."""
        for page in pages:
            if page is None or (page_hash := self._hash_by_page.pop(page, None)) is None:
                continue
            del self._page_by_hash[page_hash]
            if page in self._idle:
                del self._idle[page]
                self._set_free(page)
            self.on_withdrawn(page_hash)

    def _next_victim(self) -> int:
        return next(iter(self._idle))

    def _set_free(self, page: int) -> None:
        self._free.append(page)
