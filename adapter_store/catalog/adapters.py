"""Stores names and their versions. Every change is committed by a conditional write of the name's manifest.

Markers only make names findable, by listing or by digest. They are written before the manifest and removed after it,
so there may be too many but never too few, and each is checked against the manifest.
"""

import base64
import logging
import time
from collections.abc import Callable, Generator, Mapping
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from adapter_store.catalog import layout, transitions
from adapter_store.catalog.blobs import Blobs, Unreadable, leading_profile
from adapter_store.catalog.changes import Changes
from adapter_store.catalog.fan_out import WIDTH, FanOut
from adapter_store.catalog.layout import Marker, Scope
from adapter_store.catalog.manifest import Manifest, NamedVersion, StoredFile, StoredOriginal, Version
from adapter_store.catalog.table import Table
from adapter_store.catalog.transitions import ReleaseOptions
from adapter_store.storage.backend import Backend
from adapter_store.validation import Verdict
from loradock.errors import (
    DataLoss,
    FailedPrecondition,
    InvalidArgument,
    LoradockError,
    NotFound,
    Unavailable,
)
from loradock.names import Reference, quote

log = logging.getLogger(__name__)


class LocalFile(NamedTuple):
    path: Path
    size: int
    sha256: str


class LocalOriginal(NamedTuple):
    """Holds the uploaded files that a version is to keep, by name."""

    source: str
    files: Mapping[str, LocalFile]


class Added(NamedTuple):
    found: NamedVersion
    unchanged: bool  # the name had this content already, and its current version is the same
    removed: tuple[int, ...] = ()  # by `keep`
    is_current: bool = False
    is_deleted: bool = False  # the upload repeats one whose version has been deleted, so nothing was stored


class Catalog:
    """Adds, finds and deletes versions. Every method blocks, and any number of catalogs may share a back end."""

    def __init__(
        self,
        backend: Backend,
        max_versions: int,
        max_tenant_bytes: int | None,
        on_blob_removed: Callable[[str], None] = lambda key: None,
        fan_out: int = WIDTH,
    ) -> None:
        self.backend = backend
        self.changes = Changes(backend)
        self._on_blob_removed = on_blob_removed
        self.manifests = Table(backend, Manifest)
        self._max_versions = max_versions
        self._blobs = Blobs(backend, max_tenant_bytes)
        self._fan_out = FanOut(fan_out)
        self.each = self._fan_out.each

    def close(self) -> None:
        self._fan_out.close()
        self.backend.close()

    def resolve(self, scope: Scope, reference: Reference) -> NamedVersion:
        return self.look_up(scope, reference)[0]

    def look_up(self, scope: Scope, reference: Reference, *, fresh: bool = False) -> tuple[NamedVersion, Manifest]:
        """Returns the version that the reference means, and the manifest in which it was found."""
        if reference.name:
            names = [reference.name]
        else:
            markers = map(layout.parse_marker, self.backend.keys(scope.digests(reference.digest or "")))
            names = list(dict.fromkeys(marker.name for marker in markers if marker))
        # The cache is never trusted to say no: the caller may have just heard of the version from another replica.
        reads = [self.manifests.fresh] if fresh else [self.manifests.cached, self.manifests.fresh]
        manifest = Manifest()
        for read in reads:
            for name in names:
                manifest = read(scope.manifest(name))
                if version := manifest.look_up(reference):
                    return NamedVersion(scope, name, version), manifest
        if reference.is_bare and manifest.versions:
            raise NotFound(
                f"{quote(str(reference), 210)} has only staged versions. Ask for one by its number, or make it current "
                f"with `loradock promote {reference}@{manifest.versions[-1].number}`.",
                "NOT_PROMOTED",
            )
        raise not_found(scope, reference)

    def get(self, scope: Scope, name: str) -> Manifest:
        manifest = self.manifests.fresh(scope.manifest(name))
        if not manifest.versions:
            raise not_found(scope, Reference(name))
        return manifest

    def readable(self, scope: Scope, name: str, *, cached: bool = False) -> Manifest | None:
        """Returns the name's manifest, or None if it cannot be read, so that it does not stop work on other names."""
        try:
            return (self.manifests.cached if cached else self.manifests.fresh)(scope.manifest(name))
        except (DataLoss, FailedPrecondition) as error:
            log.error("manifest skipped", extra={"cause": error.message})
            return None

    def page(self, scope: Scope, size: int, token: str, prefix: str = "") -> tuple[list[Marker], str]:
        """Returns a page of names' markers, and the next page's token. Only its manifest says if a name is stored."""
        try:
            after = scope.names + base64.b64decode(token, b"-_", validate=True).decode("ascii") if token else ""
            if token and not layout.parse_marker(after):
                raise ValueError
        except ValueError:
            raise InvalidArgument("The page token is not from an earlier page. Start without.", "BAD_TOKEN") from None

        keys = self.backend.keys(scope.names_from(prefix), after, size + 1)
        last = keys[size - 1].removeprefix(scope.names) if len(keys) > size else ""
        markers = [one for one in map(layout.parse_marker, keys[:size]) if one and one.name.startswith(prefix)]
        return markers, base64.urlsafe_b64encode(last.encode()).decode()

    def add(
        self,
        scope: Scope,
        name: str,
        packed: Path,
        verdict: Verdict,
        options: ReleaseOptions | None = None,
        original: LocalOriginal | None = None,
    ) -> Added:
        """Stores the packed file as a version of the name. Unless the options say otherwise, it becomes current."""
        options = options or ReleaseOptions()
        manifest = self.manifests.fresh(scope.manifest(name))
        new = NamedVersion(scope, name, _new_version(verdict, original, manifest.fence))
        transitions.commit(manifest, new.version, options, self._max_versions)  # what it refuses need not be stored
        if transitions.deleted_copy(manifest, new.version, options):
            return _added(new, options, manifest, manifest)
        copy = transitions.existing_copy(manifest, new.version, options)
        if copy and self._needs_no_blob(NamedVersion(scope, name, copy), new.version):
            without_blobs = replace(new.version, original=None)
            old, changed = self.change(scope, name, lambda m: transitions.reuse(m, without_blobs, options))
            if changed.find(copy.number) and transitions.existing_copy(changed, new.version, options):
                return _added(new, options, old, changed)
        paths = [packed, *(file.path for file in original.files.values())] if original else [packed]
        self._blobs.put(scope, dict(zip(new.blobs, paths, strict=True)))
        old, changed = self.change(scope, name, lambda m: self._commit(new, m, options))
        self._blobs.abandon(scope.blob(name, one) for one in new.version.upload_ids if not changed.refers_to(one))
        return _added(new, options, old, changed)

    def change(self, scope: Scope, name: str, change: Callable[[Manifest], Manifest]) -> tuple[Manifest, Manifest]:
        """Commits a change, and then frees what it let go of. Returns the manifest before and after."""
        old, new = self._update(scope, name, change)
        try:
            self.remove_leftovers(scope, name, old, new)
        except LoradockError as error:  # gc makes up for it
            log.warning("cleaning up after a change failed", extra={"cause": error.message})
        return old, new

    def delete(self, scope: Scope, name: str) -> Manifest:
        """Deletes the name with all its versions. Returns what was deleted, for `remove_leftovers`."""
        first = self.get(scope, name).first
        old, _ = self._update(scope, name, lambda m: m.deleted() if m.first == first else m)
        return old if old.first == first else Manifest(first)  # someone else was quicker

    def remove_leftovers(self, scope: Scope, name: str, old: Manifest, new: Manifest | None = None) -> None:
        """Frees what `old` needed and `new` does not; without `new`, all. Whatever this fails to remove, gc will."""
        new = new or old.deleted()
        markers = set() if new.versions or not old.versions else {scope.name_marker(name, old.first)}
        for version in old.versions:
            if new.find(version.number):
                continue
            if copy := new.find(digest=version.digest):  # it may have no marker of its own: see `digest_marker`
                self.backend.mark(scope.digest_marker(copy.digest, name, copy.number))
            else:
                markers.add(scope.digest_marker(version.digest, name, old.first))
            if version.number != old.first:
                markers.add(scope.digest_marker(version.digest, name, version.number))
        blobs = [scope.blob(name, upload_id) for upload_id in old.upload_ids - new.upload_ids]
        for blob in blobs:
            self._on_blob_removed(blob)
        self.each(self.backend.delete, markers)
        self.each(self.backend.delete_blob, blobs)

    def read_blob(self, found: NamedVersion) -> Generator[bytes, None, None]:
        """Yields the packed file's chunks. Trust them only if the iterator ends without an error."""
        version = found.version
        try:
            yield from self._blobs.read(found.blob, version.size_bytes, version.digest.removeprefix("sha256:"))
        except Unreadable as cause:
            raise self._unreadable(found, "stored file", str(cause)) from None

    def read_original(self, found: NamedVersion, file: StoredFile) -> Generator[bytes, None, None]:
        """Yields the chunks of one of the uploaded files that the version keeps, as `read_blob` does."""
        try:
            yield from self._blobs.read(found.scope.blob(found.name, file.upload_id), file.size_bytes, file.sha256)
        except Unreadable as cause:
            raise self._unreadable(found, f"original {file.name}", str(cause)) from None

    def read_profile(self, found: NamedVersion) -> bytes:
        """Returns the text profile of a version that has one. Only the start of the blob is read."""
        with closing(self.read_blob(found)) as chunks:
            profile = leading_profile(chunks, found.version.profile_digest)
        if profile is None:
            raise self._unreadable(found, "stored file", "is damaged")
        return profile

    def _update(self, scope: Scope, name: str, change: Callable[[Manifest], Manifest]) -> tuple[Manifest, Manifest]:
        """Writes the changed manifest. If a reference is to mean something else, executors are told first."""

        def announced(old: Manifest) -> Manifest:
            new = transitions.fenced(old, change(old))
            if new.resolves_like(old):
                return new
            if old.versions:  # a name without versions has given no answer that this change could outdate
                self.changes.announce(scope, name, old.revision + 1)
            return replace(new, revision=old.revision + 1)

        return self.manifests.update(scope.manifest(name), announced)

    def _commit(self, new: NamedVersion, manifest: Manifest, options: ReleaseOptions) -> Manifest:
        """Writes the markers that the changed manifest needs."""
        try:
            committed = transitions.commit(manifest, new.version, options, self._max_versions)
        except LoradockError:
            self._blobs.abandon(new.blobs)
            raise
        if not manifest.versions:
            self.backend.mark(new.scope.name_marker(new.name, manifest.first))
        if committed.last != manifest.last:
            self.backend.mark(new.scope.digest_marker(new.version.digest, new.name, committed.last))
        return committed

    def _unreadable(self, found: NamedVersion, file: str, cause: str) -> LoradockError:
        latest = self.manifests.fresh(found.scope.manifest(found.name)).find(found.version.number)
        if latest is None:  # deleted meanwhile
            return not_found(found.scope, Reference(found.name, found.version.number))
        if latest.upload_ids != found.version.upload_ids:
            return Unavailable("The adapter's file has just been replaced. Try again.", "BLOB_MOVED")
        return DataLoss(
            f"The {file} of {found.name}@{found.version.number} {cause}. Upload the adapter again to mend it.",
            "DAMAGED_BLOB",
        )

    def _needs_no_blob(self, copy: NamedVersion, new: Version) -> bool:
        """Returns whether the stored version has, undamaged, all that it could take from an upload of its content."""
        version = copy.version
        blobs = [(version.upload_id, version.size_bytes, version.digest.removeprefix("sha256:"))]
        if transitions.takes_original(version, new):
            if version.original is None:
                return False
            blobs += [(file.upload_id, file.size_bytes, file.sha256) for file in version.original.files]
        return all(self._blobs.is_intact(copy.scope.blob(copy.name, one), size, sha256) for one, size, sha256 in blobs)


def _new_version(verdict: Verdict, original: LocalOriginal | None, fence: str) -> Version:
    """Describes an upload as a version, whose blobs get ids above the fence. Its commit gives it a number."""
    files = tuple(
        StoredFile(name, file.size, file.sha256, layout.new_upload_id(fence))
        for name, file in (original.files.items() if original else ())
    )
    return Version(
        number=0,
        digest=verdict.digest,
        size_bytes=verdict.size_bytes,
        dtype=verdict.dtype,
        ranks=verdict.ranks,
        modules=verdict.modules,
        created=time.time(),
        upload_id=layout.new_upload_id(fence),
        profile_digest=verdict.profile_digest,
        text_changes=verdict.text_changes,
        base_fingerprint=verdict.base_fingerprint,
        original=StoredOriginal(original.source, files) if original else None,
        ignored=verdict.ignored,
        task=verdict.task,
    )


def _added(new: NamedVersion, options: ReleaseOptions, old: Manifest, changed: Manifest) -> Added:
    """Says what became of an upload, from the manifest before and after its commit."""
    if number := transitions.deleted_copy(changed, new.version, options):
        gone = replace(new.version, number=number, original=None)
        return Added(replace(new, version=gone), unchanged=True, is_deleted=True)
    own = next((version for version in changed.versions if version.created == new.version.created), None)
    stored = own or transitions.existing_copy(changed, new.version, options) or changed.find(digest=new.version.digest)
    assert stored
    unchanged = not own and old.current == changed.current
    return Added(replace(new, version=stored), unchanged, old.numbers_not_in(changed), stored.number == changed.current)


def not_found(scope: Scope, reference: Reference) -> NotFound:
    return NotFound(
        f"There is no adapter {quote(str(reference), 210)} for the model {quote(scope.model_id)}. "
        "`loradock list` shows the names, and `loradock show` their versions.",
        "NO_SUCH_ADAPTER",
    )
