"""Refuses an upload, a pull or an export once the store, or its tenant, has as many open as it may.

A transfer cannot be taken back for a newcomer, so each tenant's quota keeps room for the others that could ask.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from loradock.errors import ResourceExhausted
from loradock.serving.fairness import TenantLimiter, Tenants


class OpenTransfers:
    """Counts the open transfers of one kind. Use it only from the event loop's thread."""

    def __init__(self, capacity: int, tenants: Tenants, kind: str, flag: str, reason: str) -> None:
        """Takes the words for its refusals: `kind` is a plural, and `flag` sets the capacity or is empty."""
        self._limiter = TenantLimiter(capacity, tenants)
        self._kind = kind
        self._flag = f" ({flag})" if flag else ""
        self._reason = reason

    @property
    def count(self) -> int:
        return self._limiter.total

    def begin(self, tenant: str) -> None:
        """Counts one more transfer, or raises ResourceExhausted."""
        limiter = self._limiter
        if limiter.total >= limiter.capacity:
            raise ResourceExhausted(
                f"The store is busy with {limiter.total} {self._kind}, its limit{self._flag}. Try again.", self._reason
            )
        if not limiter.has_room(tenant):
            raise ResourceExhausted(
                f"This tenant has its quota of the store's {limiter.capacity} {self._kind} at once{self._flag}, which "
                f"is now {limiter.held(tenant)}. Try again when one has ended.",
                self._reason,
            )
        limiter.acquire(tenant)

    def end(self, tenant: str) -> None:
        self._limiter.release(tenant)

    @contextmanager
    def during(self, tenant: str) -> Iterator[None]:
        """Counts one transfer for the length of the block."""
        self.begin(tenant)
        try:
            yield
        finally:
            self.end(tenant)
