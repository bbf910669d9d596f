"""What executors poll for a base model: its pins, and what was deleted."""

import logging
from collections.abc import Sequence
from dataclasses import replace

from adapter_store.catalog import layout
from adapter_store.catalog.adapters import Catalog, Found
from adapter_store.catalog.deletions import Deletions, next_token
from adapter_store.catalog.layout import Scope
from adapter_store.catalog.manifest import Manifest
from adapter_store.catalog.records import ModelState, Pin
from adapter_store.catalog.table import Table
from loradock.errors import FailedPrecondition, LoradockError

log = logging.getLogger(__name__)


class ModelStates:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._states = Table(catalog.backend, ModelState)
        self.deletions = Deletions(catalog, self._states)

    def read(self, model_id: str) -> ModelState:
        return self._states.cached(layout.model_state(model_id))

    def pinned_versions(self, model_id: str, pins: Sequence[Pin]) -> dict[Pin, Found]:
        """The current version of each pin whose name has not been deleted, in the pins' order."""

        def current(pin: Pin) -> Found | None:
            scope = Scope(pin.tenant, model_id)
            manifest = self._catalog.readable(scope, pin.name, cached=True)
            version = manifest.find() if manifest and manifest.first == pin.first else None
            return Found(scope, pin.name, version) if version else None

        return {pin: found for pin, found in zip(pins, self._catalog.each(current, pins), strict=True) if found}

    def set_pin(self, scope: Scope, name: str, pinned: bool, max_pins: int, max_tenant_pins: int | None = None) -> None:
        pin = Pin(scope.tenant, name, self._catalog.get(scope, name).first)

        def change(state: ModelState) -> ModelState:
            pins = self._not_deleted(scope.model_id, state.pins)
            if not pinned:
                pins = [other for other in pins if other != pin]
            elif pin not in pins:
                if len(pins) >= max_pins:
                    raise FailedPrecondition(
                        f"The model has reached its limit of {max_pins} pins, since pins may never take the last slot. "
                        "Unpin an adapter, or raise --max-slots.",
                        "PIN_LIMIT",
                    )
                if max_tenant_pins and sum(other.tenant == pin.tenant for other in pins) >= max_tenant_pins:
                    raise FailedPrecondition(
                        f"This tenant has its share of the model's {max_pins} pins, which is {max_tenant_pins}. Unpin "
                        "an adapter, or raise --max-slots.",
                        "PIN_LIMIT",
                    )
                pins.append(pin)
            return replace(state, pins=tuple(pins))

        self._states.update(layout.model_state(scope.model_id), change)

    def delete(self, scope: Scope, name: str) -> Manifest:
        """Deletes the name and tells executors. Returns what was deleted, for `Catalog.remove_leftovers`."""
        deleted = self._catalog.delete(scope, name, lambda first: self.deletions.begin(scope, name, first))
        # The delete is committed, and its pending entry tells executors whatever fails from here on.
        for announce in (
            lambda: self.deletions.finish(scope, name),
            lambda: self._unpin_and_change_token(Pin(scope.tenant, name, deleted.first), scope.model_id),
        ):
            try:
                announce()
            except LoradockError as error:
                log.warning("announcing a delete failed", extra={"cause": error.message})
        return deleted

    def _not_deleted(self, model_id: str, pins: Sequence[Pin]) -> list[Pin]:
        """A manifest that cannot be read, such as a newer release's, is no reason to drop its pin."""
        manifests = self._catalog.each(lambda pin: self._catalog.readable(Scope(pin.tenant, model_id), pin.name), pins)
        both = zip(pins, manifests, strict=True)
        return [pin for pin, manifest in both if manifest is None or manifest.first == pin.first]

    def _unpin_and_change_token(self, gone: Pin, model_id: str) -> None:
        def change(state: ModelState) -> ModelState:
            pins = tuple(pin for pin in state.pins if pin != gone)
            return ModelState(pins, next_token(state.deletion_token))

        self._states.update(layout.model_state(model_id), change)

    def are_deleted(self, versions: Sequence[tuple[Scope, str, str]]) -> list[bool]:
        """For each (scope, name, digest). Not from the cache, which may be older than the token that prompted this."""
        names = list({(scope, name) for scope, name, _ in versions})
        manifests = dict(zip(names, self._catalog.each(lambda key: self._catalog.readable(*key), names), strict=True))
        return [
            (manifest := manifests[scope, name]) is not None and not manifest.find(digest=digest)
            for scope, name, digest in versions
        ]
