import asyncio
import time
from types import SimpleNamespace

from gpu_executor.adapters import library
from gpu_executor.adapters.catalog import Catalog, Version
from gpu_executor.engine.messages import Drop


async def test_deletions_are_sought_a_few_names_at_a_time_and_slots_first(monkeypatch):
    monkeypatch.setattr(library, "_POLL_SECONDS", 0)
    monkeypatch.setattr(library, "_CHECK_PAUSE_SECONDS", 0)
    versions = [Version("acme", f"a{n}", 1, f"sha256:{n}", 100) for n in range(500)]
    in_slot, in_host_cache, batches = versions[-1], versions[250], []
    catalog, sent = Catalog(), asyncio.Queue()
    for version in versions:
        catalog.note(version, time.monotonic())

    async def find_deleted(batch):
        batches.append(batch)
        return [version for version in batch if version in (in_slot, in_host_cache)]

    def forget(key):
        loader.slots.pop(key, None)

    store = SimpleNamespace(reachable=True, find_deleted=find_deleted)
    loader = SimpleNamespace(slots={in_slot.key: None}, holds=lambda _: True, is_busy=lambda _: False, forget=forget)
    following = asyncio.create_task(library.Library(store, catalog, loader, 60, sent.put_nowait).follow_deletions())
    assert [await sent.get(), await sent.get()] == [Drop(in_slot.key), Drop(in_host_cache.key)]
    following.cancel()
    assert max(map(len, batches)) <= 4
    assert len(catalog.records) == 498
