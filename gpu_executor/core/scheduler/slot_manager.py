"""Decides which adapters get the slots: pins first, then waiting requests in the queue's order, then preloads.

The engine asks the front for adapters, and the front never pushes them, because only the scheduler knows which will be
needed next. Prefetching, pins and preloading are therefore all the same thing: a claim on a slot.

The scheduler calls `run_round` once for each round of admissions. In a round, an earlier claim always beats a later
one, which is what bounds the wait for a slot. A claim takes a free or idle slot. If it is overdue, it closes a busy
slot to new requests, and takes that one once its requests have drained.
"""

from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice

from gpu_executor.core.scheduler.queue import Group, Queue, TenantQueue, interleave
from gpu_executor.core.scheduler.request import Request
from gpu_executor.core.scheduler.slot_pool import Slot, SlotPool
from gpu_executor.protocol import AdapterKey, Counters, Event, Fetch, Offer, Release, SlotView
from gpu_executor.settings import EngineSettings
from loradock.errors import LoradockError, ResourceExhausted
from loradock.settings import format_bytes

# How many groups beyond the free rows have their adapters loaded ahead, so that a row seldom waits for a copy.
LOOKAHEAD = 8
# How many adapters may wait for a slot while they hold their place in the host cache. Those that are still being
# pulled do not count, so that a slow store holds up nobody whose adapter is at hand.
_MAX_HELD = 16
_HELD_FRACTION = 0.5  # of the host cache; the rest lets in other tenants' adapters, and those of displaced streams


class SlotManager:
    def __init__(
        self,
        settings: EngineSettings,
        pool: SlotPool,
        queue: Queue,
        outbox: list[Event],
        counters: Counters,
        host_cache_bytes: float,
    ) -> None:
        self.pool = pool
        self._queue = queue
        self._slot_wait = settings.slot_wait
        self._slot_drain = settings.slot_drain
        self._max_held_bytes = _HELD_FRACTION * host_cache_bytes
        self._outbox = outbox
        self._counters = counters
        self._fetching: set[AdapterKey] = set()
        self._offers: dict[AdapterKey, Offer] = {}
        self._pins: dict[AdapterKey, None] = {}
        self._preloads: deque[AdapterKey] = deque()
        self._drops: set[AdapterKey] = set()
        self._closed: set[Slot] = set()  # draining for a claim, so that later claims may not use them
        self._begin_round(0.0)

    # The front's commands

    def offer(self, offer: Offer) -> None:
        self._fetching.remove(offer.key)
        self._offers[offer.key] = offer

    def fetch_failed(self, key: AdapterKey) -> None:
        self._fetching.remove(key)
        self._give_up(key)

    def set_pins(self, keys: tuple[AdapterKey, ...]) -> None:
        distinct = list(dict.fromkeys(keys))
        self._pins = dict.fromkeys(distinct[: self.pool.count - 1])

    def preload(self, keys: tuple[AdapterKey, ...]) -> None:
        self._preloads = deque(keys)

    def drop(self, key: AdapterKey) -> None:
        self._give_up(key)
        if key in self.pool.resident:
            self._drops.add(key)

    def views(self) -> list[SlotView]:
        return [
            SlotView(slot.index, slot.key, slot.size, slot.loading, slot.key in self._pins, slot.holders)
            for slot in self.pool.resident.values()
        ]

    # The scheduler's calls

    @property
    def is_copying(self) -> bool:
        return self.pool.is_copying

    def count_request(self, key: AdapterKey) -> None:
        """Counts a new request as a hit or a miss."""
        if key in self.pool.resident:
            self._counters.slot_hits += 1
            self.pool.touch(key)
        else:
            self._counters.slot_misses += 1

    def run_round(
        self, now: float, free_rows: int, admit: Callable[[int], Iterable[Group]]
    ) -> dict[AdapterKey, LoradockError]:
        """Makes all claims in their order, and returns the adapters that can never fit.

        `admit` runs in the middle, and claims through `slot_for`. It is given the number of rows to leave free for
        overdue requests whose adapters are being copied. It returns the groups that are next in line for a row.
        """
        self._begin_round(now)
        loaded = self.pool.finish_loads(now)
        for key in self._pins:
            if key not in self.pool.resident:
                self._claim(key, overdue=True)
        self._claim_for_parked(free_rows + LOOKAHEAD)
        for group in admit(self._unpark(loaded)):
            if group.adapter is not None:
                self._claim(group.adapter)
                slot = self.pool.resident.get(group.adapter)
                if slot is None or slot.loading:
                    group.slot_missing_until = now
        return self._end_round()

    def slot_for(self, group: Group) -> Slot | None:
        """Claims a slot for the group's adapter, and returns it if a request may start on it now."""
        key = _adapter(group)
        self._claim(key)
        slot = self.pool.resident.get(key)
        return slot if slot is not None and self._admits(slot, group.has_slot_turn) else None

    def hold(self, slot: Slot) -> None:
        """Keeps the slot from eviction for one more request."""
        slot.holders += 1
        self.pool.touch(slot.key)

    def let_go(self, slot: Slot) -> bool:
        """Ends one request's hold, and returns whether the slot is closed to new requests."""
        slot.holders -= 1
        self.pool.touch(slot.key)
        return slot in self._closed

    def displaced(self, running: Sequence[Request], now: float) -> Iterator[Request]:
        """Yields the requests to preempt, because their slots were seized or have had their time to drain.

        In the second case each gets at least one token first, or two long prompts could displace each other for ever.
        """
        for slot in self._closed:
            is_seized = slot in self._seized
            if is_seized or (slot.closed_at is not None and now - slot.closed_at >= self._slot_drain):
                self._queue.end_slot_turns(slot.key)
                yield from [one for one in running if one.slot is slot and (is_seized or one.is_decoding)]

    # The order of claims

    def _claim_for_parked(self, max_turns: int) -> None:
        """Claims for the groups that were passed over: first those that have a slot turn, and then the next ones."""
        queue = self._queue
        resident = self.pool.resident
        for group in queue.slot_turns:
            if group.adapter in resident:
                self._claim(_adapter(group))
        if len(queue.tenants) > 1:
            self._seize_quotas(max_turns)
        for group in queue.slot_turns:
            if group.adapter not in resident:
                self._claim(_adapter(group), self._is_overdue(group))

        waiting = [one for one in queue.tenants.values() if one.has_parked]
        if not waiting:
            return
        granted = []
        for group in interleave(self._next_parked(one, max_turns) for one in waiting):
            if self._is_saturated:
                break
            if self._claim(_adapter(group), self._is_overdue(group)):
                granted.append(group)
        for group in granted:
            queue.start_slot_turn(group)

    def _seize_quotas(self, max_turns: int) -> None:
        """Lets one group of each tenant take a slot at once from a tenant that holds more than its quota."""
        for queue in list(self._queue.tenants.values()):
            if not (queue.slot_turns or queue.has_parked):
                continue
            if self._is_saturated:
                return
            if not self._surplus_over(queue.tenant.name):
                continue
            groups = chain(queue.slot_turns, self._next_parked(queue, max_turns))
            group = next((group for group in groups if group.adapter not in self.pool.resident), None)
            if group is not None and self._seize(_adapter(group)):
                self._queue.start_slot_turn(group)

    def _next_parked(self, queue: TenantQueue, max_turns: int) -> Iterator[Group]:
        """Skips the groups whose adapters are still being pulled, so that a slow store holds up nobody else."""
        return islice(queue.parked(skipped=self._fetching), max(max_turns - len(queue.slot_turns), 0))

    def _unpark(self, loaded: list[Slot]) -> int:
        """Makes ready the groups whose slots can be used. Returns how many overdue groups wait only for a copy."""
        resident = self.pool.resident
        for slot in (*loaded, *self._was_closed):
            if slot not in self._closed and slot.key in resident:
                self._queue.unpark(slot.key, self._now)
        waiting_for_copy = 0
        for group in self._queue.slot_turns:
            own = resident.get(_adapter(group)) if group.parked else None
            if own is None:
                continue
            if self._admits(own, has_turn=True):
                self._queue.unpark(own.key, self._now)
            elif own.loading and self._is_overdue(group):
                waiting_for_copy += 1
        return waiting_for_copy

    def _is_overdue(self, group: Group) -> bool:
        if group.passed_over_at is None:
            return False
        return group.first.started or self._now - group.passed_over_at >= self._slot_wait

    def _admits(self, slot: Slot, has_turn: bool) -> bool:
        """Returns whether a request may start on the slot. One with a turn came before the claim that closed it."""
        if slot.loading or slot in self._seized:
            return False
        return has_turn or slot not in self._closed

    def _begin_round(self, now: float) -> None:
        self._now = now
        self._was_closed = self._closed
        self._closed = set()
        self._seized: set[Slot] = set()  # closed, and with no time to drain
        self._wanted: set[AdapterKey] = set()  # resident and claimed
        self._asked: set[AdapterKey] = set()  # claimed and not resident
        self._refused: dict[AdapterKey, LoradockError] = {}
        self._held = 0
        self._held_bytes = 0
        self._starving = False  # a claim waits for slots to drain
        self._nothing_to_close = False  # a claim found too few, and no later one may overtake it
        self._forget_surveys()

    def _end_round(self) -> dict[AdapterKey, LoradockError]:
        """Drops and preloads adapters, hands back offers that nobody wants, and returns those that can never fit."""
        for slot in [self.pool.resident[key] for key in self._drops]:
            if self._is_idle(slot):
                self._release(slot)
        self._continue_preload()
        for key in list(self._offers):
            if key not in self._asked or key in self._refused:
                del self._offers[key]
                self._outbox.append(Release(key))
        for slot in self._was_closed - self._closed:
            slot.closed_at = None
        for key in self._refused:
            self._give_up(key)
        return self._refused

    # What one claim does

    @property
    def _is_saturated(self) -> bool:
        """Returns whether no further claim of this round can bring an adapter nearer to a slot."""
        return self._held >= _MAX_HELD or self._held_bytes >= self._max_held_bytes

    def _claim(self, key: AdapterKey, overdue: bool = False) -> bool:
        """Takes the next step towards a slot for the adapter. Returns whether it has one, or one drains for it."""
        slot = self.pool.resident.get(key)
        if slot is not None:
            if slot in self._closed:
                return False
            self._wanted.add(key)
            return True
        if key in self._asked or self._is_saturated:
            return False
        offer = self._ask(key)
        if offer is None:
            return False
        # While an earlier claim waits for slots to drain, whatever is free or idle may be part of what it needs.
        if not self._starving and self._load_over_idle(offer):
            return True
        self._count_as_held(offer)
        if self._refuse_if_too_large(offer):
            return False
        return overdue and self._close_for(offer)

    def _seize(self, key: AdapterKey) -> bool:
        """Takes slots, with no time to drain, from the tenant that holds the most.

        That tenant is left with at least as many as the adapter's tenant, so it never takes them back.
        """
        surplus = self._surplus_over(key.tenant)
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
        candidates = [slot for slot in candidates if slot not in self._closed]
        candidates.sort(key=lambda slot: (slot.holders, slot.loading))
        victims = self.pool.victims(offer.size, candidates[:surplus])
        if victims is None:
            return False
        if not any(slot.holders or slot.loading for slot in victims):
            self._load_over(victims, offer)
            return True
        self._ask(key)
        self._count_as_held(offer)
        self._close(victims)
        self._seized.update(victims)
        holdings[richest] -= len(victims)
        return True

    def _surplus_over(self, tenant: str) -> int:
        """Returns how many slots the tenant that holds the most could give up for one more of this tenant's."""
        holdings = self._slots_by_tenant()
        most = max(holdings.values(), default=0)
        return max(most - (holdings[tenant] + 1), 0)

    def _forget_surveys(self) -> None:
        """Drops the lists that the claims of a round share, each of which takes a pass over all slots."""
        self._idle: list[Slot] | None = None
        self._closable: list[Slot] | None = None
        self._holdings: Counter[str] | None = None
        self._candidates: dict[tuple[str, int, bool], Iterator[Slot]] = {}

    def _idle_slots(self) -> Iterator[Slot]:
        if self._idle is None:
            self._idle = [slot for slot in self.pool.resident.values() if not slot.holders]
        return filter(self._is_idle, self._idle)

    def _by_ease_of_closing(self) -> list[Slot]:
        """Returns the slots that are not pinned. Those closed in the last round come first, or none would drain."""
        if self._closable is None:
            self._closable = [slot for key, slot in self.pool.resident.items() if key not in self._pins]
            self._closable.sort(key=lambda slot: (slot not in self._was_closed, slot.holders > 0))
        return self._closable

    def _slots_by_tenant(self) -> Counter[str]:
        if self._holdings is None:
            slots = self._by_ease_of_closing()
            self._holdings = Counter([slot.key.tenant for slot in slots if slot not in self._seized])
        return self._holdings

    def _ask(self, key: AdapterKey) -> Offer | None:
        self._asked.add(key)
        if key not in self._offers and key not in self._fetching:
            self._fetching.add(key)
            self._outbox.append(Fetch(key))
        return self._offers.get(key)

    def _count_as_held(self, offer: Offer) -> None:
        self._held += 1
        self._held_bytes += offer.size

    def _load_over_idle(self, offer: Offer) -> bool:
        victims = self.pool.victims(offer.size, self._idle_slots())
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
        resident = self.pool.resident
        return self.pool.size - sum([resident[key].size for key in self._pins if key in resident])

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
        victims = self.pool.victims(offer.size, self._candidates_for(offer))
        if victims is None:
            self._nothing_to_close = True
            return False
        self._close(victims)
        return True

    def _candidates_for(self, offer: Offer) -> Iterator[Slot]:
        """Returns the slots that may still be closed for the offer. Alike offers go on where the last stopped."""
        kind = (offer.key.tenant, offer.size, offer.key in self._pins)
        if kind not in self._candidates:
            spared = self._spared_tenants(offer)
            self._candidates[kind] = (
                slot
                for slot in self._by_ease_of_closing()
                if slot.key.tenant not in spared and slot not in self._closed and not self._is_promised(slot)
            )
        return self._candidates[kind]

    def _spared_tenants(self, offer: Offer) -> set[str]:
        """Returns the tenants with no more slots than the adapter's tenant, unless it cannot fit without theirs."""
        holdings = self._slots_by_tenant()
        own = holdings[offer.key.tenant]
        spared = {tenant for tenant, count in holdings.items() if count <= own} - {offer.key.tenant}
        if not spared or offer.key in self._pins:
            return set()
        room = self.pool.free_bytes
        for slot in self._by_ease_of_closing():
            if slot.key.tenant not in spared:
                room += slot.size
            if room >= offer.size:
                return spared
        return set()

    def _close(self, slots: list[Slot]) -> None:
        self._starving = True
        for slot in slots:
            self._closed.add(slot)
            if slot.closed_at is None:
                slot.closed_at = self._now

    def _continue_preload(self) -> None:
        while self._preloads and not self._starving:
            key = self._preloads[0]
            if len(self.pool.resident) == self.pool.count:
                self._preloads.clear()
                return
            if key not in self.pool.resident:
                offer = self._ask(key)
                if offer is None:
                    return
                if offer.size > self.pool.free_bytes:
                    self._asked.remove(key)
                else:
                    self._load(offer)
                    self.pool.resident.move_to_end(key, last=False)  # each is colder than the one before
            self._preloads.popleft()

    def _is_idle(self, slot: Slot) -> bool:
        return not (slot.holders or slot.loading or slot.key in self._pins or slot.key in self._wanted)

    def _is_promised(self, slot: Slot) -> bool:
        """Returns whether an earlier claim has yet to start on the slot. Its time to drain must not run before."""
        return not slot.holders and slot.key in self._wanted

    def _load(self, offer: Offer) -> None:
        del self._offers[offer.key]
        self._asked.discard(offer.key)
        self.pool.load(offer, self._now)
        self._forget_surveys()

    def _release(self, slot: Slot) -> None:
        self._drops.discard(slot.key)
        self.pool.release(slot)
        self._forget_surveys()

    def _give_up(self, key: AdapterKey) -> None:
        self._pins.pop(key, None)
        self._preloads = deque(other for other in self._preloads if other != key)


def _adapter(group: Group) -> AdapterKey:
    assert group.adapter is not None, "the base model needs no slot"
    return group.adapter
