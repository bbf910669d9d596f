"""Keeps the change log, which tells executors whose versions or releases have changed since they last asked.

An entry names an adapter and the revision that its manifest is about to get. It is written before the manifest, so a
store that is killed in between hides nothing. It may announce a change that never happens, which does no harm:
executors only take it as the reason to resolve their references to that name again.
"""

import logging
import threading
import time
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from adapter_store.catalog import layout
from adapter_store.catalog.layout import Scope
from adapter_store.catalog.records import StoredRecord, decode, encode
from adapter_store.catalog.table import Table
from adapter_store.storage.backend import Backend
from loradock.errors import DataLoss

log = logging.getLogger(__name__)

MAX_NAMES = 256  # executors poll each second; one that falls further behind asks about all that it holds


class Announcement(NamedTuple):
    tenant: str
    name: str
    revision: int


@dataclass(frozen=True)
class Change:
    position: int  # in the log, counting from 1
    tenant: str
    name: str
    revision: int


@dataclass(frozen=True)
class ChangeLog(StoredRecord):
    """Holds only the last change of each name, so a name that changes all the time pushes out no other."""

    position: int = 0  # of the last change
    dropped: int = 0  # changes up to this position may be missing
    changes: tuple[Change, ...] = ()  # oldest first

    def extended(self, announcements: Iterable[Announcement]) -> "ChangeLog":
        by_name = {(change.tenant, change.name): change for change in self.changes}
        position = self.position
        for tenant, name, revision in announcements:
            position += 1
            earlier = by_name.pop((tenant, name), None)
            # A writer that has lost a race may announce a revision after the winner has announced a higher one.
            by_name[tenant, name] = Change(position, tenant, name, max(revision, earlier.revision if earlier else 0))
        changes = list(by_name.values())
        dropped = max((change.position for change in changes[:-MAX_NAMES]), default=self.dropped)
        return ChangeLog(position, dropped, tuple(changes[-MAX_NAMES:]))

    def to_fields(self) -> dict[str, Any]:
        rows = [[change.position, change.tenant, change.name, change.revision] for change in self.changes]
        return {"position": self.position, "dropped": self.dropped, "rows": rows}

    @classmethod
    def from_fields(cls, fields: dict[str, Any]) -> Self:
        changes = tuple(Change(*row) for row in fields.pop("rows"))
        return cls(changes=changes, **fields)


@dataclass(frozen=True)
class RecentChanges:
    changes: tuple[Change, ...]
    cursor: int
    missed: bool  # more names may have changed than those in `changes`


@dataclass
class _Writers:
    """Holds the threads of this process that wait to write one model's log."""

    turn: threading.Lock = field(default_factory=threading.Lock)
    waiting: dict[object, Announcement] = field(default_factory=dict)


class Changes:
    """Writes and reads each base model's change log. Every method blocks."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._logs = Table(backend, ChangeLog)
        self._lock = threading.Lock()
        self._writers: dict[str, _Writers] = defaultdict(_Writers)

    def announce(self, scope: Scope, name: str, revision: int) -> None:
        """Adds an entry to the log. Threads that wait share one write, so they never contend with each other."""
        ticket = object()
        with self._lock:
            writers = self._writers[scope.model_id]
            writers.waiting[ticket] = Announcement(scope.tenant, name, revision)
        with writers.turn:
            with self._lock:
                batch = dict(writers.waiting) if writers.waiting.get(ticket) else {}
                writers.waiting.pop(ticket, None)  # the others stay until they are written
            if batch:
                self._append(layout.change_log(scope.model_id), list(batch.values()))
            with self._lock:
                for written in batch:
                    writers.waiting.pop(written, None)

    def since(self, model_id: str, cursor: int) -> RecentChanges:
        """Returns the changes after the cursor, which is from an earlier call at any replica, or 0."""
        key = layout.change_log(model_id)
        try:
            found = self._logs.cached(key)
            if cursor > found.position:  # it may come from a replica whose cache is newer than ours
                found = self._logs.fresh(key)
        except DataLoss:
            self._start_anew(key)
            found = self._logs.fresh(key)
        missed = not found.dropped <= cursor <= found.position
        changes = tuple(change for change in found.changes if missed or change.position > cursor)
        return RecentChanges(changes, found.position, missed)

    def _append(self, key: str, announcements: list[Announcement]) -> None:
        try:
            self._logs.update(key, lambda old: old.extended(announcements))
        except DataLoss:
            self._start_anew(key)
            self._logs.update(key, lambda old: old.extended(announcements))

    def _start_anew(self, key: str) -> None:
        """Replaces a damaged log. The new one starts beyond every cursor, so each executor checks all that it holds."""
        stored = self._backend.read(key)
        if stored is None:
            return
        with suppress(DataLoss):
            decode(stored.data, ChangeLog, key)
            return  # another replica was quicker
        log.error("the change log is damaged, and starts anew", extra={"key": key})
        microseconds = time.time_ns() // 1000
        self._backend.swap(key, encode(ChangeLog(microseconds, microseconds)), stored.tag)
