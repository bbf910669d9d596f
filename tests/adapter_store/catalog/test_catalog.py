"""Versions, pins and gc, on both back ends, with replicas that race and die."""

import asyncio
import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from adapter_store.catalog import garbage
from adapter_store.catalog.layout import Scope, tenant_blobs
from adapter_store.rpcs.listings import Listings
from loradock.errors import DataLoss, FailedPrecondition, InvalidArgument, NotFound, ResourceExhausted, Unavailable
from loradock.names import Reference
from loradock.serving.fairness import NO_TENANTS
from tests.support.replicas import SCOPE, WRITES, Killed, die, digest


def test_the_same_file_for_other_base_weights_is_a_new_version(replica):
    store = replica()
    results = [store.upload("a", b"same", base_fingerprint=weights) for weights in ("old", "old", "new", "new", "")]
    assert results == [(1, False), (1, True), (2, False), (2, True), (2, True)]
    assert [version.base_fingerprint for version in store.get(SCOPE, "a").versions] == ["old", "new"]
    assert store.resolve(SCOPE, Reference.parse(digest(b"same"))).version.base_fingerprint == "new"
    assert store.content("a@1") == b"same"


def test_uploading_again_gives_older_versions_the_fingerprint_that_they_lack(replica):
    store = replica()
    for content in (b"one", b"two", b"three"):
        store.upload("a", content)
    assert store.upload("a", b"three", base_fingerprint="new") == (3, True)
    assert store.upload("a", b"one", base_fingerprint="new") == (4, False)
    assert [version.base_fingerprint for version in store.get(SCOPE, "a").versions] == ["new", "", "new", "new"]


def test_versions_are_numbered_and_immutable(replica):
    store = replica()
    results = [store.upload("a", content) for content in (b"one", b"one", b"two", b"one")]
    assert results == [(1, False), (1, True), (2, False), (3, False)]
    references = ["a", "a@1", "a@2", "a@4", digest(b"two"), f"a@{digest(b'two')}", f"b@{digest(b'two')}", digest(b"")]
    assert [*map(store.content, references)] == [b"one", b"one", b"two", None, b"two", b"two", None, None]


def test_rollback_moves_the_name_and_numbers_go_on(replica):
    store = replica()
    for content in (b"one", b"two", b"three"):
        store.upload("a", content)
    assert [store.rollback(SCOPE, "a", None).version.number for _ in range(2)] == [2, 1]
    assert store.content("a") == b"one"
    with pytest.raises(FailedPrecondition, match="oldest"):
        store.rollback(SCOPE, "a", None)
    with pytest.raises(NotFound):
        store.rollback(SCOPE, "a", 4)
    assert store.rollback(SCOPE, "a", 2).version.digest == digest(b"two")
    assert store.upload("a", b"four") == (4, False)


def test_delete_frees_everything_but_the_numbers(replica):
    store = replica()
    store.upload("a", b"one"), store.upload("a", b"two")
    store.remove("a")
    assert [store.content(reference) for reference in ("a", "a@1", digest(b"one"))] == [None] * 3
    assert store.blob_count() == 0 and store.backend.keys(SCOPE.names) == store.backend.keys(SCOPE.digests()) == []
    with pytest.raises(NotFound):
        store.remove("a")
    assert store.upload("a", b"two") == (3, False)
    assert (store.names(), store.content("a@2")) == (["a"], None)


def test_awkward_names_and_ids_stay_apart(replica):
    store = replica()
    names = ["a", "A", "a.", "a..b", "a.json", "a.versions", "a-1", "A" * 128, "a" * 128, "0", "a/b", "a/B", "b/a"]
    for name in names:
        store.upload(name, name.encode())
    assert [store.content(name) for name in names] == [name.encode() for name in names]
    assert sorted(store.names(size=3)) == sorted(names)
    scopes = [Scope("Tenant", "org/model"), *(Scope("tenant", id_) for id_ in ("org-model", "../../..", "é" * 2000))]
    for n, scope in enumerate(scopes):
        assert store.names(scope) == [] and store.content(digest(b"a"), scope) is None
        assert store.upload("a", bytes([n]), scope) == (1, False)
    keys = [key for tenant in ("tenant", "Tenant") for key, _ in store.backend.blobs(tenant_blobs(tenant))]
    assert len(keys) == 17 and all(key == key.lower() and "/../" not in key for key in keys)
    assert store.gc() == garbage.GarbageReport()


def test_page_token_must_come_from_a_page(replica):
    for token in ("???", "Li4vLi4v", "é"):
        with pytest.raises(InvalidArgument):
            replica().page(SCOPE, 10, token)


def test_cost_of_resolving_and_listing_ignores_other_names(replica):
    store, calls = replica(), []
    for n in range(8):
        store.upload(f"a{n}", bytes([n]))
    for n in range(4):
        store.remove(f"a{n}")
    store = replica()
    store.backend.before = calls.append
    with closing(Listings(store, store.states, NO_TENANTS)) as listings:
        assert len(asyncio.run(listings.page(SCOPE, 2, "", (), False)).adapters) == 2
    store.resolve(SCOPE, Reference("a7")), store.resolve(SCOPE, Reference(None, digest=digest(bytes([6]))))
    assert calls == ["keys", "read", "read", "read", "read", "keys", "read"]


def test_concurrent_uploads_through_replicas_get_distinct_versions(replica):
    stores = [replica(), replica()]
    with ThreadPoolExecutor(6) as pool:
        numbers = list(pool.map(lambda n: stores[n % 2].upload("a", bytes([n]))[0], range(6)))
    assert sorted(numbers) == [1, 2, 3, 4, 5, 6]
    assert [stores[0].content(f"a@{number}") for number in numbers] == [bytes([n]) for n in range(6)]


def test_other_replica_sees_a_write_within_two_seconds_and_a_fixed_version_at_once(replica):
    one, other = replica(), replica()
    one.upload("a", b"one")
    assert other.content("a") == b"one"
    one.upload("a", b"two")
    assert one.content("a") == other.content(f"a@{digest(b'two')}") == b"two"
    one.rollback(SCOPE, "a", None)
    time.sleep(1.05)
    assert other.content("a") == b"one"


def test_slow_read_does_not_hide_our_own_write(replica):
    store = replica()
    store.upload("a", b"one")
    store.once("after", "read", lambda: store.upload("a", b"two"))
    assert store.content("a") == b"one"
    assert store.content("a") == b"two"


def test_death_after_any_write_leaves_an_upload_whole_or_absent(replica):
    dying, survivor = replica(), replica()
    for point in range(4):
        writes, name = itertools.count(), f"a{point}"
        dying.backend.after = lambda method, n=writes, point=point: method in WRITES and next(n) == point and die()
        with pytest.raises(Killed):
            dying.upload(name, name.encode())
        committed = point == 3  # after the blob, two markers and the manifest
        assert (
            survivor.content(name) == survivor.content(digest(name.encode())) == (name.encode() if committed else None)
        )
        assert (name in survivor.names()) == committed
        assert survivor.gc().removed_blobs == (not committed)
        assert survivor.upload(name, name.encode()) == (1, committed)
        assert survivor.content(name) == name.encode()


def test_gc_finishes_a_delete_that_died(replica):
    store = replica()
    store.upload("a", b"one"), store.upload("b", b"other")
    store.states.set_pin(SCOPE, "a", True, 1)
    store.delete(SCOPE, "a")
    store.upload("a", b"second")
    assert store.names() == ["a", "b"]
    assert store.states.pinned_versions(SCOPE.model_id, store.states.read(SCOPE.model_id).pins) == {}
    assert store.gc(900, dry_run=True) == store.gc(900) == garbage.GarbageReport(1, 3, 0)
    assert store.blob_count() == len(store.backend.keys(SCOPE.names)) == len(store.backend.keys(SCOPE.digests())) == 2
    store.states.set_pin(SCOPE, "b", True, 1)


def test_gc_spares_a_blob_that_is_about_to_be_committed(replica):
    store, other, collected = replica(), replica(), []
    store.once("before", "swap", lambda: collected.append(other.gc(900)))
    store.upload("a", b"one")
    assert collected == [garbage.GarbageReport(recent_blobs=1)] and other.content("a") == b"one"


def test_upload_that_gc_overtook_fails_instead_of_committing_nothing(replica):
    store, other = replica(), replica()
    store.once("before", "swap", other.gc)
    with pytest.raises(Unavailable, match="Upload again"):
        store.upload("a", b"one")
    assert other.content("a") is None
    assert store.upload("a", b"one") == (1, False)


def test_commit_just_after_gc_looked_keeps_its_blob(replica):
    store, other = replica(), replica()
    looked, committed = threading.Event(), threading.Event()
    other.once("before", "swap", lambda: (looked.set(), committed.wait(60)))
    with ThreadPoolExecutor(1) as pool:
        runs = []
        store.once("before", "swap", lambda: (runs.append(pool.submit(other.gc)), looked.wait(60)))
        store.upload("a", b"one")
        committed.set()
        assert runs[0].result().removed_blobs == 0
    assert other.content("a") == b"one"


def test_upload_that_races_a_delete_is_listed(replica):
    store, other = replica(), replica()
    store.upload("a", b"one")
    store.once("before", "swap", lambda: other.remove("a"))
    assert store.upload("a", b"two") == (2, False)
    assert (other.names(), other.content(digest(b"two"))) == (["a"], b"two")


@pytest.mark.parametrize("damage", [None, b"onf", b"o", b"one and more"], ids=["vanished", "changed", "cut", "grown"])
def test_damaged_blob_is_data_loss_until_it_is_uploaded_again(damage, replica, tmp_path):
    store = replica()
    store.upload("a", b"one"), store.upload("b", b"one")
    blob = store.resolve(SCOPE, Reference("a")).blob
    store.backend.delete_blob(blob)
    if damage:
        (tmp_path / "damage").write_bytes(damage)
        store.backend.put_blob(blob, tmp_path / "damage")
    with pytest.raises(DataLoss, match="a@1"):
        store.content("a")
    assert store.content("b") == b"one"
    assert store.upload("a", b"one") == (1, True)
    store.gc()
    assert store.content("a@1") == b"one" and store.blob_count() == 2


@pytest.mark.parametrize(
    ("old", "new", "error"),
    [(b'"current":1', b'"current":2', DataLoss), (b'"format":4', b'"format":5', FailedPrecondition)],
)
def test_unreadable_manifest_affects_its_name_alone_and_keeps_its_blobs(old, new, error, replica):
    store = replica()
    store.upload("a", b"one"), store.upload("b", b"two")
    stored = store.backend.read(SCOPE.manifest("a"))
    store.backend.swap(SCOPE.manifest("a"), stored.data.replace(old, new), stored.tag)
    with pytest.raises(error):
        store.content("a")
    assert store.names() == ["b"] and store.gc().removed_blobs == 0


def test_version_limit_stores_nothing(replica):
    store = replica(max_versions=1)
    store.upload("a", b"one")
    with pytest.raises(FailedPrecondition, match="--max-versions"):
        store.upload("a", b"two")
    assert store.upload("a", b"one") == (1, True) and store.blob_count() == 1


def test_tenants_byte_limit_holds_across_models_and_racing_replicas(replica):
    store, other = replica(max_tenant_bytes=10), replica(max_tenant_bytes=10)
    store.upload("a", b"1234", Scope(SCOPE.tenant, "another model"))
    store.once("before", "put_blob", lambda: other.upload("b", b"123456"))
    with pytest.raises(ResourceExhausted, match="limit of 10 B"):
        store.upload("c", b"12345")
    assert store.blob_count() == 1 and store.upload("b", b"123456") == (1, True)
    store.upload("c", b"0123456789", Scope("another", SCOPE.model_id))
    store.remove("b")
    assert store.upload("c", b"12345") == (1, False)
