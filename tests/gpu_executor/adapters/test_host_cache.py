import asyncio
import itertools
import mmap
import os
import random
from dataclasses import dataclass

import pytest

from gpu_executor.adapters.arena import Arena
from gpu_executor.adapters.catalog import LINGER_SECONDS, Catalog, Version
from gpu_executor.adapters.host_cache import HostCache
from loradock.errors import FailedPrecondition

PAGE = mmap.PAGESIZE


@dataclass
class Filler:
    """An image of one repeated byte."""

    size: int
    byte: bytes
    extras: bool = False
    experts: bool = False

    def write(self, out):
        if not self.byte:
            raise FailedPrecondition("out of range")
        out[:] = self.byte * self.size


@pytest.fixture
def cache():
    cache = HostCache(4 * PAGE)
    yield cache
    cache.close()


async def add(cache, key, pages=1, needed="", urgent=True, hold=False):
    added = await cache.add(key, Filler(pages * PAGE - 7, key.encode()), lambda other: other in needed, urgent)
    if added and not hold:
        cache.release(key)
    return added


def contents(cache):
    return "".join(key for key in "abcdefg" if key in cache)


def test_extents_never_overlap_and_only_held_ones_can_block_an_allocation():
    chance, arena = random.Random(0), Arena(100)
    for key in range(3000):
        for extent in arena.extents.values():
            extent.holds = int(chance.random() < 0.2)
        before, size = dict(arena.extents), chance.randint(1, 40)
        walls = sorted([(0, 0), (100, 100), *((e.start, e.end) for e in before.values() if e.holds)])
        possible = any(right[0] - left[1] >= size for left, right in itertools.pairwise(walls))
        evicted = arena.allocate(key, size, list(arena.extents))
        assert (evicted is not None) == possible
        assert before.keys() - arena.extents.keys() == set(evicted or ())
        for extent in (evicted or {}).values():
            assert not extent.holds and extent.start < arena.extents[key].end and arena.extents[key].start < extent.end
        spans = sorted((extent.start, extent.end) for extent in arena.extents.values())
        assert all(left[1] <= right[0] for left, right in itertools.pairwise([(0, 0), *spans, (100, 100)]))
        assert arena.used == sum(end - start for start, end in spans)
        if chance.random() < 0.3:
            arena.free(chance.choice(list(arena.extents)))


async def test_the_least_recently_used_goes_and_the_engine_reads_the_rest_intact(cache):
    for key in "abcd":
        await add(cache, key)
    cache.touch("a")
    await add(cache, "e")
    assert contents(cache) == "acde"
    for key in "acde":
        offer = cache.hold(key)
        assert offer.offset % PAGE == 0
        assert os.pread(cache.fileno(), offer.size, offer.offset) == key.encode() * (PAGE - 7)


async def test_a_prefetch_never_evicts_what_queued_requests_need(cache):
    for key in "abcd":
        await add(cache, key)
    assert await add(cache, "e", needed="abd", urgent=False)
    assert not await add(cache, "f", needed="abde", urgent=False)
    assert contents(cache) == "abde"
    assert await add(cache, "g", needed="abde")
    assert contents(cache) == "abdg"


async def test_those_that_wait_for_room_are_served_in_order(cache):
    await add(cache, "a", pages=3, hold=True)
    large = asyncio.create_task(add(cache, "b", pages=4, hold=True))
    small = asyncio.create_task(add(cache, "c"))
    await asyncio.sleep(0.05)
    assert not await add(cache, "d", urgent=False)
    assert contents(cache) == "a"
    cache.release("a")
    await large
    assert not small.done()
    cache.release("b")
    await small
    assert contents(cache) == "c"


async def test_a_failed_write_leaves_nothing(cache):
    with pytest.raises(FailedPrecondition):
        await cache.add("a", Filler(PAGE, b""), lambda key: False, True)
    assert (contents(cache), cache.used) == ("", 0)


@pytest.mark.parametrize("pinned", [False, True])
async def test_freed_pages_go_back_to_the_system_unless_the_device_has_them(cache, pinned):
    cache.pinned = pinned
    await add(cache, "a", pages=4)
    await add(cache, "b")
    cache.discard("b")
    assert os.fstat(cache.fileno()).st_blocks * 512 == (4 * PAGE if pinned else 0)


def test_a_cache_beyond_dev_shm_lies_in_anonymous_memory():
    stats = os.statvfs("/dev/shm")
    cache = HostCache((stats.f_blocks + 1024) * stats.f_frsize)
    assert "memfd" in os.readlink(f"/proc/self/fd/{cache.fileno()}")
    cache.close()


def sweep(catalog, now=0.0, held=True):
    return catalog.sweep(now, lambda key: held, lambda key: False)


def test_an_adapter_is_forgotten_once_all_its_names_are_deleted_and_its_requests_have_ended():
    catalog, first, second = Catalog(), Version("t", "a", 1, "d", 9), Version("t", "b", 1, "d", 9)
    catalog.note(first, 0)
    catalog.note(second, 0)
    catalog.mark_deleted(second)
    assert (sweep(catalog), catalog.records[first.key].latest) == ([], first)
    catalog.use(first.key)
    catalog.mark_deleted(first)
    assert sweep(catalog) == []
    catalog.release(first.key)
    assert sweep(catalog) == [first.key]
    assert not catalog.records and not catalog.users


def test_a_late_word_of_a_deletion_spares_the_same_content_uploaded_again():
    catalog, old = Catalog(), Version("t", "a", 1, "d", 9)
    catalog.note(old._replace(number=2), 0)
    catalog.mark_deleted(old)
    assert sweep(catalog, LINGER_SECONDS + 1) == []
    assert sweep(catalog, LINGER_SECONDS + 1, held=False) == [old.key]
