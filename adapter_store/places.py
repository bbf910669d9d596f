"""Bounds the transfers of one kind that are open at once, and each tenant's part of them."""

from collections import Counter

from loradock.errors import ResourceExhausted
from loradock.serving.shares import FairShares


class Places:
    """For the event loop's thread."""

    def __init__(self, capacity: int, shares: FairShares, what: str, flag: str, reason: str) -> None:
        """`flag` is the one that sets the capacity, or empty."""
        self._capacity = capacity
        self._shares = shares
        self._what = what
        self._flag = f" ({flag})" if flag else ""
        self._reason = reason
        self._held: Counter[str] = Counter()

    @property
    def taken(self) -> int:
        return self._held.total()

    def take(self, tenant: str) -> None:
        if self.taken >= self._capacity:
            raise ResourceExhausted(
                f"The store is busy with {self.taken} {self._what}, its limit{self._flag}. Try again.", self._reason
            )
        if self._held[tenant] >= self._shares.limit(self._capacity, tenant, self._held):
            raise ResourceExhausted(
                f"This tenant has its share of the store's {self._capacity} {self._what} at once{self._flag}, which is "
                f"now {self._held[tenant]}. Try again when one has ended.",
                self._reason,
            )
        self._held[tenant] += 1

    def release(self, tenant: str) -> None:
        self._held -= Counter([tenant])
