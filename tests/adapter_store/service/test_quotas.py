"""Two tenants on a store with keys, and a store whose disk is full."""

import queue

import pytest
import torch

from loradock import errors
from loradock.serving.keys import add_key
from loradock.v1 import adapter_store_pb2 as pb
from testkit.odd_adapters import write_adapter
from testkit.stack import Store, eventually
from tests.support.store_calls import header, pulled, refused, staged_files, stub


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    path = tmp_path_factory.mktemp("keys") / "keys.json"
    holders = {"acme": "upload", "zeta": "upload", "operator": "executor"}
    return {"file": path} | {tenant: add_key(path, tenant, [role])[1] for tenant, role in holders.items()}


@pytest.fixture(scope="module")
def store(tiny_llama, tiny_adapters, keys):
    with Store(tiny_llama, keys_file=keys["file"], max_uploads=2, max_client_pulls=2) as store:
        for tenant in "acme", "zeta":
            with store.client(api_key=keys[tenant]) as client:
                client.upload("first", tiny_adapters["a"])
        yield store


def bearer(key, request_id="any"):
    return [("authorization", f"Bearer {key}"), ("x-request-id", request_id)]


def test_a_tenants_stalled_uploads_leave_places_for_another(store, keys, tiny_adapters):
    stream = queue.Queue()
    stream.put(header("stalled", tiny_adapters["a"]))
    stalled = stub(store).UploadAdapter.future(iter(stream.get, None), metadata=bearer(keys["acme"]))
    try:
        eventually(lambda: store.metrics()["loradock_store_open_uploads"] == 1)
        with store.client(api_key=keys["acme"]) as acme:
            with refused(errors.ResourceExhausted, "UPLOAD_LIMIT", "its quota"):
                acme.upload("second", tiny_adapters["b"])
            assert acme.with_api_key(keys["zeta"]).upload("second", tiny_adapters["b"]).version.version == 1
    finally:
        stalled.cancel()
        stream.put(None)
    eventually(lambda: store.metrics()["loradock_store_open_uploads"] == 0)


def test_every_line_about_a_call_names_its_tenant_and_request_id(store, keys, tiny_adapters):
    with store.client(api_key=keys["zeta"]) as client:
        client.with_request_id("stored").upload("logged", tiny_adapters["b"])
        with refused(errors.PermissionDenied):
            client.with_request_id("no-role").gc()
        with refused(errors.Unauthenticated):
            client.with_api_key("ld_wrong").with_request_id("no-key").models()
    request = pb.PullAdapterRequest(adapter="first", tenant="acme")
    list(stub(store).PullAdapter(request, metadata=bearer(keys["operator"], "for-acme")))
    eventually(lambda: "for-acme" in store.log)
    for request_id, tenant in {"stored": "zeta", "no-role": "zeta", "no-key": "-", "for-acme": "acme"}.items():
        assert {event["tenant"] for event in store.events() if event.get("request_id") == request_id} == {tenant}
    assert [event["tenant"] for event in store.events() if event.get("adapter") == "logged@1"] == ["zeta"]


def test_a_full_disk_refuses_uploads_and_pulls_and_rollbacks_go_on(store, keys, tiny_adapters, tmp_path):
    as_acme = {"metadata": bearer(keys["acme"])}
    with store.client(api_key=keys["acme"]) as client:
        for name in "ab":
            client.upload("released", tiny_adapters[name])
    expected = pulled(store, "first", **as_acme)
    store.terminate()
    store.wait()
    store.flags["min_free_disk"] = "1000TiB"
    store.start()
    with (
        store.client(api_key=keys["acme"]) as client,
        refused(errors.ResourceExhausted, "DISK_FULL", "--min-free-disk"),
    ):
        client.upload("more", tiny_adapters["c"])
    assert pulled(store, "first", **as_acme) == expected and not staged_files(store)
    with store.client(api_key=keys["acme"]) as client:
        assert client.rollback("released").version == 1
        assert client.export("released", tmp_path / "out", original=True).files

    blobs = (store.folder / "data/adapters/tenants/acme!").rglob("first.*")
    (blob,) = (blob for blob in blobs if blob.read_bytes() == expected)
    blob.write_bytes(expected[:-1] + bytes([expected[-1] ^ 1]))
    with refused(errors.DataLoss, "DAMAGED_BLOB"):
        next(stub(store).PullAdapter(pb.PullAdapterRequest(adapter="first"), **as_acme))
    with store.client(api_key=keys["acme"]) as client, refused(errors.DataLoss, "DAMAGED_BLOB"):
        client.set_alias("first@current", "damaged")


@pytest.mark.slow
def test_a_tenants_stalled_pulls_and_exports_leave_places_for_another(tmp_path, keys):
    from testkit.models import make_model

    base = make_model(tmp_path / "base", vocab_size=120_000)  # a head that is too large for gRPC's buffers
    head = write_adapter(tmp_path / "head", {"lm_head.weight": torch.randn(120_000, 64)}, {"peft_type": "LORA"})
    with Store(base, keys_file=keys["file"], max_client_pulls=4) as store:
        for tenant in "acme", "zeta":
            with store.client(api_key=keys[tenant]) as client:
                client.upload("large", head)
        for method, request, reason in (
            ("PullAdapter", pb.PullAdapterRequest(adapter="large"), "PULL_LIMIT"),
            ("ExportAdapter", pb.ExportAdapterRequest(adapter="large"), "EXPORT_LIMIT"),
        ):
            call = getattr(stub(store), method)
            stalled = [call(request, metadata=bearer(keys["acme"])) for _ in range(2)]
            assert all(next(stream) for stream in stalled)
            with refused(errors.ResourceExhausted, reason, "its quota"):
                next(call(request, metadata=bearer(keys["acme"])))
            assert len(list(call(request, metadata=bearer(keys["zeta"])))) > 20
            for stream in stalled:
                stream.cancel()
