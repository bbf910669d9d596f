"""What the client and the command make of usage that executors have reported, and of a store's names."""

import time

import pytest

from gpu_executor.front.adapters.store_client import _tally_message
from loradock.errors import FailedPrecondition, InvalidArgument
from loradock.serving.keys import add_key
from loradock.usage import BUCKETS, HOUR, UNRESOLVED, Histogram, Tally, UsageKey
from loradock.v1 import adapter_store_pb2 as pb
from testkit.stack import Store
from tests.support.served import loradock  # noqa: F401
from tests.support.store_calls import refused, stub


@pytest.fixture(scope="module")
def store(tmp_path_factory, tiny_llama):
    keys_file = tmp_path_factory.mktemp("keys") / "keys.json"
    tenants = {"admin": "acme", "executor": "operator"}
    keys = {role: add_key(keys_file, tenant, [role])[1] for role, tenant in tenants.items()}
    with Store(tiny_llama, keys_file=keys_file) as store:
        store.keys = keys
        yield store


@pytest.fixture
def client(store):
    with store.client(api_key=store.keys["admin"]) as client:
        yield client


@pytest.fixture
def command(store, loradock, monkeypatch):  # noqa: F811
    monkeypatch.setenv("LORADOCK_ADDRESS", store.address)
    monkeypatch.setenv("LORADOCK_API_KEY", store.keys["admin"])
    return loradock


def report(store, reporter, *records):
    request = pb.ReportUsageRequest(reporter=reporter, sequence=1, records=records)
    stub(store).ReportUsage(request, metadata=[("authorization", f"Bearer {store.keys['executor']}")])


def served(name, version, count, seconds=0.1, *, errors=0, beside=0, ago=0):
    """`count` requests of 10 + 5 tokens that took `seconds` each, and `errors` more that got no token."""
    times = Histogram(Histogram.of(seconds).first, (count,))
    when = int(time.time() - ago)
    tally = Tally(count, 10 * count, 5 * count, 0, when, count + errors, errors, first_token=times, duration=times)
    return _tally_message(UsageKey("acme", name, version, beside), tally)


def test_usage_merges_executors_and_hours_and_is_filtered_and_ranked(store, client, command):
    report(store, "one", served("busy", 1, 95, ago=HOUR), served("busy", 2, 1), served(UNRESOLVED, 0, 0, errors=3))
    report(store, "two", served("busy", 1, 5, 2.0, beside=2), served("broken", 7, 0, errors=9))

    def versions(**question):
        return [(record.name, record.version) for record in client.usage(**question).records]

    (busy,) = client.usage(adapter="busy@1").records
    assert (busy.attempts, busy.first_token.p90, busy.first_token.p99) == pytest.approx((100, 0.1, 2.0), rel=0.091)
    assert versions(adapter="busy") == [("busy", 1), ("busy", 2)]
    assert versions(top=2) == [("busy", 1), ("broken", 7)]
    assert versions(top=1, order_by="latency") == versions(top=1, order_by="tokens") == [("busy", 1)]
    (row,) = command("usage", "--top", "1", "--by", "errors").out.splitlines()[1:]
    assert row.split()[1:11] == ["broken", "7", "9", "0", "0", "0", "0", "9/0", "-", "-"]
    assert "3 attempts of acme reached no version, with 3 server errors" in command("usage").err
    assert "No requests for other" in command("usage", "--adapter", "other").err
    for question in ({"adapter": "busy@staging"}, {"order_by": "name"}):
        with refused(InvalidArgument):
            client.usage(**question)
    with refused(InvalidArgument, match="buckets"):
        report(store, "odd", pb.UsageTally(tenant="acme", duration=pb.Histogram(first=BUCKETS, counts=[1])))


def test_a_canary_is_compared_only_by_the_requests_that_it_shared_with_the_current_version(
    store, client, command, tiny_adapters
):
    for adapter in "abc":
        client.upload("split", tiny_adapters[adapter], promote=adapter == "a")
    with refused(FailedPrecondition, "NO_CANARY"):
        client.canary_report("split")
    client.set_canary("split@2", 0.5)
    started = client.get("split").history[-1].time
    assert "No request has been counted yet" in command("canary", "split").out
    shared = served("split", 1, 6, beside=2), served("split", 2, 1, 1.5, errors=1, beside=1)
    others = served("split", 1, 50), served("split", 2, 50), served("split", 1, 50, beside=3)
    report(store, "three", *shared, *others, served("split", 2, 50, beside=1, ago=3 * HOUR))
    client.set_canary("split@2", 0.2)
    found = client.canary_report("split")
    assert (found.current.attempts, found.canary.attempts, found.share) == (6, 2, 0.2)
    assert found.since == started.replace(microsecond=0)
    lines = [" ".join(line.split()) for line in command("canary", "split").out.splitlines()]
    assert {"Traffic, as set 80% 20%", "Traffic, as seen 75.0% 25.0%", "Server errors 0 (0.00%) 1 (50.00%)"} < {*lines}
    assert "s ago" in lines[-1]
    client.promote("split@3")
    assert command("canary", "split", "--json").json["canary"]["attempts"] == 0
    command("canary", "split@2", code=2)


def test_list_takes_a_prefix_and_a_limit_and_shows_the_folder_only_to_the_operator(
    store, client, command, tiny_adapters
):
    for name in ("team/a", "team/b", "teams"):
        client.upload(name, tiny_adapters["a"], labels={"of": name[-1]})

    def listed(*arguments):
        found = command("list", *arguments, "--json").json
        return [adapter["name"] for adapter in found["adapters"]], found["more"]

    assert listed("team/", "--limit", "2") == (["team/a", "team/b"], False)
    assert listed("team/", "--limit", "1") == (["team/a"], True)
    assert listed("--limit", "1", "--label", "of=s") == (["teams"], False)
    assert "no wildcards" in command("list", "team*", code=1).err
    for_tenant = command("list", "none").err
    assert "tenant acme" in for_tenant and str(store.folder) not in for_tenant
    for_operator = command("list", "--api-key", store.keys["executor"]).err
    assert "tenant operator" in for_operator and str(store.folder / "data") in for_operator
