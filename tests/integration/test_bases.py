"""A store and an executor whose base weights, under one id, are not always the same."""

import shutil

import pytest

from loradock.errors import FailedPrecondition
from loradock.fingerprint import fingerprint
from loradock.model_files import ModelFiles
from testkit.models import Reference, make_model
from testkit.stack import Executor, Store, eventually

PROMPT = list(range(40, 60))


@pytest.fixture(scope="module")
def bases(tmp_path_factory, tiny_llama):
    folder = tmp_path_factory.mktemp("bases")
    others = {name: make_model(folder / name, seed=seed) for name, seed in (("accepted", 1), ("other", 2))}
    return {"served": tiny_llama, **others}


@pytest.fixture(scope="module")
def store(tmp_path_factory, bases, tiny_adapters):
    """It has one adapter for each base, named for the weights that lay in its folder at the upload."""
    folder = shutil.copytree(bases["served"], tmp_path_factory.mktemp("store") / bases["served"].name)
    with Store(folder) as store, store.client() as client:
        for name, base in bases.items():
            shutil.copy(base / "model.safetensors", folder / "new")
            (folder / "new").replace(folder / "model.safetensors")
            client.upload(name, tiny_adapters["a"])
        yield store


@pytest.fixture(scope="module")
def executor(store, bases):
    accepted = fingerprint(ModelFiles(bases["accepted"]))
    with Executor(bases["served"], store.address, accept_base=accepted, store_timeout=1) as executor:
        yield executor


def test_an_adapter_runs_only_on_its_own_weights_or_on_accepted_ones(executor, bases, tiny_adapters):
    with executor.client() as client:
        with pytest.raises(FailedPrecondition, match=r"'other' was uploaded for.*--accept-base") as caught:
            client.generate(PROMPT, adapter="other")
        assert caught.value.reason == "BASE_MISMATCH"
        with pytest.raises(FailedPrecondition, match=r"could not serve.*--accept-base"):
            client.promote("other@1")
        for name in ("served", "accepted"):
            client.promote(f"{name}@1")
            answer = client.generate(PROMPT, adapter=name, max_tokens=4)
            Reference(bases["served"], tiny_adapters["a"]).assert_greedy(PROMPT, answer.token_ids)


def test_a_pinned_adapter_keeps_its_template_while_the_store_is_away(store, executor, bases, tiny_adapters, tmp_path):
    shutil.copy(bases["served"] / "model.safetensors", store.flags["model"])
    folder = shutil.copytree(tiny_adapters["b"], tmp_path / "own")
    (folder / "chat_template.jinja").write_text("Q: {{ messages[0].content }}")
    with executor.client() as client:
        client.upload("own", folder)
        client.pin("own")
        eventually(lambda: any(slot.name == "own" for slot in client.status().executor.slots))
        store.close()
        answer = client.generate([{"role": "user", "content": "hi"}], adapter="own", max_tokens=1, echo=True)
    assert (answer.prompt.text, answer.adapter_stale) == ("Q: hi", True)
