"""Which adapter lies where in the pool, and in which order they would be evicted."""

from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass

from gpu_executor.engine.messages import AdapterKey, Counters, Event, Loaded, Offer, Release
from gpu_executor.runtime.step import Copy, SlotMemory


@dataclass(eq=False)
class Slot:
    index: int
    key: AdapterKey
    offset: int
    size: int
    extras: bool
    experts: bool
    loading: bool = True
    holders: int = 0  # requests, each until its last step is collected
    closed_at: float | None = None  # since when it has been draining for another adapter


class Slots:
    def __init__(self, count: int, memory: SlotMemory, lru: bool, outbox: list[Event], counters: Counters) -> None:
        self.count, self.size = count, memory.size
        self.resident: OrderedDict[AdapterKey, Slot] = OrderedDict()  # next to be evicted first
        self.free_bytes = memory.size
        self._memory, self._lru, self._outbox, self._counters = memory, lru, outbox, counters
        self._free_indices = list(reversed(range(count)))
        self._copies: list[tuple[Slot, Copy, float]] = []

    @property
    def copying(self) -> bool:
        return bool(self._copies)

    def touch(self, key: AdapterKey) -> None:
        if self._lru:
            self.resident.move_to_end(key)

    def victims(self, size: int, candidates: Iterable[Slot]) -> list[Slot] | None:
        """The first candidates whose going would leave a slot and `size` bytes free; None if all are not enough."""
        chosen: list[Slot] = []
        missing, rest = size - self.free_bytes, iter(candidates)
        while missing > 0 or not (chosen or self._free_indices):
            if (slot := next(rest, None)) is None:
                return None
            chosen.append(slot)
            missing -= slot.size
        return chosen

    def load(self, offer: Offer, now: float) -> Slot:
        """There must be a free slot and enough free bytes, wherever they lie."""
        offset = self._find_gap(offer.size)
        slot = Slot(self._free_indices.pop(), offer.key, offset, offer.size, offer.extras, offer.experts)
        self.resident[slot.key] = slot
        self.free_bytes -= slot.size
        self._copies.append((slot, self._memory.load(slot.index, slot.offset, slot.size, offer.offset), now))
        self._counters.slot_loads += 1
        return slot

    def finish_loads(self, now: float) -> None:
        while self._copies and self._copies[0][1].query():
            slot, _, began = self._copies.pop(0)
            slot.loading = False
            self._outbox += (Loaded(slot.key, now - began), Release(slot.key))

    def release(self, slot: Slot) -> None:
        self._memory.clear(slot.index, slot.offset, slot.size)
        del self.resident[slot.key]
        self._free_indices.append(slot.index)
        self.free_bytes += slot.size

    def _find_gap(self, size: int) -> int:
        """The smallest gap that fits. If there is none, slides the run of adapters that is cheapest to move."""
        slots = sorted(self.resident.values(), key=lambda slot: slot.offset)
        starts = [0] + [slot.offset + slot.size for slot in slots]
        ends = [slot.offset for slot in slots] + [self.size]
        gaps = [end - start for start, end in zip(starts, ends, strict=True)]
        runs = []  # bytes to move, bytes won, first gap, last gap
        first = free = 0
        for last, gap in enumerate(gaps):
            free += gap
            while free - gaps[first] >= size:
                free -= gaps[first]
                first += 1
            if free >= size:
                runs.append((ends[last] - starts[first] - free, free, first, last))
        _, _, first, last = min(runs)
        offset = starts[first]
        for slot in slots[first:last]:
            self._memory.move(slot.index, slot.offset, slot.size, offset)
            slot.offset = offset
            offset += slot.size
        self._counters.compactions += last > first
        return offset
