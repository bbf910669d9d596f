"""Loading from a folder below --load-root."""

import os
import shutil

import pytest

from loradock_gateway import folders
from loradock_gateway.errors import ApiError
from loradock_gateway.folders import LoadRoot
from testkit.clients import Gateway
from tests.support.plain_http import http_client, json_of

WEIGHTS = "adapter_model.safetensors"


@pytest.fixture(scope="module")
def runs(tmp_path_factory, tiny_adapters):
    runs = tmp_path_factory.mktemp("runs")
    for path, name in [("main/first/.vllm_lora/v1", "a"), ("main/first/.vllm_lora/v2", "b"), ("other/secret", "c")]:
        shutil.copytree(tiny_adapters[name], runs / path)
    return runs


@pytest.fixture(scope="module")
def http(served, runs):
    with Gateway(served.address, load_root=runs / "{tenant}") as gateway, http_client(gateway, served.key) as http:
        yield http


@pytest.fixture
def load(http, served):
    yield lambda path, **more: http.post(
        "/v1/load_lora_adapter", json={"lora_name": "run", "lora_path": str(path)} | more
    )
    for adapter in served.client.adapters(labels=["loaded-from"]):
        served.client.delete(adapter.name)


def test_a_load_replaces_a_listed_name_only_in_place(load, http, served, runs):
    def listed():
        return [
            (card["root"], card["parent"]) for card in json_of(http.get("/v1/models"))["data"] if card["id"] == "run"
        ]

    def serves(name):
        return served.client.resolve("run").digest == served.client.resolve(name).digest

    first, second = runs / "main/first/.vllm_lora/v1", runs / "main/first/.vllm_lora/v2"
    assert [load(first).status_code for _ in range(2)] == [200, 200]
    assert listed() == [(str(first), "tiny-llama")]
    assert served.client.get("run").labels == {"loaded-from": "first"}
    assert "already loaded" in json_of(load(second), 400)["error"]["message"] and serves("a")
    assert http.post("/v1/unload_lora_adapter", json={"lora_name": "run"}).status_code == 200
    assert listed() == [] and serves("a")
    assert load(second).status_code == 200 and serves("b")
    served.client.rollback("run")
    assert "rolled back" in json_of(load(second), 400)["error"]["message"] and serves("a")
    assert load(second, load_inplace=True).status_code == 200 and serves("b")


def test_no_path_leads_out_of_the_tenants_folder(load, served, runs, tiny_adapters):
    own, secret = runs / "main", runs / "other/secret"
    (own / "link").symlink_to(secret)
    (own / "above").symlink_to(runs)
    shutil.copytree(secret, own / "linked-file", copy_function=os.symlink)
    shutil.copytree(secret, runs / "main-2")
    shutil.copytree(secret, own / "pipe", ignore=shutil.ignore_patterns(WEIGHTS))
    os.mkfifo(own / "pipe" / WEIGHTS)
    causes = {
        secret: "--load-root",
        runs / "main-2": "--load-root",
        own / "../other/secret": "'..'",
        "first/.vllm_lora/v1": "--load-root",
        f"{own}/\0": "--load-root",
        own / "link": "is a link",
        own / "above/other/secret": "is a link",
        own / "linked-file": "is a link",
        own / "pipe": "not a regular file",
        own / "missing": "No such file",
        own: "holds no adapter",
    }
    for path, cause in causes.items():
        assert cause in json_of(load(path), 400)["error"]["message"]
    assert "run" not in [adapter.name for adapter in served.client.adapters()]


def test_a_file_that_would_go_unapplied_is_refused_as_in_an_upload(load, runs, tiny_adapters):
    folder = shutil.copytree(tiny_adapters["a"], runs / "main/with-head")
    (folder / "extra.safetensors").write_bytes(b"x")
    assert "extra.safetensors" in json_of(load(folder), 400)["error"]["message"]


def test_a_root_without_a_tenant_in_it_is_the_default_tenants(runs):
    assert LoadRoot(runs).locate(f"{runs}/other/secret", "default").labels() == {"loaded-from": "other"}
    with pytest.raises(ApiError, match="only the tenant default"):
        LoadRoot(runs).locate(f"{runs}/other/secret", "other")


async def test_the_tokenizer_one_level_up_is_taken_only_from_within_the_root(tmp_path, tiny_adapters):
    folder = shutil.copytree(tiny_adapters["a"], tmp_path / "checkpoint-1")
    (tmp_path / "tokenizer.json").write_text("{}")
    for root, is_taken in [(LoadRoot(tmp_path), True), (LoadRoot(folder), False)]:
        async with root.copy(root.locate(str(folder), "default"), "default") as copy:
            assert (copy / WEIGHTS).read_bytes() == (folder / WEIGHTS).read_bytes()
            assert (copy.parent / "tokenizer.json").exists() == is_taken
        assert not copy.exists()


@pytest.mark.parametrize("limit", ["MAX_FOLDER_BYTES", "MAX_FOLDER_ENTRIES"])
async def test_a_folder_over_a_limit_is_refused(runs, monkeypatch, limit):
    monkeypatch.setattr(folders, limit, 1)
    root = LoadRoot(runs)
    with pytest.raises(ApiError, match="over 1"):
        async with root.copy(root.locate(f"{runs}/other/secret", "default"), "default"):
            pass
