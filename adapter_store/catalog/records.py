"""The stored records (a name's manifest, a base model's state and its deletion log) and how they may change."""

import json
import zlib
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from typing import Any, TypeVar

from loradock.errors import DataLoss, FailedPrecondition, Unavailable

# Format 2 is a manifest whose versions may have these. Any other record stays in format 1, for older releases.
_FORMAT_2_FIELDS = ("profile_digest", "text_changes", "base_fingerprint")


@dataclass(frozen=True)
class Version:
    number: int
    digest: str
    size_bytes: int
    dtype: str
    ranks: tuple[int, ...]
    modules: tuple[str, ...]
    created: float  # seconds since 1970
    upload_id: str  # names the blob
    profile_digest: str = ""
    text_changes: tuple[str, ...] = ()
    base_fingerprint: str = ""

    def has_content(self, digest: str, base_fingerprint: str) -> bool:
        """The same file for other base weights is other content. Weights that are not known count as the same."""
        fingerprints = {self.base_fingerprint, base_fingerprint} - {""}
        return self.digest == digest and len(fingerprints) <= 1


@dataclass(frozen=True)
class Manifest:
    """A name's versions. A deleted name keeps its manifest, without versions, so that numbers are never reused."""

    first: int = 1  # the number of the first version since the name was last deleted
    versions: tuple[Version, ...] = ()
    current: int = 0
    # Blobs up to this upload id may have been removed, so none of them can be committed any more.
    fence: str = ""

    def find(self, number: int | None = None, digest: str | None = None) -> Version | None:
        """With neither argument, the current version. Of several with one digest, the current or else the newest."""
        if digest is None:
            index = (self.current if number is None else number) - self.first
            return self.versions[index] if 0 <= index < len(self.versions) else None
        return next((v for v in (self.find(), *reversed(self.versions)) if v and v.digest == digest), None)

    def refers_to(self, upload_id: str) -> bool:
        return any(version.upload_id == upload_id for version in self.versions)

    def commit(self, new: Version, max_versions: int) -> "Manifest":
        """Makes `new` current, under the next number, unless the current version has its content already."""
        if self.refers_to(new.upload_id):  # an earlier attempt did succeed
            return self
        if new.upload_id <= self.fence:
            raise Unavailable(
                "A delete or gc overtook the upload before it was committed. Upload again.", "COMMIT_OVERTAKEN"
            )
        # Versions with this content move to the new blob, which mends them if theirs was damaged.
        versions = tuple(replace(v, upload_id=new.upload_id) if v.digest == new.digest else v for v in self.versions)
        if self.is_current(new):
            return replace(self, versions=versions)
        self.check_room(max_versions)
        number = self.first + len(versions)
        return replace(self, versions=(*versions, replace(new, number=number)), current=number)

    def is_current(self, content: Version) -> bool:
        current = self.find()
        return current is not None and current.has_content(content.digest, content.base_fingerprint)

    def check_room(self, max_versions: int) -> None:
        if len(self.versions) >= max_versions:
            raise FailedPrecondition(
                f"The name has reached the limit of {max_versions} versions (the store's --max-versions). "
                "Delete it, or upload under another name.",
                "VERSION_LIMIT",
            )

    def deleted(self) -> "Manifest":
        fence = max([self.fence, *(version.upload_id for version in self.versions)])
        return Manifest(first=self.first + len(self.versions), fence=fence)

    @classmethod
    def from_fields(cls, versions: list[dict[str, Any]], **fields: Any) -> "Manifest":
        for version in versions:
            version.update(ranks=tuple(version["ranks"]), modules=tuple(version["modules"]))
            version.update(text_changes=tuple(version.get("text_changes", ())))
        return cls(versions=tuple(Version(**version) for version in versions), **fields)


@dataclass(frozen=True)
class Pin:
    tenant: str
    name: str
    first: int  # as in the manifest, so that a pin dies with a delete even if nobody removes it


@dataclass(frozen=True)
class ModelState:
    pins: tuple[Pin, ...] = ()  # oldest first
    deletion_token: str = ""

    @classmethod
    def from_fields(cls, pins: list[dict[str, Any]], **fields: Any) -> "ModelState":
        return cls(pins=tuple(Pin(**pin) for pin in pins), **fields)


@dataclass(frozen=True)
class PendingDeletion:
    tenant: str
    name: str
    first: int  # as in the manifest before the delete
    began: float  # seconds since 1970


@dataclass(frozen=True)
class Deletion:
    tenant: str
    name: str
    last_number: int  # of the versions that are gone

    def settles(self, pending: PendingDeletion) -> bool:
        return (pending.tenant, pending.name) == (self.tenant, self.name) and pending.first <= self.last_number


@dataclass(frozen=True)
class DeletionLog:
    """Apart from ModelState, because replicas of a release without it refuse a record with unknown fields."""

    count: int = 0  # of all deletions that have ever finished
    finished: tuple[Deletion, ...] = ()  # the newest of them, oldest first
    pending: tuple[PendingDeletion, ...] = ()

    def extended(self, deletions: Iterable[Deletion], keep: int) -> "DeletionLog":
        new = [deletion for deletion in dict.fromkeys(deletions) if deletion not in self.finished]
        return replace(self, count=self.count + len(new), finished=(*self.finished, *new)[-keep:])

    def after(self, seen: int) -> tuple[Deletion, ...] | None:
        """All but the first `seen` deletions. None if the log does not have them all."""
        dropped = self.count - len(self.finished)
        return self.finished[seen - dropped :] if dropped <= seen <= self.count else None

    @classmethod
    def from_fields(cls, count: int, finished: list[dict[str, Any]], pending: list[dict[str, Any]]) -> "DeletionLog":
        return cls(
            count=count,
            finished=tuple(Deletion(**fields) for fields in finished),
            pending=tuple(PendingDeletion(**fields) for fields in pending),
        )


Record = TypeVar("Record", Manifest, ModelState, DeletionLog)


def encode(record: Manifest | ModelState | DeletionLog) -> bytes:
    fields = asdict(record)
    format = 1
    for version in fields.get("versions", ()):
        for name in _FORMAT_2_FIELDS:
            if version[name]:
                format = 2
            else:
                del version[name]
    return json.dumps({"format": format, "crc32": _checksum(fields), **fields}, separators=(",", ":")).encode()


def decode(data: bytes, kind: type[Record], key: str) -> Record:
    newest = 2 if kind is Manifest else 1
    try:
        fields = json.loads(data)
        if (found := fields.pop("format")) > newest:
            raise FailedPrecondition(
                f"{key} is stored in format {found}, and this release reads up to {newest}. Upgrade loradock.",
                "NEWER_FORMAT",
            )
        if fields.pop("crc32") != _checksum(fields):
            raise ValueError("wrong checksum")
        return kind.from_fields(**fields)
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise DataLoss(f"The stored {key} is damaged. Restore it from a backup.", "DAMAGED_RECORD") from error


def _checksum(fields: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(fields, separators=(",", ":"), sort_keys=True).encode())
