"""Keeps a server's event loop prompt while other threads run Python code, and ends its tasks for certain."""

import asyncio
import sys
from collections.abc import Collection
from typing import Any

_REPEAT_SECONDS = 1.0

# A thread that wants the interpreter waits this long for it. One call needs it dozens of times, so at Python's 5 ms a
# single busy thread would add a tenth of a second to every other tenant's call.
_SWITCH_SECONDS = 0.0001


async def cancel_and_wait(tasks: Collection[asyncio.Future[Any]]) -> None:
    """Cancels them for as long as they go on.

    Python 3.11's `wait_for`, which redis-py sends through, drops a cancellation that comes just as its work ends.
    """
    while running := [task for task in tasks if not task.done()]:
        for task in running:
            task.cancel()
        await asyncio.wait(running, timeout=_REPEAT_SECONDS)


def switch_threads_quickly() -> None:
    sys.setswitchinterval(_SWITCH_SECONDS)
