"""Has the steps that several groups of handlers take: acting for a tenant, and waiting with a timeout."""

import asyncio
from collections.abc import Callable
from typing import Any, TypeVar

from loradock.errors import DeadlineExceeded, Unavailable
from loradock.serving import logs
from loradock.serving.access import Caller
from loradock.serving.calls import Context
from loradock.serving.lanes import Lane

Result = TypeVar("Result")


def act_for(caller: Caller, tenant: str) -> str:
    """Returns the tenant that a request's `tenant` field means, and logs and queues the call as that tenant's."""
    tenant = caller.acting_for(tenant)
    logs.tenant.set(tenant)
    return tenant


async def read_storage(lane: Lane, context: Context, timeout: float, read: Callable[[], Result]) -> Result:
    """Runs `read` in the lane. It gives up just before the caller would, who thus learns that the storage hangs."""
    remaining = context.time_remaining()
    seconds = timeout if remaining is None else min(timeout, 0.9 * remaining)
    try:
        return await asyncio.wait_for(lane.start(read), seconds)
    except TimeoutError:
        raise Unavailable(
            f"The store's storage did not answer within {seconds:.1f} s. Try again.", "STORAGE_TIMEOUT"
        ) from None


async def send(context: Context, message: Any, timeout: float, transfer: str) -> None:
    """Sends one message of a stream. `transfer` names the stream in the error, as in "pull"."""
    try:
        async with asyncio.timeout(timeout):
            await context.write(message)
    except TimeoutError:
        raise too_slow(transfer) from None


def too_slow(transfer: str) -> DeadlineExceeded:
    return DeadlineExceeded(
        f"The {transfer} stalled for longer than the store's --transfer-timeout. Try again.", "STALLED"
    )
