"""Takes the steps that every RPC with an adapter begins with, whatever it goes on to compute.

`Admission.admit` counts the request against the queue's limit, resolves its adapter to a version, and finds that
version's text handling. An RPC that needs the engine then reads its input, and holds `Admission.lease` while it runs.
"""

import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass

from gpu_executor.front.adapters.record import ResolvedVersion
from gpu_executor.front.adapters.registry import AdapterRegistry, adapter_deleted
from gpu_executor.front.adapters.resolver import Resolution, Resolver
from gpu_executor.front.images.reader import ServedVision
from gpu_executor.front.text.handling import TextHandling
from gpu_executor.front.text.profiles import Profiles
from gpu_executor.protocol import AdapterKey, Ready
from loradock import canary
from loradock.errors import InvalidArgument, NotFound, ResourceExhausted, Unavailable
from loradock.fingerprint import check_base
from loradock.formats.device_adapter import check_vocab_size
from loradock.names import Reference
from loradock.serving import logs
from loradock.serving.fairness import TenantLimiter


@dataclass(frozen=True)
class ServedModel:
    """Describes the base model that the engine has loaded."""

    ready: Ready
    handling: TextHandling
    fingerprint: str
    accepted_bases: tuple[str, ...]  # other fingerprints whose adapters are served
    vision: ServedVision | None = None  # None if the engine refuses images


@dataclass(frozen=True)
class AdmittedRequest:
    """Says who asked, and which version is to answer."""

    tenant: str
    reference: str  # as the caller wrote it
    resolution: Resolution | None  # None for the base model
    handling: TextHandling
    arrived: float  # by the monotonic clock


class QueueLimit:
    """Bounds the open requests, so that overload is a quick refusal rather than an endless queue.

    It counts samples, since each takes a row of the batch. A request that was accepted is never dropped, so the room
    for a tenant that finds the queue filled by others lies beyond the capacity.
    """

    def __init__(self, capacity: int, tenant_capacity: int | None) -> None:
        self._open = TenantLimiter(capacity)
        self.tenant_capacity = min(capacity, tenant_capacity or capacity)

    @property
    def open(self) -> int:
        return self._open.total

    def room_of(self, tenant: str) -> int:
        return self.tenant_capacity - self._open.held(tenant)

    @contextmanager
    def hold(self, tenant: str, samples: int) -> Iterator[None]:
        """Counts the samples as open for the length of the block, or refuses them."""
        if samples > self.tenant_capacity:  # trying again would never help
            raise InvalidArgument(
                f"n must be from 1 to {self.tenant_capacity} on this executor, not {samples}.", "OUT_OF_RANGE"
            )
        if not self._open.has_room_or_overflow(tenant, samples):
            raise ResourceExhausted(
                f"The queue is full: this executor takes {self._open.capacity} requests at once (--max-batch plus "
                "--max-queue). Try again later.",
                "QUEUE_FULL",
            )
        if self._open.held(tenant) + samples > self.tenant_capacity:
            raise ResourceExhausted(
                f"A tenant may have {self.tenant_capacity} requests open at once (--max-tenant-requests). Try again "
                "when one has ended.",
                "TENANT_LIMIT",
            )
        with self._open.hold(tenant, samples):
            yield


class Admission:
    def __init__(
        self, model: ServedModel, queue: QueueLimit, resolver: Resolver, adapters: AdapterRegistry, profiles: Profiles
    ) -> None:
        self._model = model
        self._queue = queue
        self._resolver = resolver
        self._adapters = adapters
        self._profiles = profiles

    @asynccontextmanager
    async def admit(
        self, tenant: str, reference: str, canary_key: str | None, time_left: float | None, samples: int = 1
    ) -> AsyncIterator[AdmittedRequest]:
        """Holds the request's place in the queue for the length of the block, and resolves its adapter.

        An empty `reference` means the base model. Without a `canary_key`, a name never means its canary.
        """
        arrived = time.monotonic()
        with self._queue.hold(tenant, samples):
            canary.check_key(canary_key or "")
            if reference:
                Reference.parse(reference)  # a malformed one is refused without asking the store
                resolution = await self._resolver.resolve(tenant, reference, time_left, canary_key)
                summary = logs.summary()
                summary.adapter, summary.version = resolution.version.name, resolution.version.number
                handling = await self._find_handling(reference, resolution.version)
                yield AdmittedRequest(tenant, reference, resolution, handling, arrived)
            else:
                yield AdmittedRequest(tenant, reference, None, self._model.handling, arrived)

    @asynccontextmanager
    async def lease(self, request: AdmittedRequest) -> AsyncIterator[AdapterKey | None]:
        """Starts fetching the request's version, and keeps it within the engine's reach for the length of the block.

        Yields the key by which the engine knows the adapter, or None for the base model.
        """
        if request.resolution is None:
            yield None
            return
        version = request.resolution.version
        self._adapters.acquire(version, time.monotonic(), logs.request_id.get())
        try:
            async with self._retryable_if_replaced(request.reference, version):
                yield version.key
        finally:
            self._adapters.release(version.key)

    async def _find_handling(self, reference: str, version: ResolvedVersion) -> TextHandling:
        """Returns the version's text handling, and refuses a version that does not fit this executor's base."""
        model = self._model
        check_base(version.base_fingerprint, model.fingerprint, model.accepted_bases, version.name)
        async with self._retryable_if_replaced(reference, version):
            handling = await self._profiles.find(version)
        check_vocab_size(handling.vocab_size, model.ready.model.vocab_size, model.ready.max_vocab_size)
        return handling

    @asynccontextmanager
    async def _retryable_if_replaced(self, reference: str, version: ResolvedVersion) -> AsyncIterator[None]:
        """Turns NotFound into Unavailable if the version was replaced and pruned before it could be pulled.

        The reference then means another version, which the client gets when it tries again.
        """
        try:
            yield
        except NotFound:
            if Reference.parse(reference).is_fixed:
                raise
            try:
                await self._resolver.resolve(version.tenant, reference)
            except NotFound:
                raise adapter_deleted() from None
            raise Unavailable(
                "The version was replaced and removed before this request could start. Try again.",
                "ADAPTER_CHANGED",
            ) from None
