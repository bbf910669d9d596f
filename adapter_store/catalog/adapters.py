"""Names and their versions. A conditional write of the name's manifest is what commits any change.

Markers only make names findable, by listing or by digest. They are written before the manifest and removed after it,
so there may be too many but never too few, and each is checked against the manifest.
"""

import base64
import hashlib
import logging
import time
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from adapter_store.catalog import layout
from adapter_store.catalog.layout import Scope
from adapter_store.catalog.profiles import leading_profile
from adapter_store.catalog.records import Manifest, Version
from adapter_store.catalog.table import Table
from adapter_store.storage.backend import Backend, NoSuchBlob
from adapter_store.validation import Verdict
from loradock.errors import (
    DataLoss,
    FailedPrecondition,
    InvalidArgument,
    LoradockError,
    NotFound,
    ResourceExhausted,
    Unavailable,
)
from loradock.names import Reference, quote
from loradock.settings import format_bytes

log = logging.getLogger(__name__)

Item = TypeVar("Item")
Result = TypeVar("Result")


@dataclass(frozen=True)
class Found:
    """A version, and whose it is."""

    scope: Scope
    name: str
    version: Version

    @property
    def blob(self) -> str:
        return self.scope.blob(self.name, self.version.upload_id)


class Catalog:
    """Every method blocks. Any number of catalogs may share a back end."""

    def __init__(self, backend: Backend, max_versions: int, max_tenant_bytes: int | None) -> None:
        self.backend = backend
        self.manifests = Table(backend, Manifest)
        self._max_versions = max_versions
        self._max_tenant_bytes = max_tenant_bytes
        self._readers = ThreadPoolExecutor(16, "store-fan-out")

    def each(self, call: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
        """Many small requests side by side, since each may be a round trip to S3."""
        return list(self._readers.map(call, items))

    def close(self) -> None:
        self._readers.shutdown(wait=False, cancel_futures=True)
        self.backend.close()

    def resolve(self, scope: Scope, reference: Reference) -> Found:
        if reference.name:
            names = [reference.name]
        else:
            markers = self.backend.keys(scope.digests(reference.digest or ""))
            names = [marker[0] for marker in map(layout.parse_marker, markers) if marker]
        # The cache is never trusted to say no: the caller may have just heard of the version from another replica.
        for read in (self.manifests.cached, self.manifests.fresh):
            for name in names:
                if version := read(scope.manifest(name)).find(reference.version, reference.digest):
                    return Found(scope, name, version)
        raise _not_found(scope, reference)

    def get(self, scope: Scope, name: str) -> Manifest:
        manifest = self.manifests.fresh(scope.manifest(name))
        if not manifest.versions:
            raise _not_found(scope, Reference(name))
        return manifest

    def readable(self, scope: Scope, name: str, *, cached: bool = False) -> Manifest | None:
        """For work on many names, which one damaged manifest must not stop."""
        try:
            return (self.manifests.cached if cached else self.manifests.fresh)(scope.manifest(name))
        except (DataLoss, FailedPrecondition) as error:
            log.error("manifest skipped", extra={"cause": error.message})
            return None

    def page(self, scope: Scope, size: int, token: str) -> tuple[list[tuple[Found, int]], str]:
        """Each name's current version and the number of its first, and the next page's token."""
        try:
            after = scope.names + base64.b64decode(token, b"-_", validate=True).decode("ascii") if token else ""
            if token and not layout.parse_marker(after):
                raise ValueError
        except ValueError:
            raise InvalidArgument("The page token is not from an earlier page. Start without.", "BAD_TOKEN") from None

        def current(key: str) -> tuple[Found, int] | None:
            marker = layout.parse_marker(key)
            manifest = self.readable(scope, marker[0]) if marker else None
            if marker and manifest and manifest.first == marker[1] and (version := manifest.find()):
                return Found(scope, marker[0], version), manifest.first
            return None

        keys = self.backend.keys(scope.names, after, size + 1)
        last = keys[size - 1].removeprefix(scope.names) if len(keys) > size else ""
        return list(filter(None, self.each(current, keys[:size]))), base64.urlsafe_b64encode(last.encode()).decode()

    def add(self, scope: Scope, name: str, packed: Path, verdict: Verdict) -> tuple[Found, bool]:
        """Makes the packed file the name's current version. Also returns whether it had this content already."""
        key = scope.manifest(name)
        manifest = self.manifests.fresh(key)
        current = manifest.find()
        if current and current.has_content(verdict.digest, verdict.base_fingerprint):
            if self._is_intact(Found(scope, name, current)):
                return Found(scope, name, current), True
        else:
            manifest.check_room(self._max_versions)
        version = Version(
            number=0,
            digest=verdict.digest,
            size_bytes=verdict.size_bytes,
            dtype=verdict.dtype,
            ranks=verdict.ranks,
            modules=verdict.modules,
            created=time.time(),
            upload_id=layout.new_upload_id(manifest.fence),
            profile_digest=verdict.profile_digest,
            text_changes=verdict.text_changes,
            base_fingerprint=verdict.base_fingerprint,
        )
        self._put_blob(Found(scope, name, version), packed)

        def commit(manifest: Manifest) -> Manifest:
            committed = manifest.commit(version, self._max_versions)
            if not manifest.versions:
                self.backend.mark(scope.name_marker(name, manifest.first))
            if not manifest.find(digest=version.digest):
                self.backend.mark(scope.digest_marker(version.digest, name, manifest.first))
            return committed

        old, new = self.manifests.update(key, commit)
        stored = new.find(digest=version.digest)
        assert stored
        return Found(scope, name, stored), stored.created != version.created and old.is_current(version)

    def rollback(self, scope: Scope, name: str, number: int | None) -> Found:
        # Chosen once, so that a repeated write does not step back twice.
        manifest = self.get(scope, name)
        if number is None and manifest.current == manifest.first:
            raise FailedPrecondition(f"{quote(name)} is at its oldest version, {manifest.current}.", "OLDEST_VERSION")
        target = number or manifest.current - 1

        def move(manifest: Manifest) -> Manifest:
            if not manifest.find(target):
                raise _not_found(scope, Reference(name, target))
            return replace(manifest, current=target)

        moved = self.manifests.update(scope.manifest(name), move)[1]
        return Found(scope, name, moved.versions[target - moved.first])

    def delete(self, scope: Scope, name: str, before: Callable[[int], None] = lambda first: None) -> Manifest:
        """Returns what was deleted, for `remove_leftovers`. `before` gets the first number that is about to go."""
        first = self.get(scope, name).first
        before(first)
        old, _ = self.manifests.update(scope.manifest(name), lambda m: m.deleted() if m.first == first else m)
        return old if old.first == first else Manifest(first)  # someone else was quicker

    def remove_leftovers(self, scope: Scope, name: str, deleted: Manifest) -> None:
        """Frees what a deleted name took. Whatever this fails to remove, gc will."""
        digests = {version.digest for version in deleted.versions}
        markers = [scope.digest_marker(digest, name, deleted.first) for digest in digests]
        self.each(self.backend.delete, [scope.name_marker(name, deleted.first), *markers])
        self.each(self.backend.delete_blob, {scope.blob(name, version.upload_id) for version in deleted.versions})

    def read_blob(self, found: Found) -> Generator[bytes, None, None]:
        """The blob's chunks. Trust them only if the iterator ends without an error."""
        digest = hashlib.sha256()
        size = 0
        cause = "is damaged"
        try:
            for chunk in self.backend.read_blob(found.blob):
                digest.update(chunk)
                size += len(chunk)
                if size > found.version.size_bytes:
                    break
                yield chunk
        except NoSuchBlob:
            cause = "has vanished"
        if f"sha256:{digest.hexdigest()}" != found.version.digest:
            raise self._unreadable(found, cause)

    def read_profile(self, found: Found) -> bytes:
        """Of a version that has one. Only the start of the blob is read."""
        with closing(self.read_blob(found)) as chunks:
            profile = leading_profile(chunks, found.version.profile_digest)
        if profile is None:
            raise self._unreadable(found, "is damaged")
        return profile

    def _unreadable(self, found: Found, cause: str) -> LoradockError:
        latest = self.manifests.fresh(found.scope.manifest(found.name)).find(found.version.number)
        if latest is None:  # deleted meanwhile
            return _not_found(found.scope, Reference(found.name))
        if latest != found.version:
            return Unavailable("The adapter's file has just been replaced. Try again.", "BLOB_MOVED")
        return DataLoss(
            f"The stored file of {found.name}@{found.version.number} {cause}. Upload the adapter again to mend it.",
            "DAMAGED_BLOB",
        )

    def _is_intact(self, found: Found) -> bool:
        try:
            for _ in self.read_blob(found):
                pass
        except (DataLoss, NotFound):
            return False
        return True

    def _put_blob(self, found: Found, packed: Path) -> None:
        self._check_quota(found, found.version.size_bytes)
        try:
            self.backend.put_blob(found.blob, packed)
            # Again, now that uploads through other replicas can see this blob and we can see theirs.
            self._check_quota(found, 0)
        except ResourceExhausted:
            try:
                self.backend.delete_blob(found.blob)
            except LoradockError as error:
                log.warning("blob left for gc", extra={"cause": error.message})
            raise

    def _check_quota(self, found: Found, adding: int) -> None:
        if self._max_tenant_bytes is None:
            return
        total = adding + sum(size for _, size in self.backend.blobs(layout.tenant_blobs(found.scope.tenant)))
        if total > self._max_tenant_bytes:
            raise ResourceExhausted(
                f"With this adapter's {format_bytes(found.version.size_bytes)} the tenant would store "
                f"{format_bytes(total)}, over its limit of {format_bytes(self._max_tenant_bytes)}. Delete adapters, "
                "run gc, or raise the store's --max-tenant-bytes.",
                "STORAGE_LIMIT",
            )


def _not_found(scope: Scope, reference: Reference) -> NotFound:
    text = "@".join(str(part) for part in (reference.name, reference.version, reference.digest) if part)
    return NotFound(
        f"There is no adapter {quote(text, 210)} for the model {quote(scope.model_id)}. `loradock list` shows the "
        "names, and `loradock show` their versions.",
        "NO_SUCH_ADAPTER",
    )
