"""The uploaded files that a version keeps, on both back ends, with replicas that race and die."""

import itertools

import pytest

from adapter_store.catalog.garbage import GarbageReport
from loradock.errors import DataLoss, ResourceExhausted
from tests.support.replicas import SCOPE, WRITES, Killed, die

FILES = {"adapter_config.json": b"{}", "adapter_model.safetensors": b"fp32", "merges.txt": b""}
OTHERS = FILES | {"adapter_config.json": b"{ }"}


def test_each_version_keeps_its_own_files_until_it_goes(replica):
    store = replica()
    store.upload("a", b"one", files=FILES)
    store.upload("a", b"two")
    store.upload("a", b"one", files=OTHERS)
    assert store.gc() == GarbageReport()
    assert [store.original(f"a@{number}") for number in (1, 2, 3)] == [FILES, None, OTHERS]
    store.releases("a").prune(1)
    assert (store.original("a"), store.blob_count()) == (OTHERS, 4)
    store.remove("a")
    assert store.blob_count() == 0


def test_uploading_again_gives_a_version_the_files_that_it_lacks_and_never_replaces_them(replica):
    store = replica()
    store.upload("a", b"one")
    for files in (FILES, None, OTHERS):
        assert store.upload("a", b"one", files=files) == (1, True)
        assert (store.original("a"), store.blob_count()) == (FILES, 4)


def test_a_damaged_file_is_data_loss_until_it_is_uploaded_again(replica):
    store = replica()
    store.upload("a", b"one", files=FILES)
    store.backend.delete_blob(SCOPE.blob("a", store.get(SCOPE, "a").find().original.files[1].upload_id))
    with pytest.raises(DataLoss, match=r"original adapter_model\.safetensors of a@1 has vanished"):
        store.original("a")
    assert store.content("a") == b"one"
    assert store.upload("a", b"one", files=FILES) == (1, True)
    assert (store.original("a"), store.blob_count()) == (FILES, 4)


def test_the_files_count_towards_the_tenants_limit(replica):
    store = replica(max_tenant_bytes=10)
    store.upload("a", b"one", files=FILES)
    with pytest.raises(ResourceExhausted, match=r"would store 16 B.*--no-original"):
        store.upload("b", b"1", files=FILES)
    assert (store.upload("b", b"1"), store.blob_count()) == ((1, False), 5)


def test_of_two_racing_uploads_of_one_content_the_loser_leaves_no_blob(replica):
    store, other = replica(), replica()
    store.once("before", "swap", lambda: other.upload("a", b"one", files=OTHERS))
    assert store.upload("a", b"one", files=FILES) == (1, True)
    assert (store.content("a"), store.original("a"), store.blob_count()) == (b"one", OTHERS, 4)


def test_death_after_any_write_leaves_a_version_with_all_its_files_or_none(replica):
    dying, survivor = replica(), replica()
    for point in range(7):  # four blobs, two markers and the manifest
        writes = itertools.count()
        dying.backend.after = lambda method, n=writes, point=point: method in WRITES and next(n) == point and die()
        with pytest.raises(Killed):
            dying.upload("a", b"one", files=FILES)
        survivor.gc()
        assert survivor.blob_count() == (4 if point == 6 else 0)
    assert survivor.original("a") == FILES
