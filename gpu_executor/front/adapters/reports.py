"""Tells the store the limits of what this executor can serve, and what its requests have used."""

import asyncio
import itertools
import logging
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import grpc

from gpu_executor.front.adapters.store_client import StoreClient
from loradock.errors import LoradockError
from loradock.executor_limits import REPORT_LIFETIME, ExecutorLimits
from loradock.serving.logs import RequestSummary
from loradock.usage import HOUR, MAX_REPORT_RECORDS, UNRESOLVED, Histogram, Tally, UsageKey

log = logging.getLogger(__name__)

MAX_WAITING_RECORDS = 100_000  # while the store is unreachable; each takes under 4 KB, and most a fifth of that
_RENEWAL_SECONDS = REPORT_LIFETIME / 4
_RETRY_SECONDS = 1.0

# Every other error is the server's. That includes a version which this executor cannot serve, and a full queue.
_CALLERS_CODES = {"INVALID_ARGUMENT", "NOT_FOUND", "PERMISSION_DENIED", "UNIMPLEMENTED"}
_CALLERS_REASONS = {"TENANT_LIMIT", "SLOW_READER", "REPLY_TOO_LARGE"}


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
        return sum(tally.attempts for tally in [*self._waiting.values(), *(tally for _, tally in self._report)])

    @contextmanager
    def counting(self, tenant: str, summary: RequestSummary) -> Iterator[None]:
        """Counts the request that runs in the block, by what its summary says at the end, however it ends."""
        started = time.monotonic()
        failure = None
        try:
            yield
        except BaseException as error:
            failure = error
            raise
        finally:
            self.count(_key(tenant, summary), _tally(summary, failure, time.monotonic() - started))

    def count(self, key: UsageKey, tally: Tally) -> None:
        record = (key, tally.last_used // HOUR)
        if record in self._waiting or len(self._waiting) < MAX_WAITING_RECORDS:
            self._waiting[record] = self._waiting.get(record, Tally()) + tally
            return
        if not self.dropped_requests:
            log.error("usage is being dropped, because the store has taken none for too long")
        self.dropped_requests += tally.attempts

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


def _key(tenant: str, summary: RequestSummary) -> UsageKey:
    if summary.version is None:  # not by the name that was asked for, of which callers could make up any number
        return UsageKey(tenant, UNRESOLVED, 0)
    beside = sum(summary.split) - summary.version if summary.version in summary.split else 0
    return UsageKey(tenant, summary.adapter or "", summary.version, beside)


def _tally(summary: RequestSummary, failure: BaseException | None, seconds: float) -> Tally:
    """Returns one request's tally. The prompt of a request that never got to a token or a score is free."""
    is_cancelled = isinstance(failure, asyncio.CancelledError | GeneratorExit | grpc.aio.BaseError)
    is_callers = isinstance(failure, LoradockError) and (
        failure.code in _CALLERS_CODES or failure.reason in _CALLERS_REASONS
    )
    first_token = summary.first_token_seconds
    has_tokens = summary.completion_tokens > 0 or first_token is not None
    return Tally(
        requests=int(has_tokens),
        prompt_tokens=(summary.prompt_tokens or 0) if has_tokens else 0,
        completion_tokens=summary.completion_tokens,
        cached_tokens=summary.cached_tokens if has_tokens else 0,
        last_used=int(time.time()),
        attempts=1,
        server_errors=int(failure is not None and not (is_cancelled or is_callers)),
        client_errors=int(is_callers),
        cancelled=int(is_cancelled),
        first_token=Histogram() if first_token is None else Histogram.of(first_token),
        duration=Histogram.of(seconds) if failure is None else Histogram(),
    )
