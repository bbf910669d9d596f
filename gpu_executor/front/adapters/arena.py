"""Tracks where each adapter lies in the host cache or the spill file. It touches no memory and does no I/O."""

from collections import OrderedDict
from collections.abc import Iterable
from typing import NamedTuple

from gpu_executor.protocol import AdapterKey


class Extent(NamedTuple):
    start: int
    end: int


class Arena:
    def __init__(self, size: int, alignment: int = 1) -> None:
        self.size = size
        self.used = 0
        self.extents: OrderedDict[AdapterKey, Extent] = OrderedDict()  # least recently used first
        self._alignment = alignment
        self._gaps = _Runs()
        self._gaps.add(0, size)

    def victims(self, size: int, candidates: Iterable[AdapterKey]) -> list[AdapterKey] | None:
        """Returns the adapters that must go for `size` bytes to fit, or None if all candidates are not enough.

        Candidates are tried in order until some of them join into a run that is long enough.
        """
        size = self._aligned(size)
        if self._first_gap(size) is not None:
            return []
        runs = self._gaps.copy()
        tried = []
        for candidate in candidates:
            tried.append(candidate)
            start, end = runs.add(*self.extents[candidate])
            if end - start >= size:
                return [key for key in tried if start <= self.extents[key].start < start + size]
        return None

    def gaps_within(self, extent: Extent) -> list[Extent]:
        """Returns the parts of the extent that no adapter takes."""
        clipped = (Extent(max(start, extent.start), min(end, extent.end)) for start, end in self._gaps.ends.items())
        return [gap for gap in clipped if gap.start < gap.end]

    def has_room(self, size: int) -> bool:
        return self._first_gap(self._aligned(size)) is not None

    def allocate(self, key: AdapterKey, size: int) -> Extent:
        """Gives the adapter the first gap that is large enough. The caller has checked that there is one."""
        size = self._aligned(size)
        start = self._first_gap(size)
        assert start is not None
        self._gaps.take(start, size)
        self.extents[key] = Extent(start, start + size)
        self.used += size
        return self.extents[key]

    def free(self, key: AdapterKey) -> Extent:
        extent = self.extents.pop(key)
        self._gaps.add(extent.start, extent.end)
        self.used -= extent.end - extent.start
        return extent

    def touch(self, key: AdapterKey) -> None:
        if key in self.extents:
            self.extents.move_to_end(key)

    def _aligned(self, size: int) -> int:
        return size + -size % self._alignment

    def _first_gap(self, size: int) -> int | None:
        starts = (start for start, end in self._gaps.ends.items() if end - start >= size)
        return min(starts, default=None)


class _Runs:
    """Holds disjoint ranges, and merges those that touch."""

    def __init__(self) -> None:
        self.ends: dict[int, int] = {}  # by start
        self._starts: dict[int, int] = {}  # by end

    def add(self, start: int, end: int) -> tuple[int, int]:
        """Returns the run that the range became part of."""
        start = self._starts.pop(start, start)
        end = self.ends.pop(end, end)
        self.ends[start] = end
        self._starts[end] = start
        return start, end

    def take(self, start: int, size: int) -> None:
        end = self.ends.pop(start)
        del self._starts[end]
        if start + size < end:
            self.add(start + size, end)

    def copy(self) -> "_Runs":
        runs = _Runs()
        runs.ends = dict(self.ends)
        runs._starts = dict(self._starts)
        return runs
