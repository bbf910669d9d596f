"""Keeps one tenant from crowding out the others.

`RoundRobin` decides whose work goes next, and `TenantLimiter` decides how much a tenant may hold at once. Neither
locks, waits or raises an error: the owner does that, in the way that suits what is being handed out.
"""

from collections import Counter, OrderedDict
from collections.abc import Callable, Collection, Hashable, Iterator
from contextlib import contextmanager
from typing import Generic, TypeVar

Item = TypeVar("Item", bound=Hashable)

# Returns the tenants that could ask for something. It is a function because keys are added while a server runs.
Tenants = Callable[[], Collection[str]]
NO_TENANTS: Tenants = frozenset  # nobody else is expected, so whoever asks may have everything
_OVERFLOW_FACTOR = 2


class RoundRobin(Generic[Item]):
    """Queues items so that tenants take turns: one tenant's thousand items do not delay another's one.

    Each tenant's own items keep their order.
    """

    def __init__(self) -> None:
        self._queues: OrderedDict[str, OrderedDict[Item, None]] = OrderedDict()  # the next tenant comes first
        self._owners: dict[Item, str] = {}

    def __len__(self) -> int:
        return len(self._owners)

    def __contains__(self, item: Item) -> bool:
        return item in self._owners

    def add(self, tenant: str, item: Item, *, urgent: bool = False) -> None:
        """Queues the item after its tenant's others, or before them if it is urgent. A queued item keeps its place."""
        if item in self._owners:
            return
        self._owners[item] = tenant
        queue = self._queues.setdefault(tenant, OrderedDict())
        queue[item] = None
        if urgent:
            queue.move_to_end(item, last=False)

    def peek(self, may_go: Callable[[str], bool] = lambda tenant: True) -> Item | None:
        """Returns the item whose turn it is. A tenant that may not go is passed over, and keeps its place."""
        return next((next(iter(queue)) for tenant, queue in self._queues.items() if may_go(tenant)), None)

    def pop(self, may_go: Callable[[str], bool] = lambda tenant: True) -> Item | None:
        """Takes the item that `peek` would return."""
        item = self.peek(may_go)
        if item is not None:
            self.take(item)
        return item

    def take(self, item: Item) -> None:
        """Removes the item, if it is queued, and sends its tenant to the back: it has had its turn."""
        if item in self._owners:
            self._queues.move_to_end(self._owners[item])
            self.discard(item)

    def discard(self, item: Item) -> None:
        """Removes the item, if it is queued. Its tenant keeps its place."""
        if item not in self._owners:
            return
        tenant = self._owners.pop(item)
        del self._queues[tenant][item]
        if not self._queues[tenant]:
            del self._queues[tenant]


class TenantLimiter:
    """Counts what each tenant holds of a capacity, such as threads or bytes on a disk, and works out its quota.

    A thread, an upload or a pin cannot be taken back for a newcomer. So the quotas keep room for all `tenants`, also
    for those that hold nothing now. A tenant that is the only one may hold everything, up to `max_per_tenant`.
    """

    def __init__(self, capacity: int, tenants: Tenants = NO_TENANTS, max_per_tenant: int | None = None) -> None:
        self.capacity = capacity
        self.total = 0  # held by all tenants
        self._tenants = tenants
        self._max_per_tenant = max_per_tenant
        self._held: Counter[str] = Counter()

    def held(self, tenant: str) -> int:
        return self._held[tenant]

    def holders(self) -> Collection[str]:
        """Returns the tenants that hold something."""
        return self._held.keys()

    def equal_quota(self, tenant: str, capacity: int | None = None) -> int:
        """Returns an equal part of the capacity, and at least 1. This is the quota for what is never given back."""
        tenants = self._tenants()
        count = len(tenants) + (tenant not in tenants)
        return max((self.capacity if capacity is None else capacity) // count, 1)

    def quota(self, tenant: str, capacity: int | None = None) -> int:
        """Returns what the tenant may hold now: an equal part, or half of what the others leave if that is more.

        So a thousand idle tenants do not shrink a busy one's quota to nothing, and it still leaves room for them.
        Pass `capacity` if less than the usual is there at the moment, as on a disk that something else has filled.
        """
        capacity = self.capacity if capacity is None else capacity
        held_by_others = self.total - self._held[tenant]
        quota = max(self.equal_quota(tenant, capacity), (capacity - held_by_others) // 2)
        return quota if self._max_per_tenant is None else min(quota, self._max_per_tenant)

    def has_room(self, tenant: str, amount: int = 1) -> bool:
        """Returns whether `amount` more would stay within both the capacity and the tenant's quota."""
        return self.total + amount <= self.capacity and self._held[tenant] + amount <= self.quota(tenant)

    def has_room_or_overflow(self, tenant: str, amount: int = 1) -> bool:
        """Returns whether `amount` more may be held, under a rule that keeps no room free for idle tenants.

        It suits open requests, where the capacity is a soft limit. One tenant may fill it. Another is then still let
        in, up to an equal part among those that hold something, and the total may reach twice the capacity.
        """
        if self.total + amount <= self.capacity:
            return True
        held = self._held[tenant]
        is_modest = not held or held + amount <= self.capacity // len(self._held)
        return is_modest and self.total + amount <= _OVERFLOW_FACTOR * self.capacity

    def acquire(self, tenant: str, amount: int = 1) -> None:
        """Counts `amount` as held. The caller has checked that there is room."""
        self.total += amount
        self._held[tenant] += amount
        if not self._held[tenant]:
            del self._held[tenant]

    def release(self, tenant: str, amount: int = 1) -> None:
        self.acquire(tenant, -amount)

    @contextmanager
    def hold(self, tenant: str, amount: int = 1) -> Iterator[None]:
        """Acquires `amount` for the length of the block."""
        self.acquire(tenant, amount)
        try:
            yield
        finally:
            self.release(tenant, amount)
