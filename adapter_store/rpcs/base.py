"""What all handlers share. The event loop ends with them: whatever blocks runs in a lane."""

import asyncio
from collections.abc import Callable
from typing import Any, TypeVar

from adapter_store.catalog.layout import Scope
from adapter_store.parts import Parts, StoreShares
from adapter_store.settings import StoreSettings
from loradock.errors import DeadlineExceeded, Unavailable
from loradock.serving import logs
from loradock.serving.access import Caller
from loradock.serving.calls import Calls, Context
from loradock.serving.lanes import Lane

Result = TypeVar("Result")


class Handlers:
    _parts: Parts  # from the end of `start`; `Calls` refuses every RPC until then

    def __init__(self, settings: StoreSettings, calls: Calls) -> None:
        self._settings = settings
        self._calls = calls
        self._shares = StoreShares(writers=calls.shares("upload"), readers=calls.shares("upload", "generate"))
        self._lookups = Lane("store-lookup", 32, self._shares.readers)
        self._polls = Lane("store-poll", 8)
        self._changes = Lane("store-change", 8, self._shares.readers)
        self._reports = Lane("store-report", 8)
        self._sweeps = Lane("store-gc", 1)
        self._totals = Lane("store-usage", 2, calls.shares("admin"))

    @property
    def _lanes(self) -> tuple[Lane, ...]:
        return self._lookups, self._polls, self._changes, self._reports, self._sweeps, self._totals

    def _scope(self, tenant: str, model_id: str) -> Scope:
        return Scope(tenant, self._parts.model(model_id).id)

    def _scope_for(self, caller: Caller, tenant: str, model_id: str) -> Scope:
        """For a request with a `tenant` field. From here on, the call is logged and queued as that tenant's."""
        tenant = caller.acting_for(tenant)
        logs.tenant.set(tenant)
        return self._scope(tenant, model_id)

    async def _read(self, lane: Lane, context: Context, call: Callable[[], Result]) -> Result:
        """Gives up just before the caller would, who thus learns that it is the storage that hangs."""
        remaining = context.time_remaining()
        seconds = self._settings.s3_timeout if remaining is None else min(self._settings.s3_timeout, 0.9 * remaining)
        try:
            return await asyncio.wait_for(lane.start(call), seconds)
        except TimeoutError:
            raise Unavailable(
                f"The store's storage did not answer within {seconds:.1f} s. Try again.", "STORAGE_TIMEOUT"
            ) from None

    async def _write(self, context: Context, message: Any, what: str) -> None:
        try:
            async with asyncio.timeout(self._settings.transfer_timeout):
                await context.write(message)
        except TimeoutError:
            raise too_slow(what) from None


def too_slow(what: str) -> DeadlineExceeded:
    return DeadlineExceeded(f"The {what} stalled for longer than the store's --transfer-timeout. Try again.", "STALLED")
