"""Brings adapters from the store into the host cache, ahead of need where it can, and offers them to the engine."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from gpu_executor.adapters.catalog import Catalog, Version
from gpu_executor.adapters.host_cache import HostCache
from gpu_executor.adapters.image import Image
from gpu_executor.adapters.store_client import StoreClient
from gpu_executor.engine.messages import AdapterKey, Command, FetchFailed, Ready, SlotView
from loradock.errors import DataLoss, FailedPrecondition, Internal, LoradockError, NotFound, Unavailable
from loradock.packed import read_packed
from loradock.serving import logs
from loradock.settings import format_bytes

log = logging.getLogger(__name__)

_RETRY_PAUSES = (0.1, 1.0)  # the second outlasts a channel's longest wait to reconnect
_PREFETCH_SHARE = 0.5  # of the host cache; the rest keeps what was used lately


@dataclass(frozen=True)
class LoadLimits:
    max_rank: int
    max_pulls: int
    pull_timeout: float


class Loader:
    def __init__(
        self,
        store: StoreClient,
        cache: HostCache,
        catalog: Catalog,
        engine: Ready,
        limits: LoadLimits,
        send: Callable[[Command], None],
        on_pulled: Callable[[float], None],
    ) -> None:
        self.slots: dict[AdapterKey, SlotView] = {}  # as of the engine's last snapshot
        self.hits = self.misses = self.retries = 0
        self._store, self._cache, self._catalog = store, cache, catalog
        self._engine, self._limits = engine, limits
        self._send, self._on_pulled = send, on_pulled
        self._pulls = asyncio.Semaphore(limits.max_pulls)  # also bounds the packed files that are in memory
        self._loads: dict[AdapterKey, asyncio.Task[int | LoradockError]] = {}
        self._asked: Counter[AdapterKey] = Counter()  # the engine's unanswered Fetches
        self._ahead: dict[AdapterKey, None] = {}  # to prefetch, in order of arrival
        self._unoffered: set[AdapterKey] = set()  # prefetched; finding them in the cache is not a hit

    def holds(self, key: AdapterKey) -> bool:
        return key in self.slots or key in self._cache

    def is_busy(self, key: AdapterKey) -> bool:
        return key in self._loads or self._cache.is_held(key)

    def want(self, key: AdapterKey) -> None:
        """A request for the adapter was accepted."""
        self._cache.touch(key)
        if not self.holds(key):
            self._ahead[key] = None
            self._prefetch()

    def see_slots(self, slots: list[SlotView]) -> None:
        self.slots = {slot.key: slot for slot in slots}
        self._prefetch()

    def fetch(self, key: AdapterKey) -> None:
        """Answers the engine's Fetch, now or when the pull has ended."""
        if key in self._cache:
            self.hits += key not in self._unoffered
            self._unoffered.discard(key)
            self._send(self._cache.hold(key))
        else:
            self._asked[key] += 1
            self._start(key)

    async def measure(self, key: AdapterKey) -> int:
        """The size of the adapter's image. It is pulled if need be, so this fails as a request for it would."""
        if self.holds(key):
            return self._cache.image_size(key) or self.slots[key].size
        outcome = await asyncio.shield(self._start(key))
        if isinstance(outcome, LoradockError):
            raise outcome
        return outcome

    def forget(self, key: AdapterKey) -> None:
        self._cache.discard(key)
        self._unoffered.discard(key)
        self._ahead.pop(key, None)

    def close(self) -> None:
        self._ahead.clear()
        for load in self._loads.values():
            load.cancel()

    def _needed(self, key: AdapterKey) -> bool:
        return key in self._catalog.users and key not in self.slots

    def _prefetch(self) -> None:
        """Stops at a share of the cache, so that later requests do not push out what earlier ones wait for."""
        while self._ahead and len(self._loads) < self._limits.max_pulls:
            key = next(iter(self._ahead))
            if self._needed(key) and key not in self._cache and key not in self._loads:
                waiting = sum(self._cache.image_size(other) for other in self._catalog.users if other not in self.slots)
                if waiting + sum(map(self._estimate, [key, *self._loads])) > self._cache.size * _PREFETCH_SHARE:
                    return
                self._start(key)
            del self._ahead[key]

    def _estimate(self, key: AdapterKey) -> int:
        record = self._catalog.records.get(key)
        return (record.latest.size if record else 0) * (2 if self._engine.dtype == "float32" else 1)

    def _start(self, key: AdapterKey) -> asyncio.Task[int | LoradockError]:
        if key not in self._loads:
            self._loads[key] = asyncio.create_task(self._load(key))
        return self._loads[key]

    async def _load(self, key: AdapterKey) -> int | LoradockError:
        """One for each adapter, however many wait. No caller's deadline or cancellation reaches it."""
        try:
            async with self._pulls:
                size, cached = await self._pull_into_cache(key)
        except Exception as error:
            if not isinstance(error, LoradockError):
                log.exception("loading an adapter failed unexpectedly")
                error = Internal("Loading the adapter failed unexpectedly. The executor's log has the cause.")
            log.warning("adapter not loaded", extra={**key._asdict(), "cause": error.message})
            # A fresh error, because the traceback of this one keeps the packed file alive.
            failure = type(error)(error.message, error.reason)
            for _ in range(self._asked.pop(key, 0)):
                self._send(FetchFailed(key, failure))
            return failure
        else:
            if cached:
                self._unoffered.add(key)
                for _ in range(self._asked.pop(key, 0)):
                    self.fetch(key)
                self._cache.release(key)
            return size
        finally:
            del self._loads[key]
            self._ahead.pop(key, None)
            self._prefetch()

    async def _pull_into_cache(self, key: AdapterKey) -> tuple[int, bool]:
        """The image's size, and whether it is now in the cache and held. It always is if the engine has asked."""
        started = time.monotonic()
        self.misses += 1
        version, content = await self._pull_any_name(key)
        engine = self._engine
        image = await asyncio.to_thread(
            lambda: Image(read_packed(content), engine.shape, engine.dtype, engine.fp8, self._limits.max_rank)
        )
        self._check_size(version, image.size, "needs")
        cached = await self._cache.add(key, image, self._needed, urgent=key in self._asked)
        seconds = time.monotonic() - started
        self._on_pulled(seconds)
        fields = {"tenant": key.tenant, "adapter": f"{version.name}@{version.number}", "bytes": version.size}
        log.info("adapter pulled", extra={**fields, "seconds": round(seconds, 4)})
        return image.size, cached

    async def _pull_any_name(self, key: AdapterKey) -> tuple[Version, memoryview]:
        """Each name has a blob of its own, so one that is deleted or damaged does not fail the others."""
        record = self._catalog.records.get(key)
        logs.request_id.set(record.request_id if record else "")
        failure: LoradockError = NotFound("The adapter was deleted before this request could start.", "ADAPTER_DELETED")
        for version in reversed(list(record.versions.values())) if record else ():
            self._check_size(version, version.size // 2, "needs at least")  # fp32 rows may halve
            try:
                return version, await self._pull(version)
            except NotFound:
                continue
            except DataLoss as error:
                failure = DataLoss(error.message, error.reason)
        raise failure

    async def _pull(self, version: Version) -> memoryview:
        for pause in _RETRY_PAUSES:
            try:
                return await self._store.pull(version, self._limits.pull_timeout)
            except (Unavailable, DataLoss) as error:
                if error.reason == "STORE_SILENT":
                    raise
                log.warning("pull failed; trying again", extra={"adapter": version.name, "cause": error.message})
            self.retries += 1
            await asyncio.sleep(pause)
        return await self._store.pull(version, self._limits.pull_timeout)

    def _check_size(self, version: Version, size: int, needs: str) -> None:
        for place, room, flag in (
            ("adapter pool", self._engine.pool_bytes, "--pool-size"),
            ("host cache", self._cache.size, "--host-cache-size"),
        ):
            if size > room:
                raise FailedPrecondition(
                    f"The adapter {version.name} {needs} {format_bytes(size)}, and this executor's {place} has "
                    f"{format_bytes(room)}. Raise {flag}.",
                    "ADAPTER_TOO_LARGE",
                )
