"""Reads and writes the keys file: JSON with a format version and, for each API key, its hash, tenant and roles.

A key is 256 random bits, so a plain SHA-256 protects it as well as a slow password hash would.
"""

import fcntl
import hashlib
import json
import os
import re
import secrets
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from loradock.errors import FailedPrecondition, InvalidArgument, NotFound
from loradock.names import check_name, quote

FORMAT_VERSION = 1
ROLES = ("generate", "upload", "admin", "executor")
MAX_SECRET_LENGTH = 1000  # with its scheme, it fits what a client sends as one header


@dataclass(frozen=True)
class Key:
    id: str  # names the key in listings and to `revoke_key`; not secret
    sha256: str
    tenant: str
    roles: tuple[str, ...]
    note: str = ""
    created: str = ""


def new_secret() -> str:
    return "ld_" + secrets.token_hex(32)


def hash_secret(secret: str) -> str:
    return hashlib.sha256(secret.encode()).hexdigest()


def check_secret(secret: str) -> str:
    """Returns a key that an operator chose, without the white space around it. The error never quotes it."""
    secret = secret.strip()
    if not (0 < len(secret) <= MAX_SECRET_LENGTH and secret.isascii() and secret.isprintable()):
        raise FailedPrecondition(
            f"--api-key (LORADOCK_API_KEY) must be 1 to {MAX_SECRET_LENGTH:,} printable ASCII characters. "
            "`openssl rand -hex 32` makes one."
        )
    return secret


def list_keys(path: Path) -> list[Key]:
    try:
        content = json.loads(path.read_bytes())
        if content["version"] != FORMAT_VERSION:
            raise FailedPrecondition(
                f"The keys file {path} has format {content['version']!r}, and this release reads format "
                f"{FORMAT_VERSION}. Upgrade loradock."
            )
        return [_parse_key(entry) for entry in content["keys"]]
    except FileNotFoundError:
        raise FailedPrecondition(f"The keys file {path} does not exist. `loradock keys add` creates it.") from None
    except OSError as error:
        raise FailedPrecondition(f"Cannot read the keys file {path}: {error.strerror}.") from error
    except InvalidArgument as error:
        raise FailedPrecondition(f"The keys file {path} has a bad entry: {error.message}") from error
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise FailedPrecondition(
            f"{path} is not a keys file as `loradock keys` writes them ({type(error).__name__}: {error})."
        ) from error


def add_key(path: Path, tenant: str, roles: Iterable[str], note: str = "") -> tuple[Key, str]:
    """Returns the new entry and the key itself, which is kept nowhere. Creates the file if there is none."""
    secret = new_secret()
    created = datetime.now(UTC).isoformat(timespec="seconds")
    key = Key(secrets.token_hex(6), hash_secret(secret), check_name(tenant, "tenant"), _roles(roles), note, created)
    with _editing(path, create=True) as keys:
        keys.append(key)
    return key, secret


def revoke_key(path: Path, key_id: str) -> Key:
    with _editing(path, create=False) as keys:
        key = next((key for key in keys if key.id == key_id), None)
        if key is None:
            raise NotFound(f"{path} has no key with that id. `loradock keys list` shows the ids.")
        keys.remove(key)
    return key


def _roles(roles: Iterable[str]) -> tuple[str, ...]:
    given = set(roles)
    if unknown := sorted(given.difference(ROLES)):
        raise InvalidArgument(f"{quote(str(unknown[0]))} is not a role. The roles are {', '.join(ROLES)}.")
    if not given:
        raise InvalidArgument(f"A key needs at least one of the roles {', '.join(ROLES)}.")
    return tuple(role for role in ROLES if role in given)


def _parse_key(entry: dict[str, Any]) -> Key:
    key = Key(**{**entry, "tenant": check_name(entry["tenant"], "tenant"), "roles": _roles(entry["roles"])})
    if not re.fullmatch("[0-9a-f]{64}", key.sha256):
        raise ValueError("sha256 must be 64 hexadecimal digits")
    if not (isinstance(key.id, str) and key.id.isprintable()):  # it goes into the history of each release
        raise ValueError("id must be printable text")
    return key


@contextmanager
def _editing(path: Path, create: bool) -> Iterator[list[Key]]:
    """Replaces the file in one step, under a lock, so that servers never see half and two edits lose nothing."""
    path = path.resolve()
    try:
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            fcntl.flock(folder, fcntl.LOCK_EX)
            keys = list_keys(path) if path.exists() or not create else []
            yield keys
            content = {"version": FORMAT_VERSION, "keys": [asdict(key) for key in keys]}
            _replace(path, json.dumps(content, indent=2) + "\n")
            os.fsync(folder)
        finally:
            os.close(folder)
    except OSError as error:
        raise FailedPrecondition(f"Cannot write the keys file {path}: {error.strerror}.") from error


def _replace(path: Path, text: str) -> None:
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".keys-") as folder:
        draft = Path(folder, path.name)
        with draft.open("w") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        draft.chmod(path.stat().st_mode if path.exists() else 0o600)
        draft.replace(path)
