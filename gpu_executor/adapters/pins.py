"""The limits on pins, and which pins an executor holds under them."""

from collections.abc import Collection, Sequence

from gpu_executor.adapters.record import Record
from gpu_executor.engine.messages import AdapterKey

PIN_SHARE = 0.75  # of the adapter pool


def choose_pins(
    pins: Sequence[Record], held: Collection[AdapterKey], max_slots: int, pool_bytes: int
) -> tuple[AdapterKey, ...]:
    """Those of `pins` (oldest first) that leave one slot and a quarter of the pool free.

    The ones that are `held` already stay, so a name that has grown loses its own pin and nobody else's.
    """
    chosen = {pin.key for pin in pins if pin.key in held}
    room = pool_bytes * PIN_SHARE - sum(pin.size for pin in pins if pin.key in chosen)
    for pin in pins:
        if pin.key in chosen:
            continue
        if pin.measuring and not pin.image:
            break  # or the quicker pull would win, and not the older pin
        if pin.image and pin.size <= room and len(chosen) < max_slots - 1:
            chosen.add(pin.key)
            room -= pin.size
    return tuple(pin.key for pin in pins if pin.key in chosen)
