"""Makes the pages of ListAdapters without holding up the store's other calls.

A page may have a thousand manifests of a thousand versions each. Decoding them takes seconds, during which Python would
let no other call of this process run at full speed, nor in `loradock serve` any stream. So listings have threads of
their own, and those hand all but the smallest pages to helper processes.
"""

import base64
import logging
import queue
from collections.abc import Iterator, Sequence
from typing import Any

from adapter_store.catalog.adapters import Catalog
from adapter_store.catalog.layout import Marker, Scope
from adapter_store.catalog.records import Pin
from adapter_store.catalog.state import ModelStates
from adapter_store.rpcs.list_entries import list_entries
from loradock.errors import ResourceExhausted
from loradock.sandbox import LimitReached, Sandbox
from loradock.serving.fairness import Tenants
from loradock.serving.lanes import Lane
from loradock.settings import GIB
from loradock.v1 import adapter_store_pb2 as pb

log = logging.getLogger(__name__)

_THREADS = 4  # each has a helper process, from its first large page on
_READ_AT_ONCE = 64  # manifests
_SMALL_BYTES = 16 << 10  # so much is decoded in about a millisecond, which is not worth a process
_BATCH_BYTES = 128 << 10  # so much is handed to a helper in under a millisecond
# For one batch, which may be a single manifest of the most versions that --max-versions allows.
_HELPER_SECONDS = 60
_HELPER_MEMORY = 4 * GIB


class Listings:
    def __init__(self, catalog: Catalog, states: ModelStates, tenants: Tenants) -> None:
        self._catalog = catalog
        self._states = states
        self._lane = Lane("store-list", _THREADS, tenants)
        self._helpers = [Sandbox(_HELPER_SECONDS, _HELPER_MEMORY) for _ in range(_THREADS)]
        self._idle: queue.LifoQueue[Sandbox] = queue.LifoQueue()  # so that the one whose process runs is used again
        for helper in self._helpers:
            self._idle.put(helper)

    def close(self) -> None:
        self._lane.close()
        for helper in self._helpers:
            helper.close()

    async def page(
        self, scope: Scope, size: int, token: str, labels: Sequence[str], include_staged: bool, prefix: str = ""
    ) -> pb.ListAdaptersResponse:
        query = {
            "tenant": scope.tenant,
            "model_id": scope.model_id,
            "labels": list(labels),
            "include_staged": include_staged,
        }
        return await self._lane.start(self._page, scope, size, token, prefix, query)

    def _page(self, scope: Scope, size: int, token: str, prefix: str, query: dict[str, Any]) -> pb.ListAdaptersResponse:
        markers, next_token = self._catalog.page(scope, size, token, prefix)
        reply = pb.ListAdaptersResponse(next_page_token=next_token)
        for names, stored_bytes in self._batches(scope, markers):
            decode = list_entries if stored_bytes <= _SMALL_BYTES else self._in_helper
            entries, problems = decode(query, names)
            reply.MergeFromString(base64.b64decode(entries))
            for problem in problems:
                log.error("manifest skipped", extra={"cause": problem})
        return reply

    def _batches(self, scope: Scope, markers: list[Marker]) -> Iterator[tuple[list[list[Any]], int]]:
        """Reads the names' manifests. Yields them as `list_entries` takes them, each batch with its size."""
        pins = set(self._states.read(scope.model_id).pins)
        read = self._catalog.backend.read
        batch: list[list[Any]] = []
        size = 0
        for start in range(0, len(markers), _READ_AT_ONCE):
            some = markers[start : start + _READ_AT_ONCE]
            manifests = self._catalog.each(read, [scope.manifest(marker.name) for marker in some])
            for (name, first, _), stored in zip(some, manifests, strict=True):
                if stored:
                    batch.append([name, first, Pin(scope.tenant, name, first) in pins, stored.data.decode("latin-1")])
                    size += len(stored.data)
                if size >= _BATCH_BYTES:
                    yield batch, size
                    batch, size = [], 0
        yield batch, size

    def _in_helper(self, query: dict[str, Any], names: list[list[Any]]) -> tuple[str, list[str]]:
        helper = self._idle.get()
        try:
            entries, problems = helper.call(list_entries, query, names)
        except LimitReached as error:
            raise ResourceExhausted(f"Listing the names up to {names[-1][0]} {error}.", "LISTING_LIMIT") from None
        finally:
            self._idle.put(helper)
        return entries, problems
