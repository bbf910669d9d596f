"""What all handlers share. The event loop ends with them: whatever blocks runs in a lane."""

import asyncio
from collections.abc import Callable
from typing import Any, TypeVar

from adapter_store.catalog.layout import Scope
from adapter_store.lanes import Lane
from adapter_store.parts import Parts
from adapter_store.settings import StoreSettings
from loradock.errors import DeadlineExceeded
from loradock.serving.calls import Calls, Context

Result = TypeVar("Result")


class Handlers:
    _parts: Parts  # from the end of `start`; `Calls` refuses every RPC until then

    def __init__(self, settings: StoreSettings, calls: Calls) -> None:
        self._settings = settings
        self._calls = calls
        self._lookups = Lane("lookup", 32)
        self._polls = Lane("poll", 8)
        self._changes = Lane("change", 8)
        self._reports = Lane("report", 8)
        self._sweeps = Lane("gc", 1)
        self._totals = Lane("usage", 2)

    @property
    def _lanes(self) -> tuple[Lane, ...]:
        return self._lookups, self._polls, self._changes, self._reports, self._sweeps, self._totals

    def _scope(self, tenant: str, model_id: str) -> Scope:
        return Scope(tenant, self._parts.model(model_id).id)

    async def _read(self, lane: Lane, context: Context, call: Callable[[], Result]) -> Result:
        """Gives up just before the caller would, who thus learns that it is the storage that hangs."""
        remaining = context.time_remaining()
        seconds = self._settings.s3_timeout if remaining is None else min(self._settings.s3_timeout, 0.9 * remaining)
        return await lane.within(seconds, call)

    async def _write(self, context: Context, message: Any, what: str) -> None:
        try:
            async with asyncio.timeout(self._settings.transfer_timeout):
                await context.write(message)
        except TimeoutError:
            raise too_slow(what) from None


def too_slow(what: str) -> DeadlineExceeded:
    return DeadlineExceeded(f"The {what} stalled for longer than the store's --transfer-timeout. Try again.", "STALLED")
