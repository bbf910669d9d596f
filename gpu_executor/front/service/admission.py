"""Bounds the requests that are open, so that overload is a quick refusal rather than an endless queue."""

from collections.abc import Iterator
from contextlib import contextmanager

from loradock.errors import InvalidArgument, ResourceExhausted
from loradock.serving.fairness import TenantLimiter

# The most that is ever open, as a multiple of the capacity. A request that was accepted is never dropped, so the
# room for tenants that find the queue filled by others has to lie beyond it.
_OVERFLOW_FACTOR = 2


class Admission:
    """Counts the open samples, since each takes a row of the batch, and refuses a request that would be too many.

    One tenant may fill the whole capacity. Another is then still let in, up to an equal quota, and the first is
    refused until the total is back within the capacity.
    """

    def __init__(self, capacity: int, tenant_capacity: int | None) -> None:
        self._capacity = capacity
        self._tenant_capacity = min(capacity, tenant_capacity or capacity)
        # The quotas count only the tenants with open requests. A newcomer's room is the overflow.
        self._open: TenantLimiter = TenantLimiter(capacity, lambda: self._open.holders())

    @property
    def open(self) -> int:
        return self._open.total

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
        if self._open.held(tenant) + samples > self._tenant_capacity:
            raise ResourceExhausted(
                f"A tenant may have {self._tenant_capacity} requests open at once (--max-tenant-requests). Try again "
                "when one has ended.",
                "TENANT_LIMIT",
            )
        with self._open.hold(tenant, samples):
            yield

    def _limit_for(self, tenant: str, samples: int) -> int:
        """Returns how many samples of all tenants may be open after this request."""
        held = self._open.held(tenant)
        if not held or held + samples <= self._open.equal_quota(tenant):
            return _OVERFLOW_FACTOR * self._capacity
        return self._capacity
