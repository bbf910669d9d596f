"""Defines a name's manifest, which lists its versions and says which of them answer. `transitions.py` changes it."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, Literal, Self

from adapter_store.catalog.layout import Scope
from adapter_store.catalog.records import StoredRecord
from loradock.formats.task_head import Task
from loradock.names import Reference

MAX_HISTORY = 100
MAX_RECEIPTS = 1000  # as many as a name has versions by default, so those of any one `upload --each` fit
_NUMBER_LIMIT = 1 << 32
_END_OF_TIME = 253_402_300_800  # the year 10000, where timestamps end


@dataclass(frozen=True)
class StoredFile:
    name: str
    size_bytes: int
    sha256: str
    upload_id: str  # names its blob


@dataclass(frozen=True)
class StoredOriginal:
    """Lists the files that a version was made from, as they were uploaded.

    They are kept because packing rounds the weights and rewrites the config. Each is a blob of its own, which the
    manifest lists beside the packed one. So one write commits them all, and limits, deletes and gc treat them alike.
    They are no part of the digest, and executors never pull them.
    """

    source: str
    files: tuple[StoredFile, ...]

    @property
    def hashes(self) -> dict[str, str]:
        return {file.name: file.sha256 for file in self.files}


@dataclass(frozen=True)
class Version:
    number: int
    digest: str
    size_bytes: int
    dtype: str
    ranks: tuple[int, ...]
    modules: tuple[str, ...]
    created: float  # seconds since 1970
    upload_id: str  # names the packed file's blob
    profile_digest: str = ""
    text_changes: tuple[str, ...] = ()
    base_fingerprint: str = ""
    original: StoredOriginal | None = None
    ignored: tuple[str, ...] = ()  # what the uploader allowed to be left unapplied
    task: Task = "generate"

    @property
    def upload_ids(self) -> list[str]:
        """Returns the ids of all its blobs."""
        return [self.upload_id, *(file.upload_id for file in (self.original.files if self.original else ()))]

    def has_content(self, digest: str, base_fingerprint: str) -> bool:
        """Returns whether it has this file for these base weights. Weights that are not known count as the same."""
        fingerprints = {self.base_fingerprint, base_fingerprint} - {""}
        return self.digest == digest and len(fingerprints) <= 1


@dataclass(frozen=True)
class NamedVersion:
    """Holds a version together with the name and the scope that it belongs to."""

    scope: Scope
    name: str
    version: Version

    @property
    def blob(self) -> str:
        """Returns the key of its packed file."""
        return self.scope.blob(self.name, self.version.upload_id)

    @property
    def blobs(self) -> list[str]:
        """Returns the keys of its packed file, and then of its original files."""
        return [self.scope.blob(self.name, upload_id) for upload_id in self.version.upload_ids]


@dataclass(frozen=True)
class CanaryRelease:
    number: int
    share: float  # the fraction of requests, under the name that it has in stored manifests and in the API


@dataclass(frozen=True)
class Event:
    """Records a change to which version answers."""

    action: Literal["upload", "promote", "rollback", "alias", "canary"]
    number: int  # 0 where an alias or the canary was removed
    time: float  # seconds since 1970; 0 if it is not known
    key_id: str = ""
    alias: str = ""
    share: float = 0.0


@dataclass(frozen=True)
class Receipt:
    """Records an upload that is to happen only once. It outlasts its version, so that a repeat adds none."""

    content: str  # a hash of the digest and the base's fingerprint
    options: str  # a hash of how it was released; empty if it was only staged
    number: int


@dataclass(frozen=True)
class Manifest(StoredRecord):
    """Holds all that is known of a name. A deleted name keeps an empty one, so that numbers are never reused."""

    NEWEST_FORMAT: ClassVar[int] = 4

    first: int = 1  # the first number given since the name was last deleted
    versions: tuple[Version, ...] = ()  # ascending
    current: int = 0  # 0 while all versions are staged
    # Blobs up to this upload id may have been removed, so none of them can be committed any more.
    fence: str = ""
    last: int = 0  # the highest number ever given
    live_before: tuple[int, ...] = ()  # where rollbacks lead; the next is last
    aliases: dict[str, int] = field(default_factory=dict)
    canary: CanaryRelease | None = None
    labels: dict[str, str] = field(default_factory=dict)
    history: tuple[Event, ...] = ()  # oldest first
    revision: int = 0  # counts the changes to what the name's references mean
    receipts: tuple[Receipt, ...] = ()  # oldest first

    def find(self, number: int | None = None, digest: str | None = None) -> Version | None:
        """Returns the version with this number or digest, or with neither argument the current one.

        Of several with one digest it prefers the current one, and then the newest.
        """
        if digest is None:
            return self._by_number.get(self.current if number is None else number)
        return next((v for v in (self.find(), *reversed(self.versions)) if v and v.digest == digest), None)

    def look_up(self, reference: Reference) -> Version | None:
        match reference.alias:
            case None:
                return self.find(reference.version, reference.digest)
            case "current":
                return self.find()
            case "latest":
                return self.versions[-1] if self.versions else None
            case "canary":
                return self.find(self.canary.number) if self.canary else None
        return self.find(self.aliases.get(reference.alias, 0))

    def resolves_like(self, other: "Manifest") -> bool:
        """Returns whether every reference means the same version, for the same base weights, in both."""

        def meaning(manifest: Manifest) -> tuple[object, ...]:
            versions = [(version.number, version.base_fingerprint) for version in manifest.versions]
            return versions, manifest.current, manifest.aliases, manifest.canary

        return meaning(self) == meaning(other)

    @cached_property
    def _by_number(self) -> dict[int, Version]:
        return {version.number: version for version in self.versions}

    @cached_property
    def upload_ids(self) -> set[str]:
        return {upload_id for version in self.versions for upload_id in version.upload_ids}

    @cached_property
    def digests(self) -> set[str]:
        return {version.digest for version in self.versions}

    def refers_to(self, upload_id: str) -> bool:
        return upload_id in self.upload_ids

    def numbers_not_in(self, other: "Manifest") -> tuple[int, ...]:
        return tuple(version.number for version in self.versions if not other.find(version.number))

    def deleted(self) -> "Manifest":
        fence = max([self.fence, *self.upload_ids])
        return Manifest(first=self.last + 1, last=self.last, fence=fence, revision=self.revision)

    def to_fields(self) -> dict[str, Any]:
        fields = {name: getattr(self, name) for name in self.__dataclass_fields__ if not name.isupper()}
        return fields | {
            "versions": [_version_fields(version) for version in self.versions],
            "canary": self.canary and vars(self.canary),
            "history": [vars(event) for event in self.history],
            "receipts": [vars(receipt) for receipt in self.receipts],
        }

    @classmethod
    def from_fields(cls, fields: dict[str, Any]) -> Self:
        fields["versions"] = tuple(map(_read_version, fields["versions"]))
        if "last" not in fields:
            return cls._from_format_1_or_2(**fields)._within_range()
        fields["live_before"] = tuple(fields["live_before"])
        fields["canary"] = CanaryRelease(**fields["canary"]) if fields["canary"] else None
        fields["history"] = tuple(Event(**event) for event in fields["history"])
        fields["receipts"] = tuple(Receipt(**receipt) for receipt in fields.get("receipts", ()))
        return cls(**fields)._within_range()

    def _within_range(self) -> Self:
        """Raises ValueError for what the API could not send, since that would fail a whole page of names."""
        numbers = [self.last, *self.aliases.values(), *(event.number for event in self.history)]
        numbers += (receipt.number for receipt in self.receipts)
        for version in self.versions:
            numbers += (version.number, *version.ranks)
        times = [*(version.created for version in self.versions), *(event.time for event in self.history)]
        if max(numbers) >= _NUMBER_LIMIT or not all(0 <= time < _END_OF_TIME for time in times):
            raise ValueError("a number or a time is out of range")
        if len(self.history) > MAX_HISTORY:
            raise ValueError("the history is too long")
        return self

    @classmethod
    def _from_format_1_or_2(cls, first: int, versions: tuple[Version, ...], current: int, fence: str) -> Self:
        """Reads the formats in which each upload went live, and a rollback left no trace but `current`."""
        last = first + len(versions) - 1
        if current and not 0 <= first <= current <= last:
            raise ValueError("the current version is not among the versions")
        history = [Event("upload", version.number, version.created) for version in versions]
        if versions and current != last:
            history.append(Event("rollback", current, time=0.0))
        return cls(
            first=first,
            versions=versions,
            current=current,
            fence=fence,
            last=last,
            live_before=tuple(range(first, current)),
            history=tuple(history[-MAX_HISTORY:]),
        )


def _version_fields(version: Version) -> dict[str, Any]:
    fields = dict(vars(version))
    if original := version.original:
        fields["original"] = {"source": original.source, "files": [vars(file) for file in original.files]}
    return fields


def _read_version(fields: dict[str, Any]) -> Version:
    read: dict[str, Any] = {name: tuple(value) for name, value in fields.items() if isinstance(value, list)}
    if original := fields.get("original"):
        files = tuple(StoredFile(**file) for file in original["files"])
        read["original"] = StoredOriginal(**original | {"files": files})
    return Version(**fields | read)
