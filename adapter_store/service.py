"""AdapterStoreService. Protobuf types end here, and so does the event loop: all else runs in lanes."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import asdict
from typing import Any, TypeVar

import grpc
from prometheus_client import CollectorRegistry

from adapter_store.catalog import garbage
from adapter_store.catalog.adapters import Found
from adapter_store.catalog.layout import Scope
from adapter_store.catalog.records import Pin
from adapter_store.lanes import Lane
from adapter_store.metrics import StoreMetrics
from adapter_store.parts import Parts
from adapter_store.settings import StoreSettings
from adapter_store.uploads import Contents, DeclaredFile, IncomingUpload, Source
from adapter_store.validation import PackOptions
from loradock.adapter_files import MAX_UNUSED_FILES
from loradock.errors import Cancelled, DeadlineExceeded, InvalidArgument
from loradock.names import Reference, check_name
from loradock.serving.access import Caller
from loradock.serving.calls import Calls, Context
from loradock.settings import MIB
from loradock.v1 import adapter_store_pb2 as pb
from loradock.v1 import adapter_store_pb2_grpc

Result = TypeVar("Result")

_DEFAULT_PAGE = 100
_MAX_PAGE = 1000
_MAX_HELD_VERSIONS = 1000


class AdapterStore:
    name = "loradock.v1.AdapterStoreService"

    def __init__(self, settings: StoreSettings, calls: Calls, registry: CollectorRegistry) -> None:
        self._settings = settings
        self._calls = calls
        self._metrics = StoreMetrics(registry)
        self._lookups = Lane("lookup", 32)
        self._polls = Lane("poll", 8)
        self._changes = Lane("change", 8)
        self._sweeps = Lane("gc", 1)
        self._parts: Parts

    def register(self, server: grpc.aio.Server) -> None:
        servicer: Any = self  # the methods are coroutines, which the generated base class does not allow for
        adapter_store_pb2_grpc.add_AdapterStoreServiceServicer_to_server(servicer, server)

    async def start(self) -> None:
        self._parts = await self._changes.start(Parts, self._settings, self._metrics)

    async def wait_failed(self) -> str:
        """Never returns: the store has no state to lose, and recovers with its back end."""
        return await asyncio.Future()

    async def close(self) -> None:
        for lane in (self._lookups, self._polls, self._changes, self._sweeps):
            lane.close()
        if hasattr(self, "_parts"):
            await asyncio.to_thread(self._parts.close)

    async def UploadAdapter(
        self, requests: AsyncIterator[pb.UploadAdapterRequest], context: Context
    ) -> pb.UploadAdapterResponse:
        async with self._calls.handle(context, "UploadAdapter", "upload") as caller:
            seconds = self._settings.transfer_timeout
            first = await _receive(requests, seconds)
            if first is None or not first.HasField("header"):
                raise InvalidArgument("An upload must begin with its header.", "BAD_UPLOAD")
            files = [DeclaredFile(file.name, file.size_bytes, file.sha256) for file in first.header.files]
            chunks = _chunks(requests, asyncio.get_running_loop(), seconds)
            contents = Contents(files, chunks, first.header.unused_files[:MAX_UNUSED_FILES])
            return pb.UploadAdapterResponse(**await self._upload(caller, first.header, lambda: contents))

    async def ImportAdapter(self, request: pb.ImportAdapterRequest, context: Context) -> pb.ImportAdapterResponse:
        async with self._calls.handle(context, "ImportAdapter", "upload") as caller:
            source = self._parts.imports.source(request.url, caller.tenant)
            return pb.ImportAdapterResponse(**await self._upload(caller, request, source))

    async def ResolveAdapter(self, request: pb.ResolveAdapterRequest, context: Context) -> pb.ResolveAdapterResponse:
        async with self._calls.handle(context, "ResolveAdapter") as caller:
            return pb.ResolveAdapterResponse(version=_version(await self._resolve(caller, request, context)))

    async def PullAdapter(self, request: pb.PullAdapterRequest, context: Context) -> None:
        async with self._calls.handle(context, "PullAdapter", "upload", "executor") as caller:
            found = await self._resolve(caller, request, context)
            version: pb.AdapterVersion | None = _version(found)

            async def write(chunk: bytes) -> None:
                nonlocal version
                try:
                    async with asyncio.timeout(self._settings.transfer_timeout):
                        await context.write(pb.PullAdapterResponse(version=version, chunk=chunk))
                except TimeoutError:
                    raise _too_slow("pull") from None
                version = None

            await self._parts.pulls.send(found, write)

    async def GetTextProfile(self, request: pb.GetTextProfileRequest, context: Context) -> pb.GetTextProfileResponse:
        async with self._calls.handle(context, "GetTextProfile", "upload", "executor") as caller:
            found = await self._resolve(caller, request, context)
            profile = await self._read(self._lookups, context, lambda: self._parts.pulls.profile(found))
            return pb.GetTextProfileResponse(profile=profile)

    async def GetAdapter(self, request: pb.GetAdapterRequest, context: Context) -> pb.GetAdapterResponse:
        async with self._calls.handle(context, "GetAdapter") as caller:
            scope = self._scope(caller.tenant, request.model_id)
            name = check_name(request.name)

            def get() -> pb.Adapter:
                manifest = self._parts.catalog.get(scope, name)
                versions = [_version(Found(scope, name, version)) for version in manifest.versions]
                pinned = Pin(scope.tenant, name, manifest.first) in self._parts.states.read(scope.model_id).pins
                current = versions[manifest.current - manifest.first]
                return pb.Adapter(name=name, current=current, versions=versions, pinned=pinned)

            return pb.GetAdapterResponse(adapter=await self._read(self._lookups, context, get))

    async def ListAdapters(self, request: pb.ListAdaptersRequest, context: Context) -> pb.ListAdaptersResponse:
        async with self._calls.handle(context, "ListAdapters") as caller:
            scope = self._scope(caller.tenant, request.model_id)

            def list_page() -> pb.ListAdaptersResponse:
                size = min(request.page_size or _DEFAULT_PAGE, _MAX_PAGE)
                page, token = self._parts.catalog.page(scope, size, request.page_token)
                pins = set(self._parts.states.read(scope.model_id).pins)
                adapters = [
                    pb.Adapter(name=it.name, current=_version(it), pinned=Pin(scope.tenant, it.name, first) in pins)
                    for it, first in page
                ]
                return pb.ListAdaptersResponse(adapters=adapters, next_page_token=token)

            return await self._changes.start(list_page)

    async def RollbackAdapter(self, request: pb.RollbackAdapterRequest, context: Context) -> pb.RollbackAdapterResponse:
        async with self._calls.handle(context, "RollbackAdapter", "upload") as caller:
            scope = self._scope(caller.tenant, request.model_id)
            name = check_name(request.name)
            found = await self._changes.start(self._parts.catalog.rollback, scope, name, request.version or None)
            return pb.RollbackAdapterResponse(version=_version(found))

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
            return pb.CollectGarbageResponse(**asdict(collected))

    async def ListModels(self, request: pb.ListModelsRequest, context: Context) -> pb.ListModelsResponse:
        async with self._calls.handle(context, "ListModels"):
            return pb.ListModelsResponse(model_ids=list(self._parts.models))

    async def SetPin(self, request: pb.SetPinRequest, context: Context) -> pb.SetPinResponse:
        async with self._calls.handle(context, "SetPin", "executor") as caller:
            scope = self._scope(caller.acting_for(request.tenant), request.model_id)
            name = check_name(request.name)
            await self._changes.start(self._parts.states.set_pin, scope, name, request.pinned, request.max_pins)
            return pb.SetPinResponse()

    async def GetModelState(self, request: pb.GetModelStateRequest, context: Context) -> pb.GetModelStateResponse:
        async with self._calls.handle(context, "GetModelState", "executor"):
            model_id = self._parts.model(request.model_id).id
            states = self._parts.states

            def get() -> pb.GetModelStateResponse:
                state = states.read(model_id)
                pins = [_version(found) for found in states.pinned_versions(model_id, state.pins).values()]
                reply = pb.GetModelStateResponse(pins=pins, deletion_token=state.deletion_token)
                if request.HasField("deletion_cursor"):
                    recent = states.deletions.since(model_id, request.deletion_cursor)
                    reply.deletion_cursor = recent.cursor
                    reply.missed_deletions = recent.missed
                    for one in recent.deleted:
                        reply.deleted.add(tenant=one.tenant, name=one.name, last_version=one.last_number)
                return reply

            return await self._read(self._polls, context, get)

    async def FindDeleted(self, request: pb.FindDeletedRequest, context: Context) -> pb.FindDeletedResponse:
        async with self._calls.handle(context, "FindDeleted", "executor") as caller:
            if len(request.versions) > _MAX_HELD_VERSIONS:
                raise InvalidArgument(f"Ask about at most {_MAX_HELD_VERSIONS} versions at once.", "TOO_MANY_VERSIONS")
            versions = [
                (self._scope(caller.acting_for(held.tenant), request.model_id), check_name(held.name), held.digest)
                for held in request.versions
            ]
            gone = await self._read(self._polls, context, lambda: self._parts.states.are_deleted(versions))
            return pb.FindDeletedResponse(deleted=[held for n, held in enumerate(request.versions) if gone[n]])

    def _scope(self, tenant: str, model_id: str) -> Scope:
        return Scope(tenant, self._parts.model(model_id).id)

    async def _read(self, lane: Lane, context: Context, call: Callable[[], Result]) -> Result:
        """Gives up just before the caller would, who thus learns that it is the storage that hangs."""
        remaining = context.time_remaining()
        seconds = self._settings.s3_timeout if remaining is None else min(self._settings.s3_timeout, 0.9 * remaining)
        return await lane.within(seconds, call)

    async def _resolve(
        self,
        caller: Caller,
        request: pb.ResolveAdapterRequest | pb.PullAdapterRequest | pb.GetTextProfileRequest,
        context: Context,
    ) -> Found:
        scope = self._scope(caller.acting_for(request.tenant), request.model_id)
        reference = Reference.parse(request.adapter)
        return await self._read(self._lookups, context, lambda: self._parts.catalog.resolve(scope, reference))

    async def _upload(
        self, caller: Caller, header: pb.UploadHeader | pb.ImportAdapterRequest, source: Source
    ) -> dict[str, Any]:
        """The fields of either kind of reply."""
        base = self._parts.model(header.model_id)
        asked = header.options
        options = PackOptions(asked.fp8, asked.pad, asked.expert_layout, asked.base_text)
        upload = IncomingUpload(Scope(caller.tenant, base.id), check_name(header.name), base, options, source)
        uploaded = await self._parts.uploads.run(upload)
        report = {field.name: getattr(uploaded.verdict, field.name) for field in pb.UploadReport.DESCRIPTOR.fields}
        return {"version": _version(uploaded.found), "report": report, "unchanged": uploaded.unchanged}


def _version(found: Found) -> pb.AdapterVersion:
    version = found.version
    message = pb.AdapterVersion(
        name=found.name,
        version=version.number,
        digest=version.digest,
        size_bytes=version.size_bytes,
        dtype=version.dtype,
        ranks=version.ranks,
        modules=version.modules,
        model_id=found.scope.model_id,
        tenant=found.scope.tenant,
        profile_digest=version.profile_digest,
        text_changes=version.text_changes,
        base_fingerprint=version.base_fingerprint,
    )
    message.create_time.FromMicroseconds(round(version.created * 1e6))
    return message


async def _receive(requests: AsyncIterator[pb.UploadAdapterRequest], seconds: float) -> pb.UploadAdapterRequest | None:
    try:
        async with asyncio.timeout(seconds):
            return await anext(requests, None)
    except TimeoutError:
        raise _too_slow("upload") from None
    except grpc.aio.BaseError:
        raise Cancelled("The client left during the upload.") from None


def _chunks(
    requests: AsyncIterator[pb.UploadAdapterRequest], loop: asyncio.AbstractEventLoop, seconds: float
) -> Iterator[bytes]:
    """The stream's bytes, for an upload's thread. Time is counted by the MiB, so a trickle cannot hold a place."""
    deadline = time.monotonic() + seconds
    received = 0
    while (left := deadline - time.monotonic()) > 0:
        # The second limit is for a loop that has stopped.
        request = asyncio.run_coroutine_threadsafe(_receive(requests, left), loop).result(left + 5)
        if request is None:
            return
        if request.HasField("header"):
            raise InvalidArgument("An upload has one header, at its start.", "BAD_UPLOAD")
        if chunk := request.chunk:
            yield chunk
        if (received := received + len(chunk)) >= MIB:
            deadline = time.monotonic() + seconds
            received = 0
    raise _too_slow("upload")


def _too_slow(what: str) -> DeadlineExceeded:
    return DeadlineExceeded(f"The {what} stalled for longer than the store's --transfer-timeout. Try again.", "STALLED")
