"""Uploads and pulls through a real store on a folder."""

import queue
import resource
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from adapter_store.validation import validate
from loradock import errors
from loradock.formats.packed import read_packed
from loradock.formats.profile import profile_digest
from loradock.v1 import adapter_store_pb2 as pb
from testkit.odd_adapters import adapter_files, read_adapter, write_adapter
from testkit.stack import Store, eventually
from tests.support.store_calls import body, chunk, header, pulled, refused, staged_files, stub


@pytest.fixture(scope="module")
def large(tmp_path_factory, tiny_llama):
    """A replaced head of several chunks, and its base model."""
    from testkit.models import make_model

    folder = tmp_path_factory.mktemp("large")
    base = make_model(folder / "base", vocab_size=12_000)
    return base, write_adapter(folder / "head", {"lm_head.weight": torch.randn(12_000, 64)}, {"peft_type": "LORA"})


@pytest.fixture(scope="module")
def store(large):
    with Store(large[0], max_uploads=2, max_upload_size="10MiB", commit_deadline=0) as process:
        yield process


def test_an_adapters_life(store, large, tiny_adapters):
    with store.client() as client:
        first, second = (client.upload("life", tiny_adapters[name], fp8=name == "b") for name in "ab")
        assert first.version.digest == validate(adapter_files(tiny_adapters["a"]), str(large[0])).digest
        assert (second.version.version, second.version.dtype, second.version.ranks) == (2, "float8_e4m3", (8,))
        assert 0 < second.report.fp8_error < 0.06 and first.report.fp8_error is None
        assert client.upload("life", tiny_adapters["b"], fp8=True).unchanged
        assert client.resolve("life") == second.version
        assert len(pulled(store, "life@1")) == first.version.size_bytes
        assert client.rollback("life") == client.resolve("life") == first.version
        assert client.get("life").versions == (first.version, second.version)
        assert [adapter.current for adapter in client.adapters() if adapter.name == "life"] == [first.version]
        client.delete("life")
        for call in (client.resolve, client.get, client.delete, client.rollback):
            with refused(errors.NotFound, "NO_SUCH_ADAPTER"):
                call("life")
        assert client.gc().removed_blobs == 0 and staged_files(store) == []


def test_refused_upload_leaves_no_trace(store, tiny_adapters, tmp_path):
    tensors, config = read_adapter(tiny_adapters["a"])
    bad = write_adapter(
        tmp_path, {key: t.to(torch.float8_e5m2) for key, t in tensors.items()}, config | {"use_dora": True}
    )
    before = set((store.folder / "data").rglob("*"))
    with store.client() as client:
        with pytest.raises(errors.InvalidArgument, match="E5M2") as caught:
            client.upload("trace", bad)
        assert {problem.reason for problem in caught.value.problems} == {"DORA", "DTYPE"}
        assert set((store.folder / "data").rglob("*")) == before
        assert client.upload("trace", tiny_adapters["a"]).version.version == 1


def test_upload_must_be_what_its_header_declares(store, tiny_adapters):
    folder = tiny_adapters["a"]
    start, data = header("declared", folder), body(folder)
    config, weights = sorted(start.header.files, key=lambda file: file.name)
    huge, outside = (
        pb.UploadFile(name=weights.name, size_bytes=1 << 62, sha256="0" * 64),
        pb.UploadFile(name="../x", sha256="0" * 64),
    )
    for requests, reason in (
        ([], "BAD_UPLOAD"),
        ([chunk(data)], "BAD_UPLOAD"),
        ([start, start], "BAD_UPLOAD"),
        ([start, chunk(data[:-1])], "CUT_UPLOAD"),
        ([start, chunk(data), chunk(b"x")], "BAD_UPLOAD"),
        ([start, chunk(data[:-1] + b"\x01")], "WRONG_HASH"),
        ([header("../declared", folder)], "BAD_NAME"),
        ([header("declared", folder, files=[config, config, weights])], "BAD_UPLOAD"),
        ([header("declared", folder, files=[config, huge])], "SIZE_LIMIT"),
        ([header("declared", folder, files=[config, weights, outside])], "UNKNOWN_FILE"),
    ):
        with refused(errors.InvalidArgument, reason):
            stub(store).UploadAdapter(iter(requests))
    reply = stub(store).UploadAdapter(iter([start, chunk(data[:7]), chunk(b""), chunk(data[7:])]))
    assert reply.version.version == 1


def test_open_uploads_are_bounded_starve_no_resolve_and_vanish_when_cancelled(store, tiny_adapters):
    folder, streams = tiny_adapters["a"], [queue.Queue(), queue.Queue()]
    with store.client() as client:
        client.upload("present", folder)
        service = stub(store)
        calls = [service.UploadAdapter.future(iter(stream.get, None)) for stream in streams]
        for stream in streams:
            stream.put(header("cancelled", folder)), stream.put(chunk(body(folder)[:5000]))
        eventually(lambda: store.metrics()["loradock_store_open_uploads"] == 2)
        with refused(errors.ResourceExhausted, "UPLOAD_LIMIT"):
            client.upload("third", folder)
        assert client.resolve("present").version == 1
        for call, stream in zip(calls, streams, strict=True):
            call.cancel(), stream.put(None)
        eventually(lambda: store.metrics()["loradock_store_open_uploads"] == 0)
        assert not list((store.folder / "data/staging").rglob("upload-*"))
        with refused(errors.NotFound):
            client.resolve("cancelled")
    assert "unexpectedly" not in store.log


def test_damaged_staged_file_is_fetched_again_within_the_pull(store, large):
    with store.client() as client:
        client.upload("staged", large[1])
        with ThreadPoolExecutor(4) as pool:
            fetches = store.metrics()["loradock_store_fetch_seconds_count"]
            (data,) = set(pool.map(lambda _: pulled(store, "staged"), range(4)))
            assert store.metrics()["loradock_store_fetch_seconds_count"] == fetches + 1
        for damage in (data[:-9] + bytes(9), data[:2_000_000], None):
            (path,) = staged_files(store)
            path.write_bytes(damage) if damage else path.unlink()
            assert pulled(store, "staged") == data
        assert store.metrics()["loradock_store_staging_repairs_total"] == 3
        client.delete("staged")


def test_damaged_blob_fails_its_own_pulls_until_it_is_uploaded_again(store, tiny_adapters):
    with store.client() as client:
        for name in ("damaged", "sound"):
            client.upload(name, tiny_adapters["a"], original=False)
        (blob,) = (store.folder / "data/adapters").rglob("damaged.*")
        blob.write_bytes(blob.read_bytes()[::-1])
        with refused(errors.DataLoss, "DAMAGED_BLOB"):
            pulled(store, "damaged")
        data = pulled(store, "sound")
        assert client.upload("damaged", tiny_adapters["a"]).version.version == 1
        assert pulled(store, "damaged") == data
        assert not blob.exists()


def test_full_disk_is_retryable_and_stops_no_pull(store, large):
    before = resource.prlimit(store.pid, resource.RLIMIT_FSIZE)
    with store.client() as client:
        client.upload("before-full", large[1])
        resource.prlimit(store.pid, resource.RLIMIT_FSIZE, (2_000_000, before[1]))
        try:
            with refused(errors.ResourceExhausted, "DISK_FULL"):
                client.upload("full", large[1])
            unstaged = pulled(store, "before-full")
        finally:
            resource.prlimit(store.pid, resource.RLIMIT_FSIZE, before)
        assert client.upload("full", large[1]).version.version == 1
        assert pulled(store, "full") == pulled(store, "before-full") == unstaged


def test_logs_carry_the_request_id_and_metrics_no_names(store, tiny_adapters):
    requests = [header("logged", tiny_adapters["a"]), chunk(body(tiny_adapters["a"]))]
    stub(store).UploadAdapter(iter(requests), metadata=[("x-request-id", "req-7")])
    (event,) = [event for event in store.events() if event.get("adapter") == "logged@1"]
    assert event["request_id"] == "req-7"
    metrics = store.metrics()
    assert metrics["loradock_store_uploads_total{result=stored}"] >= 1 and "logged" not in str(metrics)


def test_a_profile_comes_from_the_start_of_the_blob_and_is_never_damaged(store, large, tmp_path):
    def profile(adapter):
        return stub(store).GetTextProfile(pb.GetTextProfileRequest(adapter=adapter)).profile

    folder = shutil.copytree(large[1], tmp_path / "adapter")
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/default.jinja").write_text("mine")
    with store.client() as client:
        version = client.upload("profiled", folder, original=False).version
        (blob,) = (store.folder / "data/adapters").rglob("profiled.*")
        whole = blob.read_bytes()
        expected = read_packed(whole).profile
        assert profile_digest(expected) == version.profile_digest and version.base_fingerprint
        blob.write_bytes(whole[:-1])
        assert profile("profiled") == expected
        for damaged in (whole.replace(b"mine", b"mind"), b"\xff" * 100, b""):
            blob.write_bytes(damaged)
            with refused(errors.DataLoss, "DAMAGED_BLOB"):
                profile("profiled")
        blob.write_bytes(whole)
        pulled(store, "profiled")
        blob.unlink()
        assert profile("profiled") == expected  # from the staged copy
        client.upload("profiled", folder, base_text=True)
        assert profile("profiled") == b""
        client.delete("profiled")


@pytest.mark.parametrize("name", ["../a.jinja", "a/b.jinja", "..", ".a.jinja", "a.jinja\n", "a\\b.jinja"])
def test_a_templates_name_cannot_lead_out_of_its_folder(name, store, tiny_adapters):
    first = header("escape", tiny_adapters["a"])
    first.header.files.add(name=f"additional_chat_templates/{name}", sha256="0" * 64)
    with refused(errors.InvalidArgument, "UNKNOWN_FILE"):
        stub(store).UploadAdapter(iter([first]))


def test_import_is_off_by_default(store):
    with store.client() as client, refused(errors.PermissionDenied, match="--import-prefix"):
        client.upload("imported", "s3://bucket/prefix")
