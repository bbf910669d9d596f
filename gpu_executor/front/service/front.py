"""The parts of a running executor, wired to a ready engine, and the tasks that keep them going."""

import secrets
from collections.abc import AsyncIterator, Coroutine
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from time import monotonic, time
from typing import Any

from gpu_executor import protocol
from gpu_executor.front.adapters import jobs
from gpu_executor.front.adapters.host_cache import HostCache
from gpu_executor.front.adapters.loader import Loader, LoadLimits
from gpu_executor.front.adapters.record import ResolvedVersion
from gpu_executor.front.adapters.registry import AdapterRegistry, Capacity, adapter_deleted
from gpu_executor.front.adapters.reports import UsageReporter
from gpu_executor.front.adapters.resolver import Resolution, Resolver
from gpu_executor.front.adapters.spill_file import SpillFile
from gpu_executor.front.adapters.store_client import StoreClient
from gpu_executor.front.adapters.store_sync import StoreSync
from gpu_executor.front.service.admission import Admission
from gpu_executor.front.service.engine_process import EngineProcess
from gpu_executor.front.service.generations import Generations
from gpu_executor.front.service.metrics import Metrics
from gpu_executor.front.service.prompts import PromptReader
from gpu_executor.front.service.replies import OpenGeneration
from gpu_executor.front.service.requests import RequestReader, check_ids, count_samples
from gpu_executor.front.service.settings import ExecutorSettings
from gpu_executor.front.service.structures import StructureReader
from gpu_executor.front.text.handling import TextHandling
from gpu_executor.front.text.profiles import Profiles
from gpu_executor.front.text.sandboxes import Sandboxes
from loradock import canary
from loradock.errors import InvalidArgument, NotFound, Unavailable
from loradock.fingerprint import check_base
from loradock.formats.device_adapter import check_vocab_size
from loradock.names import Reference
from loradock.serving import logs
from loradock.serving.calls import Calls
from loradock.usage import Tally, UsageKey
from loradock.v1 import executor_pb2 as pb


@dataclass(frozen=True)
class ServedModel:
    ready: protocol.Ready
    text: TextHandling
    fingerprint: str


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
        calls: Calls,
    ) -> None:
        ready = model.ready
        self.ready = ready
        self._engine = engine
        self._metrics = metrics
        self._fingerprint = model.fingerprint
        self._accepted_bases = settings.accept_base
        self._profiles = Profiles(model.text, store.text_profile)
        self._snapshot = protocol.Snapshot()
        cache.pinned = ready.host_cache_pinned
        capacity = Capacity(
            max_slots=settings.max_slots,
            pool_bytes=ready.pool_bytes,
            host_cache_bytes=cache.size,
            spill_bytes=settings.spill_size,
            max_pulls=settings.max_pulls,
            widening=2 if ready.dtype == "float32" else 1,
            pin_tenants=calls.tenants("admin"),
            pull_tenants=calls.tenants("generate"),
        )
        self._adapters = AdapterRegistry(capacity, engine.send, self._start_job)
        limits = LoadLimits(settings.max_rank, settings.pull_timeout)
        self._loader = Loader(
            self._adapters, store, cache, spill_file, ready, limits, metrics.store_load.observe, self._profiles.remember
        )
        self._resolver = Resolver(store, settings.max_stale, self._adapters.can_serve)
        self.store_sync = StoreSync(store, self._adapters, self._resolver, self._loader.measure)
        self._admission = Admission(settings.max_batch + settings.max_queue, settings.max_tenant_requests)
        self._sandboxes = Sandboxes()
        self._prompts = PromptReader(
            ready.max_model_len, settings.max_prompt_size, self._sandboxes, calls.tenants("generate")
        )
        self._reader = RequestReader(self._prompts, StructureReader(self._prompts, self._sandboxes))
        self._generations = Generations(engine.send, metrics, settings.max_backlog)
        self.usage = UsageReporter(store, settings.usage_interval)
        self._export_metrics()

    @asynccontextmanager
    async def generate(
        self, request: pb.GenerateRequest, tenant: str, time_left: float | None, streaming: bool
    ) -> AsyncIterator[tuple[OpenGeneration, Resolution | None]]:
        """A request's way in: admitted, its adapter resolved, checked and tokenised, and handed to the engine."""
        arrived = monotonic()
        async with AsyncExitStack() as stack:
            stack.enter_context(self._admission.admit(tenant, count_samples(request)))
            canary_key = request.canary_key or secrets.token_hex(8)
            resolution, text = await self._resolve(request.adapter, tenant, time_left, canary_key)
            job = await self._reader.read(request, tenant, text)
            key = None
            if resolution:
                key = resolution.version.key
                self._adapters.acquire(resolution.version, monotonic(), logs.request_id.get())
                stack.callback(self._adapters.release, key)
                await stack.enter_async_context(self._again_if_replaced(request.adapter, resolution.version))
            generation = stack.enter_context(self._generations.run(job, tenant, key, arrived, streaming))
            stack.callback(self._count_usage, tenant, resolution, len(job.prompt), generation)
            yield generation, resolution

    async def tokenize(self, request: pb.TokenizeRequest, tenant: str, time_left: float | None) -> pb.TokenizeResponse:
        with self._admission.admit(tenant, 1):
            resolution, text = await self._resolve(request.adapter, tenant, time_left, request.canary_key or None)
            tokenizer = text.need_tokenizer("text")
            ids = (await self._prompts.read(request, tenant, text, must_fit=False)).token_ids
            reply = pb.TokenizeResponse(token_ids=ids, max_model_len=self.ready.max_model_len)
            reply.adapter_version = resolution.version.number if resolution else 0
            if request.token_texts:
                await self._prompts.run(len(ids), reply.token_texts.extend, map(tokenizer.piece, ids))
            return reply

    async def detokenize(
        self, request: pb.DetokenizeRequest, tenant: str, time_left: float | None
    ) -> pb.DetokenizeResponse:
        if len(request.token_ids) > self.ready.max_model_len:
            raise InvalidArgument(
                f"Send at most {self.ready.max_model_len} tokens, as the context has.", "OUT_OF_RANGE"
            )
        with self._admission.admit(tenant, 1):
            _, text = await self._resolve(request.adapter, tenant, time_left, request.canary_key or None)
            tokenizer = text.need_tokenizer("text")
            check_ids("token_ids", request.token_ids, text)
            hidden = tokenizer.special_ids if request.skip_special_tokens else ()
            ids = [id for id in request.token_ids if id not in hidden]
            return pb.DetokenizeResponse(text=await self._prompts.run(len(ids), tokenizer.decode, ids, True))

    def unload(self, tenant: str, name: str) -> pb.UnloadAdapterResponse:
        unloaded, pinned = self._adapters.unload(tenant, name)
        return pb.UnloadAdapterResponse(unloaded_versions=unloaded, pinned_versions=pinned)

    def background_work(self) -> list[Coroutine[Any, Any, str | None]]:
        """None of it ends while the executor is well."""
        return [
            self._engine.run(self._handle),
            self.store_sync.keep_polling(),
            self.store_sync.keep_sweeping(),
            self.usage.keep_reporting(),
        ]

    def eviction_order(self) -> list[ResolvedVersion]:
        records = self._adapters.records
        return [records[slot.key].latest for slot in self._snapshot.slots if slot.key in records]

    def fill_status(self, status: pb.ExecutorStatus) -> None:
        snapshot = self._snapshot
        ready = self.ready
        status.MergeFrom(
            pb.ExecutorStatus(
                device=ready.device,
                ranks=ready.ranks,
                dtype=ready.dtype,
                self_check_passed=ready.self_check_seconds is not None,
                replaced_kernels=[pb.ReplacedKernel(**one._asdict()) for one in ready.replacements],
                tuned=bool(ready.tuning_file),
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
        self._sandboxes.close()
        self._profiles.close()

    async def _resolve(
        self, adapter: str, tenant: str, time_left: float | None, canary_key: str | None
    ) -> tuple[Resolution | None, TextHandling]:
        canary.check_key(canary_key or "")
        if not adapter:
            return None, self._profiles.base
        Reference.parse(adapter)
        resolution = await self._resolver.resolve(tenant, adapter, time_left, canary_key)
        version = resolution.version
        check_base(version.base_fingerprint, self._fingerprint, self._accepted_bases, version.name)
        async with self._again_if_replaced(adapter, version):
            text = await self._profiles.find(version)
        check_vocab_size(text.vocab_size, self.ready.shape.vocab_size, self.ready.max_vocab_size)
        return resolution, text

    @asynccontextmanager
    async def _again_if_replaced(self, adapter: str, version: ResolvedVersion) -> AsyncIterator[None]:
        """A version may be replaced and pruned before it is pulled. Its name is still there, and clients try again."""
        try:
            yield
        except NotFound:
            if Reference.parse(adapter).is_fixed:
                raise
            try:
                await self._resolver.resolve(version.tenant, adapter)
            except NotFound:
                raise adapter_deleted() from None
            raise Unavailable(
                f"{version.name}@{version.number} was replaced and removed before this request could start. Try again.",
                "ADAPTER_CHANGED",
            ) from None

    def _count_usage(
        self, tenant: str, resolution: Resolution | None, prompt_tokens: int, generation: OpenGeneration
    ) -> None:
        """However the request ended. One that never got to a token is free."""
        if not generation.generated_tokens:
            return
        version = resolution.version if resolution else None
        key = UsageKey(tenant, version.name, version.number) if version else UsageKey(tenant, "", 0)
        tally = Tally(1, prompt_tokens, generation.generated_tokens, generation.cached_tokens, int(time()))
        self.usage.count(key, tally)

    def _start_job(self, job: jobs.Job) -> None:
        self._loader.start(job)

    def _handle(self, event: protocol.Event) -> None:
        match event:
            case protocol.Tokens():
                self._generations.on_tokens(event)
            case protocol.Started():
                self._generations.on_started(event)
            case protocol.Ended():
                self._generations.on_ended(event)
            case protocol.PromptLogprobs():
                self._generations.on_prompt_logprobs(event)
            case protocol.Fetch():
                self._adapters.fetch(event.key)
            case protocol.Release():
                self._adapters.offer_released(event.key)
            case protocol.Loaded():
                self._metrics.host_load.observe(event.seconds)
                self._adapters.slot_loaded(event.key)
            case protocol.Snapshot():
                self._snapshot = event
                self._adapters.slots_seen(slot.key for slot in event.slots)

    def _slot_status(self, slot: protocol.SlotView) -> pb.SlotStatus:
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
        gauge("adapter_tokenizers", "Tokenizers in memory for adapters.", lambda: len(self._profiles.tokenizers))
        usage = self.usage
        counter("usage_dropped", "Requests that are missing from the usage records.", lambda: usage.dropped_requests)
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
