"""Handles the RPCs that find adapters and hand them out."""

import re
from contextlib import nullcontext
from dataclasses import dataclass

from adapter_store.catalog.adapters import Catalog
from adapter_store.catalog.manifest import Manifest, NamedVersion
from adapter_store.catalog.state import ModelStates
from adapter_store.export.exports import ExportedFolder, Exports
from adapter_store.models import BaseModels
from adapter_store.pulls import Pulls
from adapter_store.rpcs.common import act_for, read_storage, send
from adapter_store.rpcs.listings import Listings
from adapter_store.rpcs.messages import adapter_message, event_message, resolve_message, version_message
from adapter_store.transfers import OpenTransfers
from loradock.errors import InvalidArgument
from loradock.labels import check_selectors
from loradock.names import Reference, check_name, quote
from loradock.serving.access import Caller
from loradock.serving.calls import Context
from loradock.serving.lanes import Lane
from loradock.v1 import adapter_store_pb2 as pb

_DEFAULT_PAGE = 100
_MAX_PAGE = 1000
_PREFIX = re.compile(r"[\w./-]{0,128}", re.ASCII)

_Lookup = pb.ResolveAdapterRequest | pb.PullAdapterRequest | pb.GetTextProfileRequest | pb.ExportAdapterRequest


@dataclass(frozen=True)
class ReadingHandlers:
    models: BaseModels
    catalog: Catalog
    states: ModelStates
    pulls: Pulls
    client_pulls: OpenTransfers
    exports: Exports
    listings: Listings
    lookups: Lane
    location: str  # the data folder or the bucket
    storage_timeout: float
    transfer_timeout: float

    async def ResolveAdapter(
        self, request: pb.ResolveAdapterRequest, caller: Caller, context: Context
    ) -> pb.ResolveAdapterResponse:
        found, manifest = await self._look_up(caller, request.tenant, request, context)
        return resolve_message(found.scope, found.name, manifest, Reference.parse(request.adapter))

    async def PullAdapter(self, request: pb.PullAdapterRequest, caller: Caller, context: Context) -> None:
        found, _ = await self._look_up(caller, request.tenant, request, context)
        version: pb.AdapterVersion | None = version_message(found)
        if caller.local and request.accepts_path and (path := self.pulls.hand_over(found)):
            return await context.write(pb.PullAdapterResponse(version=version, path=bytes(path)))

        async def write(chunk: bytes) -> None:
            nonlocal version
            await send(context, pb.PullAdapterResponse(version=version, chunk=chunk), self.transfer_timeout, "pull")
            version = None

        # Executors keep to their own --max-pulls, and a refusal would fail the requests that wait.
        with nullcontext() if "executor" in caller.roles else self.client_pulls.during(caller.tenant):
            await self.pulls.send(found, write)

    async def ExportAdapter(self, request: pb.ExportAdapterRequest, caller: Caller, context: Context) -> None:
        found, _ = await self._look_up(caller, caller.tenant, request, context)
        base = self.models.get(request.model_id)
        async with self.exports.open_original(found) if request.original else self.exports.open(found, base) as export:
            await send(
                context, pb.ExportAdapterResponse(header=_export_header(found, export)), self.transfer_timeout, "export"
            )
            async for chunk in self.exports.chunks(export):
                await send(context, pb.ExportAdapterResponse(chunk=chunk), self.transfer_timeout, "export")

    async def GetTextProfile(
        self, request: pb.GetTextProfileRequest, caller: Caller, context: Context
    ) -> pb.GetTextProfileResponse:
        found, _ = await self._look_up(caller, request.tenant, request, context)
        profile = await read_storage(self.lookups, context, self.storage_timeout, lambda: self.pulls.profile(found))
        return pb.GetTextProfileResponse(profile=profile)

    async def GetAdapter(
        self, request: pb.GetAdapterRequest, caller: Caller, context: Context
    ) -> pb.GetAdapterResponse:
        scope = self.models.scope(caller.tenant, request.model_id)
        name = check_name(request.name)

        def get() -> pb.Adapter:
            manifest = self.catalog.get(scope, name)
            adapter = adapter_message(scope, name, manifest, self.states.read(scope.model_id))
            adapter.versions.extend(
                version_message(NamedVersion(scope, name, version)) for version in manifest.versions
            )
            adapter.history.extend(map(event_message, manifest.history))
            return adapter

        return pb.GetAdapterResponse(adapter=await read_storage(self.lookups, context, self.storage_timeout, get))

    async def ListAdapters(
        self, request: pb.ListAdaptersRequest, caller: Caller, context: Context
    ) -> pb.ListAdaptersResponse:
        scope = self.models.scope(caller.tenant, request.model_id)
        selectors = check_selectors(request.labels)
        size = min(request.page_size or _DEFAULT_PAGE, _MAX_PAGE)
        prefix = _check_prefix(request.prefix)
        page = await self.listings.page(scope, size, request.page_token, selectors, request.include_staged, prefix)
        page.tenant = scope.tenant
        page.model_id = scope.model_id
        if "executor" in caller.roles:  # the operator's role: an admin is only a tenant's
            page.location = self.location
        return page

    async def ListModels(
        self, request: pb.ListModelsRequest, caller: Caller, context: Context
    ) -> pb.ListModelsResponse:
        return pb.ListModelsResponse(model_ids=self.models.ids)

    async def _look_up(
        self, caller: Caller, tenant: str, request: _Lookup, context: Context
    ) -> tuple[NamedVersion, Manifest]:
        scope = self.models.scope(act_for(caller, tenant), request.model_id)
        reference = Reference.parse(request.adapter)
        return await read_storage(
            self.lookups, context, self.storage_timeout, lambda: self.catalog.look_up(scope, reference)
        )


def _check_prefix(prefix: str) -> str:
    if not _PREFIX.fullmatch(prefix):
        raise InvalidArgument(
            f"No name starts with {quote(prefix)}. A prefix has up to 128 ASCII letters, digits, '.', '_', '-' and "
            "'/', and no wildcards.",
            "BAD_NAME",
        )
    return prefix


def _export_header(found: NamedVersion, export: ExportedFolder) -> pb.ExportHeader:
    files = [pb.UploadFile(name=file.name, size_bytes=file.size, sha256=file.sha256) for file in export.files]
    return pb.ExportHeader(version=version_message(found), files=files, notes=export.notes)
