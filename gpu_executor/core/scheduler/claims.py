"""In which order the queue's groups claim slots in a round. An earlier claim beats a later one."""

from collections.abc import Iterator
from itertools import chain, islice

from gpu_executor.core.scheduler.queue import Group, Queue, Tenant, in_rotation
from gpu_executor.core.scheduler.residency import Residency
from gpu_executor.protocol import AdapterKey

# Groups beyond the free rows whose adapters are loaded ahead, so that a row seldom stands empty during a copy.
_LOOKAHEAD = 8


class Claims:
    def __init__(self, queue: Queue, residency: Residency, slot_wait: float) -> None:
        self._queue = queue
        self._residency = residency
        self._resident = residency.slots.resident
        self._slot_wait = slot_wait

    def for_parked(self, free_rows: int, now: float) -> int:
        """Claims for the groups that were passed over, and wakes those whose slots can be used.

        Returns how many rows to keep free for overdue groups whose adapters are being copied.
        """
        max_turns = free_rows + _LOOKAHEAD
        for group in self._queue.slot_turns:
            if group.adapter in self._resident:
                self._residency.claim(_adapter(group))
        if len(self._queue.tenants) > 1:
            self._seize_shares(max_turns)
        for group in self._queue.slot_turns:
            if group.adapter not in self._resident:
                self._residency.claim(_adapter(group), self._is_overdue(group, now))
        self._start_turns(max_turns, now)

        for adapter in self._residency.opened():
            self._queue.wake(adapter, now)
        kept_rows = 0
        for group in self._queue.slot_turns:
            slot = self._resident.get(_adapter(group)) if group.parked else None
            if slot is None:
                continue
            if self._residency.admits(slot, has_turn=True):
                self._queue.wake(slot.key, now)
            elif slot.loading and self._is_overdue(group, now):
                kept_rows += 1
        return kept_rows

    def look_ahead(self, tenants: list[Tenant], free_rows: int, now: float) -> None:
        """Claims for the groups that are next in line for a row."""
        ready = chain.from_iterable(tenant.ready for tenant in tenants)
        for group in islice(ready, free_rows + _LOOKAHEAD):
            if group.adapter is not None:
                self._residency.claim(group.adapter)
                slot = self._resident.get(group.adapter)
                if slot is None or slot.loading:
                    group.slot_missing_until = now

    def _seize_shares(self, max_turns: int) -> None:
        """One group of each tenant may take a slot at once from a tenant that holds more than its share."""
        for tenant in list(self._queue.tenants.values()):
            if not (tenant.slot_turns or tenant.parked_new or tenant.parked_resuming):
                continue
            if self._residency.saturated:
                return
            if not self._residency.surplus_over(tenant.name):
                continue
            groups = chain(tenant.slot_turns, self._next_parked(tenant, max_turns))
            group = next((group for group in groups if group.adapter not in self._resident), None)
            if group is not None and self._residency.seize(_adapter(group)):
                self._queue.start_slot_turn(group)

    def _start_turns(self, max_turns: int, now: float) -> None:
        tenants = [tenant for tenant in self._queue.tenants.values() if tenant.parked_new or tenant.parked_resuming]
        if not tenants:
            return
        granted = []
        for group in in_rotation(self._next_parked(tenant, max_turns) for tenant in tenants):
            if self._residency.saturated:
                break
            if self._residency.claim(_adapter(group), self._is_overdue(group, now)):
                granted.append(group)
        for group in granted:
            self._queue.start_slot_turn(group)

    def _next_parked(self, tenant: Tenant, max_turns: int) -> Iterator[Group]:
        """Those still being pulled are skipped, so that a slow store holds up nobody whose adapter is at hand."""
        groups = self._queue.parked(tenant, skipped=self._residency.fetching)
        return islice(groups, max(max_turns - len(tenant.slot_turns), 0))

    def _is_overdue(self, group: Group, now: float) -> bool:
        if group.passed_over_at is None:
            return False
        return group.first.started or now - group.passed_over_at >= self._slot_wait


def _adapter(group: Group) -> AdapterKey:
    assert group.adapter is not None, "the base model needs no slot"
    return group.adapter
