"""AdapterStoreService: its start and end, and the RPCs that clear data away. The others are in `rpcs/`."""

import asyncio
import time
from dataclasses import asdict
from typing import Any

import grpc
from prometheus_client import CollectorRegistry

from adapter_store.catalog import garbage
from adapter_store.catalog.layout import Scope
from adapter_store.metrics import StoreMetrics
from adapter_store.parts import Parts
from adapter_store.rpcs.executors import ExecutorHandlers
from adapter_store.rpcs.reading import ReadingHandlers
from adapter_store.rpcs.releases import ReleaseHandlers
from adapter_store.rpcs.uploads import UploadHandlers
from adapter_store.rpcs.usage import UsageHandlers
from adapter_store.settings import StoreSettings
from loradock.names import check_name
from loradock.serving.calls import Calls, Context
from loradock.usage import HOUR
from loradock.v1 import adapter_store_pb2 as pb
from loradock.v1 import adapter_store_pb2_grpc


class AdapterStore(UploadHandlers, ReadingHandlers, ReleaseHandlers, ExecutorHandlers, UsageHandlers):
    name = "loradock.v1.AdapterStoreService"

    def __init__(self, settings: StoreSettings, calls: Calls, registry: CollectorRegistry) -> None:
        super().__init__(settings, calls)
        self._metrics = StoreMetrics(registry)

    def register(self, server: grpc.aio.Server) -> None:
        servicer: Any = self  # the methods are coroutines, which the generated base class does not allow for
        adapter_store_pb2_grpc.add_AdapterStoreServiceServicer_to_server(servicer, server)

    async def start(self) -> None:
        self._parts = await self._changes.start(Parts, self._settings, self._metrics, self._shares)

    async def wait_failed(self) -> str:
        """Never returns: the store has no state to lose, and recovers with its back end."""
        return await asyncio.Future()

    async def leave(self) -> None:
        """The store has nothing to tell another service."""

    async def close(self) -> None:
        for lane in self._lanes:
            lane.close()
        if hasattr(self, "_parts"):
            await asyncio.to_thread(self._parts.close)

    async def DeleteAdapter(self, request: pb.DeleteAdapterRequest, context: Context) -> pb.DeleteAdapterResponse:
        async with self._calls.handle(context, "DeleteAdapter", "upload") as caller:
            scope = self._scope(caller.tenant, request.model_id)
            await self._changes.start(self._parts.delete, scope, check_name(request.name))
            return pb.DeleteAdapterResponse()

    async def CollectGarbage(self, request: pb.CollectGarbageRequest, context: Context) -> pb.CollectGarbageResponse:
        async with self._calls.handle(context, "CollectGarbage", "admin") as caller:
            scopes = [Scope(caller.tenant, model_id) for model_id in self._parts.models]
            collected = await self._sweeps.start(
                garbage.collect, self._parts.catalog, scopes, self._settings.commit_deadline, request.dry_run
            )
            expired_before = time.time() - self._settings.usage_days * 24 * HOUR
            for scope in () if request.dry_run else scopes:
                await self._sweeps.start(self._parts.usage.expire, scope, expired_before)
            return pb.CollectGarbageResponse(**asdict(collected))
