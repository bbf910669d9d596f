"""Keeps blocking work off the event loop. Each kind of work has its own threads, which tenants share fairly."""

import asyncio
import contextvars
import threading
from collections import Counter, deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple, TypeVar

from loradock.serving import logs
from loradock.serving.shares import UNSHARED, FairShares

Result = TypeVar("Result")


class _Job(NamedTuple):
    call: Callable[[], Any]
    outcome: Future[Any]


class Lane:
    """A job belongs to the tenant of the call that starts it. Each one's jobs begin in order; tenants take turns."""

    def __init__(self, name: str, threads: int, shares: FairShares = UNSHARED) -> None:
        self._threads = threads
        self._shares = shares
        self._pool = ThreadPoolExecutor(threads, name)
        self._lock = threading.Lock()
        self._waiting: dict[str, deque[_Job]] = {}  # the next tenant comes first
        self._running: Counter[str] = Counter()

    def start(self, call: Callable[..., Result], *arguments: Any) -> asyncio.Future[Result]:
        """Cancelling the future withdraws a job that has not begun. The job's logs carry our tenant and request id."""
        job = _Job(partial(contextvars.copy_context().run, call, *arguments), Future())
        with self._lock:
            self._waiting.setdefault(logs.tenant.get(), deque()).append(job)
            self._dispatch()
        return asyncio.wrap_future(job.outcome)

    def close(self) -> None:
        with self._lock:
            for line in self._waiting.values():
                for job in line:
                    job.outcome.cancel()
            self._waiting.clear()
        self._pool.shutdown(wait=False)

    def _dispatch(self) -> None:
        while self._running.total() < self._threads:
            tenant = next(filter(self._is_within_share, self._waiting), None)
            if tenant is None:
                return
            line = self._waiting.pop(tenant)
            job = line.popleft()
            if line:
                self._waiting[tenant] = line
            if job.outcome.set_running_or_notify_cancel():
                self._running[tenant] += 1
                self._pool.submit(self._run, tenant, job)

    def _is_within_share(self, tenant: str) -> bool:
        return self._running[tenant] < self._shares.limit(self._threads, tenant, self._running)

    def _run(self, tenant: str, job: _Job) -> None:
        try:
            job.outcome.set_result(job.call())
        except BaseException as error:
            job.outcome.set_exception(error)
        finally:
            del job  # an error's traceback has this frame, and must not keep the job's arguments alive
            with self._lock:
                self._running -= Counter([tenant])
                self._dispatch()
