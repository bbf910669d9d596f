"""Orders the requests that wait.

Each tenant has a queue of its own, in order of priority and then of arrival. The tenant that was served the fewest
tokens goes first, whatever its priorities.

A tenant's requests for one adapter form a group. A group that lacks only its slot is parked: no round of admissions
looks at it until it is among the next to get a slot. So a round costs what it admits, and not what waits.
"""

import itertools
from bisect import insort
from collections import deque
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, field
from operator import attrgetter

from gpu_executor.core.scheduler.request import Request, Tenant
from gpu_executor.protocol import AdapterKey, Submit

# How many idle tenants are remembered for having been served more than those who still wait. Beyond this, the oldest
# is forgiven. It is a few times the requests that may be open by default.
MAX_DEBTORS = 4096

least_served_first = attrgetter("tenant.num_served_tokens", "tenant.arrival")
_by_order = attrgetter("order")
_by_position = attrgetter("position")


@dataclass(eq=False, slots=True)
class TenantQueue:
    """One tenant's groups. Each stands in the line that its state calls for."""

    tenant: Tenant
    ready: list["Group"] = field(default_factory=list)  # not known to lack a slot
    parked_new: list["Group"] = field(default_factory=list)
    parked_resuming: list["Group"] = field(default_factory=list)  # in the order in which they lost their slots
    slot_turns: list["Group"] = field(default_factory=list)
    resuming_goes_next: bool = True

    @property
    def has_parked(self) -> bool:
        return bool(self.parked_new or self.parked_resuming)

    def parked(self, skipped: Container[AdapterKey | None]) -> Iterator["Group"]:
        """Yields the groups that want a slot turn, the next one first.

        Resuming and new groups alternate. So a stream's pause does not grow with the queue behind it, and streams that
        displace each other keep nobody out.
        """
        lines = [self.parked_resuming, self.parked_new]
        if not self.resuming_goes_next:
            lines.reverse()
        return interleave((group for group in line if group.adapter not in skipped) for line in lines if line)


@dataclass(eq=False, slots=True)
class Group:
    """One tenant's waiting requests for one adapter, in the queue's order. It exists while it has a request."""

    queue: TenantQueue
    adapter: AdapterKey | None
    requests: list[Request] = field(default_factory=list)
    parked: bool = False
    line: list["Group"] | None = None  # the list of `queue` that holds it; None while it is parked with a slot turn
    position: tuple[int, int] = (0, 0)  # its key in that list
    resuming_position: int | None = None
    passed_over_at: float | None = None  # since when only the lack of a slot has kept its first request from running
    slot_missing_until: float = 0.0
    # A slot turn starts when a slot is loaded or closed for the group. It puts the group's claim before all later
    # ones, until those of its requests are admitted that have run before or arrived before this.
    slot_turn_until: int | None = None

    @property
    def first(self) -> Request:
        return self.requests[0]

    @property
    def has_slot_turn(self) -> bool:
        return self.slot_turn_until is not None


class Queue:
    def __init__(self) -> None:
        self.tenants: dict[str, TenantQueue] = {}  # the one whose last slot turn is longest ago comes first
        self.slot_turns: list[Group] = []  # oldest first
        self._groups: dict[AdapterKey | None, dict[Tenant, Group]] = {}
        self._arrivals = itertools.count()
        self._floor = 0  # the tokens served to the least served tenant that wanted more
        self._debtors: dict[str, int] = {}

    def __iter__(self) -> Iterator[Request]:
        for adapter in self._groups:
            yield from self.waiting_for(adapter)

    def waiting_for(self, adapter: AdapterKey | None) -> list[Request]:
        return [request for group in self._groups_of(adapter) for request in group.requests]

    def open(self, submit: Submit, now: float) -> Request:
        """Makes a request, and queues it behind those of its tenant that are at least as urgent."""
        if submit.tenant not in self.tenants:
            served = self._debtors.pop(submit.tenant, self._floor)
            self.tenants[submit.tenant] = TenantQueue(Tenant(submit.tenant, next(self._arrivals), served))
        tenant = self.tenants[submit.tenant].tenant
        tenant.num_requests += 1
        request = Request(submit, tenant, next(self._arrivals), now)
        self.add(request)
        return request

    def close(self, request: Request) -> None:
        """Forgets a request that has ended. The caller has taken it out of the queue."""
        tenant = request.tenant
        tenant.num_requests -= 1
        if tenant.num_requests:
            return
        del self.tenants[tenant.name]
        # Without this, tenants that send one request at a time would always come before one with a queue.
        if tenant.num_served_tokens > self._floor:
            self._debtors[tenant.name] = tenant.num_served_tokens
        if len(self._debtors) > MAX_DEBTORS:
            del self._debtors[next(iter(self._debtors))]

    def add(self, request: Request) -> Group:
        """Puts the request at its place in its tenant's order, which a preempted request has kept."""
        groups = self._groups.setdefault(request.adapter, {})
        group = groups.get(request.tenant)
        if group is None:
            group = Group(self.tenants[request.tenant.name], request.adapter)
            groups[request.tenant] = group
        insort(group.requests, request, key=_by_order)
        if group.first is request:
            self._file(group)
        return group

    def remove(self, request: Request) -> None:
        groups = self._groups[request.adapter]
        group = groups[request.tenant]
        group.requests.remove(request)
        if not group.requests:
            self._end_slot_turn(group)
            del groups[request.tenant]
            if not groups:
                del self._groups[request.adapter]
        self._file(group)

    def admit(self, group: Group) -> None:
        """Takes out the group's first request, which is about to run."""
        group.passed_over_at = None
        group.resuming_position = None
        self.remove(group.first)
        if group.slot_turn_until is None:
            return
        if not group.first.started and group.first.arrival >= group.slot_turn_until:
            self._end_slot_turn(group)

    def contenders(self, prefilling: Container[Tenant]) -> list[TenantQueue]:
        """Returns the queues of the tenants that have tokens to prefill, least served first. Call it once a round.

        A tenant that asked for nothing is brought level with those that did, so that it cannot save up.
        """
        queues = self.tenants.values()
        contenders = [queue for queue in queues if queue.ready or queue.tenant in prefilling]
        if not contenders:
            self._floor = max([self._floor, *[queue.tenant.num_served_tokens for queue in queues]])
            self._debtors.clear()
            return contenders
        for queue in contenders:
            if queue.tenant.num_served_tokens < self._floor:
                queue.tenant.num_served_tokens = self._floor
        contenders.sort(key=least_served_first)
        self._floor = contenders[0].tenant.num_served_tokens
        return contenders

    def park(self, group: Group, now: float) -> None:
        """Sets a group aside until its adapter's slot can be used."""
        group.parked = True
        if group.passed_over_at is None:
            group.passed_over_at = now
        self._file(group)

    def unpark(self, adapter: AdapterKey, now: float) -> None:
        """Makes the adapter's groups ready, because its slot can be used."""
        for group in self._groups_of(adapter):
            if group.parked:
                group.parked = False
                group.slot_missing_until = now
                self._file(group)

    def start_slot_turn(self, group: Group) -> None:
        if group.has_slot_turn:
            return
        queue = group.queue
        rivals = [other.first.arrival for other in (*queue.slot_turns, *queue.parked_new[:2])]
        later = [arrival for arrival in rivals if arrival > group.first.arrival]
        group.slot_turn_until = min(later, default=next(self._arrivals))
        self.slot_turns.append(group)
        queue.slot_turns.append(group)
        queue.resuming_goes_next = not group.first.started
        self.tenants[queue.tenant.name] = self.tenants.pop(queue.tenant.name)
        self._file(group)

    def end_slot_turns(self, adapter: AdapterKey) -> None:
        for group in self._groups_of(adapter):
            if group.has_slot_turn:
                self._end_slot_turn(group)
                self._file(group)

    def _end_slot_turn(self, group: Group) -> None:
        if group.has_slot_turn:
            group.slot_turn_until = None
            self.slot_turns.remove(group)
            group.queue.slot_turns.remove(group)

    def _groups_of(self, adapter: AdapterKey | None) -> Iterable[Group]:
        return self._groups.get(adapter, {}).values()

    def _file(self, group: Group) -> None:
        """Moves the group to the line and position that its state calls for."""
        if group.line is not None:
            group.line.remove(group)
            group.line = None
        if not group.requests or (group.parked and group.has_slot_turn):
            return
        group.position = group.first.order
        if not group.parked:
            group.line = group.queue.ready
        elif not group.first.started:
            group.line = group.queue.parked_new
        else:
            if group.resuming_position is None:
                group.resuming_position = next(self._arrivals)
            group.position = (group.first.priority, group.resuming_position)
            group.line = group.queue.parked_resuming
        insort(group.line, group, key=_by_position)


def interleave(lines: Iterable[Iterator[Group]]) -> Iterator[Group]:
    """Yields the first of each line, then the second of each, and so on. It reads no further than it is asked to."""
    rest: deque[Iterator[Group]] = deque()
    for line in lines:
        if group := next(line, None):
            yield group
            rest.append(line)
    while rest:
        line = rest.popleft()
        if group := next(line, None):
            yield group
            rest.append(line)
