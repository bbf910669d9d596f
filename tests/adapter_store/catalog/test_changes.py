"""The change log on both back ends, with replicas that race and die."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from adapter_store.catalog import changes, layout, table
from testkit.stack import eventually
from tests.support.replicas import SCOPE, WRITES, Killed, die

CHANGES = {
    "upload": lambda store, name: store.upload(name, b"new"),
    "stage": lambda store, name: store.upload(name, b"new", promote=False),
    "promote": lambda store, name: store.releases(name).promote(1),
    "rollback": lambda store, name: store.rollback(SCOPE, name, None),
    "alias": lambda store, name: store.releases(name).set_alias("old", 1),
    "canary": lambda store, name: store.releases(name).set_canary(1, 0.5),
    "prune": lambda store, name: store.releases(name).prune(1),
    "delete": lambda store, name: store.remove(name),
}


@pytest.fixture
def uncached(monkeypatch):
    monkeypatch.setattr(table, "CACHE_SECONDS", 0)


def heard(recent):
    return [(change.name, change.revision) for change in recent.changes]


def test_every_change_to_what_a_reference_means_is_in_the_log_before_it_happens(replica, uncached):
    store, other = replica(), replica()
    for name, change in CHANGES.items():
        store.upload(name, b"one"), store.upload(name, b"two")
        cursor = other.changed_since(0).cursor
        swaps = itertools.count()
        store.backend.after = lambda method, swaps=swaps: method == "swap" and next(swaps) == 1 and die()
        with pytest.raises(Killed):  # just after the manifest's write
            change(store, name)
        store.backend.after = lambda method: None
        assert heard(other.changed_since(cursor)) == [(name, other.manifests.fresh(SCOPE.manifest(name)).revision)]
        assert other.manifests.fresh(SCOPE.manifest(name)).revision == 3


def test_a_new_name_a_label_and_a_repeat_do_not_write_the_log(replica, uncached):
    store = replica()
    store.upload("a", b"one"), store.upload("a", b"one")
    store.releases("a").set_labels({"team": "search"})
    assert store.changed_since(0) == changes.RecentChanges((), 0, missed=False)


def test_a_writer_that_loses_a_race_announces_the_revision_that_it_gets(replica, uncached):
    store, other = replica(), replica()
    store.upload("a", b"one"), store.upload("a", b"two")
    store.once("after", "swap", lambda: other.releases("a").set_alias("old", 1))
    store.rollback(SCOPE, "a", None)
    assert heard(other.changed_since(0)) == [("a", 4)]
    assert other.get(SCOPE, "a").revision == 4


def test_a_cursor_from_a_replica_with_a_newer_cache_has_missed_nothing(replica):
    one, other = replica(), replica()
    one.upload("a", b"one")
    other.changed_since(0)
    one.remove("a")
    assert not other.changed_since(one.changed_since(0).cursor).missed


def test_the_log_stays_bounded_and_a_busy_name_pushes_out_no_other(replica, uncached, monkeypatch):
    monkeypatch.setattr(changes, "MAX_NAMES", 2)
    store = replica()
    for revision, name in enumerate("abbb", 1):
        store.changes.announce(SCOPE, name, revision)
    assert (heard(store.changed_since(0)), store.changed_since(0).missed) == ([("a", 1), ("b", 4)], False)
    store.changes.announce(SCOPE, "c", 1)
    assert [store.changed_since(cursor).missed for cursor in (0, 1, 5, 6)] == [True, False, False, True]
    assert heard(store.changed_since(0)) == [("b", 4), ("c", 1)]
    assert heard(store.changed_since(4)) == [("c", 1)]


def test_threads_that_wait_for_the_log_share_one_write(replica, uncached):
    store, writes = replica(), []
    began, go_on = threading.Event(), threading.Event()
    store.once("before", "swap", lambda: (began.set(), go_on.wait(60)))
    store.backend.after = lambda method: method in WRITES and writes.append(method)
    with ThreadPoolExecutor(4) as threads:
        calls = [threads.submit(store.changes.announce, SCOPE, "a", 1)]
        assert began.wait(60)
        calls += [threads.submit(store.changes.announce, SCOPE, name, 1) for name in "bcd"]
        eventually(lambda: len(store.changes._writers[SCOPE.model_id].waiting) == 3)
        go_on.set()
        for call in calls:
            call.result()
    assert (sorted(heard(store.changed_since(0))), len(writes)) == ([(name, 1) for name in "abcd"], 2)


@pytest.mark.parametrize("first_to_notice", ["a change", "a poll"])
def test_a_damaged_log_stops_no_change_and_makes_executors_check_everything_once(replica, uncached, first_to_notice):
    store = replica()
    store.upload("a", b"one"), store.upload("a", b"two")
    cursor = store.changed_since(0).cursor
    key = layout.change_log(SCOPE.model_id)
    store.backend.swap(key, b"damaged", store.backend.read(key).tag)
    if first_to_notice == "a change":
        assert store.rollback(SCOPE, "a", None).version.number == 1
    recent = store.changed_since(cursor)
    assert recent.missed and not store.changed_since(recent.cursor).missed
