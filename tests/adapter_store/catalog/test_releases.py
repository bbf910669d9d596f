"""Staging, promoting and pruning on both back ends, with replicas that race and die."""

import itertools
import time

import pytest

from adapter_store.catalog import fleet, layout
from adapter_store.catalog.fleet import Fleet
from adapter_store.catalog.layout import Scope
from adapter_store.catalog.usage import UsageRecords
from loradock.errors import FailedPrecondition, NotFound
from loradock.executor_limits import ExecutorLimits
from loradock.usage import HOUR, Tally, UsageKey
from tests.support.replicas import SCOPE, WRITES, Killed, die, digest

LIMITS = ExecutorLimits(32, 320, 1 << 20, 1 << 20, "bfloat16", True, "", ())
NOON = 1_798_027_200


def numbers(store, name="a"):
    return [version.number for version in store.get(SCOPE, name).versions]


def dies_after(store, point):
    writes = itertools.count()
    store.backend.after = lambda method: method in WRITES and next(writes) == point and die()


def test_a_rollback_never_lands_on_a_version_that_was_rejected_or_only_staged(replica):
    store = replica()
    store.upload("a", b"one")
    store.upload("a", b"two")
    store.rollback(SCOPE, "a", None)
    store.upload("a", b"staged", promote=False)
    store.upload("a", b"four")
    assert store.rollback(SCOPE, "a", None).version.number == 1


@pytest.mark.parametrize("live", [1, 2])
def test_a_rollback_during_a_canary_ends_it_and_leaves_the_current_version(replica, live):
    store = replica()
    for number in range(1, live + 2):
        store.upload("a", bytes([number]), promote=number <= live)
    store.releases("a").set_canary(live + 1, 0.9)
    assert store.rollback(SCOPE, "a", None).version.number == live
    manifest = store.get(SCOPE, "a")
    assert (manifest.current, manifest.canary, manifest.live_before) == (live, None, tuple(range(1, live)))


def test_of_two_promotions_that_expect_one_version_only_one_happens(replica):
    store, other = replica(), replica()
    for content in (b"one", b"two", b"three"):
        store.upload("a", content, promote=content == b"one")
    store.once("before", "swap", lambda: other.releases("a").promote(2, expected=1))
    with pytest.raises(FailedPrecondition, match="is 2, and 1 was expected"):
        store.releases("a").promote(3, expected=1)
    store.once("before", "swap", lambda: other.releases("a").promote(3))
    with pytest.raises(FailedPrecondition, match="is 3, and 2 was expected"):
        store.upload("a", b"four", expected=2)
    assert (store.content("a"), store.blob_count()) == (b"three", 3)


def test_pruning_spares_a_version_that_gets_an_alias_meanwhile_and_the_other_way_round(replica):
    store, other = replica(), replica()
    for content in (b"one", b"two", b"three"):
        store.upload("a", content)
    store.once("before", "swap", lambda: other.releases("a").set_alias("kept", 1))
    assert store.releases("a").prune(1) == (2,)
    assert store.content("a@kept") == b"one"
    store.upload("a", b"four")
    store.once("before", "swap", lambda: other.releases("a").prune(1))
    with pytest.raises(NotFound):
        store.releases("a").promote(3)
    assert store.content("a") == b"four"


def test_pushes_with_keep_leave_nothing_behind_and_pass_the_limit_on_versions(replica):
    store = replica(max_versions=2)
    for content in b"abacabd":
        store.upload("a", bytes([content]), keep=2)
    assert numbers(store) == [6, 7]
    assert store.blob_count() == len(store.backend.keys(SCOPE.digests())) == 2
    assert [store.content(digest(content)) for content in (b"a", b"b", b"d")] == [None, b"b", b"d"]


def test_a_deleted_version_leaves_another_with_its_content_whole(replica):
    store = replica()
    for content in (b"one", b"same", b"other", b"same"):
        store.upload("a", content)
    store.backend.delete(SCOPE.digest_marker(digest(b"same"), "a", 4))  # data in manifest formats 1 and 2 has none
    store.releases("a").delete_version(2)
    store.gc()
    assert (store.content("a@2"), store.content("a@4"), store.content(digest(b"same"))) == (None, b"same", b"same")


def test_a_name_goes_with_its_last_staged_version_and_keeps_its_numbers(replica):
    store = replica()
    store.upload("a", b"one", promote=False, labels={"a": "b"})
    store.releases("a").delete_version(1)
    assert (store.names(), store.blob_count(), store.backend.keys(SCOPE.names)) == ([], 0, [])
    assert store.upload("a", b"one") == (2, False)
    assert store.get(SCOPE, "a").labels == {}


def test_death_after_any_write_of_a_push_leaves_all_of_it_or_none_and_gc_takes_the_rest(replica):
    dying, survivor = replica(), replica()
    for point in range(6):  # the blob, its marker, the log, the manifest, and the old marker and blob
        name = f"a{point}"
        survivor.upload(name, b"one")
        dies_after(dying, point)
        with pytest.raises(Killed):
            dying.upload(name, b"two", keep=1, alias="new", labels={"step": "2"})
        survivor.gc()
        manifest = survivor.get(SCOPE, name)
        found = (numbers(survivor, name), manifest.aliases, manifest.labels, survivor.content(name))
        assert found == (([2], {"new": 2}, {"step": "2"}, b"two") if point >= 3 else ([1], {}, {}, b"one"))
        assert survivor.blob_count() == point + 1


def test_a_pin_outlasts_a_manifest_that_this_release_cannot_read(replica):
    store = replica()
    store.upload("a", b"one")
    store.upload("b", b"two")
    store.states.set_pin(SCOPE, "a", True, 2)
    stored = store.backend.read(SCOPE.manifest("a"))
    store.backend.swap(SCOPE.manifest("a"), stored.data.replace(b'"format":4', b'"format":9'), stored.tag)
    store.states.set_pin(SCOPE, "b", True, 2)
    assert [pin.name for pin in store.states.read(SCOPE.model_id).pins] == ["a", "b"]


def test_every_replica_knows_an_executor_until_it_leaves_or_falls_silent(replica, monkeypatch):
    one, other = Fleet(replica()), Fleet(replica())
    for executor in ("leaves", "dies/../x"):
        one.report("model", executor, LIMITS)
    one.withdraw("model", "leaves")
    assert (other.running("model"), other.running("another")) == ({"dies/../x": LIMITS}, {})
    later = time.time() + 61
    monkeypatch.setattr(fleet.time, "time", lambda: later)
    assert other.running("model") == {}


def test_a_usage_report_that_died_halfway_counts_once_when_it_is_repeated(replica):
    dying, survivor = replica(), replica()
    keys = [UsageKey("tenant", "a/b", 1), UsageKey("Tenant", "", 0)]
    report = [(key, Tally(1, 10, 5, 2, NOON + offset)) for key in keys for offset in (-1, 0)]
    dies_after(dying, 1)
    with pytest.raises(Killed):
        UsageRecords(dying).add(SCOPE.model_id, "one", 1, report)
    usage = UsageRecords(survivor)
    for reporter in ("one", "one", "other"):
        usage.add(SCOPE.model_id, reporter, 1, report)
    everyone = usage.totals(usage.scopes(SCOPE.model_id), 0, NOON + HOUR)
    assert everyone == dict.fromkeys(keys, Tally(4, 40, 20, 8, NOON))
    assert usage.totals([SCOPE], 0, NOON) == {keys[0]: Tally(2, 20, 10, 4, NOON - 1)}
    assert usage.totals([SCOPE], NOON, NOON + HOUR) == {keys[0]: Tally(2, 20, 10, 4, NOON)}
    usage.expire(SCOPE, NOON)
    assert survivor.backend.keys(layout.tenant_usage(SCOPE)) == [layout.usage_hour(SCOPE, NOON)]
    assert len(survivor.backend.keys(layout.tenant_usage(Scope("Tenant", SCOPE.model_id)))) == 2


@pytest.mark.parametrize("rejected_as", ["current", "canary"])
def test_an_upload_with_once_never_promotes_what_was_rejected_though_no_such_upload_stored_it(replica, rejected_as):
    store = replica()
    store.upload("a", b"good")
    store.upload("a", b"bad", promote=rejected_as == "current")
    if rejected_as == "canary":
        store.releases("a").set_canary(2, 0.1)
    store.rollback(SCOPE, "a", None)
    assert store.upload("a", b"bad", once=True) == (2, True)
    assert store.content("a") == b"good"


def test_an_upload_with_once_promotes_a_version_that_was_only_staged_and_forgets_with_the_name(replica):
    store = replica()
    store.upload("a", b"one", promote=False, once=True)
    assert [store.upload("a", b"one", once=True, expected=0) for _ in range(2)] == [(1, False), (1, True)]
    assert store.content("a") == b"one"
    store.remove("a")
    assert store.upload("a", b"one", once=True) == (2, False)
