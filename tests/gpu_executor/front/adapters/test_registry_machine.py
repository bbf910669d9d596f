"""Drives the registry with requests, an engine, a store and a loader that act in any order.

The host cache and the spill file are lists that say whose bytes each page holds.
"""

import mmap
from collections import Counter

from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from gpu_executor import protocol
from gpu_executor.front.adapters import jobs
from gpu_executor.front.adapters.record import AdapterState, DeviceAdapterInfo, ResolvedVersion
from gpu_executor.front.adapters.registry import AdapterRegistry, Capacity
from loradock.errors import NotFound, Unavailable

PAGE = mmap.PAGESIZE
PAGES = {"one": 1, "other": 1, "two": 2, "three": 3, "four": 4}  # by digest
HOST_PAGES = 4
POOL_PAGES = 6
AMPLE_DISK_PAGES = 64
MAX_SLOTS = 3
MAX_PULLS = 2
names = st.sampled_from("abcd")
picks = st.integers(0, 11)


def pick(items, index):
    return sorted(items)[index % len(items)]


def span(offset, key):
    return slice(offset // PAGE, offset // PAGE + PAGES[key.digest])


def content_of(key):
    return [key] * PAGES[key.digest]


class RegistryMachine(RuleBasedStateMachine):
    @initialize(disk_pages=st.sampled_from([AMPLE_DISK_PAGES, 0, 3]), faulty_disk=st.booleans())
    def start(self, disk_pages, faulty_disk):
        self.faulty_disk = faulty_disk and disk_pages != AMPLE_DISK_PAGES
        self.spill_is_ample = disk_pages == AMPLE_DISK_PAGES
        capacity = Capacity(MAX_SLOTS, POOL_PAGES * PAGE, HOST_PAGES * PAGE, disk_pages * PAGE, MAX_PULLS)
        self.registry = AdapterRegistry(capacity, self.obey, self.begin)
        self.now = 0.0
        self.host = [None] * HOST_PAGES
        self.disk = [None] * disk_pages
        self.jobs = []
        self.packed_files = set()  # in the loader's memory
        self.measuring = set()
        self.leases = []
        self.halfway = set()  # adapters with a request that may have begun to answer
        self.fetching = set()
        self.offers = {}
        self.slots = set()
        self.pins = ()
        self.unloading = False
        self.stored = {}  # by name: its versions, the current one last
        self.numbers = Counter()
        self.pinned_names = []
        self.unheard_deletes = []
        for name, digest in zip("abcd", ("one", "two", "three", "four"), strict=True):
            self.upload(name, digest)

    # What the registry asks for

    def obey(self, command):
        match command:
            case protocol.Offer():
                self.fetching.remove(command.key)
                self.offers[command.key] = command
            case protocol.FetchFailed():
                self.fetching.remove(command.key)
                assert not (self.spill_is_ample and command.key in self.halfway)
            case protocol.SetPins():
                self.pins = command.keys
            case protocol.Drop():
                assert self.unloading or command.key not in self.leases
                assert not (self.unloading and command.key in self.pins)
                if command.key not in self.leases:  # the engine waits for the requests to end
                    self.slots.discard(command.key)

    def begin(self, job):
        match job:
            case jobs.FreeMemory():
                self.host[job.start // PAGE : job.end // PAGE] = [None] * ((job.end - job.start) // PAGE)
            case jobs.FreeDisk():
                kept = job.file_size // PAGE
                self.disk[kept:] = [None] * (len(self.disk) - kept)
            case jobs.Discard():
                self.packed_files.remove(job.key)
            case jobs.Measured():
                self.measuring.discard(job.key)
            case jobs.Pull():
                assert job.key not in self.packed_files
                assert not (self.spill_is_ample and job.key in self.halfway), "a stream depends on the store again"
                self.packed_files.add(job.key)
                self.jobs.append(job)
            case jobs.Write() | jobs.Restore():
                self.host[span(job.offset, job.key)] = ["torn"] * PAGES[job.key.digest]
                self.jobs.append(job)
            case jobs.Spill():
                self.disk[span(job.file_offset, job.key)] = ["torn"] * PAGES[job.key.digest]
                self.jobs.append(job)

    # The loader

    @precondition(lambda self: self.jobs)
    @rule(index=picks, fails=st.sampled_from([False, False, False, True]))
    def end_job(self, index, fails):
        job = self.jobs.pop(index % len(self.jobs))
        key = job.key
        match job:
            case jobs.Pull() if not any(version in self.stored.get(version.name, ()) for version in job.versions):
                self.packed_files.remove(key)
                self.registry.load_failed(key, NotFound("deleted"))
            case jobs.Pull() | jobs.Write() if fails:
                self.packed_files.remove(key)
                self.registry.load_failed(key, Unavailable("unreachable"))
            case jobs.Pull():
                self.registry.pulled(key, DeviceAdapterInfo(PAGES[key.digest] * PAGE - 7))
            case jobs.Write():
                self.packed_files.remove(key)
                self.host[span(job.offset, key)] = content_of(key)
                self.registry.written(key)
            case _ if fails and self.faulty_disk:
                self.registry.copy_failed(key)
            case jobs.Spill():
                self.disk[span(job.file_offset, key)] = self.host[span(job.offset, key)]
                self.registry.spilled(key)
            case jobs.Restore():
                self.host[span(job.offset, key)] = self.disk[span(job.file_offset, key)]
                self.registry.restored(key)

    @rule()
    def end_all_jobs(self):
        while self.jobs:
            self.end_job(0, fails=False)

    # Requests

    @rule(name=names)
    def open_request(self, name):
        if name not in self.stored:
            return
        version = self.stored[name][-1]
        was_pulled = version.key in self.registry.records and self.registry.records[version.key].info
        self.leases.append(version.key)
        self.registry.acquire(version, self.now)
        if version.key in self.slots and was_pulled:
            self.halfway.add(version.key)
        self.fetch(version.key)

    @rule(name=names)
    def run_request(self, name):
        """The whole way into a slot, so that short runs reach displacement."""
        self.open_request(name)
        self.end_all_jobs()
        while self.offers:
            self.take_offer(0, load=True, victim=0)

    @precondition(lambda self: self.leases)
    @rule(index=picks)
    def end_request(self, index):
        key = self.leases.pop(index % len(self.leases))
        if key not in self.leases:
            self.halfway.discard(key)
        self.registry.release(key)

    @rule(name=names)
    def measure(self, name):
        if name in self.stored:
            self.measuring.add(self.stored[name][-1].key)
            self.registry.measure(self.stored[name][-1], self.now)

    @rule(name=names)
    def unload(self, name):
        self.unloading = True
        self.registry.unload("acme", name)
        self.unloading = False

    # The engine

    def fetch(self, key):
        if key not in {*self.slots, *self.fetching, *self.offers}:
            self.fetching.add(key)
            self.registry.fetch(key)

    @rule()
    def fetch_what_waits(self):
        for key in [*self.pins, *self.leases]:
            self.fetch(key)

    @precondition(lambda self: self.offers)
    @rule(index=picks, load=st.booleans(), victim=picks)
    def take_offer(self, index, load, victim):
        self.offered_bytes_are_the_adapters_own()
        key = pick(self.offers, index)
        del self.offers[key]
        if load:
            if len(self.slots) == MAX_SLOTS:
                self.lose_slot(victim)
            self.slots.add(key)
            if key in self.leases:
                self.halfway.add(key)
            self.registry.slot_loaded(key)
        self.registry.offer_released(key)

    @precondition(lambda self: self.slots)
    @rule(index=picks)
    def lose_slot(self, index):
        """By eviction, displacement or preemption. The front hears of it with the next snapshot."""
        self.slots.remove(pick(self.slots, index))

    @rule()
    def snapshot(self):
        self.registry.slots_seen(self.slots)

    # The store, and time

    @rule(name=names, digest=st.sampled_from(list(PAGES)))
    def upload(self, name, digest):
        self.numbers[name] += 1
        version = ResolvedVersion("acme", name, self.numbers[name], digest, PAGES[digest] * PAGE // 2)
        self.stored.setdefault(name, []).append(version)

    @rule(name=names)
    def delete(self, name):
        if versions := self.stored.pop(name, None):
            self.unheard_deletes += versions
            self.pinned_names = [other for other in self.pinned_names if other != name]

    @rule(chosen=st.lists(names, unique=True))
    def pin(self, chosen):
        self.pinned_names = [name for name in chosen if name in self.stored]
        self.poll(seconds=0)

    @rule(seconds=st.sampled_from([0, 1, 20]))
    def poll(self, seconds):
        self.now += seconds
        self.registry.versions_deleted(self.unheard_deletes)
        self.unheard_deletes = []
        self.registry.set_pins([self.stored[name][-1] for name in self.pinned_names], self.now)
        self.registry.sweep(self.now)

    # What must always hold

    @invariant()
    def offered_bytes_are_the_adapters_own(self):
        for key, offer in self.offers.items():
            assert self.host[span(offer.offset, key)] == content_of(key)

    @invariant()
    def every_adapter_lies_where_its_state_says(self):
        registry = self.registry
        for key, record in registry.records.items():
            if record.state in (AdapterState.IN_HOST_MEMORY, AdapterState.OFFERED, AdapterState.SPILLING):
                assert self.host[span(registry.host.extents[key].start, key)] == content_of(key)
            if record.state in (AdapterState.ON_DISK, AdapterState.RESTORING):
                assert self.disk[span(registry.disk.extents[key].start, key)] == content_of(key)
            if record.state is AdapterState.KNOWN:
                assert key not in registry.host.extents and key not in registry.disk.extents

    @invariant()
    def memory_disk_and_pulls_keep_their_limits(self):
        assert len(self.host) == HOST_PAGES
        assert len(self.disk) * PAGE == self.registry.disk.size
        assert len(self.packed_files) <= MAX_PULLS

    @invariant()
    def leases_are_counted(self):
        counted = {key: record.leases for key, record in self.registry.records.items() if record.leases}
        assert counted == Counter(self.leases)

    @invariant()
    def pins_leave_a_slot_and_a_quarter_of_the_pool(self):
        assert len(self.pins) < MAX_SLOTS
        assert sum(PAGES[key.digest] for key in self.pins) <= POOL_PAGES * 0.75

    def teardown(self):
        """Every fetch is answered, and once all is deleted and ended nothing is left."""
        if not hasattr(self, "registry"):
            return
        self.fetch_what_waits()
        while self.jobs or self.offers:
            self.end_all_jobs()
            if self.offers:
                self.take_offer(0, load=True, victim=0)
        assert not (self.fetching or self.measuring or self.packed_files)
        for name in list(self.stored):
            self.delete(name)
        while self.leases:
            self.end_request(0)
        self.snapshot()
        self.poll(seconds=0)
        assert not (self.registry.records or self.slots or self.pins or self.jobs)
        assert self.registry.host.used == self.registry.disk.used == 0
        assert not any(self.host) and not any(self.disk)


TestRegistryMachine = RegistryMachine.TestCase
TestRegistryMachine.settings = settings(
    max_examples=100,
    stateful_step_count=50,
    derandomize=True,
    deadline=None,
    suppress_health_check=list(HealthCheck),
    phases=[Phase.generate],  # shrinking a run takes minutes
)
