"""Tells executors which content has gone from names that are still there, so that they free its memory.

It is apart from the deletion log, which older releases write too. An entry follows its commit. If the store is killed
in between, executors find out at their next audit, and no request reaches the version meanwhile.
"""

from dataclasses import dataclass
from typing import Any, Self

from adapter_store.catalog import layout
from adapter_store.catalog.layout import Scope
from adapter_store.catalog.manifest import Manifest
from adapter_store.catalog.records import StoredRecord
from adapter_store.catalog.table import Table
from adapter_store.storage.backend import Backend
from loradock.errors import DataLoss, FailedPrecondition

MAX_REMOVALS = 256  # executors poll each second; one that falls further behind asks about all that it holds


@dataclass(frozen=True)
class Removal:
    tenant: str
    name: str
    digest: str
    last_number: int  # a higher version with this digest was uploaded afterwards


@dataclass(frozen=True)
class RemovalLog(StoredRecord):
    count: int = 0  # of all removals ever
    latest: tuple[Removal, ...] = ()  # oldest first

    def to_fields(self) -> tuple[int, dict[str, Any]]:
        return self.NEWEST_FORMAT, {"count": self.count, "latest": [vars(removal) for removal in self.latest]}

    @classmethod
    def from_fields(cls, fields: dict[str, Any]) -> Self:
        latest = tuple(Removal(**removal) for removal in fields.pop("latest"))
        return cls(latest=latest, **fields)


@dataclass(frozen=True)
class RecentRemovals:
    removed: tuple[Removal, ...]
    cursor: int
    missed: bool  # there may be more than `removed`


class Removals:
    def __init__(self, backend: Backend) -> None:
        self._logs = Table(backend, RemovalLog)

    def announce(self, scope: Scope, name: str, old: Manifest, new: Manifest) -> None:
        removals = [Removal(scope.tenant, name, digest, new.last) for digest in sorted(old.digests - new.digests)]

        def extend(log: RemovalLog) -> RemovalLog:
            return RemovalLog(log.count + len(removals), (*log.latest, *removals)[-MAX_REMOVALS:])

        if removals:
            self._logs.update(layout.removal_log(scope.model_id), extend)

    def since(self, model_id: str, cursor: int) -> RecentRemovals:
        key = layout.removal_log(model_id)
        try:
            log = self._logs.cached(key)
            if cursor > log.count:  # it may come from a replica whose cache is newer than ours
                log = self._logs.fresh(key)
        except (DataLoss, FailedPrecondition):
            return RecentRemovals((), cursor, missed=False)
        dropped = log.count - len(log.latest)
        if dropped <= cursor <= log.count:
            return RecentRemovals(log.latest[cursor - dropped :], log.count, missed=False)
        return RecentRemovals(log.latest, log.count, missed=True)
