"""Tells the store the limits of what this executor can serve, and what its requests have used."""

import asyncio
import itertools
import logging
import secrets
from contextlib import suppress

from gpu_executor.front.adapters.store_client import StoreClient
from loradock.errors import LoradockError
from loradock.executor_limits import REPORT_LIFETIME, ExecutorLimits
from loradock.usage import HOUR, MAX_REPORT_RECORDS, Tally, UsageKey

log = logging.getLogger(__name__)

MAX_WAITING_RECORDS = 100_000  # while the store is unreachable; about 40 MB
_RENEWAL_SECONDS = REPORT_LIFETIME / 4
_RETRY_SECONDS = 1.0


class LimitsReporter:
    def __init__(self, store: StoreClient, executor_id: str, limits: ExecutorLimits) -> None:
        self.first_try_ended = asyncio.Event()
        self._store = store
        self._executor_id = executor_id
        self._limits = limits

    async def keep_reporting(self) -> None:
        """Renews the report before it expires, until it is cancelled."""
        while True:
            pause = _RETRY_SECONDS
            with suppress(LoradockError):  # the polls log what is wrong with the store
                await self._store.report_limits(self._executor_id, self._limits)
                pause = _RENEWAL_SECONDS
            self.first_try_ended.set()
            await asyncio.sleep(pause)

    async def withdraw(self) -> None:
        with suppress(LoradockError):
            await self._store.report_limits(self._executor_id, None)


class UsageReporter:
    """Sends each report, unchanged and under the same number, until the store confirms it.

    So it counts exactly once.
    """

    def __init__(self, store: StoreClient, interval: float) -> None:
        self.dropped_requests = 0
        self._store = store
        self._interval = interval
        self._id = secrets.token_hex(8)
        self._sequence = 1
        self._waiting: dict[tuple[UsageKey, int], Tally] = {}  # also by the hour
        self._report: list[tuple[UsageKey, Tally]] = []
        self._sending = asyncio.Lock()

    @property
    def unreported_requests(self) -> int:
        return sum(tally.requests for tally in [*self._waiting.values(), *(tally for _, tally in self._report)])

    def count(self, key: UsageKey, tally: Tally) -> None:
        record = (key, tally.last_used // HOUR)
        if record in self._waiting or len(self._waiting) < MAX_WAITING_RECORDS:
            self._waiting[record] = self._waiting.get(record, Tally()) + tally
            return
        if not self.dropped_requests:
            log.error("usage is being dropped, because the store has taken none for too long")
        self.dropped_requests += tally.requests

    async def keep_reporting(self) -> None:
        """Flushes at each interval, until it is cancelled."""
        while True:
            await asyncio.sleep(self._interval)
            await self.flush()

    async def flush(self) -> None:
        """Sends the waiting records. What the store does not take waits for the next time."""
        async with self._sending:
            with suppress(LoradockError):
                # Counted first, since requests may keep ending for as long as reports are sent.
                for _ in range(len(self._waiting) // MAX_REPORT_RECORDS + 2):
                    await self._send_next()

    async def _send_next(self) -> None:
        if not self._report:
            oldest = list(itertools.islice(self._waiting, MAX_REPORT_RECORDS))
            self._report = [(key, self._waiting.pop((key, hour))) for key, hour in oldest]
        if self._report:
            await self._store.report_usage(self._id, self._sequence, self._report)
            self._report = []
            self._sequence += 1
