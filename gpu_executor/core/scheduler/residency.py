"""Which adapters get the slots: pins, then waiting requests in their order, then preloads.

Each time it plans a step, the scheduler makes one round: `begin`, a `claim` for each adapter that is next in the
queue, and `end`. An earlier claim always beats a later one, which is what bounds the wait for a slot.
"""

from collections import Counter, deque
from collections.abc import Iterator

from gpu_executor.core.scheduler.slots import Slot, Slots
from gpu_executor.protocol import AdapterKey, Counters, Event, Fetch, Offer, Release, SlotView
from loradock.errors import LoradockError, ResourceExhausted
from loradock.settings import format_bytes

# How many adapters may wait for a slot while holding their place in the host cache. Those still being pulled do not
# count, so that a slow store holds up nobody whose adapter is at hand.
_MAX_HELD = 16
_HELD_SHARE = 0.5  # of the host cache; the rest lets other tenants' adapters, and those of displaced streams, come in


class Residency:
    def __init__(self, slots: Slots, outbox: list[Event], counters: Counters, host_cache_bytes: float) -> None:
        self.slots = slots
        self._max_held_bytes = _HELD_SHARE * host_cache_bytes
        self._outbox = outbox
        self._counters = counters
        self.fetching: set[AdapterKey] = set()
        self._offers: dict[AdapterKey, Offer] = {}
        self._pins: dict[AdapterKey, None] = {}
        self._preloads: deque[AdapterKey] = deque()
        self._drops: set[AdapterKey] = set()
        self.closed: set[Slot] = set()  # draining for a claim, so that later claims may not use them
        self._loaded: list[Slot] = []  # those whose copies this round found finished
        self._begin_round(0.0)

    def offer(self, offer: Offer) -> None:
        self.fetching.remove(offer.key)
        self._offers[offer.key] = offer

    def fetch_failed(self, key: AdapterKey) -> None:
        self.fetching.remove(key)
        self._give_up(key)

    def set_pins(self, keys: tuple[AdapterKey, ...]) -> None:
        distinct = list(dict.fromkeys(keys))
        self._pins = dict.fromkeys(distinct[: self.slots.count - 1])

    def preload(self, keys: tuple[AdapterKey, ...]) -> None:
        self._preloads = deque(keys)

    def drop(self, key: AdapterKey) -> None:
        self._give_up(key)
        if key in self.slots.resident:
            self._drops.add(key)

    def views(self) -> list[SlotView]:
        return [
            SlotView(slot.index, slot.key, slot.size, slot.loading, slot.key in self._pins, slot.holders)
            for slot in self.slots.resident.values()
        ]

    def begin(self, now: float) -> None:
        self._begin_round(now)
        self._loaded = self.slots.finish_loads(now)
        for key in self._pins:
            if key not in self.slots.resident:
                self.claim(key, overdue=True)

    @property
    def saturated(self) -> bool:
        """Whether no further claim of this round can bring an adapter nearer to a slot."""
        return self._held >= _MAX_HELD or self._held_bytes >= self._max_held_bytes

    def claim(self, key: AdapterKey, overdue: bool = False) -> bool:
        """Takes the next step towards a slot for the adapter. True if it has one, or one is draining for it."""
        slot = self.slots.resident.get(key)
        if slot is not None:
            if slot in self.closed:
                return False
            self._wanted.add(key)
            return True
        if key in self._asked or self.saturated:
            return False
        offer = self._ask(key)
        if offer is None:
            return False
        # While an earlier claim waits for slots to drain, whatever is free or idle may be part of what it needs.
        if not self._starving and self._load_over_idle(offer):
            return True
        self._hold(offer)
        if self._refuse_if_too_large(offer):
            return False
        return overdue and self._close_for(offer)

    def seize(self, key: AdapterKey) -> bool:
        """A claim that takes slots, with no time to drain, from the tenant that holds the most. That one is left
        with at least as many as the adapter's tenant, so it never takes them back."""
        surplus = self.surplus_over(key.tenant)
        if not surplus or key in self._asked:
            return False
        offer = self._offers.get(key)
        if offer is None:
            self._ask(key)
            return False
        others_wait_for_idle_slots = self._starving or bool(self._was_closed)
        if not others_wait_for_idle_slots and self._load_over_idle(offer):
            return True
        holdings = self._slots_by_tenant()
        richest = max(holdings, key=holdings.__getitem__)
        candidates = [slot for slot in self._by_ease_of_closing() if slot.key.tenant == richest]
        candidates = [slot for slot in candidates if slot not in self.closed]
        candidates.sort(key=lambda slot: (slot.holders, slot.loading))
        victims = self.slots.victims(offer.size, candidates[:surplus])
        if victims is None:
            return False
        if not any(slot.holders or slot.loading for slot in victims):
            self._load_over(victims, offer)
            return True
        self._ask(key)
        self._hold(offer)
        self._close(victims)
        self.seized.update(victims)
        holdings[richest] -= len(victims)
        return True

    def surplus_over(self, tenant: str) -> int:
        """How many slots the tenant that holds the most could give up for one more of this tenant's."""
        holdings = self._slots_by_tenant()
        most = max(holdings.values(), default=0)
        return max(most - (holdings[tenant] + 1), 0)

    def admits(self, slot: Slot, has_turn: bool) -> bool:
        """Whether a request may start on the slot. One whose turn it is came before the claim that closed it."""
        if slot.loading or slot in self.seized:
            return False
        return has_turn or slot not in self.closed

    def opened(self) -> list[AdapterKey]:
        """The adapters whose slots were loading or closed in the last round, and are neither now."""
        slots = [*self._loaded, *self._was_closed]
        return [slot.key for slot in slots if slot not in self.closed and slot.key in self.slots.resident]

    def end(self) -> dict[AdapterKey, LoradockError]:
        """Returns the adapters that can never fit."""
        for slot in [self.slots.resident[key] for key in self._drops]:
            if self._is_idle(slot):
                self._release(slot)
        self._continue_preload()
        for key in list(self._offers):
            if key not in self._asked or key in self._refused:
                del self._offers[key]
                self._outbox.append(Release(key))
        for slot in self._was_closed - self.closed:
            slot.closed_at = None
        for key in self._refused:
            self._give_up(key)
        return self._refused

    def _begin_round(self, now: float) -> None:
        self._now = now
        self._was_closed = self.closed
        self.closed = set()
        self.seized: set[Slot] = set()  # closed, and with no time to drain
        self._wanted: set[AdapterKey] = set()  # resident and claimed
        self._asked: set[AdapterKey] = set()  # claimed and not resident
        self._refused: dict[AdapterKey, LoradockError] = {}
        self._held = 0
        self._held_bytes = 0
        self._starving = False  # a claim waits for slots to drain
        self._nothing_to_close = False  # a claim found too few, and no later one may overtake it
        self._forget_surveys()

    def _forget_surveys(self) -> None:
        """Each of these takes a pass over all slots, so the claims of a round share them."""
        self._idle: list[Slot] | None = None
        self._closable: list[Slot] | None = None
        self._holdings: Counter[str] | None = None
        self._candidates: dict[tuple[str, int, bool], Iterator[Slot]] = {}

    def _idle_slots(self) -> Iterator[Slot]:
        if self._idle is None:
            self._idle = [slot for slot in self.slots.resident.values() if not slot.holders]
        return filter(self._is_idle, self._idle)

    def _by_ease_of_closing(self) -> list[Slot]:
        """The slots that are not pinned. Those of the last round come first, or none would ever drain."""
        if self._closable is None:
            self._closable = [slot for key, slot in self.slots.resident.items() if key not in self._pins]
            self._closable.sort(key=lambda slot: (slot not in self._was_closed, slot.holders > 0))
        return self._closable

    def _slots_by_tenant(self) -> Counter[str]:
        if self._holdings is None:
            slots = self._by_ease_of_closing()
            self._holdings = Counter([slot.key.tenant for slot in slots if slot not in self.seized])
        return self._holdings

    def _ask(self, key: AdapterKey) -> Offer | None:
        self._asked.add(key)
        if key not in self._offers and key not in self.fetching:
            self.fetching.add(key)
            self._outbox.append(Fetch(key))
        return self._offers.get(key)

    def _hold(self, offer: Offer) -> None:
        self._held += 1
        self._held_bytes += offer.size

    def _load_over_idle(self, offer: Offer) -> bool:
        victims = self.slots.victims(offer.size, self._idle_slots())
        if victims is None:
            return False
        self._load_over(victims, offer)
        return True

    def _load_over(self, victims: list[Slot], offer: Offer) -> None:
        for victim in victims:
            self._release(victim)
        self._counters.evictions += len(victims)
        self._load(offer)
        self._wanted.add(offer.key)

    def _unpinned_bytes(self) -> int:
        resident = self.slots.resident
        return self.slots.size - sum([resident[key].size for key in self._pins if key in resident])

    def _refuse_if_too_large(self, offer: Offer) -> bool:
        room = self._unpinned_bytes()
        if offer.size <= room:
            return False
        self._refused[offer.key] = ResourceExhausted(
            f"The adapter takes {format_bytes(offer.size)} on the device, and the pool has {format_bytes(room)} "
            "that is not pinned. Raise --pool-size, or unpin an adapter.",
            "POOL_TOO_SMALL",
        )
        return True

    def _close_for(self, offer: Offer) -> bool:
        self._starving = True
        if self._nothing_to_close:
            return False
        victims = self.slots.victims(offer.size, self._candidates_for(offer))
        if victims is None:
            self._nothing_to_close = True
            return False
        self._close(victims)
        return True

    def _candidates_for(self, offer: Offer) -> Iterator[Slot]:
        """The slots that may still be closed for the offer. Like offers go on where the last one stopped."""
        kind = (offer.key.tenant, offer.size, offer.key in self._pins)
        if kind not in self._candidates:
            spared = self._spared_tenants(offer)
            self._candidates[kind] = (
                slot
                for slot in self._by_ease_of_closing()
                if slot.key.tenant not in spared and slot not in self.closed and not self._is_promised(slot)
            )
        return self._candidates[kind]

    def _spared_tenants(self, offer: Offer) -> set[str]:
        """Those with no more slots than the adapter's tenant has, unless it cannot fit without theirs."""
        holdings = self._slots_by_tenant()
        own = holdings[offer.key.tenant]
        spared = {tenant for tenant, count in holdings.items() if count <= own} - {offer.key.tenant}
        if not spared or offer.key in self._pins:
            return set()
        room = self.slots.free_bytes
        for slot in self._by_ease_of_closing():
            if slot.key.tenant not in spared:
                room += slot.size
            if room >= offer.size:
                return spared
        return set()

    def _close(self, slots: list[Slot]) -> None:
        self._starving = True
        for slot in slots:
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
                offer = self._ask(key)
                if offer is None:
                    return
                if offer.size > self.slots.free_bytes:
                    self._asked.remove(key)
                else:
                    self._load(offer)
                    self.slots.resident.move_to_end(key, last=False)  # each is colder than the one before
            self._preloads.popleft()

    def _is_idle(self, slot: Slot) -> bool:
        return not (slot.holders or slot.loading or slot.key in self._pins or slot.key in self._wanted)

    def _is_promised(self, slot: Slot) -> bool:
        """To an earlier claim that has not started on it yet. Its time to drain must not run before that."""
        return not slot.holders and slot.key in self._wanted

    def _load(self, offer: Offer) -> None:
        del self._offers[offer.key]
        self._asked.discard(offer.key)
        self.slots.load(offer, self._now)
        self._forget_surveys()

    def _release(self, slot: Slot) -> None:
        self._drops.discard(slot.key)
        self.slots.release(slot)
        self._forget_surveys()

    def _give_up(self, key: AdapterKey) -> None:
        self._pins.pop(key, None)
        self._preloads = deque(other for other in self._preloads if other != key)
