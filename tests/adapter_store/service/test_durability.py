"""Real store processes that race, die and lose their S3."""

import queue
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import grpc
import pytest

from loradock import errors
from testkit.odd_adapters import read_adapter, write_adapter
from testkit.stack import Store, eventually
from tests.support.store_calls import body, chunk, header, pulled, refused, staged_files, stub


@pytest.mark.parametrize("on_s3", [False, True], ids=["folder", "s3"])
def test_acknowledged_uploads_survive_kill_9_and_a_stalled_one_ends(on_s3, request, tiny_llama, tiny_adapters):
    acknowledged = []
    with Store(tiny_llama, request.getfixturevalue("s3") if on_s3 else None) as store:

        def upload_until_killed(lane):
            with suppress(grpc.RpcError):
                for n in range(10_000):
                    folder = tiny_adapters["abc"[n % 3]]
                    requests = iter([header(f"lane{lane}", folder), chunk(body(folder))])
                    acknowledged.append(service.UploadAdapter(requests).version)

        service = stub(store)
        threads = [threading.Thread(target=upload_until_killed, args=(lane,)) for lane in range(4)]
        for thread in threads:
            thread.start()
        eventually(lambda: len(acknowledged) > 20)
        store.kill()
        for thread in threads:
            thread.join()
        store.flags["transfer_timeout"] = 0.2
        store.start()
        assert staged_files(store) == []
        stream = queue.Queue()
        stream.put(header("stalled", tiny_adapters["a"]))
        with refused(errors.DeadlineExceeded, "STALLED"):
            stub(store).UploadAdapter(iter(stream.get, None))
        stream.put(None)
        with store.client() as client:
            stored = {(v.name, v.version, v.digest) for a in client.adapters() for v in client.get(a.name).versions}
        assert {(version.name, version.version, version.digest) for version in acknowledged} <= stored
        assert all(pulled(store, f"{name}@{number}") for name, number, _ in stored)


@pytest.fixture(scope="module")
def replicas(tiny_llama, s3):
    """Two stores on one prefix. Their gc takes any blob that is not committed yet, however new."""
    flags = {"s3_url": s3.new_url(), "commit_deadline": 0, "s3_timeout": 30}
    with Store(tiny_llama, s3, **flags) as one, Store(tiny_llama, s3, **flags) as other:
        yield one, other


def test_racing_uploads_and_gc_through_two_replicas_lose_no_version(replicas, tiny_adapters, tmp_path):
    tensors, config = read_adapter(tiny_adapters["a"])
    folders = [write_adapter(tmp_path / str(n), tensors, config | {"lora_alpha": n + 1}) for n in range(4)]

    def upload(n):
        with replicas[n % 2].client() as client:
            while True:
                try:
                    return client.upload("raced", folders[n]).version
                except errors.Unavailable as error:
                    assert error.reason == "COMMIT_OVERTAKEN"

    with ThreadPoolExecutor(4) as pool, replicas[0].client() as client:
        uploads = [pool.submit(upload, n) for n in range(4)]
        for _ in range(5):
            time.sleep(0.05)
            client.gc()
        versions = [upload.result() for upload in uploads]
        client.gc()
        assert sorted(version.version for version in versions) == [1, 2, 3, 4]
        assert set(client.get("raced").versions) == set(versions)
    assert len({pulled(replicas[1], f"raced@{number}") for number in range(1, 5)}) == 4


def test_a_change_shows_at_once_through_its_replica_and_within_two_seconds_through_another(replicas, tiny_adapters):
    def current(client):
        with suppress(errors.NotFound):
            return client.resolve("moved").version

    with replicas[0].client() as here, replicas[1].client() as there:
        here.upload("moved", tiny_adapters["a"])
        assert current(there) == 1
        for change, expected in (
            (lambda: here.upload("moved", tiny_adapters["b"]), 2),
            (lambda: here.rollback("moved"), 1),
            (lambda: here.delete("moved"), None),
        ):
            assert current(here) == current(there) != expected  # both have the old answer in their cache
            change()
            assert current(here) == expected
            time.sleep(2)
            assert current(there) == expected


def test_an_upload_that_s3_fails_is_retryable(tiny_llama, s3, tiny_adapters):
    with Store(tiny_llama, s3, s3_timeout=2) as store, store.client() as client:
        s3.pause()
        try:
            with refused(errors.Unavailable, "S3_FAILED", match="Try again"):
                client.upload("retried", tiny_adapters["a"])
        finally:
            s3.resume()
        assert staged_files(store) == []

        def retry():
            with suppress(errors.Unavailable):
                return client.upload("retried", tiny_adapters["a"])

        assert eventually(retry).version.version == 1
