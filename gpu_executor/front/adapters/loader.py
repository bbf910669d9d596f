"""Does the registry's jobs on the store, the host cache and the disk, and reports how each ended."""

import asyncio
import logging
import time
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Any, NamedTuple

from gpu_executor.front.adapters import jobs
from gpu_executor.front.adapters.arena import Extent
from gpu_executor.front.adapters.host_cache import HostCache
from gpu_executor.front.adapters.record import DeviceAdapterInfo, ResolvedVersion
from gpu_executor.front.adapters.registry import AdapterRegistry, adapter_deleted
from gpu_executor.front.adapters.spill_file import SpillFile
from gpu_executor.front.adapters.store_client import StoreClient
from gpu_executor.protocol import AdapterKey, Ready
from loradock.errors import DataLoss, FailedPrecondition, Internal, LoradockError, NotFound, Unavailable
from loradock.formats.device_adapter import DeviceAdapter, DeviceAdapterMaker, DeviceTarget, ShardedAdapter
from loradock.formats.packed import read_packed
from loradock.serving import logs
from loradock.settings import format_bytes

log = logging.getLogger(__name__)

_RETRY_PAUSES = (0.1, 1.0)  # the second outlasts a channel's longest wait to reconnect


@dataclass(frozen=True)
class LoadLimits:
    max_rank: int
    pull_timeout: float


class _Pulled(NamedTuple):
    adapter: DeviceAdapter | ShardedAdapter
    version: ResolvedVersion
    request_id: str
    began: float


class Loader:
    """Runs each job as a task of its own, so that no caller's deadline or cancellation reaches it."""

    def __init__(
        self,
        registry: AdapterRegistry,
        store: StoreClient,
        cache: HostCache,
        spill_file: SpillFile,
        ready: Ready,
        limits: LoadLimits,
        on_pulled: Callable[[float], None],
        on_profile: Callable[[str, bytes], None],
    ) -> None:
        """Takes two callbacks: `on_pulled` gets each pull's seconds, and `on_profile` a tenant and a pulled profile."""
        self.retries = 0
        self._registry = registry
        self._store = store
        self._cache = cache
        self._spill_file = spill_file
        self._ready = ready
        self._limits = limits
        self._on_pulled = on_pulled
        self._on_profile = on_profile
        target = DeviceTarget(ready.model, ready.dtype, ready.fp8, limits.max_rank, ready.max_vocab_size)
        self._lay_out = DeviceAdapterMaker(target, ready.ranks)
        self._tasks: set[asyncio.Task[None]] = set()
        self._closed = False
        self._spare = Extent(0, 0)
        self._pulled: dict[AdapterKey, _Pulled] = {}  # between a Pull and its Write
        self._measurements: dict[AdapterKey, asyncio.Future[int | LoradockError]] = {}

    def start(self, job: jobs.Job) -> None:
        if self._closed:
            return
        match job:
            case jobs.Pull():
                self._spawn(self._pull(job))
            case jobs.Write():
                self._spawn(self._write(job, self._pulled.pop(job.key)))
            case jobs.Discard():
                self._report_pull(self._pulled.pop(job.key))
            case jobs.Spill():
                self._spawn(self._copy(job, self._spill, self._registry.spilled))
            case jobs.Restore():
                self._spawn(self._copy(job, self._restore, self._registry.restored))
            case jobs.FreeMemory():
                self._free_memory(Extent(job.start, job.end))
            case jobs.FreeDisk():
                self._spill_file.free(job.file_offset, job.file_size)
            case jobs.Measured() if job.key in self._measurements:
                self._measurements.pop(job.key).set_result(job.outcome)

    async def measure(self, version: ResolvedVersion) -> int:
        """Returns the adapter's size on the device. It fails as a request for the adapter would."""
        measurement = self._measurements.setdefault(version.key, asyncio.Future())
        self._registry.measure(version, time.monotonic())
        outcome = await asyncio.shield(measurement)
        if isinstance(outcome, LoradockError):
            raise outcome
        return outcome

    def close(self, error: LoradockError) -> None:
        self._closed = True
        for task in self._tasks:
            task.cancel()
        while self._measurements:
            self._measurements.popitem()[1].set_result(error)

    def _free_memory(self, extent: Extent) -> None:
        """Hands pages back to the system, one adapter late: writing into fresh pages takes six times as long."""
        if not self._registry.host.extents:  # nothing is being replaced
            self._cache.free(0, self._cache.size)
            return
        for gap in self._registry.host.gaps_within(self._spare):
            # Not those that this extent shares with the last, which an adapter has used again meanwhile.
            for start, end in ((gap.start, min(gap.end, extent.start)), (max(gap.start, extent.end), gap.end)):
                if start < end:
                    self._cache.free(start, end)
        self._spare = extent

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _pull(self, job: jobs.Pull) -> None:
        logs.request_id.set(job.request_id)
        logs.tenant.set(job.key.tenant)
        began = time.monotonic()
        try:
            version, content = await self._pull_any(job.versions)
            packed = await asyncio.to_thread(read_packed, content)
            adapter = await asyncio.to_thread(self._lay_out, packed)
            self._check_size(version, adapter.size, "needs")
        except Exception as error:
            self._fail(job.key, error)
        else:
            if packed.profile:
                self._on_profile(job.key.tenant, packed.profile)
            self._pulled[job.key] = _Pulled(adapter, version, job.request_id, began)
            info = DeviceAdapterInfo(adapter.size, adapter.extras, adapter.experts, adapter.tower)
            self._registry.pulled(job.key, info)

    async def _write(self, job: jobs.Write, pulled: _Pulled) -> None:
        logs.request_id.set(pulled.request_id)
        logs.tenant.set(job.key.tenant)
        adapter = pulled.adapter
        try:
            await asyncio.to_thread(lambda: adapter.write(self._cache.reserve(job.offset, adapter.size)))
        except Exception as error:
            self._fail(job.key, error)
        else:
            self._report_pull(pulled)
            self._registry.written(job.key)

    async def _copy(
        self, job: jobs.Spill | jobs.Restore, copy: Callable[[Any], None], report: Callable[[AdapterKey], None]
    ) -> None:
        logs.request_id.set("")  # it may have been another tenant's request that needed the room
        try:
            await asyncio.to_thread(copy, job)
        except Exception as error:
            log.warning(
                "the spill file failed, so the adapter must be pulled again; check --spill-dir",
                extra={**job.key._asdict(), "cause": str(error)},
            )
            self._registry.copy_failed(job.key)
        else:
            report(job.key)

    def _spill(self, job: jobs.Spill) -> None:
        self._spill_file.write(job.file_offset, self._cache.view(job.offset, job.size))

    def _restore(self, job: jobs.Restore) -> None:
        self._spill_file.read(job.file_offset, self._cache.reserve(job.offset, job.size))

    def _report_pull(self, pulled: _Pulled) -> None:
        seconds = time.monotonic() - pulled.began
        self._on_pulled(seconds)
        version = pulled.version
        fields = {"tenant": version.tenant, "adapter": f"{version.name}@{version.number}", "bytes": version.size}
        if pulled.request_id:  # a Discard is reported from whichever call made the room run out
            fields["request_id"] = pulled.request_id
        log.info("adapter pulled", extra={**fields, "seconds": round(seconds, 4)})

    def _fail(self, key: AdapterKey, error: Exception) -> None:
        if not isinstance(error, LoradockError):
            log.error("loading an adapter failed unexpectedly", exc_info=error)
            error = Internal("Loading the adapter failed unexpectedly. The executor's log has the cause.")
        log.warning("adapter not loaded", extra={**key._asdict(), "cause": error.message})
        # A fresh error, because the traceback of this one keeps the packed file alive.
        self._registry.load_failed(key, type(error)(error.message, error.reason))

    async def _pull_any(self, versions: tuple[ResolvedVersion, ...]) -> tuple[ResolvedVersion, memoryview]:
        """Pulls the first version that works.

        Each name has its own blob, so a deleted or damaged one fails no other.
        """
        failure: LoradockError = adapter_deleted()
        for version in versions:
            self._check_size(version, version.size // 2, "needs at least")  # fp32 rows may halve
            try:
                return version, await self._pull_with_retries(version)
            except NotFound:
                continue
            except DataLoss as error:
                failure = DataLoss(error.message, error.reason)
        raise failure

    async def _pull_with_retries(self, version: ResolvedVersion) -> memoryview:
        for pause in _RETRY_PAUSES:
            try:
                return await self._store.pull(version, self._limits.pull_timeout)
            except (Unavailable, DataLoss) as error:
                if error.reason == "STORE_SILENT":
                    raise
                log.warning("pull failed; trying again", extra={"adapter": version.name, "cause": error.message})
            self.retries += 1
            await asyncio.sleep(pause)
        return await self._store.pull(version, self._limits.pull_timeout)

    def _check_size(self, version: ResolvedVersion, size: int, needs: str) -> None:
        for place, room, flag in (
            ("adapter pool", self._ready.pool_bytes, "--pool-size"),
            ("host cache", self._cache.size, "--host-cache-size"),
        ):
            if size > room:
                raise FailedPrecondition(
                    f"The adapter {version.name} {needs} {format_bytes(size)}, and this executor's {place} has "
                    f"{format_bytes(room)}. Raise {flag}.",
                    "ADAPTER_TOO_LARGE",
                )
