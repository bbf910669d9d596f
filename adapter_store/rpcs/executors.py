"""Handles the RPCs by which executors keep in step with the store."""

from dataclasses import dataclass

from adapter_store.catalog.adapters import Catalog
from adapter_store.catalog.fleet import Fleet
from adapter_store.catalog.layout import Scope
from adapter_store.catalog.state import ModelStates
from adapter_store.models import BaseModels
from adapter_store.rpcs.common import act_for, read_storage
from adapter_store.rpcs.messages import resolve_message, version_message
from loradock.errors import InvalidArgument
from loradock.executor_limits import ExecutorLimits
from loradock.model.shards import MAX_RANKS
from loradock.names import Reference, check_name
from loradock.serving.access import Caller
from loradock.serving.calls import Context
from loradock.serving.lanes import Lane
from loradock.v1 import adapter_store_pb2 as pb

_MAX_REFERENCES = 1000
_MAX_LIMITS_REPORT_BYTES = 16 << 10
_DTYPES = ("bfloat16", "float16", "float32")


@dataclass(frozen=True)
class ExecutorHandlers:
    models: BaseModels
    catalog: Catalog
    states: ModelStates
    fleet: Fleet
    polls: Lane
    changes: Lane
    reports: Lane
    storage_timeout: float

    async def SetPin(self, request: pb.SetPinRequest, caller: Caller, context: Context) -> pb.SetPinResponse:
        scope = self.models.scope(act_for(caller, request.tenant), request.model_id)
        name = check_name(request.name)
        quota = request.max_tenant_pins or None
        await self.changes.start(self.states.set_pin, scope, name, request.pinned, request.max_pins, quota)
        return pb.SetPinResponse()

    async def GetModelState(
        self, request: pb.GetModelStateRequest, caller: Caller, context: Context
    ) -> pb.GetModelStateResponse:
        model_id = self.models.get(request.model_id).id
        return await read_storage(
            self.polls, context, self.storage_timeout, lambda: self._model_state(model_id, request.cursor)
        )

    async def ResolveAdapters(
        self, request: pb.ResolveAdaptersRequest, caller: Caller, context: Context
    ) -> pb.ResolveAdaptersResponse:
        if len(request.references) > _MAX_REFERENCES:
            raise InvalidArgument(f"Ask about at most {_MAX_REFERENCES} references at once.", "TOO_MANY_REFERENCES")
        by_name: dict[tuple[Scope, str], list[pb.HeldReference]] = {}
        for held in request.references:
            name = Reference.parse(held.adapter).name
            if name is None:
                raise InvalidArgument("Put the name before each digest, as in NAME@sha256:….", "BAD_NAME")
            scope = self.models.scope(caller.acting_for(held.tenant), request.model_id)
            by_name.setdefault((scope, name), []).append(held)
        return await read_storage(self.polls, context, self.storage_timeout, lambda: self._resolve_all(by_name))

    async def ReportLimits(
        self, request: pb.ReportLimitsRequest, caller: Caller, context: Context
    ) -> pb.ReportLimitsResponse:
        model_id = self.models.get(request.model_id).id
        if not request.executor_id or request.ByteSize() > _MAX_LIMITS_REPORT_BYTES:
            raise InvalidArgument("A report needs an executor_id, and has at most 16 KiB.", "BAD_REQUEST")
        if request.HasField("limits"):
            await self.reports.start(self.fleet.report, model_id, request.executor_id, _limits(request.limits))
        else:
            await self.reports.start(self.fleet.withdraw, model_id, request.executor_id)
        return pb.ReportLimitsResponse()

    def _model_state(self, model_id: str, cursor: int) -> pb.GetModelStateResponse:
        pins = self.states.pinned_versions(model_id, self.states.read(model_id).pins).values()
        recent = self.catalog.changes.since(model_id, cursor)
        reply = pb.GetModelStateResponse(
            pins=map(version_message, pins), cursor=recent.cursor, missed_changes=recent.missed
        )
        for change in recent.changes:
            reply.changed.add(tenant=change.tenant, name=change.name, revision=change.revision)
        return reply

    def _resolve_all(self, by_name: dict[tuple[Scope, str], list[pb.HeldReference]]) -> pb.ResolveAdaptersResponse:
        manifests = self.catalog.each(lambda key: self.catalog.readable(*key), by_name)
        reply = pb.ResolveAdaptersResponse()
        for ((scope, name), references), manifest in zip(by_name.items(), manifests, strict=True):
            if manifest is None:
                continue
            for held in references:
                answer = resolve_message(scope, name, manifest, Reference.parse(held.adapter))
                reply.resolved.add(reference=held, answer=answer)
        return reply


def _limits(message: pb.ExecutorLimits) -> ExecutorLimits:
    if not (message.dtype in _DTYPES and 1 <= message.ranks <= MAX_RANKS):
        raise InvalidArgument(
            f"An executor has 1 to {MAX_RANKS} ranks, and one of the types {', '.join(_DTYPES)}.", "BAD_REQUEST"
        )
    fields = {field.name: getattr(message, field.name) for field in message.DESCRIPTOR.fields}
    fields["accepted_bases"] = tuple(message.accepted_bases)
    return ExecutorLimits(**fields)
