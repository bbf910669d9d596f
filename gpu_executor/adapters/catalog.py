"""The adapters that this executor knows of: the names that each goes by, and how many requests use it. No I/O."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from gpu_executor.engine.messages import AdapterKey

# An adapter that is held nowhere and unused is remembered this long, as the engine may be about to report its slot.
LINGER_SECONDS = 3.0
_MAX_NAMES = 1000  # of one adapter; the least recently used go first


class Version(NamedTuple):
    tenant: str
    name: str
    number: int
    digest: str
    size: int  # of the packed file

    @property
    def key(self) -> AdapterKey:
        return AdapterKey(self.tenant, self.digest)

    @property
    def reference(self) -> str:
        return f"{self.name}@{self.digest}"


@dataclass
class Record:
    """Names with the same content share one record, one host-cache entry and one slot."""

    latest: Version  # what status shows
    noted: float
    kept_until: float = 0.0  # even if it is held nowhere
    versions: dict[str, Version] = field(default_factory=dict)  # by name, oldest use first; empty once all are deleted
    request_id: str = ""  # of the last request, which a pull is logged under


class Catalog:
    def __init__(self) -> None:
        self.records: dict[AdapterKey, Record] = {}
        self.users: Counter[AdapterKey] = Counter()  # open requests; no zeros

    def note(self, version: Version, now: float, request_id: str = "", linger: float = LINGER_SECONDS) -> None:
        record = self.records.setdefault(version.key, Record(version, now))
        record.latest, record.noted, record.request_id = version, now, request_id
        record.kept_until = max(record.kept_until, now + linger)
        record.versions.pop(version.name, None)
        record.versions[version.name] = version
        if len(record.versions) > _MAX_NAMES:
            del record.versions[next(iter(record.versions))]

    def use(self, key: AdapterKey) -> None:
        self.users[key] += 1

    def release(self, key: AdapterKey) -> None:
        self.users[key] -= 1
        if not self.users[key]:
            del self.users[key]

    def knows(self, version: Version) -> bool:
        record = self.records.get(version.key)
        return record is not None and version.name in record.versions

    def versions(self, noted_since: float = 0.0) -> list[Version]:
        records = (record for record in self.records.values() if record.noted >= noted_since)
        return [version for record in records for version in record.versions.values()]

    def mark_deleted(self, version: Version) -> None:
        """Does nothing if the same content has been uploaded again since: that has a new number."""
        record = self.records.get(version.key)
        if record and record.versions.get(version.name) == version:
            del record.versions[version.name]
            record.latest = next(reversed(record.versions.values()), version)

    def sweep(
        self, now: float, held: Callable[[AdapterKey], bool], busy: Callable[[AdapterKey], bool]
    ) -> list[AdapterKey]:
        """Forgets and returns the unused adapters that were deleted, or that nothing has held for a while."""
        gone = [
            key
            for key, record in self.records.items()
            if (not record.versions or (now > record.kept_until and not held(key)))
            and key not in self.users
            and not busy(key)
        ]
        for key in gone:
            del self.records[key]
        return gone
