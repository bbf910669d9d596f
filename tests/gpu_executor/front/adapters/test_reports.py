"""Usage on its way to a store that loses reports, or its answers to them."""

import asyncio
from contextlib import suppress

import pytest

from gpu_executor.front.adapters import reports
from gpu_executor.front.adapters.reports import UsageReporter
from loradock.errors import FailedPrecondition, Internal, InvalidArgument, ResourceExhausted, Unavailable
from loradock.serving.logs import RequestSummary
from loradock.usage import HOUR, Tally, UsageKey

KEY = UsageKey("acme", "a", 1)


class Store:
    def __init__(self):
        self.answers = True
        self.reports = []

    async def report_usage(self, reporter, sequence, tallies):
        self.reports.append((sequence, list(tallies)))
        if not self.answers:
            raise Unavailable("unreachable")


async def test_a_report_is_repeated_unchanged_until_it_is_confirmed_and_hours_stay_apart():
    store = Store()
    usage = UsageReporter(store, 1)
    first = Tally(1, 2, 3, 0, 5, 1)
    next_hour = Tally(1, 2, 3, 0, HOUR, 1)
    usage.count(KEY, first)
    store.answers = False
    await usage.flush()
    for tally in (first, first, next_hour):
        usage.count(KEY, tally)
    assert usage.unreported_requests == 4
    store.answers = True
    await usage.flush()
    assert store.reports == [(1, [(KEY, first)])] * 2 + [(2, [(KEY, Tally(2, 4, 6, 0, 5, 2)), (KEY, next_hour)])]
    assert usage.unreported_requests == 0


async def test_what_waits_is_bounded_and_goes_in_reports_of_bounded_size(monkeypatch):
    monkeypatch.setattr(reports, "MAX_WAITING_RECORDS", 2500)
    store = Store()
    usage = UsageReporter(store, 1)
    for version in [*range(2600), 0]:
        usage.count(KEY._replace(version=version), Tally(attempts=1))
    await usage.flush()
    assert [len(tallies) for _, tallies in store.reports] == [1000, 1000, 500]
    assert usage.dropped_requests == 100


@pytest.mark.parametrize(
    "failure, counted_as",
    [
        (None, None),
        (Internal("", "NOT_FINITE"), "server_errors"),
        (KeyError(), "server_errors"),
        (FailedPrecondition("", "RANK_LIMIT"), "server_errors"),
        (ResourceExhausted("", "POOL_TOO_SMALL"), "server_errors"),
        (ResourceExhausted("", "SLOW_READER"), "client_errors"),
        (InvalidArgument("", "TOO_LONG"), "client_errors"),
        (asyncio.CancelledError(), "cancelled"),
    ],
)
async def test_each_ending_is_counted_once_and_a_prompt_without_an_answer_is_free(failure, counted_as):
    store = Store()
    usage = UsageReporter(store, 1)
    with suppress(type(failure or Exception())), usage.counting("acme", RequestSummary("a", 1, 7, split=(3, 1))):
        if failure:
            raise failure
    await usage.flush()
    ((_, [(key, tally)]),) = store.reports
    assert (key, tally.attempts, tally.requests, tally.prompt_tokens) == (KEY._replace(beside=3), 1, 0, 0)
    endings = {name: getattr(tally, name) for name in ("server_errors", "client_errors", "cancelled")}
    assert endings == {name: int(name == counted_as) for name in endings}
    assert bool(tally.duration.counts) == (failure is None)
