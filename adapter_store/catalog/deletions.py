"""Tells executors which names were deleted since they last asked.

A delete is entered in the log as pending before its manifest is written, and as finished after. A pending one counts
as soon as the manifest shows it, so a store that is killed in between hides nothing.

Replicas of a release without the log only change the model's deletion token, to one without a dot. Those with the log
keep the part before the dot, the epoch. A cursor from another epoch has therefore missed a delete.
"""

import logging
import secrets
import time
from dataclasses import dataclass, replace

from adapter_store.catalog import layout
from adapter_store.catalog.adapters import Catalog
from adapter_store.catalog.layout import Scope
from adapter_store.catalog.records import Deletion, DeletionLog, ModelState, PendingDeletion
from adapter_store.catalog.table import Table
from loradock.errors import DataLoss, FailedPrecondition

log = logging.getLogger(__name__)

MAX_FINISHED = 256  # executors poll each second; one that falls further behind asks about all that it holds
MAX_PENDING = 64  # each costs a poll one read
_ABANDONED_SECONDS = 600.0  # well above the time for which a delete retries a contended write


@dataclass(frozen=True)
class RecentDeletions:
    deleted: tuple[Deletion, ...] = ()
    cursor: str = ""  # empty if the log cannot be read
    missed: bool = False  # there may be more than `deleted`


class Deletions:
    def __init__(self, catalog: Catalog, states: Table[ModelState]) -> None:
        self._catalog = catalog
        self._states = states
        self._logs = Table(catalog.backend, DeletionLog)

    def begin(self, scope: Scope, name: str, first: int) -> None:
        """Also settles the pending deletes that their stores have abandoned."""
        new = PendingDeletion(scope.tenant, name, first, time.time())

        def change(old: DeletionLog) -> DeletionLog:
            pending = [other for other in old.pending if other != new]
            recent = [other for other in pending if new.began - other.began < _ABANDONED_SECONDS]
            kept = [*recent, new][-MAX_PENDING:]
            abandoned = [other for other in pending if other not in kept]
            committed = self._committed(scope.model_id, abandoned, cached=False)
            return replace(old, pending=tuple(kept)).extended(committed, MAX_FINISHED)

        try:
            self._logs.update(layout.deletion_log(scope.model_id), change)
        except (DataLoss, FailedPrecondition) as error:  # executors then go by the token
            log.error("deletion log skipped", extra={"cause": error.message})

    def finish(self, scope: Scope, name: str) -> None:
        """Goes by the manifest, since it may be another replica's delete that has committed."""
        manifest = self._catalog.manifests.fresh(scope.manifest(name))
        deletion = Deletion(scope.tenant, name, manifest.first - 1)

        def change(old: DeletionLog) -> DeletionLog:
            pending = tuple(other for other in old.pending if not deletion.settles(other))
            return replace(old, pending=pending).extended([deletion], MAX_FINISHED)

        self._logs.update(layout.deletion_log(scope.model_id), change)

    def since(self, model_id: str, cursor: str) -> RecentDeletions:
        """A deletion may be reported more than once."""
        try:
            recent = self._since(model_id, cursor, cached=True)
            # The cursor may come from a replica whose cache is newer than ours.
            return self._since(model_id, cursor, cached=False) if recent.missed else recent
        except (DataLoss, FailedPrecondition):
            return RecentDeletions()

    def _since(self, model_id: str, cursor: str, cached: bool) -> RecentDeletions:
        read_state = self._states.cached if cached else self._states.fresh
        read_log = self._logs.cached if cached else self._logs.fresh
        epoch = _epoch(read_state(layout.model_state(model_id)).deletion_token)
        deletion_log = read_log(layout.deletion_log(model_id))
        seen = _position(cursor, epoch)
        finished = None if seen is None else deletion_log.after(seen)
        committed = self._committed(model_id, list(deletion_log.pending), cached)
        return RecentDeletions(
            deleted=(*(finished or ()), *committed),
            cursor=f"{epoch}:{deletion_log.count}",
            missed=finished is None,
        )

    def _committed(self, model_id: str, pending: list[PendingDeletion], cached: bool) -> list[Deletion]:
        def check(one: PendingDeletion) -> Deletion | None:
            manifest = self._catalog.readable(Scope(one.tenant, model_id), one.name, cached=cached)
            if manifest is None or manifest.first <= one.first:
                return None
            return Deletion(one.tenant, one.name, manifest.first - 1)

        return [deletion for deletion in self._catalog.each(check, pending) if deletion]


def next_token(token: str) -> str:
    """A new deletion token of the same epoch."""
    return f"{_epoch(token)}.{secrets.token_hex(8)}"


def _epoch(token: str) -> str:
    return token.partition(".")[0]


def _position(cursor: str, epoch: str) -> int | None:
    """How many finished deletions the cursor's holder has seen. None if it is not a cursor of this epoch."""
    its_epoch, _, count = cursor.partition(":")
    is_number = count.isascii() and count.isdigit() and len(count) < 20
    return int(count) if its_epoch == epoch and is_number else None
