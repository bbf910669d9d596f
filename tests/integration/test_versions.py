"""Which version answers when the store deletes it, is slow or is away. One slot, and host memory for one adapter."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from loradock.client import Generation
from loradock.errors import NotFound, Unavailable
from testkit.stack import Executor, Store, eventually
from testkit.traffic import ask, check, open_stream

SLOW_SECONDS = 2.5
LONG = 400  # tokens; enough for many turns in the slot


@pytest.fixture(scope="module")
def store(tiny_llama):
    with Store(tiny_llama) as store:
        yield store


@pytest.fixture(scope="module")
def executor(store, tiny_llama):
    flags = {"max_slots": 1, "slot_wait": 0.05, "slot_drain": 0.1, "host_cache_size": "192KiB"}
    with Executor(tiny_llama, store.address, **flags) as executor:
        yield executor


@pytest.fixture
def client(store, executor, tiny_adapters):
    store.start()
    with executor.client(retries=0) as client:
        eventually(lambda: client.status().executor.store_reachable)
        for name in "ab":
            client.upload(name, tiny_adapters[name])
        yield client


@contextmanager
def paused(store):
    store.pause()
    try:
        yield
    finally:
        store.resume()


@pytest.mark.parametrize("event", ["deleted", "store killed"])
def test_a_displaced_stream_finishes_on_its_version(client, store, executor, tiny_llama, tiny_adapters, event):
    before = client.status().executor
    streams = {"a": open_stream(client, "a", max_tokens=LONG)}
    firsts = {"a": next(streams["a"])}
    streams["b"] = open_stream(client, "b", max_tokens=LONG)
    firsts["b"] = next(streams["b"])
    with executor.engine_frozen():
        assert executor.metrics()["loradock_open_requests"] == 2
        if event == "deleted":
            client.delete("a")
            client.gc()
            with pytest.raises(NotFound):
                ask(client, "a")
        else:
            store.kill()
    for name, stream in streams.items():
        answer = Generation.join([firsts[name], *stream])
        assert len(answer.token_ids) == LONG
        check(answer, tiny_llama, tiny_adapters[name])
    after = client.status().executor
    assert after.preemptions > before.preemptions
    assert executor.metrics()["loradock_spills_total"] > 0
    eventually(lambda: executor.metrics()["loradock_spill_used_bytes"] == 0)


def test_a_slow_store_is_waited_for_so_that_a_request_sees_its_upload(client, store, tiny_llama, tiny_adapters):
    ask(client, "a")
    new = client.upload("a", tiny_adapters["b"]).version
    with ThreadPoolExecutor(1) as threads, paused(store):
        patient = threads.submit(ask, client, "a")
        time.sleep(SLOW_SECONDS)
        with pytest.raises(Unavailable, match="store"):
            ask(client, "a", timeout=2)
    answer = patient.result()
    assert answer.adapter_version == new.version
    assert not answer.adapter_stale
    check(answer, tiny_llama, tiny_adapters["b"])


def test_an_answer_from_the_last_known_version_is_marked(client, store, tiny_adapters):
    old = ask(client, "a")
    client.upload("a", tiny_adapters["b"])
    store.kill()
    parts = list(open_stream(client, "a", max_tokens=12))
    assert parts[0].adapter_stale and not old.adapter_stale
    for answer in ask(client, "a"), Generation.join(parts):
        assert (answer.adapter_version, answer.adapter_stale) == (old.adapter_version, True)
    assert not ask(client).adapter_stale
