"""What the catalog relies on, for the folder and for S3 alike."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from adapter_store.storage.backend import CHUNK_SIZE, NoSuchBlob


def test_writes_are_conditional(connect):
    one, other = connect(), connect()
    assert one.read("a/key") is None
    assert not one.swap("a/key", b"nothing to replace", '"0123"')
    assert one.swap("a/key", b"first", None)
    assert not other.swap("a/key", b"first", None)
    first = other.read("a/key")
    assert first.data == b"first"
    assert other.swap("a/key", b"second", first.tag)
    assert not one.swap("a/key", b"stale", first.tag)
    assert one.read("a/key").data == b"second"
    for _ in range(2):
        one.delete("a/key")
    assert other.read("a/key") is None


def test_one_of_many_racing_writers_wins(connect):
    replicas = [connect(), connect()]
    with ThreadPoolExecutor(4) as pool:
        won = list(pool.map(lambda n: replicas[n % 2].swap("key", bytes([n]), None), range(4)))
    assert won.count(True) == 1
    assert replicas[0].read("key").data == bytes([won.index(True)])


def test_keys_are_listed_in_order_from_any_point(connect):
    backend = connect()
    keys = [f"names/{name}" for name in ("a!1", "a!1!1", "a-b!1", "a.b!1", "a0!1", "a_!1", "b!1")]
    for key in ["names-not/x", "other/x", *reversed(keys), keys[0]]:
        backend.mark(key)
    assert backend.keys("names/") == keys
    assert backend.keys("names/", keys[1], 3) == keys[2:5]
    assert backend.keys("names/", "names/a1") == keys[5:]
    assert backend.keys("names/a!") == keys[:2]
    assert backend.keys("names/", keys[-1]) == backend.keys("none/") == []


@pytest.mark.parametrize("size", [2 * CHUNK_SIZE + 5, 33 * CHUNK_SIZE], ids=["small", "multipart"])
def test_blobs_come_back_whole(size, connect, tmp_path):
    backend, content = connect(), os.urandom(size)
    (tmp_path / "source").write_bytes(content)
    backend.put_blob("blobs/model/one", tmp_path / "source")
    (tmp_path / "source").unlink()
    chunks = list(connect().read_blob("blobs/model/one"))
    assert b"".join(chunks) == content and {len(chunk) for chunk in chunks[:-1]} == {CHUNK_SIZE}
    assert list(backend.blobs("blobs/")) == [("blobs/model/one", size)]
    for _ in range(2):
        backend.delete_blob("blobs/model/one")
    assert list(backend.blobs("blobs/")) == list(backend.blobs("none/")) == []
    with pytest.raises(NoSuchBlob):
        next(backend.read_blob("blobs/model/one"))
