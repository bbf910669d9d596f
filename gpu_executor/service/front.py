"""The parts of a running executor, wired to a ready engine, and the tasks that keep them going."""

from collections.abc import AsyncIterator, Coroutine
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from time import monotonic
from typing import Any

from gpu_executor.adapters import jobs
from gpu_executor.adapters.host_cache import HostCache
from gpu_executor.adapters.loader import Loader, LoadLimits
from gpu_executor.adapters.record import ResolvedVersion
from gpu_executor.adapters.registry import AdapterRegistry, Capacity
from gpu_executor.adapters.resolver import Resolution, Resolver
from gpu_executor.adapters.spill_file import SpillFile
from gpu_executor.adapters.store_client import StoreClient
from gpu_executor.adapters.store_sync import StoreSync
from gpu_executor.engine import messages
from gpu_executor.service.admission import Admission
from gpu_executor.service.engine_process import EngineProcess
from gpu_executor.service.generations import Generations, OpenGeneration
from gpu_executor.service.metrics import Metrics
from gpu_executor.service.requests import ModelDefaults, RequestReader, count_samples
from gpu_executor.service.settings import ExecutorSettings
from gpu_executor.service.tokenizer import Tokenizer
from loradock.errors import Unavailable
from loradock.serving import logs
from loradock.v1 import executor_pb2 as pb


@dataclass(frozen=True)
class ServedModel:
    ready: messages.Ready
    tokenizer: Tokenizer | None
    defaults: ModelDefaults


class Front:
    def __init__(
        self,
        settings: ExecutorSettings,
        model: ServedModel,
        engine: EngineProcess,
        cache: HostCache,
        spill_file: SpillFile,
        store: StoreClient,
        metrics: Metrics,
    ) -> None:
        ready = model.ready
        self.ready = ready
        self._engine = engine
        self._metrics = metrics
        self._snapshot = messages.Snapshot()
        cache.pinned = ready.host_cache_pinned
        capacity = Capacity(
            max_slots=settings.max_slots,
            pool_bytes=ready.pool_bytes,
            host_cache_bytes=cache.size,
            spill_bytes=settings.spill_size,
            max_pulls=settings.max_pulls,
            widening=2 if ready.dtype == "float32" else 1,
        )
        self._adapters = AdapterRegistry(capacity, engine.send, self._start_job)
        limits = LoadLimits(settings.max_rank, settings.pull_timeout)
        self._loader = Loader(self._adapters, store, cache, spill_file, ready, limits, metrics.store_load.observe)
        self._resolver = Resolver(store, settings.max_stale, self._adapters.can_serve)
        self.store_sync = StoreSync(store, self._adapters, self._resolver, self._loader.measure)
        self._admission = Admission(settings.max_batch + settings.max_queue, settings.max_tenant_requests)
        self._reader = RequestReader(
            model.tokenizer, model.defaults, ready.shape.vocab_size, ready.max_model_len, settings.max_prompt_size
        )
        self._generations = Generations(engine.send, model.tokenizer, metrics, settings.max_backlog)
        self._export_metrics()

    @asynccontextmanager
    async def generate(
        self, request: pb.GenerateRequest, tenant: str, time_left: float | None, streaming: bool
    ) -> AsyncIterator[tuple[OpenGeneration, Resolution | None]]:
        """A request's way in: admitted, checked and tokenised, its adapter resolved, and handed to the engine."""
        arrived = monotonic()
        async with AsyncExitStack() as stack:
            stack.enter_context(self._admission.admit(tenant, count_samples(request)))
            job = await self._reader.read(request)
            resolution = None
            key = None
            if request.adapter:
                resolution = await self._resolver.resolve(tenant, request.adapter, time_left)
                key = resolution.version.key
                self._adapters.acquire(resolution.version, monotonic(), logs.request_id.get())
                stack.callback(self._adapters.release, key)
            yield stack.enter_context(self._generations.run(job, tenant, key, arrived, streaming)), resolution

    def background_work(self) -> list[Coroutine[Any, Any, str | None]]:
        """None of it ends while the executor is well."""
        return [self._engine.run(self._handle), self.store_sync.keep_polling(), self.store_sync.keep_sweeping()]

    def eviction_order(self) -> list[ResolvedVersion]:
        records = self._adapters.records
        return [records[slot.key].latest for slot in self._snapshot.slots if slot.key in records]

    def fill_status(self, status: pb.ExecutorStatus) -> None:
        snapshot = self._snapshot
        ready = self.ready
        status.MergeFrom(
            pb.ExecutorStatus(
                device=ready.device,
                dtype=ready.dtype,
                self_check_passed=ready.self_check_seconds is not None,
                max_model_len=ready.max_model_len,
                slots=[self._slot_status(slot) for slot in snapshot.slots],
                used_slots=len(snapshot.slots),
                pool_bytes=ready.pool_bytes,
                pool_used_bytes=sum(slot.size for slot in snapshot.slots),
                host_cache_bytes=self._adapters.host.size,
                host_cache_used_bytes=self._adapters.host.used,
                host_cache_hits=self._adapters.counters.hits,
                host_cache_misses=self._adapters.counters.misses,
                kv_pages=ready.kv_pages,
                kv_used_pages=snapshot.kv_used_pages,
                running_requests=snapshot.running,
                queued_requests=snapshot.queued,
                slot_hits=snapshot.counters.slot_hits,
                slot_misses=snapshot.counters.slot_misses,
                slot_loads=snapshot.counters.slot_loads,
                evictions=snapshot.counters.evictions,
                preemptions=snapshot.counters.preemptions,
                steps=snapshot.counters.steps,
                graph_steps=snapshot.counters.graph_steps,
            )
        )

    def close(self, error: Unavailable) -> None:
        self._generations.close(error)
        self._loader.close(error)

    def _start_job(self, job: jobs.Job) -> None:
        self._loader.start(job)

    def _handle(self, event: messages.Event) -> None:
        match event:
            case messages.Tokens():
                self._generations.on_tokens(event)
            case messages.Started():
                self._generations.on_started(event)
            case messages.Ended():
                self._generations.on_ended(event)
            case messages.PromptLogprobs():
                self._generations.on_prompt_logprobs(event)
            case messages.Fetch():
                self._adapters.fetch(event.key)
            case messages.Release():
                self._adapters.offer_released(event.key)
            case messages.Loaded():
                self._metrics.host_load.observe(event.seconds)
                self._adapters.slot_loaded(event.key)
            case messages.Snapshot():
                self._snapshot = event
                self._adapters.slots_seen(slot.key for slot in event.slots)

    def _slot_status(self, slot: messages.SlotView) -> pb.SlotStatus:
        record = self._adapters.records.get(slot.key)
        return pb.SlotStatus(
            index=slot.slot,
            tenant=slot.key.tenant,
            name=record.latest.name if record else "",
            version=record.latest.number if record else 0,
            digest=slot.key.digest,
            size_bytes=slot.size,
            loading=slot.loading,
            pinned=slot.pinned,
            running_requests=slot.requests,
        )

    def _export_metrics(self) -> None:
        gauge = self._metrics.export_gauge
        counter = self._metrics.export_counter
        gauge("open_requests", "Samples that count against the queue's limit.", lambda: self._admission.open)
        gauge("known_adapters", "Adapters that the front keeps a record of.", lambda: len(self._adapters.records))
        counter("pull_retries", "Pulls that were cut or damaged, and tried again.", lambda: self._loader.retries)
        counter("compactions", "Times that the pool was compacted.", lambda: self._snapshot.counters.compactions)
        resolver = self._resolver
        counter("stale_answers", "Requests served by a name's last known version.", lambda: resolver.stale_answers)
        adapters = self._adapters
        gauge(
            "pins_over_limit", "Pins that this executor has no room to hold.", lambda: len(adapters.pins_over_limit())
        )
        gauge("spill_used_bytes", "Disk that adapters in use take.", lambda: adapters.disk.used)
        counter("spills", "Adapters in use that went from host memory to disk.", lambda: adapters.counters.spills)
        counter(
            "spill_failures",
            "Adapters in use that were dropped, because the disk was full or failed.",
            lambda: adapters.counters.spill_failures,
        )
