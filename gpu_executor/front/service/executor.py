"""Implements ExecutorService of protos/loradock/v1/executor.proto, and starts and stops the executor."""

import asyncio
import gc
import logging
from contextlib import suppress
from typing import TypeVar

import grpc
from google.protobuf.message import DecodeError
from prometheus_client import CollectorRegistry

from gpu_executor.front.adapters.host_cache import HostCache
from gpu_executor.front.adapters.recency import Recency
from gpu_executor.front.adapters.reports import LimitsReporter
from gpu_executor.front.adapters.spill_file import SpillFile
from gpu_executor.front.adapters.store_client import StoreClient
from gpu_executor.front.images.reader import ServedVision
from gpu_executor.front.service.admission import ServedModel
from gpu_executor.front.service.config_check import check_config
from gpu_executor.front.service.engine_process import EngineProcess
from gpu_executor.front.service.front import Front
from gpu_executor.front.service.metrics import Metrics
from gpu_executor.front.service.replies import MAX_REPLY_BYTES
from gpu_executor.front.service.settings import ExecutorSettings, RemoteStoreSettings
from gpu_executor.front.text.base import read_base_text
from gpu_executor.front.text.handling import TextHandling
from gpu_executor.front.torchless import torch_hidden
from gpu_executor.protocol import BaseTokenizer
from loradock.errors import FailedPrecondition, ResourceExhausted, Unavailable
from loradock.executor_limits import ExecutorLimits
from loradock.fingerprint import fingerprint
from loradock.formats.device_adapter import DeviceTarget
from loradock.model_files import ModelFiles, default_model_id
from loradock.names import check_name
from loradock.rpc import ChannelSecurity
from loradock.serving.access import Caller
from loradock.serving.calls import Calls, Context
from loradock.serving.event_loop import cancel_and_wait
from loradock.unapplied import unapplied
from loradock.v1 import executor_pb2 as pb
from loradock.v1.executor_pb2_grpc import add_ExecutorServiceServicer_to_server
from loradock_kernels.tuning import PAGE_TOKENS

log = logging.getLogger(__name__)

Reply = TypeVar("Reply", pb.TokenizeResponse, pb.DetokenizeResponse)

_REPORT_SECONDS = 2.0  # that a start or a stop waits for the store to take a report


class Executor:
    name = "loradock.v1.ExecutorService"

    _front: Front  # from the end of `start`; `Calls` refuses the RPCs that need it until then
    _limits: LimitsReporter

    def __init__(
        self,
        settings: ExecutorSettings,
        calls: Calls,
        registry: CollectorRegistry,
        store: RemoteStoreSettings,
        default_id: str,
    ) -> None:
        """Sets up what needs no model. `default_id` names the executor unless the settings do; pass `Server.name`."""
        self._settings = settings
        self._calls = calls
        self._id = settings.executor_id or default_id
        self._model_id = settings.model_id or default_model_id(settings.model)
        self._store = _connect(store, self._model_id, settings.store_timeout)
        self._recency = Recency(settings.redis_url, self._model_id, self._id) if settings.redis_url else None
        self._spill_file = SpillFile(settings.spill_dir)
        self._cache = HostCache(settings.host_cache_size, beside_nccl=settings.tensor_parallel > 1)
        self._engine = EngineProcess()
        self._tasks: list[asyncio.Task[str | None]] = []
        self._metrics = Metrics(registry)
        self._metrics.export_status(self._status)

    def register(self, server: grpc.aio.Server) -> None:
        add_ExecutorServiceServicer_to_server(self, server)  # type: ignore[arg-type]

    async def start(self) -> None:
        """Loads the model and starts the front. The base model is served even without the store and Redis."""
        log.info("loading the model", extra={"model": self._settings.model})
        files = await asyncio.to_thread(ModelFiles.open, self._settings.model)
        model = await self._load_model(files)
        self._front = Front(
            self._settings, model, self._engine, self._cache, self._spill_file, self._store, self._metrics, self._calls
        )
        work = self._front.background_work() + ([self._keep_recency(self._recency)] if self._recency else [])
        self._limits = LimitsReporter(self._store, self._id, self._describe_limits(model))
        self._tasks = [asyncio.create_task(one) for one in [*work, self._limits.keep_reporting()]]
        with suppress(TimeoutError):  # so that an upload that follows `ready` is held to them
            await asyncio.wait_for(self._limits.first_try_ended.wait(), _REPORT_SECONDS)
        gc.freeze()  # a full collection would otherwise walk all that was imported, and stall every stream
        ready = model.ready
        log.info(
            "model loaded",
            extra={
                "device": ready.device,
                "dtype": ready.dtype,
                "context": ready.max_model_len,
                "fingerprint": model.fingerprint,
            },
        )
        if ready.max_batch < self._settings.max_batch:
            message = "fewer requests than --max-batch run at once, since each needs a state; see --state-cache-size"
            log.info(message, extra={"requests": ready.max_batch, "states": ready.states})
        for replacement in ready.replacements:
            log.warning("a kernel is replaced", extra=replacement._asdict())
        if ready.tuning_file:
            log.info("using tuned settings", extra={"file": ready.tuning_file})
        else:
            log.info("using default settings; `loradock tune` with the same flags may find faster ones")
        if ready.self_check_seconds is not None:
            log.info("self-check passed", extra={"seconds": round(ready.self_check_seconds, 1)})

    async def _load_model(self, files: ModelFiles) -> ServedModel:
        settings = self._settings
        for warning in await asyncio.to_thread(unapplied, files, settings.ignore):
            log.warning("%s", warning)
        await self._engine.start(settings.engine_settings(), self._cache.fileno())
        handling = await asyncio.to_thread(self._read_with_transformers, files)
        ready = await self._engine.wait_ready(
            BaseTokenizer(handling.tokenizer.backend.to_str() if handling.tokenizer else None)
        )
        weights = "" if settings.random_weights else await asyncio.to_thread(fingerprint, files)
        vision = None
        if not ready.image_refusal:
            vision = await asyncio.to_thread(ServedVision.read, files, ready.model, settings.random_weights)
        elif ready.model.vision and settings.images == "auto":
            log.warning("images are refused", extra={"cause": ready.image_refusal})
        return ServedModel(ready, handling, weights, settings.accept_base, vision)

    def _read_with_transformers(self, files: ModelFiles) -> TextHandling:
        with torch_hidden():
            check_config(files)
            settings = self._settings
            return read_base_text(files, settings.exact_tokenizer, settings.response_format, settings.chat_template)

    def _describe_limits(self, model: ServedModel) -> ExecutorLimits:
        ready = model.ready
        target = DeviceTarget(ready.model, ready.dtype, ready.fp8, self._settings.max_rank, ready.max_vocab_size)
        return ExecutorLimits(
            max_rank=target.max_rank,
            max_vocab_size=target.max_vocab_size,
            pool_bytes=ready.pool_bytes,
            host_cache_bytes=self._cache.size,
            dtype=target.dtype,
            fp8=target.fp8,
            base_fingerprint=model.fingerprint,
            accepted_bases=model.accepted_bases,
            ranks=ready.ranks,
        )

    async def wait_failed(self) -> str:
        (task, *_), _ = await asyncio.wait(self._tasks, return_when=asyncio.FIRST_COMPLETED)
        if error := task.exception():
            log.error("a background task failed", exc_info=error)
        reason = f"The front failed: {error!r}." if error else str(task.result())
        # The reason may hold another tenant's data, so it goes to the log only.
        self._front.close(Unavailable("The executor's engine failed, and it is stopping. Try again.", "ENGINE_FAILED"))
        return reason

    async def leave(self) -> None:
        """Ends the requests that are still open, and then tells the store of their usage, and that we are gone."""
        if not self._tasks:
            return
        self._front.close(Unavailable("The server is stopping. Try again.", "STOPPING"))
        await cancel_and_wait(self._tasks)
        with suppress(TimeoutError):
            await asyncio.wait_for(asyncio.gather(self._front.usage.flush(), self._limits.withdraw()), _REPORT_SECONDS)
        if lost := self._front.usage.unreported_requests:
            log.error("the store did not take the last usage records", extra={"requests": lost})

    async def close(self) -> None:
        await self._engine.close()
        await self._store.close()
        if self._recency:
            await self._recency.close()
        self._cache.close()
        self._spill_file.close()

    async def Generate(self, request: pb.GenerateRequest, context: Context) -> pb.GenerateResponse:
        async with self._calls.handle(context, "Generate", "generate", adapter=request.adapter) as caller:
            return await self._front.generate(request, caller.tenant, context.time_remaining())

    async def GenerateStream(self, stream: pb.GenerateStreamRequest, context: Context) -> None:
        async with self._calls.handle(context, "GenerateStream", "generate", adapter=stream.request.adapter) as caller:
            await self._front.generate_stream(stream.request, caller.tenant, context.time_remaining(), context.write)

    async def Classify(self, request: pb.ClassifyRequest, context: Context) -> pb.ClassifyResponse:
        async with self._calls.handle(context, "Classify", "generate", adapter=request.adapter) as caller:
            return await self._front.classify(request, caller.tenant, context.time_remaining())

    async def Embed(self, request: pb.EmbedRequest, context: Context) -> pb.EmbedResponse:
        async with self._calls.handle(context, "Embed", "generate", adapter=request.adapter) as caller:
            return await self._front.embed(request, caller.tenant, context.time_remaining())

    async def Rerank(self, request: pb.RerankRequest, context: Context) -> pb.RerankResponse:
        async with self._calls.handle(context, "Rerank", "generate", adapter=request.adapter) as caller:
            return await self._front.rerank(request, caller.tenant, context.time_remaining())

    async def Choose(self, request: pb.ChooseRequest, context: Context) -> pb.ChooseResponse:
        async with self._calls.handle(context, "Choose", "generate", adapter=request.adapter) as caller:
            return await self._front.choose(request, caller.tenant, context.time_remaining())

    async def Tokenize(self, request: pb.TokenizeRequest, context: Context) -> pb.TokenizeResponse:
        async with self._calls.handle(context, "Tokenize", "generate", adapter=request.adapter) as caller:
            return _within_one_message(await self._front.tokenize(request, caller.tenant, context.time_remaining()))

    async def Detokenize(self, request: pb.DetokenizeRequest, context: Context) -> pb.DetokenizeResponse:
        async with self._calls.handle(context, "Detokenize", "generate", adapter=request.adapter) as caller:
            return _within_one_message(await self._front.detokenize(request, caller.tenant, context.time_remaining()))

    async def GetStatus(self, request: pb.GetStatusRequest, context: Context) -> pb.GetStatusResponse:
        async with self._calls.handle(context, "GetStatus", any_phase=True) as caller:
            reply = pb.GetStatusResponse(tenant=caller.tenant)
            for record in await self._recency.read_fleet() if self._recency else ():
                with suppress(DecodeError):
                    reply.fleet.append(_as_seen_by(caller, pb.ExecutorStatus.FromString(record)))
            reply.executor.CopyFrom(_as_seen_by(caller, self._status()))
            return reply

    async def GetMetrics(self, request: pb.GetMetricsRequest, context: Context) -> pb.GetMetricsResponse:
        if self._calls.is_keyless_http(context):  # routers scrape so
            return self._metrics_for(Caller("", frozenset(), ""))
        async with self._calls.handle(context, "GetMetrics", any_phase=True) as caller:
            return self._metrics_for(caller)

    async def PinAdapter(self, request: pb.PinAdapterRequest, context: Context) -> pb.PinAdapterResponse:
        async with self._calls.handle(context, "PinAdapter", "admin") as caller:
            await self._front.store_sync.pin(caller.tenant, check_name(request.name))
            return pb.PinAdapterResponse()

    async def UnpinAdapter(self, request: pb.UnpinAdapterRequest, context: Context) -> pb.UnpinAdapterResponse:
        async with self._calls.handle(context, "UnpinAdapter", "admin") as caller:
            await self._front.store_sync.unpin(caller.tenant, check_name(request.name))
            return pb.UnpinAdapterResponse()

    async def UnloadAdapter(self, request: pb.UnloadAdapterRequest, context: Context) -> pb.UnloadAdapterResponse:
        async with self._calls.handle(context, "UnloadAdapter", "upload") as caller:
            return self._front.unload(caller.tenant, check_name(request.name))

    async def ResetPrefixCache(
        self, request: pb.ResetPrefixCacheRequest, context: Context
    ) -> pb.ResetPrefixCacheResponse:
        async with self._calls.handle(context, "ResetPrefixCache", "generate") as caller:
            self._front.reset_prefix_cache(caller.tenant)
            return pb.ResetPrefixCacheResponse()

    def _metrics_for(self, caller: Caller) -> pb.GetMetricsResponse:
        status = _as_seen_by(caller, self._status())
        return pb.GetMetricsResponse(text=self._metrics.text(), executor=status, tenant=caller.tenant)

    def _status(self) -> pb.ExecutorStatus:
        status = pb.ExecutorStatus(
            executor_id=self._id,
            ready=self._calls.phase == "serving",
            model_id=self._model_id,
            max_slots=self._settings.max_slots,
            max_batch=self._settings.max_batch,
            max_rank=self._settings.max_rank,
            prefix_cache=self._settings.prefix_cache,
            kv_page_tokens=PAGE_TOKENS,
            store_reachable=self._store.reachable,
            redis_reachable=self._recency.reachable if self._recency else None,
        )
        if self._tasks:
            self._front.fill_status(status)
        return status

    async def _keep_recency(self, recency: Recency) -> None:
        hottest = await recency.read_hottest(self._settings.max_slots)
        await asyncio.gather(
            self._front.store_sync.preload(hottest),
            recency.write_behind(self._front.eviction_order, lambda: self._status().SerializeToString()),
        )


def _connect(store: RemoteStoreSettings, model_id: str, timeout: float) -> StoreClient:
    key = (store.store_api_key or "").strip()
    if not (key.isascii() and key.isprintable()):
        raise FailedPrecondition("--store-api-key is not a key as `loradock keys add` prints them.")
    security = ChannelSecurity(store.store_tls_ca, store.store_tls_cert, store.store_tls_key, store.store_tls)
    return StoreClient(store.store_address, security, key, model_id, timeout)


def _within_one_message(reply: Reply) -> Reply:
    if reply.ByteSize() > MAX_REPLY_BYTES:
        raise ResourceExhausted("The reply is over 4 MiB, the limit of one gRPC message. Send less.", "REPLY_TOO_LARGE")
    return reply


def _as_seen_by(caller: Caller, status: pb.ExecutorStatus) -> pb.ExecutorStatus:
    if "executor" not in caller.roles:
        own = [slot for slot in status.slots if slot.tenant == caller.tenant]
        del status.slots[:]
        status.slots.extend(own)
        waiting = [adapter for adapter in status.waiting_adapters if adapter.tenant == caller.tenant]
        del status.waiting_adapters[:]
        status.waiting_adapters.extend(waiting)
    return status
