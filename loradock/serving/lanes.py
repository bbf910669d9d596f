"""Keeps blocking work off the event loop. Each kind of work has its own threads, which tenants share fairly."""

import asyncio
import contextvars
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple, TypeVar

from loradock.serving import logs
from loradock.serving.fairness import NO_TENANTS, RoundRobin, TenantLimiter, Tenants

Result = TypeVar("Result")


class _Job(NamedTuple):
    tenant: str
    call: Callable[[], Any]
    outcome: Future[Any]


class Lane:
    """Runs jobs in a thread pool. Tenants take turns, each within its quota, and a tenant's jobs begin in order."""

    def __init__(
        self, name: str, threads: int, tenants: Tenants = NO_TENANTS, max_per_tenant: int | None = None
    ) -> None:
        self._pool = ThreadPoolExecutor(threads, name)
        self._lock = threading.Lock()
        self._waiting: RoundRobin[_Job] = RoundRobin()
        self._running = TenantLimiter(threads, tenants, max_per_tenant)

    def start(self, call: Callable[..., Result], *arguments: Any) -> asyncio.Future[Result]:
        """Queues a job for the tenant of the current RPC."""
        return self.start_for(logs.tenant.get(), call, *arguments)

    def start_for(self, tenant: str, call: Callable[..., Result], *arguments: Any) -> asyncio.Future[Result]:
        """Queues a job, whose logs carry the current request id. Cancel the future to withdraw it before it begins."""
        job = _Job(tenant, partial(contextvars.copy_context().run, call, *arguments), Future())
        with self._lock:
            self._waiting.add(tenant, job)
            self._dispatch()
        return asyncio.wrap_future(job.outcome)

    def close(self) -> None:
        with self._lock:
            while job := self._waiting.pop():
                job.outcome.cancel()
        self._pool.shutdown(wait=False)

    def _dispatch(self) -> None:
        running = self._running
        while running.total < running.capacity and (job := self._waiting.pop(running.has_room)):
            if job.outcome.set_running_or_notify_cancel():
                running.acquire(job.tenant)
                self._pool.submit(self._run, job)

    def _run(self, job: _Job) -> None:
        tenant = job.tenant
        try:
            job.outcome.set_result(job.call())
        except BaseException as error:
            job.outcome.set_exception(error)
        finally:
            del job  # an error's traceback has this frame, and must not keep the job's arguments alive
            with self._lock:
                self._running.release(tenant)
                self._dispatch()
