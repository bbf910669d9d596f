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
