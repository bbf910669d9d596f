"""Keeps usage records, which count each version's requests, tokens, errors and latencies by tenant and hour."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar, Self

from adapter_store.catalog import layout
from adapter_store.catalog.adapters import Catalog
from adapter_store.catalog.layout import Scope
from adapter_store.catalog.records import StoredRecord
from adapter_store.catalog.table import Table
from loradock.errors import DataLoss, ResourceExhausted
from loradock.usage import Histogram, Tally, UsageKey

log = logging.getLogger(__name__)

MAX_TOTALS = 100_000  # in one answer
_BATCH = 64  # hours that are read side by side


@dataclass(frozen=True)
class UsageHour(StoredRecord):
    NEWEST_FORMAT: ClassVar[int] = 2

    tallies: dict[tuple[str, int, int], Tally] = field(default_factory=dict)  # by a UsageKey without its tenant
    counted: dict[str, int] = field(default_factory=dict)  # each reporter's last report that is in the tallies

    def to_fields(self) -> dict[str, Any]:
        return {"rows": [_to_row(key, tally) for key, tally in self.tallies.items()], "counted": self.counted}

    @classmethod
    def from_fields(cls, fields: dict[str, Any]) -> Self:
        return cls(dict(map(_from_row, fields.pop("rows"))), **fields)

    def with_report(self, reporter: str, sequence: int, tallies: Iterable[tuple[UsageKey, Tally]]) -> "UsageHour":
        if sequence <= self.counted.get(reporter, 0):
            return self
        added = dict(self.tallies)
        for key, tally in tallies:
            added[key[1:]] = added.get(key[1:], Tally()) + tally
        return UsageHour(added, self.counted | {reporter: sequence})


def _to_row(key: tuple[str, int, int], tally: Tally) -> list[Any]:
    name, version, beside = key
    return [
        *(name, version, tally.requests, tally.prompt_tokens, tally.completion_tokens, tally.cached_tokens),
        *(tally.last_used, beside, tally.attempts, tally.server_errors, tally.client_errors, tally.cancelled),
        *([times.first, *times.counts] for times in (tally.first_token, tally.duration)),
    ]


def _from_row(row: list[Any]) -> tuple[tuple[str, int, int], Tally]:
    name, version, requests, prompt, completion, cached, last_used, *rest = row
    rest = rest or [0, requests, 0, 0, 0, [0], [0]]  # a row of format 1 ends before these
    beside, attempts, server, client, cancelled, first_token, duration = rest
    times = (Histogram(first, tuple(counts)) for first, *counts in (first_token, duration))
    tally = Tally(requests, prompt, completion, cached, last_used, attempts, server, client, cancelled, *times)
    return (name, version, beside), tally


class UsageRecords:
    """Adds to usage records and adds them up. Every method blocks, and times are seconds since 1970."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._hours = Table(catalog.backend, UsageHour)

    def add(self, model_id: str, reporter: str, sequence: int, tallies: Sequence[tuple[UsageKey, Tally]]) -> None:
        """Adds a report. Each hour's record takes its part once, so a report that failed halfway can be sent again."""
        parts: dict[str, list[tuple[UsageKey, Tally]]] = {}
        for key, tally in tallies:
            parts.setdefault(layout.usage_hour(Scope(key.tenant, model_id), tally.last_used), []).append((key, tally))
        for hour, part in parts.items():
            try:
                self._hours.update(
                    hour, partial(UsageHour.with_report, reporter=reporter, sequence=sequence, tallies=part)
                )
            except DataLoss as error:  # or the reporter would repeat it for ever, and hold up all other records
                log.error("usage not recorded", extra={"cause": error.message, "usage": part})

    def totals(
        self, scopes: Iterable[Scope], since: float, until: float, wanted: Callable[[UsageKey], bool] = lambda key: True
    ) -> dict[UsageKey, Tally]:
        """Adds up each version's wanted rows, from the hour of `since` to that of `until`, which is left out."""
        totals: dict[UsageKey, Tally] = {}
        for scope in scopes:
            for hours in self._hours_between(scope, since, until):
                for hour in self._catalog.each(self._hours.fresh, hours):
                    for (name, number, beside), tally in hour.tallies.items():
                        if wanted(UsageKey(scope.tenant, name, number, beside)):
                            key = UsageKey(scope.tenant, name, number)
                            totals[key] = totals[key] + tally if key in totals else tally
                if len(totals) > MAX_TOTALS:
                    raise ResourceExhausted(
                        f"Over {MAX_TOTALS:,} versions were used in that period. Shorten it, or ask for one adapter.",
                        "REPLY_TOO_LARGE",
                    )
        return dict(sorted(totals.items()))

    def scopes(self, model_id: str) -> Iterator[Scope]:
        """Yields the scopes that have any record."""
        after = ""
        while keys := self._catalog.backend.keys(layout.usage(model_id), after, 1):
            after = keys[0]
            if tenant := layout.parse_usage(after):
                scope = Scope(tenant, model_id)
                yield scope
                after = layout.tenant_usage(scope) + "z"  # above all of its hours

    def expire(self, scope: Scope, before: float) -> None:
        for hours in self._hours_between(scope, 0, max(before, 0)):
            self._catalog.each(self._catalog.backend.delete, hours)

    def _hours_between(self, scope: Scope, since: float, until: float) -> Iterator[list[str]]:
        """Yields the keys of the period's records, a batch at a time."""
        after = layout.usage_hour(scope, since).removesuffix(".json")  # just below that hour's own key
        end = layout.usage_hour(scope, until)
        while keys := [
            key for key in self._catalog.backend.keys(layout.tenant_usage(scope), after, _BATCH) if key < end
        ]:
            yield [key for key in keys if layout.parse_usage(key)]
            after = keys[-1]
