"""The limits on pins, and which pins an executor holds under them."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from gpu_executor.front.adapters.record import Record
from gpu_executor.protocol import AdapterKey
from loradock.serving.shares import FairShares

PIN_SHARE = 0.75  # of the adapter pool


def pin_share(shares: FairShares, pool_bytes: int, tenant: str, held: Mapping[str, int]) -> int:
    """The bytes that a tenant's pins may take. Its first may be larger, or among many tenants none could pin at all."""
    capacity = int(pool_bytes * PIN_SHARE)
    return shares.equal(capacity, tenant) if held.get(tenant) else shares.limit(capacity, tenant, held)


def choose_pins(
    pins: Sequence[Record], held: Collection[AdapterKey], max_slots: int, pool_bytes: int, shares: FairShares
) -> tuple[AdapterKey, ...]:
    """Those of `pins` (oldest first) that leave one slot and a quarter of the pool free, within each tenant's share.

    The ones that are `held` already stay, so a name that has grown loses its own pin and nobody else's.
    """
    chosen = {pin.key for pin in pins if pin.key in held}
    sizes: Counter[str] = Counter()  # by tenant
    for pin in pins:
        if pin.key in chosen:
            sizes[pin.key.tenant] += pin.size
    for pin in pins:
        if pin.key in chosen:
            continue
        if pin.measuring and not pin.image:
            break  # or the quicker pull would win, and not the older pin
        tenant = pin.key.tenant
        room = min(pool_bytes * PIN_SHARE - sizes.total(), pin_share(shares, pool_bytes, tenant, sizes) - sizes[tenant])
        if pin.image and pin.size <= room and len(chosen) < max_slots - 1:
            chosen.add(pin.key)
            sizes[tenant] += pin.size
    return tuple(pin.key for pin in pins if pin.key in chosen)
