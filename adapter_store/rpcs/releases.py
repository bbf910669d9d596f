"""Handles the RPCs that decide which of a name's versions answer, and which are kept."""

import logging
from dataclasses import dataclass

from adapter_store.catalog.adapters import Catalog
from adapter_store.catalog.fleet import Fleet
from adapter_store.catalog.layout import Scope
from adapter_store.catalog.manifest import Manifest, NamedVersion
from adapter_store.catalog.releases import Releases
from adapter_store.catalog.state import ModelStates
from adapter_store.models import BaseModels
from adapter_store.pulls import Pulls
from adapter_store.rpcs.messages import adapter_message, version_message
from adapter_store.servable import find_obstacle
from loradock.errors import FailedPrecondition, InvalidArgument, LoradockError
from loradock.labels import check_keys, check_labels
from loradock.names import Reference, check_alias, check_name, quote
from loradock.serving.access import Caller
from loradock.serving.calls import Context
from loradock.serving.lanes import Lane
from loradock.v1 import adapter_store_pb2 as pb

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ReleaseHandlers:
    models: BaseModels
    catalog: Catalog
    states: ModelStates
    fleet: Fleet
    pulls: Pulls
    changes: Lane

    async def PromoteVersion(
        self, request: pb.PromoteVersionRequest, caller: Caller, context: Context
    ) -> pb.PromoteVersionResponse:
        releases, found = await self._servable_version(caller, request)
        expected = request.expected_version if request.HasField("expected_version") else None
        await self.changes.start(releases.promote, found.version.number, expected)
        log.info("adapter promoted", extra={"adapter": f"{found.name}@{found.version.number}"})
        return pb.PromoteVersionResponse(version=version_message(found))

    async def RollbackAdapter(
        self, request: pb.RollbackAdapterRequest, caller: Caller, context: Context
    ) -> pb.RollbackAdapterResponse:
        releases = self._releases(caller, request.model_id, request.name)
        found, is_current = await self.changes.start(releases.rollback_target, request.version or None)
        if not is_current:  # nothing may stand in the way of ending a canary
            await self._check_servable(found)
        await self.changes.start(releases.roll_back, found.version.number)
        log.info("adapter rolled back", extra={"adapter": f"{found.name}@{found.version.number}"})
        return pb.RollbackAdapterResponse(version=version_message(found))

    async def SetAlias(self, request: pb.SetAliasRequest, caller: Caller, context: Context) -> pb.SetAliasResponse:
        alias = check_alias(request.alias)
        releases, number = await self._version_or_none(caller, request, is_none=request.remove)
        manifest = await self.changes.start(releases.set_alias, alias, number)
        return pb.SetAliasResponse(adapter=await self._adapter(releases, manifest))

    async def SetCanary(self, request: pb.SetCanaryRequest, caller: Caller, context: Context) -> pb.SetCanaryResponse:
        if not 0 <= request.share <= 1:
            raise InvalidArgument(f"A canary's share must be from 0 to 1, not {request.share:g}.", "OUT_OF_RANGE")
        releases, number = await self._version_or_none(caller, request, is_none=request.share == 0)
        manifest = await self.changes.start(releases.set_canary, number, request.share)
        return pb.SetCanaryResponse(adapter=await self._adapter(releases, manifest))

    async def SetLabels(self, request: pb.SetLabelsRequest, caller: Caller, context: Context) -> pb.SetLabelsResponse:
        releases = self._releases(caller, request.model_id, request.name)
        labels = check_labels(request.labels)
        manifest = await self.changes.start(releases.set_labels, labels, check_keys(request.remove))
        return pb.SetLabelsResponse(adapter=await self._adapter(releases, manifest))

    async def DeleteAdapter(
        self, request: pb.DeleteAdapterRequest, caller: Caller, context: Context
    ) -> pb.DeleteAdapterResponse:
        scope = self.models.scope(caller.tenant, request.model_id)
        await self.changes.start(self._delete, scope, check_name(request.name))
        return pb.DeleteAdapterResponse()

    async def DeleteVersion(
        self, request: pb.DeleteVersionRequest, caller: Caller, context: Context
    ) -> pb.DeleteVersionResponse:
        releases = self._releases(caller, request.model_id, request.name)
        if not request.version:
            raise InvalidArgument("Give the version to delete. Versions count from 1.", "BAD_REQUEST")
        await self.changes.start(releases.delete_version, request.version)
        log.info("version deleted", extra={"adapter": f"{request.name}@{request.version}"})
        return pb.DeleteVersionResponse()

    async def PruneVersions(
        self, request: pb.PruneVersionsRequest, caller: Caller, context: Context
    ) -> pb.PruneVersionsResponse:
        releases = self._releases(caller, request.model_id, request.name)
        removed = await self.changes.start(releases.prune, check_keep(request.keep))
        return pb.PruneVersionsResponse(removed_versions=removed)

    def _delete(self, scope: Scope, name: str) -> None:
        deleted = self.states.delete(scope, name)
        log.info("adapter deleted", extra={"adapter": name})
        try:
            self.catalog.remove_leftovers(scope, name, deleted)
        except LoradockError as error:  # the delete is committed, and gc removes what is left
            log.warning("cleaning up after a delete failed", extra={"cause": error.message})

    def _releases(self, caller: Caller, model_id: str, name: str) -> Releases:
        return Releases(self.catalog, self.models.scope(caller.tenant, model_id), check_name(name), caller.key_id)

    async def _version_or_none(
        self, caller: Caller, request: pb.SetAliasRequest | pb.SetCanaryRequest, is_none: bool
    ) -> tuple[Releases, int]:
        if is_none:
            return self._releases(caller, request.model_id, request.adapter), 0
        releases, found = await self._servable_version(caller, request)
        return releases, found.version.number

    async def _servable_version(
        self, caller: Caller, request: pb.PromoteVersionRequest | pb.SetAliasRequest | pb.SetCanaryRequest
    ) -> tuple[Releases, NamedVersion]:
        reference = Reference.parse(request.adapter)
        if not reference.name or reference.is_bare:
            raise InvalidArgument(
                f"{quote(request.adapter)} does not say both name and version. Use NAME@VERSION or NAME@ALIAS.",
                "BAD_NAME",
            )
        releases = self._releases(caller, request.model_id, reference.name)
        found, _ = await self.changes.start(lambda: self.catalog.look_up(releases.scope, reference, fresh=True))
        await self._check_servable(found)
        return releases, found

    async def _check_servable(self, found: NamedVersion) -> None:
        """Refuses a version that is damaged, or that a running executor could not serve. It needs no room on a disk."""
        base = self.models.get(found.scope.model_id)
        executors = await self.changes.start(self.fleet.running, base.id)
        async with self.pulls.checked_content(found) as content:
            fingerprint = found.version.base_fingerprint
            obstacle = await self.changes.start(find_obstacle, content, found.name, fingerprint, base.model, executors)
        if obstacle:
            raise FailedPrecondition(f"{obstacle.message} Nothing was changed.", obstacle.reason)

    async def _adapter(self, releases: Releases, manifest: Manifest) -> pb.Adapter:
        state = await self.changes.start(self.states.read, releases.scope.model_id)
        return adapter_message(releases.scope, releases.name, manifest, state)


def check_keep(keep: int) -> int:
    if keep < 1:
        raise InvalidArgument("keep must be at least 1. To remove all versions, delete the name.", "OUT_OF_RANGE")
    return keep
