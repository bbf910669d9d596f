"""Ending asyncio tasks."""

import asyncio
from collections.abc import Collection
from typing import Any

_REPEAT_SECONDS = 1.0


async def cancel_and_wait(tasks: Collection[asyncio.Future[Any]]) -> None:
    """Cancels them for as long as they go on.

    Python 3.11's `wait_for`, which redis-py sends through, drops a cancellation that comes just as its work ends.
    """
    while running := [task for task in tasks if not task.done()]:
        for task in running:
            task.cancel()
        await asyncio.wait(running, timeout=_REPEAT_SECONDS)
