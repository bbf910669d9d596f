"""Turns stored manifests into the entries of a listing. It runs in a helper process, so it imports little."""

import base64
from typing import Any

from adapter_store.catalog.layout import Scope
from adapter_store.catalog.manifest import Manifest
from adapter_store.catalog.records import ModelState, Pin, decode
from adapter_store.rpcs.messages import adapter_message
from loradock.errors import DataLoss, FailedPrecondition
from loradock.labels import is_selected
from loradock.v1 import adapter_store_pb2 as pb


def list_entries(query: dict[str, Any], names: list[list[Any]]) -> tuple[str, list[str]]:
    """Returns a ListAdaptersResponse in base64, and why any manifest could not be read.

    Each of `names` is a name, the number in its marker, whether that is pinned, and its stored manifest as Latin-1.
    """
    scope = Scope(query["tenant"], query["model_id"])
    reply = pb.ListAdaptersResponse()
    problems = []
    for name, first, is_pinned, stored in names:
        try:
            manifest = decode(stored.encode("latin-1"), Manifest, scope.manifest(name))
        except (DataLoss, FailedPrecondition) as error:
            problems.append(error.message)
            continue
        is_stored = manifest.first == first and manifest.versions  # a marker may outlast its name
        if (
            is_stored
            and (manifest.current or query["include_staged"])
            and is_selected(manifest.labels, query["labels"])
        ):
            state = ModelState((Pin(scope.tenant, name, first),) if is_pinned else ())
            reply.adapters.append(adapter_message(scope, name, manifest, state))
    return base64.b64encode(reply.SerializeToString()).decode(), problems
