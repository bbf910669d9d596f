"""Turns the catalog's records into the API's messages."""

from google.protobuf.timestamp_pb2 import Timestamp

from adapter_store.catalog.layout import Scope
from adapter_store.catalog.manifest import Event, Manifest, NamedVersion
from adapter_store.catalog.records import ModelState, Pin
from loradock.names import Reference
from loradock.v1 import adapter_store_pb2 as pb


def version_message(found: NamedVersion) -> pb.AdapterVersion:
    version = found.version
    message = pb.AdapterVersion(
        name=found.name,
        version=version.number,
        digest=version.digest,
        size_bytes=version.size_bytes,
        dtype=version.dtype,
        ranks=version.ranks,
        modules=version.modules,
        model_id=found.scope.model_id,
        tenant=found.scope.tenant,
        profile_digest=version.profile_digest,
        text_changes=version.text_changes,
        base_fingerprint=version.base_fingerprint,
        ignored=version.ignored,
        task=version.task,
    )
    if version.original:
        message.original.source = version.original.source
        for file in version.original.files:
            message.original.files.add(name=file.name, size_bytes=file.size_bytes, sha256=file.sha256)
    message.create_time.FromMicroseconds(round(version.created * 1e6))
    return message


def canary_message(scope: Scope, name: str, manifest: Manifest) -> pb.Canary | None:
    canary = manifest.canary
    if canary and (version := manifest.find(canary.number)):
        return pb.Canary(version=version_message(NamedVersion(scope, name, version)), share=canary.share)
    return None


def resolve_message(scope: Scope, name: str, manifest: Manifest, reference: Reference) -> pb.ResolveAdapterResponse:
    """Returns what the reference means in the manifest. It has no version if the reference means none."""
    version = manifest.look_up(reference)
    return pb.ResolveAdapterResponse(
        version=version_message(NamedVersion(scope, name, version)) if version else None,
        canary=canary_message(scope, name, manifest) if reference.is_bare else None,
        revision=manifest.revision,
    )


def adapter_message(scope: Scope, name: str, manifest: Manifest, state: ModelState) -> pb.Adapter:
    """Returns a name's message, without its versions and history."""
    if version := manifest.find():
        current = version_message(NamedVersion(scope, name, version))
    else:
        current = pb.AdapterVersion(name=name, model_id=scope.model_id, tenant=scope.tenant, create_time=Timestamp())
    return pb.Adapter(
        name=name,
        current=current,
        pinned=Pin(scope.tenant, name, manifest.first) in state.pins,
        aliases=manifest.aliases,
        canary=canary_message(scope, name, manifest),
        labels=manifest.labels,
    )


def event_message(event: Event) -> pb.ReleaseEvent:
    message = pb.ReleaseEvent(
        action=event.action, version=event.number, key_id=event.key_id, alias=event.alias, share=event.share
    )
    if event.time:
        message.time.FromMicroseconds(round(event.time * 1e6))
    return message
