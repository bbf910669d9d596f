"""How much one tenant may hold of something that cannot be taken back from it, such as a thread or room on a disk."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class FairShares:
    """`tenants` gives those that have a key to ask for it. A tenant that is the only one may hold everything."""

    tenants: Callable[[], Collection[str]] = frozenset
    most: int | None = None  # what `limit` allows one tenant even when it is alone

    def __call__(self) -> Collection[str]:
        return self.tenants()

    def equal(self, capacity: int, tenant: str) -> int:
        """For what is held for good. It is at least one."""
        tenants = self.tenants()
        count = len(tenants) + (tenant not in tenants)
        return max(capacity // count, 1)

    def limit(self, capacity: int, tenant: str, held: Mapping[str, int]) -> int:
        """For what is held for a while: an equal share, or half of what the others leave if that is more.

        So a thousand idle tenants do not shrink a busy one's share to nothing, and it still leaves room for them.
        """
        held_by_others = sum(held.values()) - held.get(tenant, 0)
        share = max(self.equal(capacity, tenant), (capacity - held_by_others) // 2)
        return share if self.most is None else min(share, self.most)


UNSHARED = FairShares()
