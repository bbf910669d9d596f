"""The registry's policies, one at a time. test_registry_machine.py has what holds in any order of events."""

import itertools
import mmap
import random
from collections import deque

from gpu_executor.front.adapters import jobs
from gpu_executor.front.adapters.arena import Arena
from gpu_executor.front.adapters.record import CACHED, AdapterState, DeviceAdapterInfo, ResolvedVersion
from gpu_executor.front.adapters.registry import LINGER_SECONDS, PIN_RETRY_SECONDS, AdapterRegistry, Capacity
from gpu_executor.protocol import Drop, SetPins
from loradock.errors import Unavailable

PAGE = mmap.PAGESIZE


def version(name, pages=1, number=1):
    """Its packed size is too small to limit prefetching."""
    return ResolvedVersion("acme", name, number, f"{name}:{pages}", 1)


class Front:
    """A registry whose jobs all succeed, unless the store is unreachable."""

    def __init__(self, cache_pages=4, disk_pages=16, pool_pages=8):
        self.sent = []
        self.jobs = deque()
        self.pulls = []
        self.store_is_unreachable = False
        capacity = Capacity(4, pool_pages * PAGE, cache_pages * PAGE, disk_pages * PAGE, max_pulls=4)
        self.registry = AdapterRegistry(capacity, self.sent.append, self.jobs.append)

    def work(self):
        while self.jobs:
            match job := self.jobs.popleft():
                case jobs.Pull() if self.store_is_unreachable:
                    self.registry.load_failed(job.key, Unavailable("unreachable"))
                case jobs.Pull():
                    name, pages = job.key.digest.split(":")
                    self.pulls.append(name)
                    self.registry.pulled(job.key, DeviceAdapterInfo(int(pages) * PAGE))
                case jobs.Write():
                    self.registry.written(job.key)
                case jobs.Spill():
                    self.registry.spilled(job.key)
                case jobs.Restore():
                    self.registry.restored(job.key)

    def offer(self, one):
        self.registry.acquire(one, 0)
        self.registry.fetch(one.key)
        self.work()

    def queue(self, one):
        """A request whose adapter is in the host cache, and has had no slot."""
        self.offer(one)
        self.registry.offer_released(one.key)

    def start(self, one):
        """A request whose adapter takes the only slot."""
        self.offer(one)
        self.registry.slots_seen([one.key])
        self.registry.offer_released(one.key)

    def use(self, one):
        self.queue(one)
        self.registry.release(one.key)

    def pin(self, *pins, now=0):
        self.registry.set_pins(pins, now)
        self.work()
        return [command.keys for command in self.sent if isinstance(command, SetPins)][-1:]

    def names(self, *states):
        return "".join(sorted(r.latest.name for r in self.registry.records.values() if r.state in states))


def test_extents_never_overlap_and_only_those_that_must_stay_can_block_an_allocation():
    chance = random.Random(0)
    arena = Arena(100)
    for key in range(3000):
        staying = {other for other in arena.extents if chance.random() < 0.2}
        size = chance.randint(1, 40)
        walls = sorted([(0, 0), (100, 100), *(arena.extents[other] for other in staying)])
        possible = any(right[0] - left[1] >= size for left, right in itertools.pairwise(walls))
        victims = arena.victims(size, [other for other in arena.extents if other not in staying])
        assert (victims is not None) == possible
        if possible:
            assert staying.isdisjoint(victims)
            vacated = [arena.free(victim) for victim in victims]
            placed = arena.allocate(key, size)
            assert all(extent.start < placed.end and placed.start < extent.end for extent in vacated)
        spans = sorted(arena.extents.values())
        assert all(left[1] <= right[0] for left, right in itertools.pairwise([(0, 0), *spans, (100, 100)]))
        assert arena.used == sum(end - start for start, end in spans)
        if chance.random() < 0.3:
            arena.free(chance.choice(list(arena.extents)))


def test_the_least_recently_used_goes_and_nothing_unneeded_is_spilled():
    front = Front()
    for name in "abcdae":
        front.use(version(name))
    assert front.names(*CACHED) == "acde"
    counters = front.registry.counters
    assert (counters.hits, counters.misses, counters.spills) == (1, 5, 0)


def test_a_prefetch_never_evicts_what_queued_requests_need():
    front = Front()
    front.queue(version("a"))
    front.use(version("b", pages=3))
    front.registry.acquire(version("c", pages=4), 0)
    front.work()
    assert (front.pulls, front.names(*CACHED)) == (["a", "b", "c"], "ab")
    front.registry.acquire(version("d", pages=3), 0)
    front.work()
    assert front.names(*CACHED) == "ad"
    front.queue(version("e"))
    assert (front.names(*CACHED), front.names(AdapterState.ON_DISK)) == ("ae", "d")


def test_those_that_wait_for_room_are_served_in_order():
    front = Front()
    for name, pages in ("a", 3), ("b", 4), ("c", 1):
        front.offer(version(name, pages))
    assert front.names(AdapterState.OFFERED) == "a"
    for released, offered in (version("a", 3), "b"), (version("b", 4), "c"):
        front.registry.offer_released(released.key)
        front.work()
        assert front.names(AdapterState.OFFERED) == offered


def test_a_request_that_starts_in_a_slot_whose_adapter_has_left_the_cache_needs_no_store():
    front = Front(cache_pages=1)
    a = version("a")
    front.start(a)
    front.registry.release(a.key)
    front.use(version("b"))
    front.registry.acquire(a, 0)
    front.registry.slots_seen([])
    front.store_is_unreachable = True
    front.registry.fetch(a.key)
    front.work()
    assert front.names(AdapterState.OFFERED) == "a"


def test_queued_requests_leave_half_of_the_spill_file_to_streams():
    front = Front(cache_pages=1, disk_pages=4)
    for name in "abcd":
        front.queue(version(name))
    for name in "xyz":
        front.start(version(name))
    assert front.names(AdapterState.ON_DISK) == "abxy"


def test_with_the_spill_file_full_a_new_adapter_is_served_and_the_old_one_is_pulled_again():
    front = Front(cache_pages=1, disk_pages=0)
    for name in "aba":
        front.start(version(name))
    assert front.pulls == ["a", "b", "a"]
    assert front.registry.counters.spill_failures == 2


def test_a_pin_that_has_grown_loses_its_own_place_and_gets_it_back_when_there_is_room():
    front = Front(cache_pages=16)
    small, grown, other = version("a", 2), version("a", 4, number=2), version("b", 3)
    assert front.pin(small, other) == [(small.key, other.key)]
    assert front.pin(grown, other) == [(other.key,)]
    assert front.registry.pins_over_limit() == [grown]
    assert front.pin(grown) == [(grown.key,)]


def test_the_older_pin_wins_even_if_the_younger_is_pulled_first():
    front = Front(cache_pages=16)
    older, younger = version("a", 4), version("b", 4)
    front.registry.set_pins([older, younger], 0)
    slow_pull = front.jobs.popleft()
    front.work()
    front.jobs.append(slow_pull)
    assert front.pin(older, younger) == [(older.key,)]


def test_a_pin_that_could_not_be_pulled_is_tried_again():
    front = Front()
    front.store_is_unreachable = True
    assert front.pin(version("a")) == []
    front.store_is_unreachable = False
    assert front.pin(version("a"), now=1) == []
    assert front.pin(version("a"), now=PIN_RETRY_SECONDS) == [(version("a").key,)]


def test_unloading_frees_no_slot_of_another_name_or_tenant():
    front = Front()
    own, other_name = version("a"), version("b")
    other_tenant = own._replace(tenant="zeta")
    for one in (own, other_name, other_tenant):
        front.use(one)
    front.registry.slots_seen([own.key, other_name.key, other_tenant.key])
    assert front.registry.unload("acme", "a") == ([1], [])
    assert [command for command in front.sent if isinstance(command, Drop)] == [Drop(own.key)]
    front.registry.slots_seen([])
    assert front.registry.can_serve(own)


def test_an_adapter_is_forgotten_once_all_its_names_are_deleted_and_its_requests_have_ended():
    front = Front()
    registry = front.registry
    first = version("a")
    front.use(first)
    front.use(first._replace(name="twin"))
    registry.versions_deleted([first._replace(name="twin"), first._replace(tenant="zeta")])
    registry.sweep(0)
    assert registry.records[first.key].latest == first
    registry.acquire(first, 0)
    registry.versions_deleted([first])
    registry.sweep(0)
    assert registry.records[first.key].retired and Drop(first.key) not in front.sent
    registry.release(first.key)
    registry.sweep(0)
    assert not registry.records and front.sent[-1] == Drop(first.key)


def test_a_late_word_of_a_deletion_spares_the_same_content_uploaded_again():
    front = Front()
    again = version("a", number=2)
    front.use(again)
    front.registry.versions_deleted([version("a")])
    front.registry.sweep(LINGER_SECONDS + 1)
    assert front.registry.can_serve(again)


def test_an_adapter_that_is_only_in_the_store_is_forgotten_after_a_while():
    front = Front(cache_pages=1)
    front.use(version("a"))
    front.use(version("b"))
    front.registry.sweep(LINGER_SECONDS)
    assert front.names(*AdapterState) == "ab"
    front.registry.sweep(LINGER_SECONDS + 1)
    assert front.names(*AdapterState) == "b"
