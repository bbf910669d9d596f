"""What an executor asks after a delete, of stores that say what changed and of those that cannot."""

import time

import pytest

from gpu_executor.adapters import store_sync
from gpu_executor.adapters.record import DeletedName, RemovedContent, ResolvedVersion
from gpu_executor.adapters.registry import AdapterRegistry, Capacity
from gpu_executor.adapters.resolver import Resolver
from gpu_executor.adapters.store_client import ModelUpdate
from gpu_executor.engine.messages import Drop
from loradock.errors import Unavailable

VERSIONS = [ResolvedVersion("acme", f"a{n}", 1, f"sha256:{n}", 100) for n in range(100)]
IN_SLOT = VERSIONS[-1]
ELSEWHERE = VERSIONS[50]


class Site:
    """An executor that holds VERSIONS, and a store that answers what the test says."""

    reachable = True

    def __init__(self):
        self.sent = []
        self.cursors = []
        self.batches = []
        self.gone = []
        self.failure = None
        self.registry = AdapterRegistry(Capacity(2, 4096, 4096, 0, 1), self.sent.append, lambda job: None)
        self.sync = store_sync.StoreSync(self, self.registry, Resolver(self, 60, self.registry.can_serve), None)

    async def model_update(self, cursor, removal_cursor):
        self.cursors.append(cursor)
        return self.update

    async def find_deleted(self, batch):
        if self.failure:
            raise self.failure
        self.batches.append(batch)
        return [version for version in batch if version in self.gone]

    async def hear(self, token, cursor="", deleted=(), missed=False, now=1):
        self.update = ModelUpdate([], token, cursor, list(deleted), missed)
        await self.sync.poll()
        await self.sync.audit_if_due(now)

    @property
    def dropped(self):
        return [command.key for command in self.sent if isinstance(command, Drop)]


@pytest.fixture
async def site(monkeypatch):
    monkeypatch.setattr(store_sync, "_AUDIT_PAUSE_SECONDS", 0)
    site = Site()
    await site.hear("first", ":0", now=0)
    site.registry.preload(VERSIONS, time.monotonic())
    site.registry.slots_seen([IN_SLOT.key])
    return site


async def test_a_delete_frees_its_adapter_without_a_question_about_any_name(site):
    await site.hear("second", ":1", [DeletedName("acme", ELSEWHERE.name, 1)])
    await site.hear("second", ":1", now=600)
    assert (site.dropped, site.batches) == ([ELSEWHERE.key], [])
    assert site.cursors == ["", ":0", ":1"]


@pytest.mark.parametrize("reply", [{}, {"cursor": ":900", "missed": True}], ids=["older store", "fell behind"])
async def test_untold_deletions_are_sought_a_few_names_at_a_time_and_slots_first(site, reply):
    site.gone = [ELSEWHERE, IN_SLOT]
    await site.hear("second", **reply)
    assert list(dict.fromkeys(site.dropped)) == [IN_SLOT.key, ELSEWHERE.key]
    assert max(map(len, site.batches)) <= 4
    assert len(site.registry.records) == len(VERSIONS) - 2


async def test_an_older_replica_among_newer_ones_costs_neither_the_cursor_nor_an_audit(site):
    await site.hear("first")
    await site.hear("first", ":0")
    assert (site.cursors[-1], site.batches) == (":0", [])


async def test_an_audit_that_was_cut_short_is_made_again(site):
    site.gone = [ELSEWHERE]
    site.failure = Unavailable("away")
    with pytest.raises(Unavailable):
        await site.hear("second", ":900", missed=True)
    site.failure = None
    await site.hear("second", ":900")
    assert site.dropped == [ELSEWHERE.key]


async def test_an_older_store_that_died_before_changing_its_token_is_found_out_within_a_minute(site):
    site.gone = [ELSEWHERE]
    await site.hear("first", now=60)
    assert site.dropped == [ELSEWHERE.key]


async def test_a_pruned_version_is_freed_unless_its_content_has_been_uploaded_again(site):
    removed = [
        RemovedContent("acme", ELSEWHERE.name, ELSEWHERE.digest, last_number=1),
        RemovedContent("acme", IN_SLOT.name, IN_SLOT.digest, last_number=0),
    ]
    site.update = ModelUpdate([], "first", ":0", [], False, removal_cursor=2, removed=removed)
    await site.sync.poll()
    assert (site.dropped, site.batches) == ([ELSEWHERE.key], [])


async def test_removals_that_the_log_no_longer_has_are_sought(site):
    site.gone = [ELSEWHERE]
    site.update = ModelUpdate([], "first", ":0", [], False, removal_cursor=900, missed_removals=True)
    await site.sync.poll()
    await site.sync.audit_if_due(1)
    assert site.dropped == [ELSEWHERE.key]
