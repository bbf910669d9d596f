"""Places adapters in the device's pool, and keeps the order in which they would be evicted."""

from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from gpu_executor.core.runner.step import Copy, SlotMemory
from gpu_executor.protocol import AdapterKey, Counters, Event, Loaded, Offer, Release
from loradock.formats.device_adapter import TowerTensor


@dataclass(eq=False)
class Slot:
    index: int
    key: AdapterKey
    offset: int
    size: int
    extras: bool  # the adapter changes the vocabulary or a norm
    experts: bool  # it changes a router or an expert
    tower: tuple[TowerTensor, ...] = ()
    loading: bool = True
    holders: int = 0  # the requests that run on it, each until its last step is collected
    closed_at: float | None = None  # since when it has been draining for another adapter


class _Loading(NamedTuple):
    slot: Slot
    copy: Copy
    began: float


class _Run(NamedTuple):
    """Neighbouring gaps that are large enough together. Runs sort by what it costs to join them."""

    bytes_to_move: int
    free_bytes: int
    first_gap: int
    last_gap: int


class SlotPool:
    def __init__(self, count: int, memory: SlotMemory, lru: bool, outbox: list[Event], counters: Counters) -> None:
        self.count = count
        self.size = memory.size
        self.resident: OrderedDict[AdapterKey, Slot] = OrderedDict()  # next to be evicted first
        self.free_bytes = memory.size
        self._memory = memory
        self._lru = lru
        self._outbox = outbox
        self._counters = counters
        self._free_indices = list(reversed(range(count)))
        self._copies: deque[_Loading] = deque()

    @property
    def is_copying(self) -> bool:
        return bool(self._copies)

    def touch(self, key: AdapterKey) -> None:
        if self._lru:
            self.resident.move_to_end(key)

    def victims(self, size: int, candidates: Iterable[Slot]) -> list[Slot] | None:
        """Returns the first candidates whose eviction frees a slot and `size` bytes, or None if all are too few."""
        chosen: list[Slot] = []
        missing_bytes = size - self.free_bytes
        rest = iter(candidates)
        while missing_bytes > 0 or not (chosen or self._free_indices):
            slot = next(rest, None)
            if slot is None:
                return None
            chosen.append(slot)
            missing_bytes -= slot.size
        return chosen

    def load(self, offer: Offer, now: float) -> None:
        """Starts the adapter's copy. The caller has made sure that a slot and enough bytes are free, anywhere."""
        offset = self._find_gap(offer.size)
        slot = Slot(self._free_indices.pop(), offer.key, offset, offer.size, offer.extras, offer.experts, offer.tower)
        self.resident[slot.key] = slot
        self.free_bytes -= slot.size
        copy = self._memory.load(slot.index, slot.offset, slot.size, offer.offset)
        self._copies.append(_Loading(slot, copy, now))
        self._counters.slot_loads += 1

    def finish_loads(self, now: float) -> list[Slot]:
        """Returns the slots whose copies have finished since the last call."""
        loaded = []
        while self._copies and self._copies[0].copy.query():
            slot, _, began = self._copies.popleft()
            slot.loading = False
            loaded.append(slot)
            self._outbox.append(Loaded(slot.key, now - began))
            self._outbox.append(Release(slot.key))
        return loaded

    def release(self, slot: Slot) -> None:
        """Frees and zeroes the slot. No request holds it, and its copy has finished."""
        self._memory.clear(slot.index, slot.offset, slot.size)
        del self.resident[slot.key]
        self._free_indices.append(slot.index)
        self.free_bytes += slot.size

    def _find_gap(self, size: int) -> int:
        """Returns the offset of the smallest gap that fits. If none does, moves the fewest bytes to make one."""
        slots = sorted(self.resident.values(), key=lambda slot: slot.offset)
        starts = [0] + [slot.offset + slot.size for slot in slots]
        ends = [slot.offset for slot in slots] + [self.size]
        run = min(_runs(starts, ends, size))
        offset = starts[run.first_gap]
        for slot in slots[run.first_gap : run.last_gap]:
            self._memory.move(slot.index, slot.offset, slot.size, offset)
            slot.offset = offset
            offset += slot.size
        if run.last_gap > run.first_gap:
            self._counters.compactions += 1
        return offset


def _runs(starts: list[int], ends: list[int], size: int) -> Iterator[_Run]:
    """Yields, for each gap, the shortest run that ends with it and has `size` bytes free."""
    gaps = [end - start for start, end in zip(starts, ends, strict=True)]
    first = 0
    free = 0
    for last, gap in enumerate(gaps):
        free += gap
        while free - gaps[first] >= size:
            free -= gaps[first]
            first += 1
        if free >= size:
            span = ends[last] - starts[first]
            yield _Run(span - free, free, first, last)
