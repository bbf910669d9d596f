"""Handles the RPCs that record and add up usage, and the one that removes expired records and unused blobs."""

import re
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass

from google.protobuf.timestamp_pb2 import Timestamp

from adapter_store.catalog import garbage
from adapter_store.catalog.adapters import Catalog
from adapter_store.catalog.layout import Scope
from adapter_store.catalog.manifest import Manifest
from adapter_store.catalog.usage import UsageRecords
from adapter_store.models import BaseModels
from adapter_store.rpcs.common import act_for
from loradock.errors import FailedPrecondition, InvalidArgument
from loradock.names import Reference, check_name, quote
from loradock.serving.access import Caller
from loradock.serving.calls import Context
from loradock.serving.lanes import Lane
from loradock.usage import COUNTS, HOUR, MAX_REPORT_RECORDS, UNRESOLVED, Histogram, Tally, UsageKey
from loradock.v1 import adapter_store_pb2 as pb

_DEFAULT_PERIOD = 30 * 24 * HOUR
_END_OF_TIME = 253_402_300_800  # the year 10000, where timestamps end
_REPORTER = re.compile(r"[\w-]{1,64}", re.ASCII)
_ORDERS: dict[str, Callable[[Tally], float]] = {
    "attempts": lambda tally: tally.attempts,
    "errors": lambda tally: tally.server_errors,
    "tokens": lambda tally: tally.prompt_tokens + tally.completion_tokens,
    "latency": lambda tally: tally.first_token.percentile(99) or 0,
}


@dataclass(frozen=True)
class AccountingHandlers:
    models: BaseModels
    catalog: Catalog
    usage: UsageRecords
    reports: Lane
    totals: Lane
    canaries: Lane  # apart from `totals`, so that a month's billing does not hold up a look at a release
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
        tallies = [_read_tally(record) for record in request.records]
        await self.reports.start(self.usage.add, model_id, request.reporter, request.sequence, tallies)
        return pb.ReportUsageResponse()

    async def GetUsage(self, request: pb.GetUsageRequest, caller: Caller, context: Context) -> pb.GetUsageResponse:
        scope = self.models.scope(act_for(caller, request.tenant), request.model_id)
        if request.all_tenants:
            caller.require("executor")
        since, until = _period(request)
        wanted = _adapter_filter(request.adapter)
        order_by = request.order_by or ("attempts" if request.top else "")
        if order_by and order_by not in _ORDERS:
            raise InvalidArgument(f"order_by is one of {', '.join(_ORDERS)}, not {quote(order_by)}.", "BAD_REQUEST")

        def add_up() -> pb.GetUsageResponse:
            scopes = self.usage.scopes(scope.model_id) if request.all_tenants else [scope]
            totals = self.usage.totals(scopes, since, until, wanted)
            keys = [key for key in totals if key.name != UNRESOLVED]
            if order_by:
                keys.sort(key=lambda key: _ORDERS[order_by](totals[key]), reverse=True)
            return pb.GetUsageResponse(
                records=[_record(key, totals[key]) for key in keys[: request.top or None]],
                unresolved=[_record(key._replace(name=""), totals[key]) for key in totals if key.name == UNRESOLVED],
                since=Timestamp(seconds=since),
                until=Timestamp(seconds=until),
            )

        return await self.totals.start(add_up)

    async def GetCanaryReport(
        self, request: pb.GetCanaryReportRequest, caller: Caller, context: Context
    ) -> pb.GetCanaryReportResponse:
        scope = self.models.scope(caller.tenant, request.model_id)
        return await self.canaries.start(self._canary_report, scope, check_name(request.name))

    def _canary_report(self, scope: Scope, name: str) -> pb.GetCanaryReportResponse:
        manifest = self.catalog.get(scope, name)
        if manifest.canary is None:
            raise FailedPrecondition(
                f"{name} has no canary. Start one with `loradock canary {name}@VERSION 10%`.", "NO_CANARY"
            )
        now = time.time()
        since = max(_split_since(manifest), now - _DEFAULT_PERIOD)
        current = UsageKey(scope.tenant, name, manifest.current)
        canary = UsageKey(scope.tenant, name, manifest.canary.number)
        sides = {current._replace(beside=canary.version), canary._replace(beside=current.version)}
        totals = self.usage.totals([scope], since, now + HOUR, sides.__contains__)
        return pb.GetCanaryReportResponse(
            current=_record(current, totals.get(current, Tally())),
            canary=_record(canary, totals.get(canary, Tally())),
            share=manifest.canary.share,
            since=Timestamp(seconds=int(since)),
        )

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


def _adapter_filter(adapter: str) -> Callable[[UsageKey], bool]:
    if not adapter:
        return lambda key: True
    reference = Reference.parse(adapter)
    if not (reference.is_bare or reference.version):  # records outlive the manifest, which alone knows the others
        raise InvalidArgument("Give NAME, or NAME@VERSION with the version's number.", "BAD_NAME")
    return lambda key: key.name == reference.name and reference.version in (None, key.version)


def _split_since(manifest: Manifest) -> float:
    """Returns when the canary and the current version began to share requests, as far back as the history goes."""
    assert manifest.canary
    went_live = began = 0.0
    for event in manifest.history:
        if event.action == "canary":  # a change of the percentage does not begin it anew
            began = (began or event.time) if event.number == manifest.canary.number else 0.0
        elif event.action != "alias":
            went_live = event.time
            if event.number == manifest.canary.number:  # promoting a canary ends it, with no event of its own
                began = 0.0
    return max(went_live, began)


def _record(key: UsageKey, tally: Tally) -> pb.UsageRecord:
    record = pb.UsageRecord(
        tenant=key.tenant,
        name=key.name,
        version=key.version,
        last_used=Timestamp(seconds=tally.last_used) if tally.attempts else None,
        first_token=_latency(tally.first_token),
        duration=_latency(tally.duration),
    )
    for name in COUNTS:
        setattr(record, name, getattr(tally, name))
    return record


def _latency(times: Histogram) -> pb.Latency | None:
    p50, p90, p99 = map(times.percentile, (50, 90, 99))
    return pb.Latency(p50=p50, p90=p90, p99=p99) if p50 and p90 and p99 else None


def _read_tally(message: pb.UsageTally) -> tuple[UsageKey, Tally]:
    name = message.name if message.name in ("", UNRESOLVED) else check_name(message.name)
    key = UsageKey(check_name(message.tenant, "tenant"), name, message.version, message.beside)
    try:
        first_token, duration = (
            Histogram(times.first, tuple(times.counts)) for times in (message.first_token, message.duration)
        )
    except ValueError as error:
        raise InvalidArgument(f"The report is not valid: {error}.", "BAD_REQUEST") from None
    counts = {name: getattr(message, name) for name in COUNTS}
    return key, Tally(last_used=_seconds(message.last_used), first_token=first_token, duration=duration, **counts)
