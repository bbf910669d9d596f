"""Defines the ways in which a manifest changes, as functions that use no I/O and no clock.

A write whose reply was lost is tried again on its own result, so each of these may be applied twice.
"""

import hashlib
import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

from adapter_store.catalog.manifest import MAX_HISTORY, MAX_RECEIPTS, CanaryRelease, Event, Manifest, Receipt, Version
from loradock.errors import FailedPrecondition, NotFound, Unavailable
from loradock.formats.task_head import TASK_NOUNS
from loradock.labels import MAX_LABELS
from loradock.names import quote

MAX_ALIASES = 32


@dataclass(frozen=True)
class ReleaseOptions:
    """Says what becomes of an upload's version."""

    promote: bool = True
    expected: int | None = None  # the version that must be current; 0 for none
    keep: int | None = None
    alias: str = ""
    labels: Mapping[str, str] = field(default_factory=dict)
    key_id: str = ""  # the uploader's
    once: bool = False  # a repeat of this upload changes nothing, whatever has happened in between

    @property
    def takes_requests(self) -> bool:
        return self.promote or bool(self.alias)


def commit(manifest: Manifest, new: Version, options: ReleaseOptions, max_versions: int) -> Manifest:
    """Adds `new` under the next number, unless there is an `existing_copy` or a `deleted_copy`."""
    if any(map(manifest.refers_to, new.upload_ids)):  # an earlier attempt did succeed
        return manifest
    if min(new.upload_ids) <= manifest.fence:
        raise Unavailable(
            "A delete or gc overtook the upload before it was committed. Upload again.", "COMMIT_OVERTAKEN"
        )
    if deleted_copy(manifest, new, options):
        return manifest
    # Versions with this content move to the new blob, which mends them if theirs was damaged.
    moved = tuple(replace(v, upload_id=new.upload_id) if v.digest == new.digest else v for v in manifest.versions)
    manifest = replace(manifest, versions=moved)
    if existing_copy(manifest, new, options):
        return reuse(manifest, new, options)
    _check_expected(manifest, options.expected)
    manifest = _completed(manifest, new, None)
    number = manifest.last + 1
    manifest = replace(manifest, versions=(*manifest.versions, replace(new, number=number)), last=number)
    if options.promote:
        manifest = promote(manifest, Event("upload", number, new.created, options.key_id))
    manifest = _apply_options(manifest, number, new, options)
    if len(manifest.versions) > max_versions:
        raise FailedPrecondition(
            f"The name has reached the limit of {max_versions} versions (the store's --max-versions). "
            "Upload with --keep, delete versions, or upload under another name.",
            "VERSION_LIMIT",
        )
    return manifest


def existing_copy(manifest: Manifest, new: Version, options: ReleaseOptions) -> Version | None:
    """Returns the version that makes `new` needless by having its content. For a plain upload it must be current."""
    others = () if options.promote and not options.once else reversed(manifest.versions)
    return next((v for v in (manifest.find(), *others) if v and v.has_content(new.digest, new.base_fingerprint)), None)


def deleted_copy(manifest: Manifest, new: Version, options: ReleaseOptions) -> int:
    """Returns the number of the deleted version that an earlier upload with `once` made of this content, or 0."""
    receipt = _receipt(manifest, new, options)
    return receipt.number if receipt and not existing_copy(manifest, new, options) else 0


def takes_original(copy: Version, new: Version) -> bool:
    """Returns whether a stored version takes the files of an upload of its content.

    It does if it keeps none, or the very same.
    """
    return new.original is not None and (copy.original is None or copy.original.hashes == new.original.hashes)


def reuse(manifest: Manifest, new: Version, options: ReleaseOptions) -> Manifest:
    """Commits an upload whose content is stored already. It changes nothing if there is no `existing_copy` any more."""
    copy = existing_copy(manifest, new, options)
    if copy is None:
        return manifest
    manifest = _completed(manifest, new, copy)
    receipt = _receipt(manifest, new, options)
    if receipt and _options_hash(options) in ("", receipt.options):
        return manifest
    _check_expected(manifest, options.expected)
    if options.promote and not _has_been_live(manifest, new):
        manifest = promote(manifest, Event("upload", copy.number, new.created, options.key_id))
    return _apply_options(manifest, copy.number, new, options)


def promote(manifest: Manifest, event: Event, expected: int | None = None) -> Manifest:
    if event in manifest.history:
        return manifest
    _check_expected(manifest, expected)
    _check_exists(manifest, event.number)
    if event.number == manifest.current:
        return manifest
    before = tuple(number for number in (*manifest.live_before, manifest.current) if number not in (0, event.number))
    canary = None if manifest.canary and manifest.canary.number == event.number else manifest.canary
    if canary:
        _check_split(manifest, event.number, canary.number, "End the canary first.")
    return _record(replace(manifest, current=event.number, live_before=before, canary=canary), event)


def rollback_target(manifest: Manifest) -> int:
    """Returns the version that a plain rollback leads to. During a canary that is the current one."""
    if manifest.canary:
        return manifest.current
    if not manifest.current:
        raise FailedPrecondition("No version is current yet, so there is nothing to roll back.", "OLDEST_VERSION")
    if not manifest.live_before:
        raise FailedPrecondition(
            f"Version {manifest.current} is the oldest that was live and is still stored. Name another to go there.",
            "OLDEST_VERSION",
        )
    return manifest.live_before[-1]


def roll_back(manifest: Manifest, event: Event) -> Manifest:
    """Makes the event's version current and ends a canary. No later rollback leads to the versions that it rejects."""
    if event in manifest.history:
        return manifest
    if manifest.canary:
        manifest = set_canary(manifest, Event("canary", 0, event.time, event.key_id))
    if event.number not in manifest.live_before:
        return promote(manifest, event)
    before = manifest.live_before[: manifest.live_before.index(event.number)]
    return _record(replace(manifest, current=event.number, live_before=before), event)


def set_alias(manifest: Manifest, event: Event) -> Manifest:
    if event in manifest.history:
        return manifest
    if not event.number:
        if event.alias not in manifest.aliases:
            raise NotFound(f"The adapter has no alias {quote(event.alias)}.", "NO_SUCH_ALIAS")
        others = {alias: number for alias, number in manifest.aliases.items() if alias != event.alias}
        return _record(replace(manifest, aliases=others), event)
    _check_exists(manifest, event.number)
    aliases = manifest.aliases | {event.alias: event.number}
    if len(aliases) > MAX_ALIASES:
        raise FailedPrecondition(f"An adapter has at most {MAX_ALIASES} aliases. Remove one.", "ALIAS_LIMIT")
    return manifest if aliases == manifest.aliases else _record(replace(manifest, aliases=aliases), event)


def set_canary(manifest: Manifest, event: Event) -> Manifest:
    canary = CanaryRelease(event.number, event.share) if event.number else None
    if event in manifest.history or canary == manifest.canary:
        return manifest
    if canary:
        _check_exists(manifest, canary.number)
        if not manifest.current:
            raise FailedPrecondition("A canary needs a current version beside it. Promote one first.", "BAD_CANARY")
        if canary.number == manifest.current:
            raise FailedPrecondition(f"Version {canary.number} is current. Give the canary another.", "BAD_CANARY")
        _check_split(manifest, manifest.current, canary.number, "Compare the two, and then promote one.")
    return _record(replace(manifest, canary=canary), event)


def set_labels(manifest: Manifest, labels: Mapping[str, str], remove: Collection[str] = ()) -> Manifest:
    changed = {key: value for key, value in manifest.labels.items() if key not in remove} | dict(labels)
    if len(changed) > MAX_LABELS:
        raise FailedPrecondition(f"An adapter has at most {MAX_LABELS} labels. Remove one.", "LABEL_LIMIT")
    return replace(manifest, labels=changed)


def delete_version(manifest: Manifest, number: int) -> Manifest:
    if use := _uses(manifest).get(number):
        raise FailedPrecondition(f"Version {number} {use}", "VERSION_IN_USE")
    return _without(manifest, {number})


def prune(manifest: Manifest, keep: int, spared: int = 0) -> Manifest:
    older = set(_oldest_first(manifest)[:-keep])
    return _without(manifest, older - _uses(manifest).keys() - {spared})


def fenced(old: Manifest, new: Manifest) -> Manifest:
    """Raises the fence above the blobs that `new` lets go of, so that no repeated write can commit them again."""
    dropped = old.upload_ids - new.upload_ids
    return replace(new, fence=max(new.fence, *dropped)) if dropped else new


def _apply_options(manifest: Manifest, number: int, new: Version, options: ReleaseOptions) -> Manifest:
    manifest = set_labels(manifest, options.labels)
    if options.alias:
        manifest = set_alias(manifest, Event("alias", number, new.created, options.key_id, alias=options.alias))
    if options.once:
        manifest = _with_receipt(manifest, Receipt(_content_hash(new), _options_hash(options), number))
    return prune(manifest, options.keep, spared=number) if options.keep else manifest


def _with_receipt(manifest: Manifest, receipt: Receipt) -> Manifest:
    """Adds the receipt. One that only brings other options keeps its place, since `_oldest_first` goes by that."""
    receipts = [other for other in manifest.receipts if other.content != receipt.content]
    known = [(other.content, other.number) for other in manifest.receipts]
    key = receipt.content, receipt.number
    receipts.insert(known.index(key) if key in known else len(receipts), receipt)
    return replace(manifest, receipts=tuple(receipts[-MAX_RECEIPTS:]))


def _oldest_first(manifest: Manifest) -> list[int]:
    """Returns the versions' numbers in the order in which `keep` gives them up.

    That is the order of the numbers, unless the receipts contradict it. `upload --each` sends a run's checkpoints in
    the order of training. If some were pruned before the name had receipts, they are stored again, under higher
    numbers than the later checkpoints. So a version counts as older than every version whose receipt follows its own.
    """
    age = {version.number: (version.number, 0) for version in manifest.versions}
    lowest = manifest.last
    for distance, receipt in enumerate(reversed(manifest.receipts)):
        if receipt.number in age:
            lowest = min(lowest, receipt.number)
            age[receipt.number] = (lowest, -distance)
    return sorted(age, key=age.__getitem__)


def _completed(manifest: Manifest, new: Version, copy: Version | None) -> Manifest:
    """Gives the versions with the upload's content the fingerprint that they lack, and `copy` the upload's files."""

    def completed(version: Version) -> Version:
        if not version.has_content(new.digest, new.base_fingerprint):
            return version
        version = replace(version, base_fingerprint=version.base_fingerprint or new.base_fingerprint)
        if copy is None or version.number != copy.number:
            return version
        original = new.original if takes_original(version, new) else version.original
        return replace(version, original=original, ignored=version.ignored or new.ignored)

    return replace(manifest, versions=tuple(map(completed, manifest.versions)))


def _has_been_live(manifest: Manifest, new: Version) -> bool:
    """Returns whether the manifest remembers that a version with this content was current or the canary."""
    live = {manifest.current, *manifest.live_before}
    live |= {event.number for event in manifest.history if event.action != "alias"}
    return any(v.number in live and v.has_content(new.digest, new.base_fingerprint) for v in manifest.versions)


def _receipt(manifest: Manifest, new: Version, options: ReleaseOptions) -> Receipt | None:
    if not options.once:
        return None
    content = _content_hash(new)
    return next((receipt for receipt in manifest.receipts if receipt.content == content), None)


def _content_hash(version: Version) -> str:
    return hashlib.sha256(f"{version.digest} {version.base_fingerprint}".encode()).hexdigest()[:32]


def _options_hash(options: ReleaseOptions) -> str:
    """Returns a hash of how the upload is released. It is empty for one that only stages its version."""
    asked = [options.promote, options.alias, options.keep, sorted(options.labels.items())]
    return hashlib.sha256(json.dumps(asked).encode()).hexdigest()[:16] if any(asked) else ""


def _uses(manifest: Manifest) -> dict[int, str]:
    """Returns the versions that must stay, each with the reason and the way out. A pin holds the current one."""
    uses = {number: f"has the alias {alias}. Move or remove that first." for alias, number in manifest.aliases.items()}
    if manifest.canary:
        uses[manifest.canary.number] = "is the canary. End that first."
    uses[manifest.current] = "is current. Promote another or roll back first, or delete the whole name."
    return uses


def _without(manifest: Manifest, numbers: Collection[int]) -> Manifest:
    versions = tuple(version for version in manifest.versions if version.number not in numbers)
    if not versions:
        return manifest.deleted()
    before = tuple(number for number in manifest.live_before if number not in numbers)
    return replace(manifest, versions=versions, live_before=before)


def _record(manifest: Manifest, event: Event) -> Manifest:
    return replace(manifest, history=(*manifest.history, event)[-MAX_HISTORY:])


def _check_exists(manifest: Manifest, number: int) -> None:
    if not manifest.find(number):
        raise NotFound(f"Version {number} has just been deleted.", "NO_SUCH_ADAPTER")


def _check_split(manifest: Manifest, current: int, canary: int, way_out: str) -> None:
    """Refuses two versions that cannot share a name's requests."""
    one, other = (version.task for version in map(manifest.find, (current, canary)) if version)
    if one != other:
        cause = f"Version {current} is {TASK_NOUNS[one]} and the canary {TASK_NOUNS[other]}, so no request suits both."
        raise FailedPrecondition(f"{cause} {way_out}", "BAD_CANARY")
    if one == "embed":
        cause = "An embedding adapter cannot have a canary, since the vectors of two versions cannot be compared."
        raise FailedPrecondition(f"{cause} {way_out}", "BAD_CANARY")


def _check_expected(manifest: Manifest, expected: int | None) -> None:
    if expected is not None and expected != manifest.current:
        raise FailedPrecondition(
            f"The current version is {manifest.current or 'none'}, and {expected or 'none'} was expected. Nothing was "
            "changed; `loradock show` has the history.",
            "UNEXPECTED_VERSION",
        )
