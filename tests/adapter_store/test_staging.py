import pytest

from adapter_store.staging import Staging
from loradock.errors import DataLoss, ResourceExhausted


def disk_use(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def test_least_recently_pulled_file_that_no_one_reads_makes_room(tmp_path):
    staging = Staging(tmp_path, 40)
    for key in "abcd":
        staging.stage(key, 10, [bytes(10)])
    staging.find("b")
    with staging.hold("a"):
        staging.stage("e", 20, [bytes(20)])
        with pytest.raises(ResourceExhausted, match="--staging-size"):
            staging.stage("f", 31, [bytes(31)])
    assert [key for key in "abcdef" if staging.find(key)] == ["a", "b", "e"]
    assert staging.used == disk_use(tmp_path) == 40


def test_small_files_are_limited_by_their_number(tmp_path):
    staging = Staging(tmp_path, 1000, max_files=2)
    for key in "abc":
        staging.stage(key, 10, [bytes(10)])
    assert [key for key in "abc" if staging.find(key)] == ["b", "c"] and disk_use(tmp_path) == 20


def test_uploads_leave_room_for_pulls(tmp_path):
    staging = Staging(tmp_path, 40)
    with staging.upload() as (folder, reserve):
        reserve(30)
        (folder / "spool").write_bytes(bytes(30))
        with pytest.raises(ResourceExhausted):
            reserve(1)
        staging.stage("a", 10, [bytes(10)])
    assert staging.used == disk_use(tmp_path) == 10


def test_failed_fetch_leaves_nothing(tmp_path):
    def chunks():
        yield bytes(5)
        raise DataLoss("damaged")

    staging = Staging(tmp_path, 40)
    with pytest.raises(DataLoss):
        staging.stage("a", 10, chunks())
    assert staging.find("a") is None and staging.used == disk_use(tmp_path) == 0


def test_start_clears_what_dead_stores_left_and_spares_the_living(tmp_path):
    living = Staging(tmp_path, 40).stage("a", 10, [bytes(10)])
    (tmp_path / "store-dead").mkdir()
    (tmp_path / "store-dead" / "spool").write_bytes(bytes(7))
    Staging(tmp_path, 40).close()
    assert living.path.exists() and disk_use(tmp_path) == 10


def on_disk_of(size, folder, **options):
    return Staging(folder, 10_000, free_bytes=lambda _: size - disk_use(folder), **options)


def test_copies_leave_half_of_a_small_disk_free_and_give_way_to_uploads(tmp_path):
    staging = on_disk_of(110, tmp_path, min_free=10)
    for key in "abcdefghijkl":
        staging.stage(key, 10, [bytes(10)])
    assert disk_use(tmp_path) == 50
    with staging.upload() as (_, reserve):
        with pytest.raises(ResourceExhausted, match="disk is full") as refusal:
            reserve(101)
        assert refusal.value.reason == "DISK_FULL" and disk_use(tmp_path) == 50
        reserve(100)
        assert disk_use(tmp_path) == 0


def test_room_that_is_promised_counts_once_whether_or_not_it_is_written(tmp_path):
    staging = on_disk_of(100, tmp_path)
    with staging.upload() as (folder, first), staging.upload() as (_, second):
        first(60)
        for written in 0, 30, 60:
            (folder / "spool").write_bytes(bytes(written))
            with pytest.raises(ResourceExhausted, match="disk is full"):
                second(41)
        second(40)


@pytest.mark.parametrize("disk, quota", [(100, 50), (100_000, 3750)])
def test_a_tenants_uploads_take_only_its_quota(tmp_path, disk, quota):
    staging = on_disk_of(disk, tmp_path, tenants=lambda: {"a", "b"})
    with staging.upload("a") as (_, first), staging.upload("a") as (_, second), staging.upload("b") as (_, other):
        first(quota)
        with pytest.raises(ResourceExhausted, match="its quota"):
            second(1)
        other(quota)


def test_a_tenants_slow_pulls_hold_only_its_quota(tmp_path):
    staging = Staging(tmp_path, 40, tenants=lambda: {"a", "b"})
    with staging.hold("one", 20, "a"), staging.hold("one", 20, "a"):
        with pytest.raises(ResourceExhausted, match="its quota"), staging.hold("two", 1, "a"):
            pass
        with staging.hold("other", 20, "b"):
            staging.stage("other", 20, [bytes(20)], "b")
    with staging.hold("two", 20, "a"):
        staging.stage("two", 20, [bytes(20)], "a")
