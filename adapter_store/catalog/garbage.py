"""Removes what interrupted uploads and deletes left behind."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial

from adapter_store.catalog import layout
from adapter_store.catalog.adapters import Catalog
from adapter_store.catalog.layout import Scope
from adapter_store.catalog.manifest import Manifest

_BATCH = 256  # names at a time, so that others' calls get their turn at the catalog's helper threads


@dataclass
class GarbageReport:
    removed_blobs: int = 0
    removed_bytes: int = 0
    recent_blobs: int = 0


def collect(catalog: Catalog, scopes: Iterable[Scope], commit_deadline: float, dry_run: bool) -> GarbageReport:
    garbage = GarbageReport()
    for scope in scopes:
        blobs: dict[str, dict[str, int]] = defaultdict(dict)
        for key, size in catalog.backend.blobs(scope.blobs):
            if parsed := layout.parse_blob(key):
                blobs[parsed[0]][parsed[1]] = size
        names = list(blobs.items())
        sweep = partial(_sweep_blobs, catalog, scope, commit_deadline, dry_run)
        for start in range(0, len(names), _BATCH):
            for removed, recent in catalog.each(sweep, names[start : start + _BATCH]):
                garbage.removed_blobs += len(removed)
                garbage.removed_bytes += sum(removed)
                garbage.recent_blobs += recent
        for prefix in () if dry_run else (scope.names, scope.digests()):
            after = ""
            while keys := catalog.backend.keys(prefix, after, _BATCH):
                catalog.each(partial(_sweep_marker, catalog, scope), keys)
                after = keys[-1]
    return garbage


def _sweep_blobs(
    catalog: Catalog, scope: Scope, commit_deadline: float, dry_run: bool, blobs: tuple[str, dict[str, int]]
) -> tuple[list[int], int]:
    """Removes a name's unused blobs. Returns their sizes, and how many others were too recent to remove."""
    name, sizes = blobs
    manifest = catalog.readable(scope, name)
    if manifest is None:
        return [], 0
    unused = [upload for upload in sizes if not manifest.refers_to(upload)]
    old = [upload for upload in unused if upload <= manifest.fence or layout.upload_age(upload) >= commit_deadline]
    recent = len(unused) - len(old)
    if old and not dry_run:
        # Safety does not rest on clocks. Either an upload has committed by this write, or the fence refuses it.
        def fence(manifest: Manifest) -> Manifest:
            return replace(manifest, fence=max(manifest.fence, *old))

        fenced = catalog.manifests.update(scope.manifest(name), fence)[1]
        old = [upload for upload in old if not fenced.refers_to(upload)]
        for upload in old:
            catalog.backend.delete_blob(scope.blob(name, upload))
    return [sizes[upload] for upload in old], recent


def _sweep_marker(catalog: Catalog, scope: Scope, key: str) -> None:
    marker = layout.parse_marker(key)
    if marker and (manifest := catalog.readable(scope, marker.name, cached=True)) and _is_spent(marker, manifest):
        catalog.backend.delete(key)


def _is_spent(marker: layout.Marker, manifest: Manifest) -> bool:
    """Returns whether the marker will never be needed.

    An upload may be about to commit under `first`, or above `last`.
    """
    if marker.number < manifest.first:
        return True
    return manifest.first < marker.number <= manifest.last and marker.digest not in manifest.digests
