"""Who holds which page of the KV cache, and which pages can be reused for a repeated prefix."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Sequence

from loradock_kernels.tuning import PAGE_TOKENS


def extend_hashes(hashes: list[bytes], salt: bytes, tokens: list[int], count: int) -> None:
    """Brings `hashes` up to `count` full pages. Each covers all tokens so far, and its own and all earlier salts."""
    for page in range(len(hashes), count):
        before = (hashes[-1] if hashes else b"") + salt
        content = array("i", tokens[page * PAGE_TOKENS : (page + 1) * PAGE_TOKENS]).tobytes()
        hashes.append(hashlib.sha256(before + content).digest())


class Pages:
    def __init__(self, count: int) -> None:
        self.count = count
        self._free = list(reversed(range(count)))
        self._holders = [0] * count
        self._page_by_hash: dict[bytes, int] = {}
        self._hash_by_page: dict[int, bytes] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()  # cached and held by nobody, next to be reused first

    @property
    def available(self) -> int:
        return len(self._free) + len(self._idle)

    def holders(self, page: int) -> int:
        return self._holders[page]

    def match(self, hashes: Sequence[bytes]) -> list[int]:
        """The cached pages of the longest prefix."""
        pages = []
        for digest in hashes:
            if digest not in self._page_by_hash:
                break
            pages.append(self._page_by_hash[digest])
        return pages

    def find(self, digest: bytes) -> int | None:
        return self._page_by_hash.get(digest)

    def cost(self, count: int, shared: Sequence[int]) -> int:
        """How many fewer pages would be available after `take`."""
        idle = [page for page in shared if page in self._idle]
        return count + len(idle)

    def take(self, count: int, shared: Sequence[int] = ()) -> list[int] | None:
        """Holds the `shared` pages and `count` new ones, if there are enough."""
        if self.cost(count, shared) > self.available:
            return None
        for page in shared:
            self._idle.pop(page, None)
        pages = list(shared)
        for _ in range(count):
            pages.append(self._free.pop() if self._free else self._evict())
        for page in pages:
            self._holders[page] += 1
        return pages

    def release(self, pages: Sequence[int]) -> int:
        """Returns how many of them nobody holds any more."""
        before = self.available
        for page in reversed(pages):  # a prefix is useless without its start, so its end goes first
            self._holders[page] -= 1
            if self._holders[page] == 0:
                if page in self._hash_by_page:
                    self._idle[page] = None
                else:
                    self._free.append(page)
        return self.available - before

    def publish(self, page: int, digest: bytes) -> None:
        """Offers a full, held page to later requests."""
        if digest not in self._page_by_hash:
            self._page_by_hash[digest] = page
            self._hash_by_page[page] = digest

    def withdraw(self, pages: Sequence[int]) -> None:
        """Takes pages out of the prefix cache."""
        for page in pages:
            if page in self._hash_by_page:
                digest = self._hash_by_page.pop(page)
                del self._page_by_hash[digest]

    def _evict(self) -> int:
        page, _ = self._idle.popitem(last=False)
        self.withdraw([page])
        return page
