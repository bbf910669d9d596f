"""Handles the RPCs that record and add up usage, and the one that removes expired records and unused blobs."""

import re
import time
from dataclasses import asdict, dataclass

from google.protobuf.timestamp_pb2 import Timestamp

from adapter_store.catalog import garbage
from adapter_store.catalog.adapters import Catalog
from adapter_store.catalog.layout import Scope
from adapter_store.catalog.usage import UsageRecords
from adapter_store.models import BaseModels
from adapter_store.rpcs.common import act_for
from loradock.errors import InvalidArgument
from loradock.names import check_name
from loradock.serving.access import Caller
from loradock.serving.calls import Context
from loradock.serving.lanes import Lane
from loradock.usage import HOUR, MAX_REPORT_RECORDS, Tally, UsageKey, usage_message
from loradock.v1 import adapter_store_pb2 as pb

_DEFAULT_PERIOD = 30 * 24 * HOUR
_END_OF_TIME = 253_402_300_800  # the year 10000, where timestamps end
_REPORTER = re.compile(r"[\w-]{1,64}", re.ASCII)


@dataclass(frozen=True)
class AccountingHandlers:
    models: BaseModels
    catalog: Catalog
    usage: UsageRecords
    reports: Lane
    totals: Lane
    sweeps: Lane
    commit_deadline: float
    usage_days: int

    async def ReportUsage(
        self, request: pb.ReportUsageRequest, caller: Caller, context: Context
    ) -> pb.ReportUsageResponse:
        model_id = self.models.get(request.model_id).id
        if not (_REPORTER.fullmatch(request.reporter) and request.sequence):
            raise InvalidArgument(
                "A report needs a reporter of 1 to 64 letters and digits, and a sequence.", "BAD_REQUEST"
            )
        if len(request.records) > MAX_REPORT_RECORDS:
            raise InvalidArgument(f"A report has at most {MAX_REPORT_RECORDS} records.", "BAD_REQUEST")
        tallies = [_read_record(record) for record in request.records]
        await self.reports.start(self.usage.add, model_id, request.reporter, request.sequence, tallies)
        return pb.ReportUsageResponse()

    async def GetUsage(self, request: pb.GetUsageRequest, caller: Caller, context: Context) -> pb.GetUsageResponse:
        scope = self.models.scope(act_for(caller, request.tenant), request.model_id)
        if request.all_tenants:
            caller.require("executor")
        since, until = _period(request)

        def add_up() -> pb.GetUsageResponse:
            scopes = self.usage.scopes(scope.model_id) if request.all_tenants else [scope]
            records = [usage_message(key, tally) for key, tally in self.usage.totals(scopes, since, until).items()]
            return pb.GetUsageResponse(records=records, since=Timestamp(seconds=since), until=Timestamp(seconds=until))

        return await self.totals.start(add_up)

    async def CollectGarbage(
        self, request: pb.CollectGarbageRequest, caller: Caller, context: Context
    ) -> pb.CollectGarbageResponse:
        scopes = [Scope(caller.tenant, model_id) for model_id in self.models.ids]
        collected = await self.sweeps.start(
            garbage.collect, self.catalog, scopes, self.commit_deadline, request.dry_run
        )
        expired_before = time.time() - self.usage_days * 24 * HOUR
        for scope in () if request.dry_run else scopes:
            await self.sweeps.start(self.usage.expire, scope, expired_before)
        return pb.CollectGarbageResponse(**asdict(collected))


def _period(request: pb.GetUsageRequest) -> tuple[int, int]:
    until = _seconds(request.until) if request.HasField("until") else int(time.time()) + HOUR
    since = _seconds(request.since) if request.HasField("since") else max(until - _DEFAULT_PERIOD, 0)
    if since > until:
        raise InvalidArgument("The period ends before it begins. Swap since and until.", "OUT_OF_RANGE")
    return since - since % HOUR, until - until % HOUR


def _seconds(timestamp: Timestamp) -> int:
    if not 0 <= timestamp.seconds < _END_OF_TIME:
        raise InvalidArgument("A time must lie in the years 1970 to 9999.", "OUT_OF_RANGE")
    return timestamp.seconds


def _read_record(record: pb.UsageRecord) -> tuple[UsageKey, Tally]:
    key = UsageKey(check_name(record.tenant, "tenant"), record.name and check_name(record.name), record.version)
    tally = Tally(
        requests=record.requests,
        prompt_tokens=record.prompt_tokens,
        completion_tokens=record.completion_tokens,
        cached_tokens=record.cached_tokens,
        last_used=_seconds(record.last_used),
    )
    return key, tally
