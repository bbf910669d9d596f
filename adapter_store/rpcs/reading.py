"""The RPCs that find adapters and hand them out."""

from contextlib import nullcontext

from adapter_store.catalog.found import Found
from adapter_store.catalog.manifest import Manifest
from adapter_store.export.exports import Export
from adapter_store.rpcs.base import Handlers
from adapter_store.rpcs.messages import adapter_message, event_message, resolve_message, version_message
from loradock.labels import check_selectors
from loradock.names import Reference, check_name
from loradock.serving.access import Caller
from loradock.serving.calls import Context
from loradock.v1 import adapter_store_pb2 as pb

_DEFAULT_PAGE = 100
_MAX_PAGE = 1000

_Lookup = pb.ResolveAdapterRequest | pb.PullAdapterRequest | pb.GetTextProfileRequest | pb.ExportAdapterRequest


class ReadingHandlers(Handlers):
    async def ResolveAdapter(self, request: pb.ResolveAdapterRequest, context: Context) -> pb.ResolveAdapterResponse:
        async with self._calls.handle(context, "ResolveAdapter") as caller:
            found, manifest = await self._look_up(caller, request.tenant, request, context)
            return resolve_message(found.scope, found.name, manifest, Reference.parse(request.adapter))

    async def PullAdapter(self, request: pb.PullAdapterRequest, context: Context) -> None:
        async with self._calls.handle(context, "PullAdapter", "upload", "executor") as caller:
            found, _ = await self._look_up(caller, request.tenant, request, context)
            version: pb.AdapterVersion | None = version_message(found)
            if caller.local and request.accepts_path and (path := self._parts.pulls.hand_over(found)):
                return await context.write(pb.PullAdapterResponse(version=version, path=bytes(path)))

            async def write(chunk: bytes) -> None:
                nonlocal version
                await self._write(context, pb.PullAdapterResponse(version=version, chunk=chunk), "pull")
                version = None

            # Executors keep to their own --max-pulls, and a refusal would fail the requests that wait.
            with nullcontext() if "executor" in caller.roles else self._parts.pulls.place(caller.tenant):
                await self._parts.pulls.send(found, write)

    async def ExportAdapter(self, request: pb.ExportAdapterRequest, context: Context) -> None:
        async with self._calls.handle(context, "ExportAdapter", "upload") as caller:
            found, _ = await self._look_up(caller, caller.tenant, request, context)
            exports = self._parts.exports
            base = self._parts.model(request.model_id)
            async with exports.open_original(found) if request.original else exports.open(found, base) as export:
                await self._write(context, pb.ExportAdapterResponse(header=_export_header(found, export)), "export")
                async for chunk in exports.chunks(export):
                    await self._write(context, pb.ExportAdapterResponse(chunk=chunk), "export")

    async def GetTextProfile(self, request: pb.GetTextProfileRequest, context: Context) -> pb.GetTextProfileResponse:
        async with self._calls.handle(context, "GetTextProfile", "upload", "executor") as caller:
            found, _ = await self._look_up(caller, request.tenant, request, context)
            profile = await self._read(self._lookups, context, lambda: self._parts.pulls.profile(found))
            return pb.GetTextProfileResponse(profile=profile)

    async def GetAdapter(self, request: pb.GetAdapterRequest, context: Context) -> pb.GetAdapterResponse:
        async with self._calls.handle(context, "GetAdapter") as caller:
            scope = self._scope(caller.tenant, request.model_id)
            name = check_name(request.name)

            def get() -> pb.Adapter:
                manifest = self._parts.catalog.get(scope, name)
                adapter = adapter_message(scope, name, manifest, self._parts.states.read(scope.model_id))
                adapter.versions.extend(version_message(Found(scope, name, version)) for version in manifest.versions)
                adapter.history.extend(map(event_message, manifest.history))
                return adapter

            return pb.GetAdapterResponse(adapter=await self._read(self._lookups, context, get))

    async def ListAdapters(self, request: pb.ListAdaptersRequest, context: Context) -> pb.ListAdaptersResponse:
        async with self._calls.handle(context, "ListAdapters") as caller:
            scope = self._scope(caller.tenant, request.model_id)
            selectors = check_selectors(request.labels)
            size = min(request.page_size or _DEFAULT_PAGE, _MAX_PAGE)
            return await self._parts.listings.page(scope, size, request.page_token, selectors, request.include_staged)

    async def ListModels(self, request: pb.ListModelsRequest, context: Context) -> pb.ListModelsResponse:
        async with self._calls.handle(context, "ListModels"):
            return pb.ListModelsResponse(model_ids=list(self._parts.models))

    async def _look_up(self, caller: Caller, tenant: str, request: _Lookup, context: Context) -> tuple[Found, Manifest]:
        scope = self._scope_for(caller, tenant, request.model_id)
        reference = Reference.parse(request.adapter)
        return await self._read(self._lookups, context, lambda: self._parts.catalog.look_up(scope, reference))


def _export_header(found: Found, export: Export) -> pb.ExportHeader:
    files = [pb.UploadFile(name=file.name, size_bytes=file.size, sha256=file.sha256) for file in export.files]
    return pb.ExportHeader(version=version_message(found), files=files, notes=export.notes)
