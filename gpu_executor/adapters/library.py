"""Adapters as the front sees them: lent to requests, and kept in step with the store's pins and deletions."""

import asyncio
import logging
import math
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress

from gpu_executor.adapters.catalog import Catalog, Version
from gpu_executor.adapters.loader import Loader
from gpu_executor.adapters.resolver import Resolver
from gpu_executor.adapters.store_client import StoreClient
from gpu_executor.engine.messages import AdapterKey, Command, Drop, Preload, SetPins
from loradock.errors import FailedPrecondition, LoradockError, Unavailable
from loradock.serving import logs
from loradock.settings import format_bytes

log = logging.getLogger(__name__)

_POLL_SECONDS = 1.0
_PIN_RETRY_SECONDS = 10.0
_PIN_SHARE = 0.75  # of the adapter pool
# Deletions are looked for again shortly after each one, for requests that were resolving just then, and once a
# minute in case the store died between a deletion and its token.
_RECHECK_SECONDS = 3.0
_FULL_CHECK_SECONDS = 60.0
# Each name in a check costs the store a read from S3. Hundreds at once hold up its look-ups until it seems away.
_CHECK_BATCH = 4
_CHECK_PAUSE_SECONDS = 0.08  # at most 50 names a second
_AWAITED_SECONDS = 600.0  # pins and preloads are pulled when the engine gets to them, with no request open


class Library:
    def __init__(
        self, store: StoreClient, catalog: Catalog, loader: Loader, max_stale: float, send: Callable[[Command], None]
    ) -> None:
        self._store, self._catalog, self._loader, self._send = store, catalog, loader, send
        self.resolver = Resolver(store, max_stale, lambda version: catalog.knows(version) and loader.holds(version.key))
        self._pins: list[Version] = []
        self._pins_sent = 0.0
        self._deletion_token = ""
        self._polling = asyncio.Lock()  # so that an older answer never overwrites a newer one
        self._polled = asyncio.Event()

    @asynccontextmanager
    async def lend(self, tenant: str, reference: str, time_left: float | None) -> AsyncIterator[Version]:
        """The version that a request keeps. Even if it is deleted meanwhile, its memory stays until the block ends."""
        version = await self.resolver.resolve(tenant, reference, time_left)
        self._catalog.note(version, time.monotonic(), logs.request_id.get())
        self._catalog.use(version.key)
        try:
            self._loader.want(version.key)
            yield version
        finally:
            self._catalog.release(version.key)

    async def pin(self, tenant: str, name: str, max_slots: int, pool_bytes: int) -> None:
        version = await self._store.resolve(tenant, name)
        await self._poll()
        others = [pin for pin in self._pins if (pin.tenant, pin.name) != (tenant, name)]
        if len(others) >= max_slots - 1:
            raise FailedPrecondition(
                f"Pins must leave one of the {max_slots} slots free, and {len(others)} are pinned. Unpin an adapter, "
                "or raise --max-slots.",
                "PIN_LIMIT",
            )
        self._catalog.note(version, time.monotonic(), logs.request_id.get())
        slots = self._loader.slots
        sizes = {pin.key: slots[pin.key].size if pin.key in slots else pin.size for pin in others}
        total = sum((sizes | {version.key: await self._loader.measure(version.key)}).values())
        if total > pool_bytes * _PIN_SHARE:
            raise FailedPrecondition(
                f"Pins would take {format_bytes(total)}, and may take {_PIN_SHARE:.0%} of the adapter pool's "
                f"{format_bytes(pool_bytes)}. Unpin an adapter, or raise --pool-size.",
                "PIN_LIMIT",
            )
        await self._set_pin(tenant, name, True, max_slots - 1)

    async def unpin(self, tenant: str, name: str) -> None:
        await self._set_pin(tenant, name, False, 0)

    async def preload(self, references: Sequence[tuple[str, str]]) -> None:
        """Takes (tenant, reference) pairs, hottest first. Waits for the store, and skips what it no longer has."""
        await self._polled.wait()
        keys = []
        for tenant, reference in references:
            with suppress(LoradockError):
                version = await self.resolver.resolve(tenant, reference)
                self._catalog.note(version, time.monotonic(), linger=_AWAITED_SECONDS)
                keys.append(version.key)
                # Asking for the bare name too lets it serve if the store goes away before its first request.
                await self.resolver.resolve(tenant, version.name)
        if keys:
            log.info("preloading", extra={"adapters": len(keys)})
            self._send(Preload(tuple(dict.fromkeys(keys))))

    async def follow_pins(self) -> None:
        """Runs until it is cancelled."""
        complaint = ""
        while True:
            try:
                await self._poll()
            except Unavailable:
                pass
            except LoradockError as error:
                if error.message != complaint:
                    log.warning("the store has no adapters for this executor", extra={"cause": error.message})
                complaint = error.message
            await asyncio.sleep(_POLL_SECONDS)

    async def follow_deletions(self) -> None:
        """Runs until it is cancelled. It is apart from `follow_pins` because one check may read many records."""
        checked_token, checked_at, recheck = "", -math.inf, False
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            self._sweep()
            token, now = self._deletion_token, time.monotonic()
            if not self._store.reachable:
                continue
            with suppress(LoradockError):
                if token != checked_token or now >= checked_at + _FULL_CHECK_SECONDS:
                    await self._check(self._catalog.versions())
                    checked_token, checked_at, recheck = token, now, token != checked_token
                elif recheck and now >= checked_at + _RECHECK_SECONDS:
                    await self._check(self._catalog.versions(noted_since=checked_at))
                    recheck = False

    async def _check(self, versions: list[Version]) -> None:
        versions.sort(key=lambda version: version.key not in self._loader.slots)  # the device's memory comes first
        for start in range(0, len(versions), _CHECK_BATCH):
            if deleted := await self._store.find_deleted(versions[start : start + _CHECK_BATCH]):
                for version in deleted:
                    self._catalog.mark_deleted(version)
                self._sweep()
            await asyncio.sleep(_CHECK_PAUSE_SECONDS)

    def _sweep(self) -> None:
        gone = self._catalog.sweep(time.monotonic(), self._loader.holds, self._loader.is_busy)
        for key in gone:
            self._loader.forget(key)
        for key in {*gone, *(key for key in self._loader.slots if key not in self._catalog.records)}:
            self._send(Drop(key))
        self.resolver.retain(self._catalog.knows)

    async def _set_pin(self, tenant: str, name: str, pinned: bool, max_pins: int) -> None:
        await self._store.set_pin(tenant, name, pinned, max_pins)
        with suppress(Unavailable):  # the pin is recorded, and the next poll applies it
            await self._poll()

    async def _poll(self) -> None:
        async with self._polling:
            now = time.monotonic()
            pins, self._deletion_token = await self._store.model_state()
        keys = _keys(pins)
        for pin in pins:
            self._catalog.note(pin, now, linger=_AWAITED_SECONDS)
            self.resolver.remember(pin.tenant, pin.name, pin, now)
        missing = any(key not in self._loader.slots for key in keys)
        if keys != _keys(self._pins) or (missing and now - self._pins_sent > _PIN_RETRY_SECONDS):
            self._send(SetPins(keys))
            self._pins_sent = now
        self._pins = pins
        self._polled.set()


def _keys(pins: list[Version]) -> tuple[AdapterKey, ...]:
    return tuple(dict.fromkeys(pin.key for pin in pins))
