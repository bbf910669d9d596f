"""Makes the executor's calls to the adapter store, and raises errors that make sense to the executor's own callers."""

import asyncio
import hashlib
import logging
import math
import mmap
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import asdict, dataclass
from typing import Any, TypeVar

import grpc
import numpy as np

from gpu_executor.front.adapters.record import ChangedName, Gone, ResolvedVersion, VersionRoute
from loradock.errors import DataLoss, LoradockError, Unavailable
from loradock.executor_limits import ExecutorLimits
from loradock.formats.profile import profile_digest
from loradock.names import REQUEST_ID_METADATA
from loradock.rpc import (
    ChannelSecurity,
    found_no_server,
    from_rpc_error,
    open_aio_channel,
    status_details,
    was_turned_away,
)
from loradock.serving import logs
from loradock.usage import COUNTS, Tally, UsageKey
from loradock.v1 import adapter_store_pb2 as pb
from loradock.v1.adapter_store_pb2_grpc import AdapterStoreServiceStub

log = logging.getLogger(__name__)

T = TypeVar("T")

_PULL_CHECK_SECONDS = 1.0  # between looks at whether a silent pull's store is unreachable
_SLOW_SECONDS = 30.0  # for a contended write, or for reading many records
_MAX_REFERENCES = 1000  # in one call, as the store has it
_ANSWERS = ("NOT_FOUND", "INVALID_ARGUMENT", "FAILED_PRECONDITION", "DATA_LOSS")  # the rest say: no answer now


class StoreSlow(Unavailable):
    """Says that one call ran out of time. That alone does not make the store unreachable."""


@dataclass(frozen=True)
class ModelUpdate:
    pins: list[ResolvedVersion]
    changed: list[ChangedName]
    cursor: int
    missed_changes: bool  # more names may have changed than those in `changed`


class StoreClient:
    def __init__(
        self, address: str, security: ChannelSecurity, api_key: str | None, model_id: str, timeout: float
    ) -> None:
        """Opens the channel. `timeout` is for reading one small record."""
        self.reachable = True  # false while the store is unreachable: it refuses calls, or has stopped answering any
        self._timeout = timeout
        self._answered_at = -math.inf
        self._address = address
        self._security = security
        self._channel = open_aio_channel(address, security)
        self._stub: Any = AdapterStoreServiceStub(self._channel)
        self._authorization = [("authorization", f"Bearer {api_key}")] if api_key else []
        self._model_id = model_id

    async def resolve(self, tenant: str, reference: str) -> VersionRoute:
        request = pb.ResolveAdapterRequest(adapter=reference, model_id=self._model_id, tenant=tenant)
        route = _route(await self._read("ResolveAdapter", request))
        if route.canary:  # each request asks for itself, so this is the split that chooses its version
            logs.summary().split = (route.version.number, route.canary.number)
        return route

    async def text_profile(self, version: ResolvedVersion) -> bytes:
        request = pb.GetTextProfileRequest(adapter=version.reference, model_id=self._model_id, tenant=version.tenant)
        if not self.reachable:
            raise store_unreachable("it does not answer")
        profile = (await self._call("GetTextProfile", request, _SLOW_SECONDS)).profile
        if profile_digest(profile) != version.profile_digest:
            raise _damaged(version)
        return profile

    async def model_update(self, cursor: int) -> ModelUpdate:
        state = await self._read("GetModelState", pb.GetModelStateRequest(model_id=self._model_id, cursor=cursor))
        return ModelUpdate(
            pins=[_version(pin) for pin in state.pins],
            changed=[ChangedName(one.tenant, one.name, one.revision) for one in state.changed],
            cursor=state.cursor,
            missed_changes=state.missed_changes,
        )

    async def resolve_all(self, references: Sequence[tuple[str, str]]) -> dict[tuple[str, str], VersionRoute | Gone]:
        """Returns what each (tenant, reference) means now. It leaves out those whose manifest is damaged."""
        answers: dict[tuple[str, str], VersionRoute | Gone] = {}
        for start in range(0, len(references), _MAX_REFERENCES):
            request = pb.ResolveAdaptersRequest(model_id=self._model_id)
            for tenant, reference in references[start : start + _MAX_REFERENCES]:
                request.references.add(tenant=tenant, adapter=reference)
            for one in (await self._read("ResolveAdapters", request)).resolved:
                answer = _route(one.answer) if one.answer.HasField("version") else Gone(one.answer.revision)
                answers[one.reference.tenant, one.reference.adapter] = answer
        return answers

    async def set_pin(self, tenant: str, name: str, pinned: bool, max_pins: int, max_tenant_pins: int) -> None:
        request = pb.SetPinRequest(name=name, model_id=self._model_id, tenant=tenant, pinned=pinned, max_pins=max_pins)
        request.max_tenant_pins = max_tenant_pins
        await self._call("SetPin", request, _SLOW_SECONDS)

    async def report_limits(self, executor_id: str, limits: ExecutorLimits | None) -> None:
        """Reports the executor's limits, or withdraws them if `limits` is None."""
        message = pb.ExecutorLimits(**asdict(limits)) if limits else None
        request = pb.ReportLimitsRequest(model_id=self._model_id, executor_id=executor_id, limits=message)
        await self._call("ReportLimits", request, self._timeout)

    async def report_usage(self, reporter: str, sequence: int, tallies: Sequence[tuple[UsageKey, Tally]]) -> None:
        records = [_tally_message(key, tally) for key, tally in tallies]
        request = pb.ReportUsageRequest(model_id=self._model_id, reporter=reporter, sequence=sequence, records=records)
        await self._call("ReportUsage", request, _SLOW_SECONDS)

    async def pull(self, version: ResolvedVersion, timeout: float) -> memoryview:
        """Makes one attempt to pull the packed file, and checks it against its size and digest."""

        async def pull_from(stub: Any, time_left: float) -> memoryview:
            content = await self._pull(stub, version, time_left, accepts_path=True)
            if content is None:  # a file that is gone or damaged: the store's own reading says which
                content = await self._pull(stub, version, time_left, accepts_path=False)
            if content is None:
                raise _damaged(version)
            return content

        # The loader repeats, and counts, a pull that breaks off.
        return await self._at_any_store(pull_from, timeout, was_turned_away)

    async def close(self) -> None:
        await self._channel.close()

    async def _pull(self, stub: Any, version: ResolvedVersion, timeout: float, accepts_path: bool) -> memoryview | None:
        """Returns the packed file, or None if the store gave a path that does not have the version's bytes."""
        content = np.empty(version.size, np.uint8)
        digest = hashlib.sha256()
        received = 0

        def take(chunk: bytes, offset: int) -> None:
            content[offset : offset + len(chunk)] = np.frombuffer(chunk, np.uint8)
            digest.update(chunk)

        request = pb.PullAdapterRequest(
            adapter=version.reference, model_id=self._model_id, tenant=version.tenant, accepts_path=accepts_path
        )
        call = stub.PullAdapter(request, timeout=timeout, metadata=self._metadata())
        taking = None  # a thread copies and hashes one chunk while the next arrives
        try:
            while (message := await self._next_message(call)) is not grpc.aio.EOF:
                if message.path:
                    await call.code()  # so that the call does not end as cancelled
                    return await asyncio.to_thread(_map_in_place, message.path, version)
                chunk = message.chunk
                offset = received
                received += len(chunk)
                if received > version.size:
                    break
                if taking:
                    await taking
                taking = asyncio.get_running_loop().run_in_executor(None, take, chunk, offset)
            if taking:
                await taking
        finally:
            call.cancel()
        if received != version.size or f"sha256:{digest.hexdigest()}" != version.digest:
            raise _damaged(version)
        return content.data

    async def _next_message(self, call: Any) -> Any:
        """Waits for the pull's next message while the store is reachable. Staging can keep a healthy one silent."""
        reading = asyncio.ensure_future(call.read())
        try:
            while not (await asyncio.wait([reading], timeout=_PULL_CHECK_SECONDS))[0]:
                if not self.reachable:
                    raise store_unreachable("it stopped answering during a pull", "STORE_SILENT")
            return reading.result()
        finally:
            reading.cancel()

    async def _read(self, method: str, request: object) -> Any:
        try:
            answer = await self._call(method, request, self._timeout)
        except LoradockError as error:
            self._note(error if isinstance(error, Unavailable) else None)
            raise
        self._note(None)
        return answer

    def _note(self, failure: Unavailable | None) -> None:
        now = time.monotonic()
        if failure is None:
            if not self.reachable:
                log.info("the store is back")
            self.reachable = True
            self._answered_at = now
            return
        # Half, because a store whose storage hangs still answers from its cache for a moment.
        answers_others = now - self._answered_at < self._timeout / 2
        if isinstance(failure, StoreSlow) and answers_others:
            return
        if self.reachable:
            log.warning(
                "the store is unreachable; adapters that are here keep serving", extra={"cause": failure.message}
            )
        self.reachable = False

    async def _call(self, method: str, request: object, timeout: float) -> Any:
        """Makes a unary call, and repeats it at another store if need be. All of these calls are safe to repeat."""

        async def call(stub: Any, time_left: float) -> Any:
            return await getattr(stub, method)(request, timeout=time_left, metadata=self._metadata())

        def another_may_answer(error: grpc.RpcError) -> bool:
            connection_failed = error.code() == grpc.StatusCode.UNAVAILABLE and not status_details(error)
            return was_turned_away(error) or (connection_failed and self.reachable)

        return await self._at_any_store(call, timeout, another_may_answer)

    async def _at_any_store(
        self,
        call: Callable[[Any, float], Awaitable[T]],
        timeout: float,
        another_may_answer: Callable[[grpc.RpcError], bool],
    ) -> T:
        """Calls the store that the channel is connected to, and then any healthy one behind the same name."""
        deadline = time.monotonic() + timeout
        try:
            return await call(self._stub, timeout)
        except grpc.RpcError as error:
            if not another_may_answer(error):
                raise _translate(error) from error
            first_error = error
        async with open_aio_channel(self._address, self._security, detour=True) as detour:
            try:
                return await call(AdapterStoreServiceStub(detour), max(deadline - time.monotonic(), 0))
            except grpc.RpcError as error:
                raise _translate(first_error if found_no_server(error) else error) from error

    def _metadata(self) -> list[tuple[str, str]]:
        request_id = logs.request_id.get()
        return self._authorization + ([(REQUEST_ID_METADATA, request_id)] if request_id else [])


def _map_in_place(path: bytes, version: ResolvedVersion) -> memoryview | None:
    """Maps the blob's file if it has the right digest. A blob never changes, and a mapping outlasts its removal."""
    try:
        with open(path, "rb") as file:
            content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except (OSError, ValueError):  # the second is for an empty file
        return None
    return memoryview(content) if f"sha256:{hashlib.sha256(content).hexdigest()}" == version.digest else None


def store_unreachable(cause: str, reason: str = "STORE_UNAVAILABLE") -> Unavailable:
    cause = cause.removesuffix(" Try again.").rstrip(".")
    return Unavailable(f"The adapter store cannot be used now: {cause}. Try again.", reason)


def store_slow(cause: str) -> StoreSlow:
    error = store_unreachable(cause)
    return StoreSlow(error.message, error.reason)


def _damaged(version: ResolvedVersion) -> DataLoss:
    return DataLoss(
        f"What the store sent for {version.name}@{version.number} does not match its size and digest. "
        "If this persists, upload the adapter again.",
        "BAD_PULL",
    )


def _translate(rpc_error: grpc.RpcError) -> LoradockError:
    error = from_rpc_error(rpc_error)
    if error.code in _ANSWERS:
        return error
    if error.code in ("UNAUTHENTICATED", "PERMISSION_DENIED"):  # passed on, it would blame the caller's own key
        return Unavailable(
            "The adapter store refuses this executor. Its --store-api-key must be a key with the role executor.",
            "STORE_REFUSED",
        )
    if error.code == "DEADLINE_EXCEEDED":
        return store_slow("it did not answer in time")
    if error.reason == "STORAGE_TIMEOUT":
        return store_slow(error.message)
    return store_unreachable(error.message)


def _tally_message(key: UsageKey, tally: Tally) -> pb.UsageTally:
    message = pb.UsageTally(
        **key._asdict(),
        **{name: getattr(tally, name) for name in COUNTS},
        first_token=pb.Histogram(first=tally.first_token.first, counts=tally.first_token.counts),
        duration=pb.Histogram(first=tally.duration.first, counts=tally.duration.counts),
    )
    message.last_used.seconds = tally.last_used
    return message


def _route(answer: pb.ResolveAdapterResponse) -> VersionRoute:
    canary = _version(answer.canary.version) if answer.HasField("canary") else None
    return VersionRoute(_version(answer.version), canary, answer.canary.share, answer.revision)


def _version(version: pb.AdapterVersion) -> ResolvedVersion:
    return ResolvedVersion(
        version.tenant,
        version.name,
        version.version,
        version.digest,
        version.size_bytes,
        version.profile_digest,
        version.base_fingerprint,
    )
