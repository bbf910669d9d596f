"""Follows the store's change log, so that deleted versions are freed and no withdrawn version answers in an outage.

The log only says which names have changed. What is held of such a name is then resolved again: the resolver's
remembered answers, and the registry's versions. An entry is written before its change, and a request's look-up may be
answered from a store's cache after it. So a name stays watched for a while, and whatever is held of it is resolved
again until the answer has the entry's revision.
"""

import asyncio
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from gpu_executor.front.adapters.record import ChangedName, Gone, ResolvedVersion
from gpu_executor.front.adapters.registry import AdapterRegistry
from gpu_executor.front.adapters.resolver import Remembered, Resolver
from gpu_executor.front.adapters.store_client import StoreClient

WATCH_SECONDS = 120.0  # well above the time that a store takes for one write, or for one look-up
# An audit resolves everything that is held. It makes up for missed entries, and for storage restored from a backup.
_AUDIT_SECONDS = 3600.0
# Each name in an audit costs the store a read from S3, and hundreds at once hold up its look-ups.
_AUDIT_BATCH = 4
_AUDIT_PAUSE_SECONDS = 0.08  # at most 50 names a second

_Name = tuple[str, str]  # tenant and name


@dataclass
class _Watch:
    revision: int
    until: float
    confirmed: set[ResolvedVersion] = field(default_factory=set)  # those that still exist at that revision


class ChangeFollower:
    def __init__(self, store: StoreClient, registry: AdapterRegistry, resolver: Resolver) -> None:
        self._store = store
        self._registry = registry
        self._resolver = resolver
        self._watches: dict[_Name, _Watch] = {}
        self._missed = False
        self._audited_at: float | None = None

    def hear(self, changed: Iterable[ChangedName], missed: bool, now: float) -> None:
        """Starts watching the names of the log's new entries. `missed` says that there were more than these."""
        self._missed |= missed
        for change in changed:
            self._watches[change.tenant, change.name] = _Watch(change.revision, now + WATCH_SECONDS)

    async def catch_up(self, now: float) -> None:
        """Resolves again whatever is held of a watched name and is not known to show its change."""
        if not self._watches:
            return
        watches = dict(self._watches)
        answers = [
            answer
            for answer in self._resolver.remembered(watches)
            if answer.route.revision < watches[_name_of(answer.route.version)].revision
        ]
        versions = [
            version
            for version in self._registry.versions()
            if (watch := watches.get(_name_of(version))) and version not in watch.confirmed
        ]
        for version, revision in (await self._resolve_again(answers, versions)).items():
            watch = watches[_name_of(version)]
            if revision >= watch.revision:
                watch.confirmed.add(version)
        self._watches = {name: watch for name, watch in self._watches.items() if watch.until > now}

    async def audit_if_due(self, now: float) -> None:
        """Resolves everything that is held again, the names in slots first."""
        if self._audited_at is None:
            self._audited_at = now
        if not self._missed and now < self._audited_at + _AUDIT_SECONDS:
            return
        self._missed = False
        held: dict[_Name, tuple[list[Remembered], list[ResolvedVersion]]] = {}
        for version in self._registry.versions():
            held.setdefault(_name_of(version), ([], []))[1].append(version)
        for answer in self._resolver.remembered():
            held.setdefault(_name_of(answer.route.version), ([], []))[0].append(answer)
        names = list(held.values())
        try:
            for start in range(0, len(names), _AUDIT_BATCH):
                batch = names[start : start + _AUDIT_BATCH]
                await self._resolve_again(
                    [answer for answers, _ in batch for answer in answers],
                    [version for _, versions in batch for version in versions],
                )
                await asyncio.sleep(_AUDIT_PAUSE_SECONDS)
        except BaseException:
            self._missed = True
            raise
        self._audited_at = now

    async def _resolve_again(
        self, answers: Sequence[Remembered], versions: Sequence[ResolvedVersion]
    ) -> dict[ResolvedVersion, int]:
        """Corrects the answers and frees the deleted versions. Returns the others, each with its name's revision."""
        references = [(answer.tenant, answer.named_reference) for answer in answers]
        references += [(version.tenant, version.reference) for version in versions]
        if not references:
            return {}
        asked = time.monotonic()
        found = await self._store.resolve_all(list(dict.fromkeys(references)))
        for answer in answers:
            if new := found.get((answer.tenant, answer.named_reference)):
                self._resolver.correct(answer, new, asked)
        outcomes = {version: new for version in versions if (new := found.get((version.tenant, version.reference)))}
        if deleted := [version for version, new in outcomes.items() if isinstance(new, Gone)]:
            self._registry.versions_deleted(deleted)
            self._registry.sweep(time.monotonic())
        return {version: new.revision for version, new in outcomes.items() if not isinstance(new, Gone)}


def _name_of(version: ResolvedVersion) -> _Name:
    return version.tenant, version.name
