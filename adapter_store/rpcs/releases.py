"""The RPCs that decide which of a name's versions answer, and which are kept."""

import logging

from adapter_store.catalog.found import Found
from adapter_store.catalog.manifest import Manifest
from adapter_store.catalog.releases import Releases
from adapter_store.rpcs.base import Handlers
from adapter_store.rpcs.messages import adapter_message, version_message
from adapter_store.servable import find_obstacle
from loradock.errors import FailedPrecondition, InvalidArgument
from loradock.labels import check_keys, check_labels
from loradock.names import Reference, check_alias, check_name, quote
from loradock.serving.access import Caller
from loradock.serving.calls import Context
from loradock.v1 import adapter_store_pb2 as pb

log = logging.getLogger(__name__)


class ReleaseHandlers(Handlers):
    async def PromoteVersion(self, request: pb.PromoteVersionRequest, context: Context) -> pb.PromoteVersionResponse:
        async with self._calls.handle(context, "PromoteVersion", "upload") as caller:
            releases, found = await self._servable_version(caller, request)
            expected = request.expected_version if request.HasField("expected_version") else None
            await self._changes.start(releases.promote, found.version.number, expected)
            log.info("adapter promoted", extra={"adapter": f"{found.name}@{found.version.number}"})
            return pb.PromoteVersionResponse(version=version_message(found))

    async def RollbackAdapter(self, request: pb.RollbackAdapterRequest, context: Context) -> pb.RollbackAdapterResponse:
        async with self._calls.handle(context, "RollbackAdapter", "upload") as caller:
            releases = self._releases(caller, request.model_id, request.name)
            found, is_current = await self._changes.start(releases.rollback_target, request.version or None)
            if not is_current:  # nothing may stand in the way of ending a canary
                await self._check_servable(found)
            await self._changes.start(releases.roll_back, found.version.number)
            log.info("adapter rolled back", extra={"adapter": f"{found.name}@{found.version.number}"})
            return pb.RollbackAdapterResponse(version=version_message(found))

    async def SetAlias(self, request: pb.SetAliasRequest, context: Context) -> pb.SetAliasResponse:
        async with self._calls.handle(context, "SetAlias", "upload") as caller:
            alias = check_alias(request.alias)
            releases, number = await self._version_or_none(caller, request, is_none=request.remove)
            manifest = await self._changes.start(releases.set_alias, alias, number)
            return pb.SetAliasResponse(adapter=await self._adapter(releases, manifest))

    async def SetCanary(self, request: pb.SetCanaryRequest, context: Context) -> pb.SetCanaryResponse:
        async with self._calls.handle(context, "SetCanary", "upload") as caller:
            if not 0 <= request.share <= 1:
                raise InvalidArgument(f"A canary's share must be from 0 to 1, not {request.share:g}.", "OUT_OF_RANGE")
            releases, number = await self._version_or_none(caller, request, is_none=request.share == 0)
            manifest = await self._changes.start(releases.set_canary, number, request.share)
            return pb.SetCanaryResponse(adapter=await self._adapter(releases, manifest))

    async def SetLabels(self, request: pb.SetLabelsRequest, context: Context) -> pb.SetLabelsResponse:
        async with self._calls.handle(context, "SetLabels", "upload") as caller:
            releases = self._releases(caller, request.model_id, request.name)
            labels = check_labels(request.labels)
            manifest = await self._changes.start(releases.set_labels, labels, check_keys(request.remove))
            return pb.SetLabelsResponse(adapter=await self._adapter(releases, manifest))

    async def DeleteVersion(self, request: pb.DeleteVersionRequest, context: Context) -> pb.DeleteVersionResponse:
        async with self._calls.handle(context, "DeleteVersion", "upload") as caller:
            releases = self._releases(caller, request.model_id, request.name)
            if not request.version:
                raise InvalidArgument("Give the version to delete. Versions count from 1.", "BAD_REQUEST")
            await self._changes.start(releases.delete_version, request.version)
            log.info("version deleted", extra={"adapter": f"{request.name}@{request.version}"})
            return pb.DeleteVersionResponse()

    async def PruneVersions(self, request: pb.PruneVersionsRequest, context: Context) -> pb.PruneVersionsResponse:
        async with self._calls.handle(context, "PruneVersions", "upload") as caller:
            releases = self._releases(caller, request.model_id, request.name)
            removed = await self._changes.start(releases.prune, check_keep(request.keep))
            return pb.PruneVersionsResponse(removed_versions=removed)

    def _releases(self, caller: Caller, model_id: str, name: str) -> Releases:
        return Releases(self._parts.catalog, self._scope(caller.tenant, model_id), check_name(name), caller.key_id)

    async def _version_or_none(
        self, caller: Caller, request: pb.SetAliasRequest | pb.SetCanaryRequest, is_none: bool
    ) -> tuple[Releases, int]:
        if is_none:
            return self._releases(caller, request.model_id, request.adapter), 0
        releases, found = await self._servable_version(caller, request)
        return releases, found.version.number

    async def _servable_version(
        self, caller: Caller, request: pb.PromoteVersionRequest | pb.SetAliasRequest | pb.SetCanaryRequest
    ) -> tuple[Releases, Found]:
        reference = Reference.parse(request.adapter)
        if not reference.name or reference.is_bare:
            raise InvalidArgument(
                f"{quote(request.adapter)} does not say both name and version. Use NAME@VERSION or NAME@ALIAS.",
                "BAD_NAME",
            )
        releases = self._releases(caller, request.model_id, reference.name)
        found, _ = await self._changes.start(lambda: self._parts.catalog.look_up(releases.scope, reference, fresh=True))
        await self._check_servable(found)
        return releases, found

    async def _check_servable(self, found: Found) -> None:
        """Refuses a version that is damaged, or that a running executor could not serve. It needs no room on a disk."""
        base = self._parts.model(found.scope.model_id)
        executors = await self._changes.start(self._parts.fleet.running, base.id)
        async with self._parts.pulls.checked_content(found) as content:
            fingerprint = found.version.base_fingerprint
            obstacle = await self._changes.start(find_obstacle, content, found.name, fingerprint, base.shape, executors)
        if obstacle:
            raise FailedPrecondition(f"{obstacle.message} Nothing was changed.", obstacle.reason)

    async def _adapter(self, releases: Releases, manifest: Manifest) -> pb.Adapter:
        state = await self._changes.start(self._parts.states.read, releases.scope.model_id)
        return adapter_message(releases.scope, releases.name, manifest, state)


def check_keep(keep: int) -> int:
    if keep < 1:
        raise InvalidArgument("keep must be at least 1. To remove all versions, delete the name.", "OUT_OF_RANGE")
    return keep
