"""How a record is stored, and the records of a base model's state and its deletion log."""

import json
import zlib
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from typing import Any, ClassVar, Self, TypeVar

from loradock.errors import DataLoss, FailedPrecondition
from loradock.field_types import checked


@dataclass(frozen=True)
class StoredRecord:
    """A small object that is changed by conditional writes. One that was never written has the fields' defaults."""

    NEWEST_FORMAT: ClassVar[int] = 1

    def to_fields(self) -> tuple[int, dict[str, Any]]:
        """The format to store it in, and its fields there."""
        return self.NEWEST_FORMAT, asdict(self)

    @classmethod
    def from_fields(cls, fields: dict[str, Any]) -> Self:
        return cls(**fields)


@dataclass(frozen=True)
class Pin:
    tenant: str
    name: str
    first: int  # as in the manifest, so that a pin dies with a delete even if nobody removes it


@dataclass(frozen=True)
class ModelState(StoredRecord):
    pins: tuple[Pin, ...] = ()  # oldest first
    deletion_token: str = ""

    @classmethod
    def from_fields(cls, fields: dict[str, Any]) -> Self:
        pins = tuple(Pin(**pin) for pin in fields.pop("pins"))
        return cls(pins=pins, **fields)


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
class DeletionLog(StoredRecord):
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
    def from_fields(cls, fields: dict[str, Any]) -> Self:
        finished = tuple(Deletion(**one) for one in fields.pop("finished"))
        pending = tuple(PendingDeletion(**one) for one in fields.pop("pending"))
        return cls(finished=finished, pending=pending, **fields)


Record = TypeVar("Record", bound=StoredRecord)


def encode(record: StoredRecord) -> bytes:
    format, fields = record.to_fields()
    return json.dumps({"format": format, "crc32": _checksum(fields), **fields}, separators=(",", ":")).encode()


def decode(data: bytes, kind: type[Record], key: str) -> Record:
    newest = kind.NEWEST_FORMAT
    try:
        fields = json.loads(data)
        if (found := fields.pop("format")) > newest:
            raise FailedPrecondition(
                f"{key} is stored in format {found}, and this release reads up to {newest}. Upgrade loradock.",
                "NEWER_FORMAT",
            )
        if fields.pop("crc32") != _checksum(fields):
            raise ValueError("wrong checksum")
        return checked(kind.from_fields(fields))
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise DataLoss(f"The stored {key} is damaged. Restore it from a backup.", "DAMAGED_RECORD") from error


def _checksum(fields: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(fields, separators=(",", ":"), sort_keys=True).encode())
