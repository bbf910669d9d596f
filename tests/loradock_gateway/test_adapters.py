"""The base model's names, and vLLM's routes that load and unload, in front of a real server."""

import openai
import pytest

from testkit.clients import GREEDY, Gateway
from testkit.models import make_adapter
from testkit.services import S3Server
from testkit.stack import Serve, eventually

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the openai package, of /v1/completions

INBOX = f"s3://{S3Server.bucket}/inbox"


@pytest.fixture(scope="module")
def gateway(served):
    with Gateway(served.address, served_model_name=["org/main", "b"]) as gateway:
        yield gateway


@pytest.fixture(scope="module")
def api(gateway, served):
    with gateway.openai(served.key) as api:
        yield api


def load(api, name, path=f"{INBOX}/a", **fields):
    return api.post("/load_lora_adapter", body={"lora_name": name, "lora_path": path, **fields}, cast_to=str)


def unload(api, name, **options):
    return api.post("/unload_lora_adapter", body={"lora_name": name}, cast_to=str, options=options)


def test_served_names_mean_the_base_even_if_an_adapter_has_one(api, served):
    listed = [model.id for model in api.models.list()]
    assert listed[:2] == ["org/main", "b"] and "b@1" in listed and "tiny-llama" not in listed
    assert api.models.retrieve("org/main").max_model_len == 1024
    assert api.models.retrieve("a").parent == "org/main"
    for name, adapter in [("org/main", None), ("b", None), ("tiny-llama", None), ("b@1", "b")]:
        reply = api.completions.create(model=name, prompt="x", max_tokens=1)
        digest = served.client.generate("x", adapter=adapter, **GREEDY).adapter_digest
        assert (reply.model, reply.system_fingerprint or "") == (name, digest)


def test_only_the_stores_import_prefixes_are_read(api, gateway, tiny_adapters):
    folder = tiny_adapters["a"]
    for path in (str(folder), folder.as_uri(), f"{gateway.url}/health", f" {INBOX}/a"):
        with pytest.raises(openai.BadRequestError) as refusal:
            load(api, "other", path)
        assert refusal.value.param == "lora_path"
    with pytest.raises(openai.PermissionDeniedError, match="--import-prefix"):
        load(api, "other")


def test_the_base_models_name_is_refused(api):
    with pytest.raises(openai.BadRequestError, match="names the base model"):
        load(api, "b")


def test_loading_and_unloading_need_the_upload_role(gateway, served):
    with gateway.openai(served.other_key) as other:
        for call in (load, unload):
            with pytest.raises(openai.PermissionDeniedError, match="role"):
                call(other, "a")


def test_unloading_frees_the_slots_that_no_pin_holds_and_keeps_every_version(api, served, tiny_llama, tmp_path):
    client = served.client

    def in_slots():
        return sorted(slot.version for slot in client.status().executor.slots if slot.name == "unloaded")

    def answer(number):
        return client.generate("x", adapter=f"unloaded@{number}", **GREEDY).token_ids

    for seed in (1, 2):
        client.upload("unloaded", make_adapter(tmp_path / str(seed), tiny_llama, seed=seed, target_modules=["q_proj"]))
    client.pin("unloaded")
    answers = [answer(1), answer(2)]
    eventually(lambda: in_slots() == [1, 2])
    with pytest.raises(openai.APIStatusError, match="Content-Type"):
        unload(api, "unloaded", headers={"Content-Type": "text/plain"})
    assert "is pinned" in unload(api, "unloaded")
    eventually(lambda: in_slots() == [2])
    client.unpin("unloaded")
    assert unload(api, "unloaded").startswith("Success")
    eventually(lambda: in_slots() == [])
    assert unload(api, "unloaded").startswith("Success")
    assert [answer(1), answer(2)] == answers
    client.delete("unloaded")
    with pytest.raises(openai.NotFoundError):
        unload(api, "never-uploaded")


@pytest.mark.slow
def test_an_adapter_loaded_from_a_bucket_answers_and_a_repeated_load_undoes_no_rollback(
    tiny_llama, tiny_adapters, served
):
    with S3Server() as s3:
        for name in "ab":
            for path in tiny_adapters[name].iterdir():
                s3.client().upload_file(str(path), s3.bucket, f"inbox/{name}/{path.name}")
        server = Serve(tiny_llama, s3_url=s3.new_url(), s3_endpoint=s3.endpoint, import_prefix=INBOX)
        server.env |= s3.env
        with server, server.client() as client, Gateway(server.address) as gateway, gateway.openai("none") as api:
            assert load(api, "sql", load_inplace=False).startswith("Success")
            with pytest.raises(openai.BadRequestError, match="already loaded"):
                load(api, "sql", f"{INBOX}/b")
            with pytest.raises(openai.BadRequestError):  # and no 404
                load(api, "empty", f"{INBOX}/missing")
            unload(api, "sql")
            assert [load(api, "sql", f"{INBOX}/b") for _ in range(2)] == ["Success: sql is at version 2."] * 2
            assert client.rollback("sql").original.source == f"{INBOX}/a/"
            with pytest.raises(openai.BadRequestError, match="rolled back"):
                load(api, "sql", f"{INBOX}/b")
            reply = api.completions.create(model="sql", prompt="x", max_tokens=1)
            assert load(api, "sql", f"{INBOX}/b", load_inplace=True) == "Success: sql is at version 3."
    assert reply.system_fingerprint == served.client.resolve("a").digest
