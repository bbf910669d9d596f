"""Bounds the requests that are open, so that overload is a quick refusal rather than an endless queue."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from loradock.errors import InvalidArgument, ResourceExhausted


class Admission:
    """Counts samples, since each takes a place in the batch."""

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
        if self.open + samples > self._capacity:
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
