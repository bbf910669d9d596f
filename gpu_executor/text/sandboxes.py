"""Shares a few sandboxes between tenants, so that one tenant's slow programs hold up no other's."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from loradock.sandbox import Sandbox

Result = TypeVar("Result")

SANDBOXES = 4
SANDBOXES_PER_TENANT = 2


class Sandboxes:
    """A process starts only when all that are running are busy."""

    def __init__(self) -> None:
        self._idle = [Sandbox() for _ in range(SANDBOXES)]
        self._threads = ThreadPoolExecutor(SANDBOXES, "sandbox")
        self._turns: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()

    async def call(self, tenant: str, function: Callable[..., Any], *arguments: object) -> Any:
        """Like `Sandbox.call`."""
        return await self.run(tenant, lambda sandbox: sandbox.call(function, *arguments))

    async def run(self, tenant: str, use: Callable[[Sandbox], Result]) -> Result:
        turns = self._turns.setdefault(tenant, asyncio.Semaphore(SANDBOXES_PER_TENANT))
        await turns.acquire()
        work = asyncio.get_running_loop().run_in_executor(self._threads, self._lend, use)

        def done(work: asyncio.Future[Any]) -> None:
            turns.release()
            if not work.cancelled():
                work.exception()  # the caller may have left

        work.add_done_callback(done)
        return await asyncio.shield(work)  # the turn lasts as long as the program runs

    def close(self) -> None:
        """One that is busy ends with this process."""
        for sandbox in self._idle:
            sandbox.close()

    def _lend(self, use: Callable[[Sandbox], Any]) -> Any:
        sandbox = self._idle.pop()
        try:
            return use(sandbox)
        finally:
            self._idle.append(sandbox)
