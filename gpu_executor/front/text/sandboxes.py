"""Shares a few sandboxes between tenants, so that one tenant's slow programs hold up no other's."""

import asyncio
import threading
from collections.abc import Callable
from typing import TypeVar

from loradock.sandbox import Sandbox
from loradock.serving.lanes import Lane

Result = TypeVar("Result")

SANDBOXES = 8
SANDBOXES_PER_TENANT = 2
_GRACE_SECONDS = 0.1  # starting another process takes about as long, so shorter work is left to end by itself


class Sandboxes:
    """Gives a tenant a sandbox that it has used before, or else the one that has been idle the longest.

    So it finds its templates compiled, and a process that another tenant's program has ended is rarely its own.
    """

    def __init__(
        self,
        count: int = SANDBOXES,
        per_tenant: int = SANDBOXES_PER_TENANT,
        new_sandbox: Callable[[], Sandbox] = Sandbox,
        stop_abandoned: bool = True,
    ) -> None:
        """Makes the sandboxes. `stop_abandoned` ends the work of a caller who has left, and its process's cache."""
        self._idle = [new_sandbox() for _ in range(count)]  # the longest idle comes first
        self._users: dict[Sandbox, set[str]] = {sandbox: set() for sandbox in self._idle}
        self._lock = threading.Lock()
        self._stop_abandoned = stop_abandoned
        self._lane = Lane("sandbox", count, max_per_tenant=per_tenant)  # so a job that runs finds an idle sandbox

    async def run(self, tenant: str, use: Callable[[Sandbox], Result]) -> Result:
        """Calls `use` in a thread. The tenant's turn lasts until that returns, even if this is cancelled."""
        in_use: Sandbox | None = None

        def work() -> Result:
            nonlocal in_use
            with self._lock:
                sandbox = in_use = self._take(tenant)
            try:
                return use(sandbox)
            finally:
                with self._lock:
                    in_use = None
                if sandbox.aborted:
                    sandbox.close()
                with self._lock:
                    self._idle.append(sandbox)

        def stop() -> None:
            with self._lock:
                if in_use:
                    in_use.abort()

        try:
            return await self._lane.start_for(tenant, work)
        except asyncio.CancelledError:
            if self._stop_abandoned:
                asyncio.get_running_loop().call_later(_GRACE_SECONDS, stop)
            raise

    def close(self) -> None:
        with self._lock:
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
