"""The registry with its real loader, host cache and spill file. The cache has room for one adapter."""

import asyncio
import mmap
import os

import pytest

from adapter_store.validation import pack
from gpu_executor.front.adapters import jobs
from gpu_executor.front.adapters import loader as loading
from gpu_executor.front.adapters.host_cache import HostCache
from gpu_executor.front.adapters.record import ResolvedVersion
from gpu_executor.front.adapters.registry import AdapterRegistry, Capacity
from gpu_executor.front.adapters.spill_file import SpillFile
from gpu_executor.protocol import AdapterKey, FetchFailed, Offer, Ready
from loradock.errors import DataLoss, FailedPrecondition, NotFound
from loradock.model.families import describe
from loradock.model_files import ModelFiles
from loradock.settings import MIB

ONE_ADAPTER = 192 * 1024


class Front:
    def __init__(self, folder, model, adapters):
        self.folder = folder
        self.pulls = []
        self.failures = {}  # by name
        self.versions = {}
        for name in "ab":
            files = {file: adapters[name] / file for file in ("adapter_config.json", "adapter_model.safetensors")}
            verdict = pack(files, str(model), folder / name)
            self.versions[name] = ResolvedVersion("acme", name, 1, verdict.digest, verdict.size_bytes)
        self.sent = asyncio.Queue()
        self.cache = HostCache(ONE_ADAPTER)
        self.spill_file = SpillFile(folder)
        capacity = Capacity(2, MIB, self.cache.size, MIB, max_pulls=1)
        self.registry = AdapterRegistry(capacity, self.sent.put_nowait, lambda job: self.loader.start(job))
        described = describe(ModelFiles.open(str(model)).config())
        ready = Ready(described, "cpu", "float32", True, 64, 320, MIB, 4, 8, 0, False)
        limits = loading.LoadLimits(256, 60)
        self.loader = loading.Loader(
            self.registry,
            self,
            self.cache,
            self.spill_file,
            ready,
            limits,
            lambda seconds: None,
            lambda tenant, profile: None,
        )

    async def pull(self, version, timeout):
        self.pulls.append(version.name)
        if version.name in self.failures:
            raise self.failures[version.name]("The blob has vanished.")
        return memoryview((self.folder / version.name).read_bytes())

    async def run(self, name):
        """Starts a request, whose adapter takes the only slot. Returns what the engine reads."""
        key = self.versions[name].key
        self.registry.acquire(self.versions[name], 0)
        self.registry.fetch(key)
        offer = await self.sent.get()
        assert isinstance(offer, Offer)
        content = os.pread(self.cache.fileno(), offer.size, offer.offset)
        self.registry.slots_seen([key])
        self.registry.offer_released(key)
        return content

    def spill_path(self):
        descriptors = (f"/proc/self/fd/{number}" for number in os.listdir("/proc/self/fd"))
        return next(path for path in descriptors if os.path.realpath(path).startswith(f"{self.folder}/"))


@pytest.fixture
def front(tmp_path, monkeypatch, tiny_llama, tiny_adapters):
    monkeypatch.setattr(loading, "_RETRY_PAUSES", (0,))
    front = Front(tmp_path, tiny_llama, tiny_adapters)
    yield front
    front.cache.close()
    front.spill_file.close()


@pytest.mark.parametrize("failure", [NotFound, DataLoss])
async def test_a_lost_blob_does_not_fail_another_name_with_the_same_content(front, failure):
    whole = front.versions["a"]
    front.failures["lost"] = failure
    front.registry.preload([whole, whole._replace(name="lost")], 0)
    await front.sent.get()
    front.registry.fetch(whole.key)
    assert isinstance(await front.sent.get(), Offer)
    assert (front.pulls[0], front.pulls[-1]) == ("lost", "a")


async def test_a_spilled_adapter_comes_back_whole_and_the_disk_is_freed_with_the_last_lease(front):
    first = await front.run("a")
    assert await front.run("b") != first
    assert await front.run("a") == first
    assert front.pulls == ["a", "b"]
    assert os.stat(front.spill_path()).st_size > 0
    front.registry.release(front.versions["b"].key)
    assert os.stat(front.spill_path()).st_size == 0


@pytest.mark.parametrize("damage", ["changed", "cut"])
async def test_a_damaged_spill_never_reaches_a_slot(front, damage):
    first = await front.run("a")
    await front.run("b")
    with open(front.spill_path(), "r+b") as file:
        if damage == "cut":
            file.truncate(100)
        else:
            file.write(b"damage")
    assert await front.run("a") == first
    assert front.pulls == ["a", "b", "a"]


async def test_a_failed_write_leaves_nothing(front, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "posix_fallocate", full)
    front.registry.acquire(front.versions["a"], 0)
    front.registry.fetch(front.versions["a"].key)
    answer = await front.sent.get()
    assert isinstance(answer, FetchFailed) and answer.error.reason == "SHARED_MEMORY_FULL"
    assert front.registry.host.used == 0


def test_a_spill_folder_that_cannot_be_used_is_refused_at_the_start(tmp_path):
    with pytest.raises(FailedPrecondition, match="--spill-dir"):
        SpillFile(tmp_path / "absent")


def test_only_the_last_freed_adapters_pages_stay_and_none_in_use_go(front):
    page = mmap.PAGESIZE
    keys = [AdapterKey("acme", name) for name in "abcd"]

    def load(key):
        extent = front.registry.host.allocate(key, page)
        front.cache.reserve(extent.start, page)[:1] = key.digest.encode()

    def free(key):
        front.loader.start(jobs.FreeMemory(*front.registry.host.free(key)))
        return b"".join(os.pread(front.cache.fileno(), 1, n * page) for n in range(3))

    for key in keys[:3]:
        load(key)
    assert free(keys[0]) == b"abc"
    load(keys[3])
    assert free(keys[1]) == b"dbc"
    assert free(keys[2]) == b"d\0c"
