"""Stores a version's packed file and the uploaded files that it keeps. They count towards the tenant's limit."""

import hashlib
import json
import logging
import struct
from collections.abc import Generator, Iterable, Iterator, Mapping
from pathlib import Path

from adapter_store.catalog import layout
from adapter_store.catalog.layout import Scope
from adapter_store.storage.backend import Backend, NoSuchBlob
from loradock.errors import LoradockError, ResourceExhausted
from loradock.formats.packed import PROFILE_TENSOR
from loradock.formats.profile import MAX_PROFILE_SIZE, profile_digest
from loradock.settings import MIB, format_bytes

log = logging.getLogger(__name__)
_LENGTH = struct.Struct("<Q")
_MAX_HEADER_SIZE = 100 * MIB  # safetensors' own limit


class Unreadable(Exception):
    """Says that a blob is not what was stored. The message completes a sentence about it, as in "is damaged"."""


class Blobs:
    """Writes blobs within the tenant's limit, and checks them as they are read. Every method blocks."""

    def __init__(self, backend: Backend, max_tenant_bytes: int | None) -> None:
        self._backend = backend
        self._max_tenant_bytes = max_tenant_bytes

    def put(self, scope: Scope, files: Mapping[str, Path]) -> None:
        """Stores the files of one version under these keys. If there is no room for all of them, it stores none."""
        sizes = [path.stat().st_size for path in files.values()]
        self._check_quota(scope, sizes, sum(sizes))
        try:
            for key, path in files.items():
                self._backend.put_blob(key, path)
            # Again, now that uploads through other replicas can see these blobs and we can see theirs.
            self._check_quota(scope, sizes, 0)
        except ResourceExhausted:
            self.abandon(files)
            raise

    def abandon(self, keys: Iterable[str]) -> None:
        """Removes blobs that no manifest will refer to. What it cannot remove is left for gc."""
        try:
            for key in keys:
                self._backend.delete_blob(key)
        except LoradockError as error:
            log.warning("blob left for gc", extra={"cause": error.message})

    def read(self, key: str, size: int, sha256: str) -> Generator[bytes, None, None]:
        """Yields the blob's chunks, and raises Unreadable in place of the last unless its size and hash are these."""
        digest = hashlib.sha256()
        received = 0
        last = b""
        try:
            for chunk in self._backend.read_blob(key):
                digest.update(chunk)
                received += len(chunk)
                if received < size:
                    yield chunk
                elif received == size:
                    last = chunk
                else:
                    break
        except NoSuchBlob:
            raise Unreadable("has vanished") from None
        if digest.hexdigest() != sha256:
            raise Unreadable("is damaged")
        if last:
            yield last

    def is_intact(self, key: str, size: int, sha256: str) -> bool:
        try:
            for _ in self.read(key, size, sha256):
                pass
        except Unreadable:
            return False
        return True

    def _check_quota(self, scope: Scope, sizes: list[int], adding: int) -> None:
        if self._max_tenant_bytes is None:
            return
        total = adding + sum(size for _, size in self._backend.blobs(layout.tenant_blobs(scope.tenant)))
        if total > self._max_tenant_bytes:
            smaller = "upload with --no-original, " if len(sizes) > 1 else ""
            raise ResourceExhausted(
                f"With this adapter's {format_bytes(sum(sizes))} the tenant would store {format_bytes(total)}, over "
                f"its limit of {format_bytes(self._max_tenant_bytes)}. Delete adapters, run gc, {smaller}or raise the "
                "store's --max-tenant-bytes.",
                "STORAGE_LIMIT",
            )


def leading_profile(chunks: Iterator[bytes], digest: str) -> bytes | None:
    """Returns the text profile from the start of a packed file, or None if it has none with this digest."""
    start = bytearray()

    def first(count: int) -> bytearray:
        while len(start) < count and (chunk := next(chunks, b"")):
            start.extend(chunk)
        return start[:count]

    try:
        (length,) = _LENGTH.unpack(first(_LENGTH.size))
        if length > _MAX_HEADER_SIZE:
            return None
        header_end = _LENGTH.size + length
        (size,) = json.loads(first(header_end)[_LENGTH.size :])[PROFILE_TENSOR]["shape"]
        profile = bytes(first(header_end + min(size, MAX_PROFILE_SIZE))[header_end:])
    except (struct.error, ValueError, LookupError, TypeError, RecursionError):
        return None
    return profile if profile_digest(profile) == digest else None
