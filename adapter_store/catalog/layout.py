"""Makes and parses the keys under which everything is stored.

They are part of the stored format: see docs/storage.md.
"""

import hashlib
import re
import secrets
import time
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

_SLASH = "="  # stands for a slash in a name, so that a name is never a folder
_NAME = rf"(?P<lower>[a-z0-9._{_SLASH}-]+)(?:!(?P<capitals>[0-9a-f]+))?"
_MARKER = re.compile(rf"(?:.*/names/|.*/digests/(?P<hash>[0-9a-f]+)!){_NAME}!(?P<rest>[0-9]+)")
_BLOB = re.compile(rf".*/{_NAME}\.(?P<rest>[0-9]{{19}}-[0-9a-f]{{16}})")
_USAGE = re.compile(rf".*/usage/{_NAME}!/[0-9T-]{{13}}\.json")


class Marker(NamedTuple):
    name: str
    number: int
    digest: str | None  # None for the one that makes the name listable


@dataclass(frozen=True)
class Scope:
    """Stands for one tenant's adapters for one base model. Nothing is shared between scopes, so nothing can leak."""

    tenant: str
    model_id: str

    @cached_property
    def _root(self) -> str:
        return f"tenants/{_fold(self.tenant)}!/models/{_model_folder(self.model_id)}"

    @property
    def names(self) -> str:
        return f"{self._root}/names/"

    @property
    def blobs(self) -> str:
        return f"{tenant_blobs(self.tenant)}{_model_folder(self.model_id)}/"

    def names_from(self, prefix: str) -> str:
        """Returns how the markers begin whose names start with `prefix`, in upper or lower case."""
        return self.names + _fold(prefix.lower())

    def digests(self, digest: str = "") -> str:
        return f"{self._root}/digests/" + (f"{digest.removeprefix('sha256:')}!" if digest else "")

    def manifest(self, name: str) -> str:
        return f"{self._root}/manifests/{_fold(name)}.json"

    def name_marker(self, name: str, first: int) -> str:
        return f"{self.names}{_fold(name)}!{first}"

    def digest_marker(self, digest: str, name: str, number: int) -> str:
        """Returns the key that makes a version findable by its digest.

        `number` is the version's own, but data that was stored with manifest formats 1 and 2 may have the number of the
        name's first version instead.
        """
        return f"{self.digests(digest)}{_fold(name)}!{number}"

    def blob(self, name: str, upload_id: str) -> str:
        return f"{self.blobs}{_fold(name)}.{upload_id}"


def tenant_blobs(tenant: str) -> str:
    return f"tenants/{_fold(tenant)}!/blobs/"


def model_state(model_id: str) -> str:
    return f"models/{_model_folder(model_id)}/state.json"


def change_log(model_id: str) -> str:
    """Returns the change log's key. Beside it may lie a deletions.json and a removals.json, which nothing reads."""
    return f"models/{_model_folder(model_id)}/changes.json"


def executors(model_id: str) -> str:
    return f"models/{_model_folder(model_id)}/executors/"


def executor(model_id: str, executor_id: str) -> str:
    return f"{executors(model_id)}{hashlib.sha256(executor_id.encode()).hexdigest()[:32]}.json"


def usage(model_id: str) -> str:
    return f"models/{_model_folder(model_id)}/usage/"


def tenant_usage(scope: Scope) -> str:
    return f"{usage(scope.model_id)}{_fold(scope.tenant)}!/"


def usage_hour(scope: Scope, seconds: float) -> str:
    """Returns the key of the hour's usage record. These keys sort by time."""
    return f"{tenant_usage(scope)}{time.strftime('%Y-%m-%dT%H', time.gmtime(seconds))}.json"


def parse_usage(key: str) -> str | None:
    """Returns the tenant of a usage record's key, or None for a key that we did not write."""
    match = _USAGE.fullmatch(key)
    return _unfold(match) if match else None


def parse_marker(key: str) -> Marker | None:
    """Returns what a marker's key says, or None for a key that we did not write."""
    match = _MARKER.fullmatch(key)
    if match is None:
        return None
    return Marker(_unfold(match), int(match["rest"]), f"sha256:{match['hash']}" if match["hash"] else None)


def parse_blob(key: str) -> tuple[str, str] | None:
    """Returns the name and the upload id in a blob's key, or None for a key that we did not write."""
    match = _BLOB.fullmatch(key)
    return (_unfold(match), match["rest"]) if match else None


def new_upload_id(after: str) -> str:
    """Returns an id that sorts by time, and above `after` even if this machine's clock is behind."""
    return f"{max(time.time_ns(), int(after[:19] or 0) + 1):019d}-{secrets.token_hex(8)}"


def upload_age(upload_id: str) -> float:
    return (time.time_ns() - int(upload_id[:19])) / 1e9


def _fold(name: str) -> str:
    """Spells a name in lower case with a bit mask of its capitals, for file systems that ignore case."""
    capitals = sum(1 << n for n, character in enumerate(name) if character.isupper())
    lower = name.lower().replace("/", _SLASH)
    return f"{lower}!{capitals:x}" if capitals else lower


def _unfold(match: re.Match[str]) -> str:
    capitals = int(match["capitals"] or "0", 16)
    lower = match["lower"].replace(_SLASH, "/")
    return "".join(letter.upper() if capitals >> n & 1 else letter for n, letter in enumerate(lower))


def _model_folder(model_id: str) -> str:
    readable = re.sub(r"[^a-z0-9]+", "-", model_id.lower())[-48:].strip("-")
    return f"{readable}-{hashlib.sha256(model_id.encode()).hexdigest()[:16]}"
