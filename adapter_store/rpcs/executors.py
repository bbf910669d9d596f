"""The RPCs by which executors keep in step with the store."""

from adapter_store.rpcs.base import Handlers
from adapter_store.rpcs.messages import version_message
from loradock.errors import InvalidArgument
from loradock.executor_limits import ExecutorLimits
from loradock.model.shares import MAX_RANKS
from loradock.names import check_name
from loradock.serving.calls import Context
from loradock.v1 import adapter_store_pb2 as pb

_MAX_HELD_VERSIONS = 1000
_MAX_LIMITS_REPORT_BYTES = 16 << 10


class ExecutorHandlers(Handlers):
    async def SetPin(self, request: pb.SetPinRequest, context: Context) -> pb.SetPinResponse:
        async with self._calls.handle(context, "SetPin", "executor") as caller:
            scope = self._scope_for(caller, request.tenant, request.model_id)
            name = check_name(request.name)
            share = request.max_tenant_pins or None
            await self._changes.start(self._parts.states.set_pin, scope, name, request.pinned, request.max_pins, share)
            return pb.SetPinResponse()

    async def GetModelState(self, request: pb.GetModelStateRequest, context: Context) -> pb.GetModelStateResponse:
        async with self._calls.handle(context, "GetModelState", "executor"):
            model_id = self._parts.model(request.model_id).id
            return await self._read(self._polls, context, lambda: self._model_state(model_id, request))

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

    async def ReportLimits(self, request: pb.ReportLimitsRequest, context: Context) -> pb.ReportLimitsResponse:
        async with self._calls.handle(context, "ReportLimits", "executor"):
            model_id = self._parts.model(request.model_id).id
            if not request.executor_id or request.ByteSize() > _MAX_LIMITS_REPORT_BYTES:
                raise InvalidArgument("A report needs an executor_id, and has at most 16 KiB.", "BAD_REQUEST")
            fleet = self._parts.fleet
            if request.HasField("limits"):
                await self._reports.start(fleet.report, model_id, request.executor_id, _limits(request.limits))
            else:
                await self._reports.start(fleet.withdraw, model_id, request.executor_id)
            return pb.ReportLimitsResponse()

    def _model_state(self, model_id: str, request: pb.GetModelStateRequest) -> pb.GetModelStateResponse:
        states = self._parts.states
        state = states.read(model_id)
        pins = [version_message(found) for found in states.pinned_versions(model_id, state.pins).values()]
        reply = pb.GetModelStateResponse(pins=pins, deletion_token=state.deletion_token)
        if request.HasField("deletion_cursor"):
            deletions = states.deletions.since(model_id, request.deletion_cursor)
            reply.deletion_cursor = deletions.cursor
            reply.missed_deletions = deletions.missed
            for one in deletions.deleted:
                reply.deleted.add(tenant=one.tenant, name=one.name, last_version=one.last_number)
        if request.HasField("removal_cursor"):
            removals = self._parts.catalog.removals.since(model_id, request.removal_cursor)
            reply.removal_cursor = removals.cursor
            reply.missed_removals = removals.missed
            for gone in removals.removed:
                reply.removed.add(tenant=gone.tenant, name=gone.name, digest=gone.digest, last_version=gone.last_number)
        return reply


def _limits(message: pb.ExecutorLimits) -> ExecutorLimits:
    if not (message.alignment and 1 <= message.ranks <= MAX_RANKS):
        raise InvalidArgument(f"An executor has an alignment, and 1 to {MAX_RANKS} ranks.", "BAD_REQUEST")
    fields = {field.name: getattr(message, field.name) for field in message.DESCRIPTOR.fields}
    fields["accepted_bases"] = tuple(message.accepted_bases)
    return ExecutorLimits(**fields)
