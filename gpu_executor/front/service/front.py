"""Wires the front's parts to a ready engine, and takes each request through them.

A request to generate goes this way (`Front._start_generation`):

1. admission.py counts it against the queue's limit, and resolves its adapter to a version.
2. requests.py checks it, with prompts.py for its template, tokenizer and images, and structures.py for its grammar.
3. admission.py leases the version, which ../adapters/ then brings into the host cache for the engine.
4. generations.py submits each of its samples to the engine (engine_process.py), and receives their tokens.
5. replies.py makes the reply's messages of those.

A call that samples nothing takes the first and third of these steps too (`Front._start_scoring`). head_calls.py or
choosing.py reads it and makes its reply, and scorings.py submits its sequences.
"""

import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

from gpu_executor import protocol
from gpu_executor.front.adapters import jobs
from gpu_executor.front.adapters.host_cache import HostCache
from gpu_executor.front.adapters.loader import Loader, LoadLimits
from gpu_executor.front.adapters.record import ResolvedVersion
from gpu_executor.front.adapters.registry import AdapterRegistry, Capacity
from gpu_executor.front.adapters.reports import UsageReporter
from gpu_executor.front.adapters.resolver import Resolution, Resolver
from gpu_executor.front.adapters.spill_file import SpillFile
from gpu_executor.front.adapters.store_client import StoreClient
from gpu_executor.front.adapters.store_sync import StoreSync
from gpu_executor.front.images.reader import ImageLimits, ImageReader
from gpu_executor.front.service.admission import Admission, QueueLimit, ServedModel
from gpu_executor.front.service.choosing import Chooser, count_labels
from gpu_executor.front.service.engine_process import EngineProcess
from gpu_executor.front.service.generations import Generations
from gpu_executor.front.service.head_calls import HeadCalls
from gpu_executor.front.service.head_inputs import count_inputs
from gpu_executor.front.service.metrics import Metrics
from gpu_executor.front.service.prompts import PromptReader
from gpu_executor.front.service.replies import OpenGeneration, name_adapter
from gpu_executor.front.service.requests import RequestReader, check_cache_salt, check_ids, count_samples
from gpu_executor.front.service.scorings import MAX_WINDOW, OpenScoring, ScoringCall, Scorings
from gpu_executor.front.service.settings import ExecutorSettings
from gpu_executor.front.service.structures import StructureReader
from gpu_executor.front.text.profiles import Profiles
from gpu_executor.front.text.sandboxes import Sandboxes
from loradock.errors import InvalidArgument, Unavailable
from loradock.serving import logs
from loradock.serving.calls import Calls
from loradock.v1 import executor_pb2 as pb

ScoringRequest = pb.ClassifyRequest | pb.EmbedRequest | pb.RerankRequest | pb.ChooseRequest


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
        self._profiles = Profiles(model.handling, store.text_profile)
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
        self._queue = QueueLimit(settings.max_batch + settings.max_queue, settings.max_tenant_requests)
        self._admission = Admission(model, self._queue, self._resolver, self._adapters, self._profiles)
        self._sandboxes = Sandboxes()
        self._images = model.vision and ImageReader(model.vision, _image_limits(settings, ready), model.accepted_bases)
        self._prompts = PromptReader(
            ready.max_model_len,
            settings.max_prompt_size,
            self._sandboxes,
            calls.tenants("generate"),
            self._images or ready.image_refusal,
        )
        self._reader = RequestReader(self._prompts, StructureReader(self._prompts, self._sandboxes))
        self._generations = Generations(engine.send, metrics, settings.max_backlog)
        self._scorings = Scorings(engine.send, metrics, self._generations)
        self.usage = UsageReporter(store, settings.usage_interval)
        self._export_metrics()

    async def generate(self, request: pb.GenerateRequest, tenant: str, time_left: float | None) -> pb.GenerateResponse:
        async with self._start_generation(request, tenant, time_left, streaming=False) as (generation, resolution):
            reply = await generation.whole_reply()
            name_adapter(reply, resolution)
            generation.describe_start(reply)
            return reply

    async def generate_stream(
        self,
        request: pb.GenerateRequest,
        tenant: str,
        time_left: float | None,
        write: Callable[[pb.GenerateStreamResponse], Awaitable[None]],
    ) -> None:
        """Passes each message of the reply to `write`. The first names the version that answers."""
        async with self._start_generation(request, tenant, time_left, streaming=True) as (generation, resolution):
            first = await generation.next_message()
            name_adapter(first, resolution)
            generation.describe_start(first)
            await write(first)
            while generation.open_samples:
                await write(await generation.next_message())

    @asynccontextmanager
    async def _start_generation(
        self, request: pb.GenerateRequest, tenant: str, time_left: float | None, streaming: bool
    ) -> AsyncIterator[tuple[OpenGeneration, Resolution | None]]:
        """Admits, checks and submits the request. Leaving the block cancels what is left of it and counts its usage."""
        canary_key = request.canary_key or secrets.token_hex(8)  # without a key, its side of a canary is random
        summary = logs.summary()
        with self.usage.counting(tenant, summary):
            samples = count_samples(request)
            async with self._admission.admit(tenant, request.adapter, canary_key, time_left, samples) as admitted:
                checked = await self._reader.read(request, tenant, admitted.handling)
                summary.prompt_tokens = len(checked.prompt)
                async with self._admission.lease(admitted) as adapter:
                    with self._generations.submit(checked, tenant, adapter, admitted.arrived, streaming) as generation:
                        try:
                            yield generation, admitted.resolution
                        finally:
                            summary.completion_tokens = generation.generated_tokens
                            summary.cached_tokens = generation.cached_tokens
                            summary.first_token_seconds = generation.first_token_seconds

    async def classify(self, request: pb.ClassifyRequest, tenant: str, time_left: float | None) -> pb.ClassifyResponse:
        async with self._start_scoring(request, tenant, time_left) as scoring:
            return scoring.completed(await HeadCalls(scoring, self.ready.model.hidden_size).classify(request))

    async def embed(self, request: pb.EmbedRequest, tenant: str, time_left: float | None) -> pb.EmbedResponse:
        async with self._start_scoring(request, tenant, time_left) as scoring:
            return scoring.completed(await HeadCalls(scoring, self.ready.model.hidden_size).embed(request))

    async def rerank(self, request: pb.RerankRequest, tenant: str, time_left: float | None) -> pb.RerankResponse:
        async with self._start_scoring(request, tenant, time_left) as scoring:
            return scoring.completed(await HeadCalls(scoring, self.ready.model.hidden_size).rerank(request))

    async def choose(self, request: pb.ChooseRequest, tenant: str, time_left: float | None) -> pb.ChooseResponse:
        async with self._start_scoring(request, tenant, time_left) as scoring:
            return scoring.completed(await Chooser(scoring).choose(request))

    @asynccontextmanager
    async def _start_scoring(
        self, request: ScoringRequest, tenant: str, time_left: float | None
    ) -> AsyncIterator[OpenScoring]:
        """Admits a call that samples nothing. Leaving the block counts its usage."""
        with self.usage.counting(tenant, logs.summary()):
            options: pb.ChooseRequest | pb.InputOptions
            if isinstance(request, pb.ChooseRequest):
                options, count = request, count_labels(request)
            else:
                options = request.options
                count = count_inputs(request.pairs if isinstance(request, pb.RerankRequest) else request.inputs)
            check_cache_salt(options.cache_salt)
            # It takes half of what is free, so that the tenant's chats still find room beside it.
            window = max(min(count, MAX_WINDOW, self._queue.room_of(tenant) // 2), 1)
            canary_key = options.canary_key or secrets.token_hex(8)
            async with self._admission.admit(tenant, request.adapter, canary_key, time_left, window) as admitted:
                lease = partial(self._admission.lease, admitted)
                call = ScoringCall(admitted, lease, window, options.cache_salt, options.priority)
                yield OpenScoring(self._scorings, self._prompts, call)

    async def tokenize(self, request: pb.TokenizeRequest, tenant: str, time_left: float | None) -> pb.TokenizeResponse:
        async with self._admission.admit(tenant, request.adapter, request.canary_key or None, time_left) as admitted:
            tokenizer = admitted.handling.need_tokenizer("text")
            ids = (await self._prompts.read(request, tenant, admitted.handling, must_fit=False)).token_ids
            logs.summary().prompt_tokens = len(ids)
            reply = pb.TokenizeResponse(token_ids=ids, max_model_len=self.ready.max_model_len)
            reply.adapter_version = admitted.resolution.version.number if admitted.resolution else 0
            if request.token_texts:
                await self._prompts.run_by_size(len(ids), reply.token_texts.extend, map(tokenizer.piece, ids))
            return reply

    async def detokenize(
        self, request: pb.DetokenizeRequest, tenant: str, time_left: float | None
    ) -> pb.DetokenizeResponse:
        if len(request.token_ids) > self.ready.max_model_len:
            raise InvalidArgument(
                f"Send at most {self.ready.max_model_len} tokens, as the context has.", "OUT_OF_RANGE"
            )
        async with self._admission.admit(tenant, request.adapter, request.canary_key or None, time_left) as admitted:
            tokenizer = admitted.handling.need_tokenizer("text")
            check_ids("token_ids", request.token_ids, admitted.handling)
            hidden = tokenizer.special_ids if request.skip_special_tokens else ()
            ids = [id for id in request.token_ids if id not in hidden]
            return pb.DetokenizeResponse(text=await self._prompts.run_by_size(len(ids), tokenizer.decode, ids, True))

    def unload(self, tenant: str, name: str) -> pb.UnloadAdapterResponse:
        unloaded, pinned = self._adapters.unload(tenant, name)
        return pb.UnloadAdapterResponse(unloaded_versions=unloaded, pinned_versions=pinned)

    def reset_prefix_cache(self, tenant: str) -> None:
        self._generations.reset_prefix_cache(tenant)

    def background_work(self) -> list[Coroutine[Any, Any, str | None]]:
        """Returns the loops that keep the front going. None of them ends while the executor is well."""
        return [
            self._engine.run(self._on_engine_event),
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
                max_batch=ready.max_batch,
                slots=[self._slot_status(slot) for slot in snapshot.slots],
                waiting_adapters=self._waiting_adapters(),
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
        self._scorings.close(error)
        self._loader.close(error)
        self._sandboxes.close()
        self._profiles.close()
        if self._images:
            self._images.close()

    def _start_job(self, job: jobs.Job) -> None:
        self._loader.start(job)

    def _on_engine_event(self, event: protocol.Event) -> None:
        match event:
            case protocol.Tokens():
                self._generations.on_tokens(event)
            case protocol.Drafted():
                self._generations.on_drafted(event)
            case protocol.Started():
                self._generations.on_started(event)
                self._scorings.on_started(event)
            case protocol.Ended():
                self._generations.on_ended(event)
                self._scorings.on_ended(event)
            case protocol.PromptLogprobs():
                self._generations.on_prompt_logprobs(event)
                self._scorings.on_output(event)
            case protocol.Pooled():
                self._scorings.on_output(event)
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

    def _waiting_adapters(self) -> list[pb.WaitingAdapter]:
        running = {slot.key for slot in self._snapshot.slots if slot.requests}
        waiting = (record for key, record in self._adapters.records.items() if record.leases and key not in running)
        return [pb.WaitingAdapter(tenant=record.key.tenant, name=record.latest.name) for record in waiting]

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
        gauge("open_requests", "Samples that count against the queue's limit.", lambda: self._queue.open)
        gauge("known_adapters", "Adapters that the front keeps a record of.", lambda: len(self._adapters.records))
        counter("pull_retries", "Pulls that were cut or damaged, and tried again.", lambda: self._loader.retries)
        counter("compactions", "Times that the pool was compacted.", lambda: self._snapshot.counters.compactions)
        counter("drafted_tokens", "Tokens guessed and checked ahead.", lambda: self._snapshot.counters.drafted_tokens)
        counter("accepted_tokens", "Drafted tokens that were right.", lambda: self._snapshot.counters.accepted_tokens)
        counter("encoded_images", "Runs of the vision tower.", lambda: self._snapshot.counters.encoded_images)
        gauge(
            "image_buffer_used_bytes",
            "Host memory that the processed images of open requests take.",
            lambda: self._images.buffer.held_bytes if self._images else 0,
        )
        gauge("states", "Recurrent states that fit, live and saved.", lambda: self.ready.states)
        gauge(
            "saved_states", "Recurrent states that later requests can start from.", lambda: self._snapshot.saved_states
        )
        counter(
            "stateless_tokens",
            "Tokens that had cached KV pages, and ran again for lack of a saved state.",
            lambda: self._snapshot.counters.stateless_tokens,
        )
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


def _image_limits(settings: ExecutorSettings, ready: protocol.Ready) -> ImageLimits:
    return ImageLimits(
        count=settings.max_images,
        size=settings.max_image_size,
        pixels=settings.max_image_pixels,
        buffer_size=settings.image_buffer_size,
        workers=settings.image_workers,
        tokens=ready.max_image_tokens,
    )
