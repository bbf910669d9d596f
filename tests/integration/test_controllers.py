"""The loop of production-stack's operator, on two executors that share a store."""

import shutil
from contextlib import ExitStack

import pytest

from testkit.clients import GREEDY, Gateway
from testkit.models import Reference
from testkit.stack import Executor, Store, free_port
from tests.support.plain_http import http_client, json_of

PROMPT = [5, 6, 7]


@pytest.fixture(scope="module")
def root(tmp_path_factory, tiny_adapters):
    root = tmp_path_factory.mktemp("volume")
    for name in "ab":
        shutil.copytree(tiny_adapters[name], root / name)
    return root


@pytest.fixture(scope="module")
def executors(tiny_llama, root):
    with ExitStack() as stack:
        store = stack.enter_context(Store(tiny_llama))
        flags = {"load_root": root}
        yield [stack.enter_context(Executor(tiny_llama, store.address, http_port=free_port(), **flags)) for _ in "12"]


@pytest.fixture(params=["stored", "loaded"])
def pods(request, executors, root, tiny_adapters):
    with ExitStack() as stack:
        client = stack.enter_context(executors[0].client())
        servers = executors
        if request.param == "loaded":  # the store also has an adapter that the operator knows nothing of
            client.upload("unrelated", tiny_adapters["c"])
            flags = {"store_address": executors[0].flags["store_address"], "load_root": root, "list_adapters": "loaded"}
            servers = [stack.enter_context(Gateway(executor.address, **flags)) for executor in executors]
        yield [stack.enter_context(http_client(server)) for server in servers]
        for adapter in client.adapters():
            client.delete(adapter.name)


def reconcile(pods, path, replicas):
    """Makes one round, and returns its calls. Any listed model with a parent counts as the operator's adapter."""
    has_it = [any(card["parent"] for card in json_of(pod.get("/v1/models"))["data"]) for pod in pods]
    calls = [("load", n) for n in range(replicas) if not has_it[n]]
    calls += [("unload", n) for n in range(replicas, len(pods)) if has_it[n]]
    for verb, n in calls:
        body = {"lora_name": "sql"} | ({"lora_path": str(path)} if verb == "load" else {})
        reply = pods[n].post(f"/v1/{verb}_lora_adapter", json=body)
        assert reply.status_code == 200, reply.text
    return calls


def test_the_loop_settles_with_the_adapter_served(pods, root, tiny_llama):
    # No replicas stand for a deleted resource, which then comes back with other weights.
    for name, replicas in [("a", 1), ("a", 2), ("a", 1), ("a", 0), ("b", 2)]:
        rounds = [reconcile(pods, root / name, replicas) for _ in range(3)]
        assert rounds[0] and not rounds[2]
        for pod in pods[:replicas]:
            assert json_of(pod.get("/v1/models"))["data"][1]["root"] == str(root / name)
            body = {"model": "sql", "prompt": PROMPT, "return_token_ids": True, **GREEDY}
            answer = json_of(pod.post("/v1/completions", json=body))["choices"][0]["token_ids"]
            Reference(tiny_llama, root / name).assert_greedy(PROMPT, answer)
