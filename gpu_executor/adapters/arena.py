"""Where each adapter lies in the host cache, and which ones make way for a new one. No memory and no I/O."""

from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass

from gpu_executor.engine.messages import AdapterKey


@dataclass
class Extent:
    start: int
    end: int
    holds: int = 0  # while above zero, the bytes are being written or copied


class Arena:
    def __init__(self, size: int) -> None:
        self.size = size
        self.used = 0
        self.extents: OrderedDict[AdapterKey, Extent] = OrderedDict()  # least recently used first
        self._gaps = _Runs()
        self._gaps.add(0, size)

    def allocate(self, key: AdapterKey, size: int, victims: Iterable[AdapterKey]) -> dict[AdapterKey, Extent] | None:
        """Places `key`, and returns what it evicted; None, with nothing evicted, if there is no way.

        `victims` are tried in order until some of them join into a run that is long enough. Only those go, and
        never one that is held.
        """
        start = min((start for start, end in self._gaps.ends.items() if end - start >= size), default=None)
        evicted = {}
        if start is None:
            runs, tried = self._gaps.copy(), []
            for victim in victims:
                extent = self.extents[victim]
                if not extent.holds:
                    tried.append(victim)
                    start, end = runs.add(extent.start, extent.end)
                    if end - start >= size:
                        break
            else:
                return None
            evicted = {other: self.free(other) for other in tried if start <= self.extents[other].start < start + size}
        self._gaps.take(start, size)
        self.extents[key] = Extent(start, start + size)
        self.used += size
        return evicted

    def free(self, key: AdapterKey) -> Extent:
        extent = self.extents.pop(key)
        self._gaps.add(extent.start, extent.end)
        self.used -= extent.end - extent.start
        return extent


class _Runs:
    """Disjoint ranges; neighbours merge."""

    def __init__(self) -> None:
        self.ends: dict[int, int] = {}  # by start
        self._starts: dict[int, int] = {}  # by end

    def add(self, start: int, end: int) -> tuple[int, int]:
        """Returns the run that the range became part of."""
        start, end = self._starts.pop(start, start), self.ends.pop(end, end)
        self.ends[start], self._starts[end] = end, start
        return start, end

    def take(self, start: int, size: int) -> None:
        end = self.ends.pop(start)
        del self._starts[end]
        if start + size < end:
            self.add(start + size, end)

    def copy(self) -> "_Runs":
        runs = _Runs()
        runs.ends, runs._starts = dict(self.ends), dict(self._starts)
        return runs
