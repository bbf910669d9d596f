"""Which adapters get the slots: pins, then waiting requests in their order, then preloads.

Each time it plans a step, the scheduler makes one round: `begin`, a `claim` for each waiting request, and `end`.
An earlier claim always beats a later one, which is what bounds the wait for a slot.
"""

from collections import deque

from gpu_executor.engine.messages import AdapterKey, Counters, Event, Fetch, Offer, Release, SlotView
from gpu_executor.engine.slots import Slot, Slots
from loradock.errors import LoradockError, ResourceExhausted
from loradock.settings import format_bytes

# How many adapters may wait for a slot while holding their place in the host cache. Those still being pulled do not
# count, so that a slow store holds up nobody whose adapter is at hand.
_MAX_HELD = 16


class Residency:
    def __init__(self, slots: Slots, outbox: list[Event], counters: Counters) -> None:
        self.slots, self._outbox, self._counters = slots, outbox, counters
        self._fetching: set[AdapterKey] = set()
        self._offers: dict[AdapterKey, Offer] = {}
        self._pins: dict[AdapterKey, None] = {}
        self._preloads: deque[AdapterKey] = deque()
        self._drops: set[AdapterKey] = set()
        self.closed: set[Slot] = set()  # draining for an overdue claim, so that later claims may not use them
        self._begin_round(0.0)

    def offer(self, offer: Offer) -> None:
        self._fetching.remove(offer.key)
        self._offers[offer.key] = offer

    def fetch_failed(self, key: AdapterKey) -> None:
        self._fetching.remove(key)
        self._give_up(key)

    def set_pins(self, keys: tuple[AdapterKey, ...]) -> None:
        self._pins = dict.fromkeys(list(dict.fromkeys(keys))[: self.slots.count - 1])

    def preload(self, keys: tuple[AdapterKey, ...]) -> None:
        self._preloads = deque(keys)

    def drop(self, key: AdapterKey) -> None:
        self._give_up(key)
        if key in self.slots.resident:
            self._drops.add(key)

    def views(self) -> list[SlotView]:
        slots = self.slots.resident.values()
        return [SlotView(s.index, s.key, s.size, s.loading, s.key in self._pins, s.holders) for s in slots]

    def begin(self, now: float) -> None:
        self._begin_round(now)
        self.slots.finish_loads(now)
        for key in self._pins:
            if key not in self.slots.resident:
                self.claim(key, overdue=True)

    def claim(self, key: AdapterKey, overdue: bool, may_load: bool = True) -> Slot | None:
        """The adapter's slot, which may still be loading. Without one, takes the next step towards getting it."""
        slot = self.slots.resident.get(key)
        if slot is None and may_load and key not in self._asked and self._held < _MAX_HELD:
            offer = self._ask(key)
            slot = self._place(offer, overdue) if offer else None
        if slot is None or slot in self.closed:
            return None
        self._wanted.add(key)
        return slot

    def end(self) -> dict[AdapterKey, LoradockError]:
        """Returns the adapters that can never fit."""
        for slot in [self.slots.resident[key] for key in self._drops]:
            if self._is_idle(slot):
                self._release(slot)
        self._continue_preload()
        for key in self._offers.keys() - (self._asked - self._refused.keys()):
            del self._offers[key]
            self._outbox.append(Release(key))
        for slot in self._was_closed - self.closed:
            slot.closed_at = None
        for key in self._refused:
            self._give_up(key)
        return self._refused

    def _begin_round(self, now: float) -> None:
        self._now = now
        self._was_closed, self.closed = self.closed, set()
        self._wanted: set[AdapterKey] = set()  # resident and claimed
        self._asked: set[AdapterKey] = set()  # claimed and not resident
        self._refused: dict[AdapterKey, LoradockError] = {}
        self._held = 0
        self._starving = False

    def _ask(self, key: AdapterKey) -> Offer | None:
        self._asked.add(key)
        if key not in self._offers and key not in self._fetching:
            self._fetching.add(key)
            self._outbox.append(Fetch(key))
        return self._offers.get(key)

    def _place(self, offer: Offer, overdue: bool) -> Slot | None:
        slots = self.slots.resident.values()
        # While an earlier claim waits for slots to drain, whatever is free or idle may be part of what it needs.
        if not self._starving:
            victims = self.slots.victims(offer.size, (slot for slot in slots if self._is_idle(slot)))
            if victims is not None:
                for victim in victims:
                    self._release(victim)
                self._counters.evictions += len(victims)
                return self._load(offer)
        self._held += 1
        room = self.slots.size - sum(self.slots.resident[key].size for key in self._pins if key in self.slots.resident)
        if offer.size > room:
            self._refused[offer.key] = ResourceExhausted(
                f"The adapter takes {format_bytes(offer.size)} on the device, and the pool has {format_bytes(room)} "
                "that is not pinned. Raise --pool-size, or unpin an adapter.",
                "POOL_TOO_SMALL",
            )
        elif overdue:
            self._close_for(offer)
        return None

    def _close_for(self, offer: Offer) -> None:
        candidates = [s for s in self.slots.resident.values() if s.key not in self._pins and s not in self.closed]
        # The same ones as in the last round, or none would ever drain.
        candidates.sort(key=lambda slot: (slot not in self._was_closed, slot.holders > 0))
        self._starving = True
        for slot in self.slots.victims(offer.size, candidates) or ():
            self.closed.add(slot)
            if slot.closed_at is None:
                slot.closed_at = self._now

    def _continue_preload(self) -> None:
        while self._preloads and not self._starving:
            key = self._preloads[0]
            if len(self.slots.resident) == self.slots.count:
                self._preloads.clear()
                return
            if key not in self.slots.resident:
                if (offer := self._ask(key)) is None:
                    return
                if offer.size > self.slots.free_bytes:
                    self._asked.remove(key)
                else:
                    self._load(offer)
                    self.slots.resident.move_to_end(key, last=False)  # each is colder than the one before
            self._preloads.popleft()

    def _is_idle(self, slot: Slot) -> bool:
        return not (slot.holders or slot.loading or slot.key in self._pins or slot.key in self._wanted)

    def _load(self, offer: Offer) -> Slot:
        del self._offers[offer.key]
        self._asked.remove(offer.key)
        return self.slots.load(offer, self._now)

    def _release(self, slot: Slot) -> None:
        self._drops.discard(slot.key)
        self.slots.release(slot)

    def _give_up(self, key: AdapterKey) -> None:
        self._pins.pop(key, None)
        self._preloads = deque(other for other in self._preloads if other != key)
