"""Keeps blocking work off the event loop. Each kind of work has its own threads, so that none starves another."""

import asyncio
import contextvars
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from loradock.errors import Unavailable

Result = TypeVar("Result")


class Lane:
    def __init__(self, name: str, threads: int) -> None:
        self._pool = ThreadPoolExecutor(threads, f"store-{name}")

    def start(self, call: Callable[..., Result], *arguments: Any) -> asyncio.Future[Result]:
        """Cancelling the future withdraws a call that has not begun. The call's logs carry our request id."""
        return asyncio.wrap_future(self._pool.submit(contextvars.copy_context().run, call, *arguments))

    async def within(self, seconds: float, call: Callable[..., Result], *arguments: Any) -> Result:
        try:
            return await asyncio.wait_for(self.start(call, *arguments), seconds)
        except TimeoutError:
            raise Unavailable(
                f"The store's storage did not answer within {seconds:.1f} s. Try again.", "STORAGE_TIMEOUT"
            ) from None

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)
