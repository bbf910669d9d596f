"""Bounds the requests that are open, so that overload is a quick refusal rather than an endless queue."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from loradock.errors import InvalidArgument, ResourceExhausted

# The most that is ever open, as a multiple of the capacity. A request that was accepted is never dropped, so the
# room for tenants that find the queue filled by others has to lie beyond it.
_OVERFLOW_FACTOR = 2


class Admission:
    """Counts samples, since each takes a place in the batch.

    One tenant may fill the whole capacity. Another is then still let in, up to an equal share of it, and the first is
    refused until the total is back within the capacity.
    """

    def __init__(self, capacity: int, tenant_capacity: int | None) -> None:
        self.open = 0
        self._capacity = capacity
        self._tenant_capacity = min(capacity, tenant_capacity or capacity)
        self._by_tenant: Counter[str] = Counter()

    @contextmanager
    def admit(self, tenant: str, samples: int) -> Iterator[None]:
        if samples > self._tenant_capacity:  # trying again would never help
            raise InvalidArgument(
                f"n must be from 1 to {self._tenant_capacity} on this executor, not {samples}.", "OUT_OF_RANGE"
            )
        if self.open + samples > self._limit_for(tenant, samples):
            raise ResourceExhausted(
                f"The queue is full: this executor takes {self._capacity} requests at once (--max-batch plus "
                "--max-queue). Try again later.",
                "QUEUE_FULL",
            )
        if self._by_tenant[tenant] + samples > self._tenant_capacity:
            raise ResourceExhausted(
                f"A tenant may have {self._tenant_capacity} requests open at once (--max-tenant-requests). Try again "
                "when one has ended.",
                "TENANT_LIMIT",
            )
        self.open += samples
        self._by_tenant[tenant] += samples
        try:
            yield
        finally:
            self.open -= samples
            self._by_tenant[tenant] -= samples
            if not self._by_tenant[tenant]:
                del self._by_tenant[tenant]

    def _limit_for(self, tenant: str, samples: int) -> int:
        """How many samples of all tenants may be open after this request."""
        is_new = tenant not in self._by_tenant
        if is_new or self._by_tenant[tenant] + samples <= self._capacity // len(self._by_tenant):
            return _OVERFLOW_FACTOR * self._capacity
        return self._capacity
