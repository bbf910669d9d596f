"""Owns what the front knows of adapters: their states, leases and pins. It does no I/O and reads no clock.

Requests, the engine, the store and `Loader` report events. The registry answers with commands for the engine and
jobs for the loader. The engine asks for each adapter and the front pushes none, because only the scheduler knows which
it needs next.

A lease keeps an adapter within reach: one that must leave the host cache goes to the spill file. So a displaced or
preempted request finishes on its version even if that has been deleted, or the store is unreachable.
"""

import mmap
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from gpu_executor.front.adapters import jobs
from gpu_executor.front.adapters.arena import Arena, Extent
from gpu_executor.front.adapters.pins import choose_pins
from gpu_executor.front.adapters.record import (
    AT_REST,
    CACHED,
    LOADING,
    TRANSITIONS,
    AdapterState,
    DeviceAdapterInfo,
    Record,
    ResolvedVersion,
)
from gpu_executor.protocol import AdapterKey, Command, Drop, FetchFailed, Offer, Preload, SetPins
from loradock.errors import LoradockError, NotFound
from loradock.serving.fairness import NO_TENANTS, RoundRobin, TenantLimiter, Tenants

# An adapter that is unused and not local is remembered this long, as the engine may be about to report its slot.
LINGER_SECONDS = 3.0
PIN_RETRY_SECONDS = 10.0
_PRELOAD_SECONDS = 600.0  # preloads are pulled when the engine gets to them, with no request open
_MAX_NAMES = 1000  # of one adapter; the least recently used go first
_PREFETCH_FRACTION = 0.5  # of the host cache; the rest keeps what was used lately
_QUEUED_SPILL_FRACTION = 0.5  # of the spill file; the rest is for streams that may be halfway


@dataclass(frozen=True)
class Capacity:
    max_slots: int
    pool_bytes: int
    host_cache_bytes: int
    spill_bytes: int
    max_pulls: int  # also bounds the packed files that are in memory
    widening: int = 1  # an adapter's expected size, over its packed file's
    pin_tenants: Tenants = NO_TENANTS  # those that may pin
    pull_tenants: Tenants = NO_TENANTS  # those whose requests cause pulls


@dataclass
class CacheCounters:
    hits: int = 0
    misses: int = 0
    spills: int = 0
    spill_failures: int = 0  # needed adapters that were dropped, because the spill file was full or failed


class AdapterRegistry:
    """Decides where each adapter is kept. `send` and `start` must not report events before they return."""

    def __init__(self, capacity: Capacity, send: Callable[[Command], None], start: Callable[[jobs.Job], None]) -> None:
        self.capacity = capacity
        self.records: dict[AdapterKey, Record] = {}
        self.host = Arena(capacity.host_cache_bytes, mmap.PAGESIZE)
        self.disk = Arena(capacity.spill_bytes, mmap.PAGESIZE)
        self.counters = CacheCounters()
        self.held_pins: tuple[AdapterKey, ...] = ()
        self._send = send
        self._start = start
        self._pins: list[Record] = []  # oldest first
        self._pins_tried_at = 0.0
        self._slots: set[AdapterKey] = set()  # may name adapters that are forgotten
        # Indexes and queues of the records.
        self._in_state: dict[AdapterState, set[Record]] = {state: set() for state in AdapterState}
        self._leased: set[Record] = set()
        self._to_pull: RoundRobin[Record] = RoundRobin()
        self._to_prefetch: dict[Record, None] = {}
        # Nothing passes the first of these, so small adapters cannot starve a large one.
        self._to_place: RoundRobin[Record] = RoundRobin()

    # Questions

    def knows(self, version: ResolvedVersion) -> bool:
        record = self.records.get(version.key)
        return record is not None and version.name in record.versions

    def can_serve(self, version: ResolvedVersion) -> bool:
        """Returns whether the version can be served without the store."""
        return self.knows(version) and self.records[version.key].is_local

    def versions(self) -> list[ResolvedVersion]:
        """Returns every version that is held, those in slots first."""
        records = sorted(self.records.values(), key=lambda record: not record.resident)
        return [version for record in records for version in record.versions.values()]

    def pins_over_limit(self) -> list[ResolvedVersion]:
        return [pin.latest for pin in self._pins if pin.info and pin.key not in self.held_pins]

    # From requests

    def acquire(self, version: ResolvedVersion, now: float, request_id: str = "") -> None:
        """Takes a lease, which lasts until `release`."""
        record = self._note(version, now)
        record.request_id = request_id
        record.leases += 1
        record.started |= record.resident
        self._leased.add(record)
        self.host.touch(record.key)
        if record.state is not AdapterState.KNOWN:
            return
        if not record.resident:
            self._to_prefetch[record] = None
        elif record.info is None:  # uploaded again before the engine dropped the deleted one's slot
            self._measure(record)
        self._advance()

    def release(self, key: AdapterKey) -> None:
        record = self.records[key]
        record.leases -= 1
        if not record.leases:
            record.started = False
            self._leased.remove(record)
            self._to_prefetch.pop(record, None)
            self._drop_needless_spill(record)

    def measure(self, version: ResolvedVersion, now: float) -> None:
        """Finds the adapter's size on the device, by pulling it if need be. A `Measured` job brings the answer."""
        record = self._note(version, now)
        if record.info and record.is_local:
            self._start(jobs.Measured(record.key, record.size))
        else:
            self._measure(record)
            self._advance()

    def preload(self, versions: Sequence[ResolvedVersion], now: float) -> None:
        """Asks the engine to fill its free slots with these versions, hottest first."""
        keys = [self._note(version, now, _PRELOAD_SECONDS).key for version in versions]
        self._send(Preload(tuple(dict.fromkeys(keys))))

    def unload(self, tenant: str, name: str) -> tuple[list[int], list[int]]:
        """Frees the slots of the name's versions. Returns their numbers, and those of the pinned ones, which stay.

        The adapters stay in the host cache, from where a request can load them even if the store is unreachable.
        """
        unloaded: list[int] = []
        pinned: list[int] = []
        for key in sorted(self._slots):
            record = self.records.get(key)
            if record is None or key.tenant != tenant or name not in record.versions:
                continue
            if key in self.held_pins:
                pinned.append(record.versions[name].number)
            else:
                unloaded.append(record.versions[name].number)
                self._send(Drop(key))
        return sorted(unloaded), sorted(pinned)

    # From the engine

    def fetch(self, key: AdapterKey) -> None:
        record = self.records.get(key)
        if record is None:
            self._send(FetchFailed(key, adapter_deleted()))
            return
        record.fetches += 1
        self._continue_fetch(record)
        self._advance()

    def offer_released(self, key: AdapterKey) -> None:
        record = self.records[key]
        record.offers -= 1
        if not record.offers:
            self._move(record, AdapterState.IN_HOST_MEMORY)
            self._advance()

    def slot_loaded(self, key: AdapterKey) -> None:
        """Notes the slot at once. This comes before the offer's release, so the copy is never unprotected."""
        self._slots.add(key)
        self._update_residency(key)

    def slots_seen(self, keys: Iterable[AdapterKey]) -> None:
        before = self._slots
        self._slots = set(keys)
        for key in before ^ self._slots:
            self._update_residency(key)
        self._advance()

    # From the store

    def set_pins(self, versions: Sequence[ResolvedVersion], now: float) -> None:
        """Takes the current version of every pinned name, oldest pin first. Repeating it retries those that failed."""
        pins = list(dict.fromkeys(self._note(version, now) for version in versions))
        retry = now - self._pins_tried_at >= PIN_RETRY_SECONDS
        if retry:
            self._pins_tried_at = now
        for record in pins:
            if record.info is None and (retry or not record.pinned):
                self._measure(record)
        for record in self._pins:
            record.pinned = False
        for record in pins:
            record.pinned = True
        self._pins = pins
        self._update_pins(repeat=retry and not self._slots.issuperset(self.held_pins))
        self._advance()

    def versions_deleted(self, versions: Iterable[ResolvedVersion]) -> None:
        """Forgets these versions. Content that was uploaded again since has a new number, and stays."""
        for version in versions:
            record = self.records.get(version.key)
            if record and record.versions.get(version.name) == version:
                del record.versions[version.name]
                record.latest = next(reversed(record.versions.values()), version)

    def sweep(self, now: float) -> None:
        """Forgets the unused adapters that are retired, or that have not been local for a while."""
        gone = [record for record in self.records.values() if _may_forget(record, now)]
        for record in gone:
            if record.state is not AdapterState.KNOWN:
                self._drop_local_copy(record)
            self._in_state[AdapterState.KNOWN].remove(record)
            del self.records[record.key]
        for key in sorted({record.key for record in gone} | (self._slots - self.records.keys())):
            self._send(Drop(key))
        self._advance()

    # From the loader

    def pulled(self, key: AdapterKey, info: DeviceAdapterInfo) -> None:
        """Queues the adapter for room in the host cache. The loader has checked that it can fit."""
        record = self.records[key]
        record.info = info
        self._move(record, AdapterState.PULLED)
        _enqueue(self._to_place, record)
        self._advance()

    def written(self, key: AdapterKey) -> None:
        record = self.records[key]
        self._enter_cache(record)
        self._end_load(record, record.size)
        self._advance()

    def load_failed(self, key: AdapterKey, error: LoradockError) -> None:
        record = self.records[key]
        self._drop_local_copy(record)
        for _ in range(record.fetches):
            self._send(FetchFailed(key, error))
        record.fetches = 0
        self._end_load(record, error)
        self._advance()

    def spilled(self, key: AdapterKey) -> None:
        record = self.records[key]
        self.counters.spills += 1
        self._start(jobs.FreeMemory(*self.host.free(key)))
        self._move(record, AdapterState.ON_DISK)
        self._continue_fetch(record)
        self._drop_needless_spill(record)
        self._advance()

    def restored(self, key: AdapterKey) -> None:
        self._free_disk(key)
        self._enter_cache(self.records[key])
        self._advance()

    def copy_failed(self, key: AdapterKey) -> None:
        """Drops the copy whose spill or restore has failed. The store is then the only source."""
        record = self.records[key]
        self.counters.spill_failures += 1
        self._drop_local_copy(record)
        self._continue_fetch(record)
        self._advance()

    # Records

    def _note(self, version: ResolvedVersion, now: float, linger: float = LINGER_SECONDS) -> Record:
        record = self.records.get(version.key)
        if record is None:
            record = Record(version.key, version, resident=version.key in self._slots)
            self.records[record.key] = record
            self._in_state[record.state].add(record)
        record.kept_until = max(record.kept_until, now + linger)
        record.latest = version
        record.versions.pop(version.name, None)
        record.versions[version.name] = version
        if len(record.versions) > _MAX_NAMES:
            del record.versions[next(iter(record.versions))]
        return record

    def _move(self, record: Record, state: AdapterState) -> None:
        assert state in TRANSITIONS[record.state], f"{record.state} cannot become {state}"
        self._in_state[record.state].remove(record)
        record.state = state
        self._in_state[state].add(record)

    def _update_residency(self, key: AdapterKey) -> None:
        if record := self.records.get(key):
            record.resident = key in self._slots
            if record.resident and record.leases:
                record.started = True
            self._drop_needless_spill(record)

    def _update_pins(self, repeat: bool = False) -> None:
        capacity = self.capacity
        chosen = choose_pins(
            self._pins, set(self.held_pins), capacity.max_slots, capacity.pool_bytes, capacity.pin_tenants
        )
        if chosen != self.held_pins or repeat:
            self.held_pins = chosen
            self._send(SetPins(chosen))

    # An adapter's way to the engine

    def _continue_fetch(self, record: Record) -> None:
        """Takes the next step towards answering the engine. In the other states, a job's end will."""
        if not record.fetches:
            return
        if record.state in CACHED:
            self._offer(record)
        elif record.state is AdapterState.KNOWN:
            _enqueue(self._to_pull, record)
        elif record.state is AdapterState.ON_DISK:
            _enqueue(self._to_place, record)

    def _offer(self, record: Record) -> None:
        assert record.info
        if record.state is not AdapterState.OFFERED:
            self._move(record, AdapterState.OFFERED)
        if record.offered_before:
            self.counters.hits += 1
        record.offered_before = True
        self.host.touch(record.key)
        for _ in range(record.fetches):
            self._send(Offer(record.key, self.host.extents[record.key].start, *record.info))
        record.offers += record.fetches
        record.fetches = 0

    def _measure(self, record: Record) -> None:
        record.measuring = True
        if record.state is AdapterState.KNOWN:
            _enqueue(self._to_pull, record)

    def _enter_cache(self, record: Record) -> None:
        self._move(record, AdapterState.IN_HOST_MEMORY)
        record.offered_before = False
        self._continue_fetch(record)

    def _end_load(self, record: Record, outcome: int | LoradockError) -> None:
        if record.measuring:
            record.measuring = False
            self._start(jobs.Measured(record.key, outcome))
        if record.pinned:
            self._update_pins()

    def _advance(self) -> None:
        """Starts whatever the last event has made possible."""
        while (record := self._to_place.peek()) and self._make_room(record):
            pass
        while len(self._loading()) < self.capacity.max_pulls and (record := self._next_pull()):
            self._to_pull.take(record)
            self._to_prefetch.pop(record, None)
            self._move(record, AdapterState.PULLING)
            self.counters.misses += 1
            self._start(jobs.Pull(record.key, tuple(reversed(record.versions.values())), record.request_id))

    def _loading(self) -> list[Record]:
        return [record for state in LOADING for record in self._in_state[state]]

    def _next_pull(self) -> Record | None:
        """Returns the adapter to pull next: one that the engine or a pin waits for, or else one to prefetch.

        Prefetching stops at a fraction of the cache, so later requests do not push out what earlier ones wait for.
        """
        if not (self._to_pull or self._to_prefetch):
            return None
        pulls = TenantLimiter(self.capacity.max_pulls, self.capacity.pull_tenants)
        for loading in self._loading():
            pulls.acquire(loading.key.tenant)
        if record := self._to_pull.peek(pulls.has_room):
            return record
        at_quota = {tenant for tenant in pulls.holders() if not pulls.has_room(tenant)}
        record = next((record for record in self._to_prefetch if record.key.tenant not in at_quota), None)
        if record is None:
            return None
        waiting = sum(other.size for other in self._leased if other.awaits_slot and other.state in CACHED)
        coming = sum(other.latest.size for other in [record, *self._loading()]) * self.capacity.widening
        return record if waiting + coming <= self.host.size * _PREFETCH_FRACTION else None

    # Room in the host cache

    def _make_room(self, record: Record) -> bool:
        """Takes a step towards placing the adapter in the host cache. Returns False if it must wait for an event."""
        if self._in_state[AdapterState.SPILLING]:
            return False
        keys = self.host.victims(record.size, self._eviction_order(record.is_urgent))
        if keys is None:
            if record.is_urgent:
                return False
            self._to_place.take(record)
            self._move(record, AdapterState.KNOWN)
            self._start(jobs.Discard(record.key))
            self._end_load(record, record.size)
            return True
        victims = [self.records[key] for key in keys]
        for victim in victims:
            if self._should_spill(victim):
                self._spill(victim)
        if self._in_state[AdapterState.SPILLING]:
            return False
        self._to_place.take(record)
        self._place(record, victims)
        return True

    def _eviction_order(self, urgent: bool) -> Iterator[AdapterKey]:
        def idle(keys: Iterable[AdapterKey]) -> Iterator[Record]:
            records = (self.records[key] for key in keys)
            return (record for record in records if record.state is AdapterState.IN_HOST_MEMORY)

        yield from (record.key for record in idle(self.host.extents) if not record.is_needed)
        yield from (record.key for record in idle(self.host.extents) if record.resident)
        if urgent:
            # The one asked for last has the longest wait ahead of it.
            yield from (record.key for record in idle(reversed(self.host.extents)) if record.awaits_slot)

    def _should_spill(self, record: Record) -> bool:
        if not (record.is_needed and self.disk.has_room(record.size)):
            return False
        if record.resident or record.started:
            return True
        return self.disk.used + record.size <= self.disk.size * _QUEUED_SPILL_FRACTION

    def _spill(self, record: Record) -> None:
        target = self.disk.allocate(record.key, record.size)
        self._move(record, AdapterState.SPILLING)
        self._start(jobs.Spill(record.key, self.host.extents[record.key].start, target.start, record.size))

    def _place(self, record: Record, victims: list[Record]) -> None:
        vacated = [self._evict(victim) for victim in victims]
        extent = self.host.allocate(record.key, record.size)
        for old in vacated:
            if old.end > extent.end:  # the pages that the new adapter takes over stay, which spares their faults
                self._start(jobs.FreeMemory(extent.end, old.end))
        if record.state is AdapterState.ON_DISK:
            self._move(record, AdapterState.RESTORING)
            self._start(jobs.Restore(record.key, extent.start, self.disk.extents[record.key].start, record.size))
        else:
            self._move(record, AdapterState.WRITING)
            self._start(jobs.Write(record.key, extent.start))

    def _evict(self, record: Record) -> Extent:
        if record.is_needed:
            self.counters.spill_failures += 1
        self._move(record, AdapterState.KNOWN)
        return self.host.free(record.key)

    def _drop_local_copy(self, record: Record) -> None:
        if record.key in self.host.extents:
            self._start(jobs.FreeMemory(*self.host.free(record.key)))
        if record.key in self.disk.extents:
            self._free_disk(record.key)
        self._move(record, AdapterState.KNOWN)

    def _drop_needless_spill(self, record: Record) -> None:
        if record.state is AdapterState.ON_DISK and not (record.is_needed or record.fetches):
            self._drop_local_copy(record)

    def _free_disk(self, key: AdapterKey) -> None:
        freed = self.disk.free(key)
        file_size = max((extent.end for extent in self.disk.extents.values()), default=0)
        self._start(jobs.FreeDisk(freed.start, file_size))


def adapter_deleted() -> NotFound:
    return NotFound("The adapter was deleted before this request could start.", "ADAPTER_DELETED")


def _enqueue(queue: RoundRobin[Record], record: Record) -> None:
    """Queues the adapter. It passes its tenant's others if it is pinned, or if a stream may be halfway."""
    queue.add(record.key.tenant, record, urgent=record.pinned or record.started)


def _may_forget(record: Record, now: float) -> bool:
    in_use = record.leases or record.pinned or record.fetches or record.measuring
    if in_use or record.state not in AT_REST:
        return False
    return record.retired or (now > record.kept_until and not record.is_local)
