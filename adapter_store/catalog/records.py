"""Encodes and decodes stored records, and defines the record of a base model's pins."""

import json
import zlib
from dataclasses import asdict, dataclass
from typing import Any, ClassVar, Self, TypeVar

from loradock.errors import DataLoss, FailedPrecondition
from loradock.field_types import checked


@dataclass(frozen=True)
class StoredRecord:
    """Is the base of small objects that conditional writes change. One that was never written has its defaults."""

    NEWEST_FORMAT: ClassVar[int] = 1

    def to_fields(self) -> dict[str, Any]:
        """Returns its fields in the newest format, which is the only one that is written."""
        return asdict(self)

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

    @classmethod
    def from_fields(cls, fields: dict[str, Any]) -> Self:
        fields.pop("deletion_token", None)  # stored records may have it, and nothing reads it
        pins = tuple(Pin(**pin) for pin in fields.pop("pins"))
        return cls(pins=pins, **fields)


Record = TypeVar("Record", bound=StoredRecord)


def encode(record: StoredRecord) -> bytes:
    fields = record.to_fields()
    stored = {"format": record.NEWEST_FORMAT, "crc32": _checksum(fields), **fields}
    return json.dumps(stored, separators=(",", ":")).encode()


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
