"""Finds out who is calling, by turning an API key into a tenant and roles."""

import logging
from dataclasses import dataclass
from pathlib import Path

from loradock.errors import FailedPrecondition, LoradockError, PermissionDenied, Unauthenticated
from loradock.names import DEFAULT_TENANT, check_name
from loradock.serving.keys import ROLES, Key, check_secret, hash_secret, list_keys, new_secret

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Caller:
    tenant: str
    roles: frozenset[str]
    request_id: str
    local: bool = False  # another service of this process
    key_id: str = ""  # empty without a keys file

    def require(self, *roles: str) -> None:
        """Refuses a caller who has none of `roles`. With none given, any caller will do."""
        if roles and self.roles.isdisjoint(roles):
            raise PermissionDenied(f"This call needs a key with the role {' or '.join(roles)}.", "MISSING_ROLE")

    def acting_for(self, tenant: str) -> str:
        """Returns the tenant that a request's `tenant` field means. Only executors may name another than their own."""
        if tenant in ("", self.tenant):
            return self.tenant
        if "executor" not in self.roles:
            raise PermissionDenied("Only a key with the role executor may act for another tenant.", "MISSING_ROLE")
        return check_name(tenant, "tenant")


class Access:
    """Identifies callers by the keys in a file, or else by one API key, which is the default tenant's with all roles.

    With neither, everyone is that tenant. A change to the file counts from the next call. If the file breaks or
    vanishes, the keys last read stay in force.
    """

    def __init__(self, keys_file: Path | None = None, api_key: str | None = None) -> None:
        self._path = keys_file
        self._stamp = self._read_stamp()
        self._keys = self._read_keys()
        self._tenants: dict[tuple[str, ...], frozenset[str]] = {}  # by the roles asked for
        self.local_key = new_secret()
        if api_key is not None:
            self._require(hash_secret(check_secret(api_key)))

    @property
    def has_keys(self) -> bool:
        return self._path is not None or bool(self._keys)

    def tenants_with(self, roles: tuple[str, ...]) -> frozenset[str]:
        """Returns the tenants that had a key with any of `roles` at the last call. Any thread may ask."""
        known = self._tenants  # a reload replaces it, after the keys
        if roles not in known:
            known[roles] = frozenset(key.tenant for key in self._keys.values() if _roles_of(key).intersection(roles))
        return known[roles]

    def identify(self, authorization: str, request_id: str) -> Caller:
        """Returns the caller whose key is in `authorization`, which is the metadata value or empty."""
        scheme, _, secret = authorization.strip().partition(" ")
        # Hashes are compared, not keys, so the time that it takes tells nothing about any key.
        hashed = hash_secret(secret.strip()) if scheme.lower() == "bearer" else ""
        if hashed == hash_secret(self.local_key):
            return Caller(DEFAULT_TENANT, frozenset({"executor"}), request_id, local=True)
        if not self.has_keys:
            return Caller(DEFAULT_TENANT, frozenset(ROLES), request_id)
        if not hashed:
            raise Unauthenticated(
                "This server needs an API key. Pass --api-key, or the metadata `authorization: Bearer KEY`.", "NO_KEY"
            )
        self._reload()
        key = self._keys.get(hashed)
        if key is None:
            raise Unauthenticated("The API key is unknown or was revoked.", "BAD_KEY")
        return Caller(key.tenant, _roles_of(key), request_id, key_id=key.id)

    def _require(self, hashed: str) -> None:
        if self._path is None:
            self._keys = {hashed: Key("", hashed, DEFAULT_TENANT, ROLES)}
        elif hashed not in self._keys:
            raise FailedPrecondition(
                f"--api-key (LORADOCK_API_KEY) is none of the keys in {self._path}, and a server with a keys file "
                "takes only those. Unset it, or use one that `loradock keys add` has printed."
            )

    def _reload(self) -> None:
        stamp = self._read_stamp()
        if stamp == self._stamp:
            return
        self._stamp = stamp
        try:
            self._keys = self._read_keys()
        except LoradockError as error:
            log.error("keys not reloaded; the earlier ones stay in force", extra={"cause": error.message})
        else:
            self._tenants = {}
            log.info("keys reloaded", extra={"keys": len(self._keys)})

    def _read_keys(self) -> dict[str, Key]:
        return {key.sha256: key for key in list_keys(self._path)} if self._path else {}

    def _read_stamp(self) -> tuple[int, int, int] | None:
        try:
            stat = self._path.stat() if self._path else None
        except OSError:
            return None
        return (stat.st_ino, stat.st_size, stat.st_ctime_ns) if stat else None


def _roles_of(key: Key) -> frozenset[str]:
    implied = ("upload", "generate") if "admin" in key.roles else ()
    return frozenset(key.roles + implied)
