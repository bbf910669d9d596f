"""Provides a cache that tenants share, in which none can push out another that holds less."""

from collections import OrderedDict
from typing import Generic, TypeVar

Value = TypeVar("Value")


class TenantCache(Generic[Value]):
    """Keeps within its capacity by evicting the least recently used entry of the tenant that holds the most."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._entries: dict[str, OrderedDict[str, tuple[Value, int]]] = {}
        self._held: dict[str, int] = {}

    def get(self, tenant: str, key: str) -> Value | None:
        entries = self._entries.get(tenant)
        if entries is None or key not in entries:
            return None
        entries.move_to_end(key)
        return entries[key][0]

    def put(self, tenant: str, key: str, value: Value, size: int) -> None:
        """Adds the entry. It goes again at once if there is no room and it is larger than any other tenant's total."""
        if key in self._entries.get(tenant, ()):
            self._remove(tenant, key)
        self._entries.setdefault(tenant, OrderedDict())[key] = (value, size)
        self._held[tenant] = self._held.get(tenant, 0) + size
        while sum(self._held.values()) > self._capacity:
            largest = max(self._held, key=self._held.__getitem__)
            self._remove(largest, next(iter(self._entries[largest])))

    def _remove(self, tenant: str, key: str) -> None:
        self._held[tenant] -= self._entries[tenant].pop(key)[1]
        if not self._entries[tenant]:
            del self._entries[tenant], self._held[tenant]
