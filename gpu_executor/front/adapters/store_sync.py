"""Keeps the registry in step with the store's pins, and polls the store's change log."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress

from gpu_executor.front.adapters.change_follower import ChangeFollower
from gpu_executor.front.adapters.pins import PIN_FRACTION, pin_quota, pinned_bytes
from gpu_executor.front.adapters.record import ResolvedVersion
from gpu_executor.front.adapters.registry import AdapterRegistry
from gpu_executor.front.adapters.resolver import Resolver
from gpu_executor.front.adapters.store_client import StoreClient
from loradock.errors import FailedPrecondition, LoradockError, Unavailable
from loradock.serving.fairness import TenantLimiter
from loradock.settings import format_bytes

log = logging.getLogger(__name__)

_POLL_SECONDS = 1.0


class StoreSync:
    def __init__(
        self,
        store: StoreClient,
        registry: AdapterRegistry,
        resolver: Resolver,
        measure: Callable[[ResolvedVersion], Awaitable[int]],
    ) -> None:
        self._store = store
        self._registry = registry
        self._resolver = resolver
        self._measure = measure
        self._polling = asyncio.Lock()  # so that an older answer never overwrites a newer one
        self._polled = asyncio.Event()
        self._warned_pins: list[ResolvedVersion] = []
        self._cursor = 0
        self._follower = ChangeFollower(store, registry, resolver)

    async def pin(self, tenant: str, name: str) -> None:
        """Pins the name, unless that is over the limits now. The registry keeps to them as versions and pins change.

        The pin is recorded in the store, so that it outlasts Redis and reaches every executor.
        """
        capacity = self._registry.capacity
        max_pins = capacity.max_slots - 1
        version = (await self._store.resolve(tenant, name)).version
        others = [pin for pin in await self.poll() if (pin.tenant, pin.name) != (tenant, name)]
        if len(others) >= max_pins:
            raise FailedPrecondition(
                f"Pins must leave one of the {capacity.max_slots} slots free, and {len(others)} are pinned. Unpin an "
                "adapter, or raise --max-slots.",
                "PIN_LIMIT",
            )
        sizes = {pin.key: self._best_known_size(pin) for pin in others}
        sizes[version.key] = await self._measure(version)
        total = sum(sizes.values())
        if total > capacity.pool_bytes * PIN_FRACTION:
            raise FailedPrecondition(
                f"Pins would take {format_bytes(total)}, and may take {PIN_FRACTION:.0%} of the adapter pool's "
                f"{format_bytes(capacity.pool_bytes)}. Unpin an adapter, or raise --pool-size.",
                "PIN_LIMIT",
            )
        pinned = pinned_bytes(capacity.pool_bytes, capacity.pin_tenants)
        for key in sizes.keys() - {version.key}:
            pinned.acquire(key.tenant, sizes[key])
        quota = pin_quota(pinned, tenant)
        if (own := pinned.held(tenant) + sizes[version.key]) > quota:
            raise FailedPrecondition(
                f"This tenant's pins would take {format_bytes(own)}, and its quota of the adapter pool is "
                f"{format_bytes(quota)}. Unpin an adapter, or raise --pool-size.",
                "PIN_LIMIT",
            )
        max_tenant_pins = TenantLimiter(max_pins, capacity.pin_tenants).equal_quota(tenant)
        await self._set_pin(tenant, name, True, max_pins, max_tenant_pins)

    async def unpin(self, tenant: str, name: str) -> None:
        await self._set_pin(tenant, name, False, 0, 0)

    async def preload(self, references: Sequence[tuple[str, str]]) -> None:
        """Takes (tenant, reference) pairs, hottest first. Waits for the store, and skips what it no longer has."""
        await self._polled.wait()
        versions = []
        for tenant, reference in references:
            with suppress(LoradockError):
                versions.append((await self._resolver.resolve(tenant, reference)).version)
        if not versions:
            return
        log.info("preloading", extra={"adapters": len(versions)})
        self._registry.preload(versions, time.monotonic())
        for version in versions:
            # The bare name can then serve if the store becomes unreachable before its first request.
            with suppress(LoradockError):
                await self._resolver.resolve(version.tenant, version.name)

    async def keep_polling(self) -> None:
        """Polls the store every second, until it is cancelled."""
        complaint = ""
        while True:
            try:
                await self.poll()
            except Unavailable:
                pass
            except LoradockError as error:
                if error.message != complaint:
                    log.warning("the store has no adapters for this executor", extra={"cause": error.message})
                complaint = error.message
            await asyncio.sleep(_POLL_SECONDS)

    async def keep_sweeping(self) -> None:
        """Forgets unused adapters and audits the rest, until it is cancelled.

        An audit is slow, so no poll waits for it.
        """
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            self._sweep()
            if self._store.reachable:
                with suppress(LoradockError):
                    await self._follower.audit_if_due(time.monotonic())

    async def poll(self) -> list[ResolvedVersion]:
        """Applies the store's pins and changes. Returns the pins."""
        async with self._polling:
            asked = time.monotonic()
            update = await self._store.model_update(self._cursor)
        self._cursor = update.cursor
        self._follower.hear(update.changed, update.missed_changes, time.monotonic())
        self._registry.set_pins(update.pins, time.monotonic())
        for pin in update.pins:
            self._resolver.remember_pin(pin, asked)
        self._warn_of_pins()
        self._polled.set()
        await self._follower.catch_up(time.monotonic())
        return update.pins

    def _sweep(self) -> None:
        self._registry.sweep(time.monotonic())
        self._resolver.retain(self._registry.knows)

    def _best_known_size(self, version: ResolvedVersion) -> int:
        record = self._registry.records.get(version.key)
        return record.size if record and record.info else version.size

    def _warn_of_pins(self) -> None:
        over_limit = self._registry.pins_over_limit()
        for pin in over_limit:
            if pin not in self._warned_pins:
                log.warning(
                    "a pin is over the limit and serves unpinned; unpin one, or raise --pool-size or --max-slots",
                    extra={"tenant": pin.tenant, "adapter": f"{pin.name}@{pin.number}"},
                )
        self._warned_pins = over_limit

    async def _set_pin(self, tenant: str, name: str, pinned: bool, max_pins: int, max_tenant_pins: int) -> None:
        await self._store.set_pin(tenant, name, pinned, max_pins, max_tenant_pins)
        with suppress(Unavailable):  # the pin is recorded, and the next poll applies it
            await self.poll()
