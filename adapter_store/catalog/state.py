"""Keeps a base model's pins. They live beside the versions so that they outlast Redis and reach every executor."""

import logging
from collections.abc import Sequence

from adapter_store.catalog import layout
from adapter_store.catalog.adapters import Catalog
from adapter_store.catalog.layout import Scope
from adapter_store.catalog.manifest import Manifest, NamedVersion
from adapter_store.catalog.records import ModelState, Pin
from adapter_store.catalog.table import Table
from loradock.errors import FailedPrecondition, LoradockError

log = logging.getLogger(__name__)


class ModelStates:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._states = Table(catalog.backend, ModelState)

    def read(self, model_id: str) -> ModelState:
        return self._states.cached(layout.model_state(model_id))

    def pinned_versions(self, model_id: str, pins: Sequence[Pin]) -> dict[Pin, NamedVersion]:
        """Returns the current version of each pin whose name has not been deleted, in the pins' order."""

        def current(pin: Pin) -> NamedVersion | None:
            scope = Scope(pin.tenant, model_id)
            manifest = self._catalog.readable(scope, pin.name, cached=True)
            version = manifest.find() if manifest and manifest.first == pin.first else None
            return NamedVersion(scope, pin.name, version) if version else None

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
                        f"This tenant has its quota of the model's {max_pins} pins, which is {max_tenant_pins}. Unpin "
                        "an adapter, or raise --max-slots.",
                        "PIN_LIMIT",
                    )
                pins.append(pin)
            return ModelState(tuple(pins))

        self._states.update(layout.model_state(scope.model_id), change)

    def delete(self, scope: Scope, name: str) -> Manifest:
        """Deletes the name and its pin. Returns what was deleted, for `Catalog.remove_leftovers`."""
        deleted = self._catalog.delete(scope, name)
        gone = Pin(scope.tenant, name, deleted.first)

        def unpin(state: ModelState) -> ModelState:
            return ModelState(tuple(pin for pin in state.pins if pin != gone))

        try:
            self._states.update(layout.model_state(scope.model_id), unpin)
        except LoradockError as error:  # the delete is committed, and a deleted name's pin counts for nothing
            log.warning("removing a deleted name's pin failed", extra={"cause": error.message})
        return deleted

    def _not_deleted(self, model_id: str, pins: Sequence[Pin]) -> list[Pin]:
        """Returns the pins whose names still exist. A manifest that cannot be read is no reason to drop its pin."""
        manifests = self._catalog.each(lambda pin: self._catalog.readable(Scope(pin.tenant, model_id), pin.name), pins)
        both = zip(pins, manifests, strict=True)
        return [pin for pin, manifest in both if manifest is None or manifest.first == pin.first]
