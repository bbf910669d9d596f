"""A listing gives the same page through its helper processes, and makes no other call wait."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from adapter_store.catalog.fan_out import FanOut
from adapter_store.rpcs import list_entries, listings
from loradock.serving.fairness import NO_TENANTS
from tests.support.replicas import SCOPE


def test_a_large_page_is_decoded_in_another_process_and_equals_a_small_one(replica, monkeypatch, caplog):
    store = replica()
    for name in ("damaged", "gone", "other-team", "pinned", "staged"):
        labels = {"team": "ads" if name == "other-team" else "zoë"}
        store.upload(name, b"one", promote=name != "staged", labels=labels, files={"adapter_config.json": b"{}"})
    store.states.set_pin(SCOPE, "pinned", True, 1)
    store.delete(SCOPE, "gone")
    store.backend.swap(SCOPE.manifest("damaged"), b"\xff\n", store.backend.read(SCOPE.manifest("damaged")).tag)
    with closing(listings.Listings(store, store.states, NO_TENANTS)) as lister:
        small = asyncio.run(lister.page(SCOPE, 10, "", ["team=zoë"], include_staged=True))
        monkeypatch.setattr(listings, "_SMALL_BYTES", -1)
        monkeypatch.setattr(listings, "_BATCH_BYTES", 1000)
        monkeypatch.setattr(list_entries, "decode", None)  # in this process only
        assert asyncio.run(lister.page(SCOPE, 10, "", ["team=zoë"], include_staged=True)) == small
    assert [(adapter.name, adapter.pinned) for adapter in small.adapters] == [("pinned", True), ("staged", False)]
    assert caplog.messages == ["manifest skipped"] * 2


def test_a_prefix_finds_its_names_in_their_own_case_and_reads_no_other_manifest(replica):
    store = replica()
    for name in ("a", "team/a", "Team/b", "team/C", "team/d", "teams", "z"):
        store.upload(name, b"one")
    reads = []
    real_read = store.backend.real.read
    store.backend.read = lambda key: reads.append(key) or real_read(key)
    with closing(listings.Listings(store, store.states, NO_TENANTS)) as lister:
        first = asyncio.run(lister.page(SCOPE, 3, "", (), False, "team/"))
        second = asyncio.run(lister.page(SCOPE, 3, first.next_page_token, (), False, "team/"))
    names = [adapter.name for adapter in [*first.adapters, *second.adapters]]
    assert names == ["team/a", "team/C", "team/d"] and not second.next_page_token
    assert sorted(key for key in reads if "/manifests/" in key) == sorted(map(SCOPE.manifest, names))


def test_a_caller_gets_its_results_while_others_hold_every_helper_thread():
    held, go_on = threading.Semaphore(0), threading.Event()

    def hang(item):
        held.release()
        return go_on.wait(60)

    with closing(FanOut(2)) as fan_out, ThreadPoolExecutor(4) as callers:
        hanging = [callers.submit(fan_out.each, hang, range(10)) for _ in range(4)]
        assert all(held.acquire(timeout=60) for _ in range(8))
        assert fan_out.each(str, range(5)) == list("01234")
        assert not any(call.done() for call in hanging)
        go_on.set()
        assert [call.result() for call in hanging] == [[True] * 10] * 4


def test_an_error_in_any_thread_reaches_the_caller():
    with closing(FanOut(4)) as fan_out:
        for failing in range(8):
            with pytest.raises(ZeroDivisionError):
                fan_out.each(lambda item, failing=failing: 1 / (item - failing), range(8))
