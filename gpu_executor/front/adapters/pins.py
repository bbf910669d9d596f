"""Works out how much of the adapter pool pins may take, and which pins an executor holds within that."""

from collections.abc import Collection, Sequence

from gpu_executor.front.adapters.record import Record
from gpu_executor.protocol import AdapterKey
from loradock.serving.fairness import TenantLimiter, Tenants

PIN_FRACTION = 0.75  # of the adapter pool


def pinned_bytes(pool_bytes: int, tenants: Tenants) -> TenantLimiter:
    """Returns an empty count of the bytes that pins take."""
    return TenantLimiter(int(pool_bytes * PIN_FRACTION), tenants)


def pin_quota(pinned: TenantLimiter, tenant: str) -> int:
    """Returns the bytes that a tenant's pins may take. Its first may be larger, or with many tenants none fits."""
    return pinned.equal_quota(tenant) if pinned.held(tenant) else pinned.quota(tenant)


def choose_pins(
    pins: Sequence[Record], held: Collection[AdapterKey], max_slots: int, pool_bytes: int, tenants: Tenants
) -> tuple[AdapterKey, ...]:
    """Returns those of `pins` (oldest first) that leave a slot and a quarter of the pool free, and keep the quotas.

    The ones that are `held` already stay, so a name that has grown loses its own pin and nobody else's.
    """
    chosen = {pin.key for pin in pins if pin.key in held}
    pinned = pinned_bytes(pool_bytes, tenants)
    for pin in pins:
        if pin.key in chosen:
            pinned.acquire(pin.key.tenant, pin.size)
    for pin in pins:
        if pin.key in chosen:
            continue
        if pin.measuring and not pin.info:
            break  # or the quicker pull would win, and not the older pin
        tenant = pin.key.tenant
        room = min(pinned.capacity - pinned.total, pin_quota(pinned, tenant) - pinned.held(tenant))
        if pin.info and pin.size <= room and len(chosen) < max_slots - 1:
            chosen.add(pin.key)
            pinned.acquire(tenant, pin.size)
    return tuple(pin.key for pin in pins if pin.key in chosen)
