"""Shares a few sandboxes between tenants, so that one tenant's slow programs hold up no other's."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar
from weakref import WeakValueDictionary

from loradock.sandbox import Sandbox

Result = TypeVar("Result")

SANDBOXES = 8
SANDBOXES_PER_TENANT = 2
_GRACE_SECONDS = 0.1  # starting another process takes about as long, so shorter work is left to end by itself


class Sandboxes:
    """A tenant gets a sandbox that it has used before, or else the one that has been idle the longest.

    So it finds its templates compiled, and a process that another tenant's program has ended is rarely its own.
    """

    def __init__(
        self,
        count: int = SANDBOXES,
        per_tenant: int = SANDBOXES_PER_TENANT,
        new_sandbox: Callable[[], Sandbox] = Sandbox,
        stop_abandoned: bool = True,
    ) -> None:
        """`stop_abandoned` ends the work of a caller who has left, and with it all that its process has cached."""
        self._idle = [new_sandbox() for _ in range(count)]  # the longest idle comes first
        self._users: dict[Sandbox, set[str]] = {sandbox: set() for sandbox in self._idle}
        self._free = asyncio.Semaphore(count)
        self._per_tenant = per_tenant
        self._turns: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()
        self._stop_abandoned = stop_abandoned
        self._threads = ThreadPoolExecutor(count, "sandbox")

    async def run(self, tenant: str, use: Callable[[Sandbox], Result]) -> Result:
        """Calls `use` in a thread. The tenant's turn lasts until that returns, even if this is cancelled."""
        turns = self._turns.setdefault(tenant, asyncio.Semaphore(self._per_tenant))
        await turns.acquire()
        try:
            await self._free.acquire()
        except asyncio.CancelledError:
            turns.release()
            raise
        sandbox = self._take(tenant)
        loop = asyncio.get_running_loop()
        work = loop.run_in_executor(self._threads, use, sandbox)

        def give_back(work: asyncio.Future[Result]) -> None:
            work.exception()  # the caller may have left
            if sandbox.aborted:
                sandbox.close()
            self._idle.append(sandbox)
            self._free.release()
            turns.release()

        def stop() -> None:
            if not work.done():
                sandbox.abort()

        work.add_done_callback(give_back)
        try:
            return await asyncio.shield(work)
        except asyncio.CancelledError:
            if self._stop_abandoned:
                loop.call_later(_GRACE_SECONDS, stop)
            raise

    def close(self) -> None:
        for sandbox in self._users:
            if sandbox in self._idle:
                sandbox.close()
            else:
                sandbox.abort()

    def _take(self, tenant: str) -> Sandbox:
        sandbox = next((one for one in reversed(self._idle) if tenant in self._users[one]), self._idle[0])
        self._idle.remove(sandbox)
        self._users[sandbox].add(tenant)
        return sandbox
