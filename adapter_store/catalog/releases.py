"""Changes a stored name in every way but by an upload or its delete. Each change is one write of its manifest."""

import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from adapter_store.catalog import transitions
from adapter_store.catalog.adapters import Catalog, not_found
from adapter_store.catalog.layout import Scope
from adapter_store.catalog.manifest import Event, Manifest, NamedVersion
from loradock.names import Reference


class RollbackTarget(NamedTuple):
    found: NamedVersion
    is_current: bool  # so the rollback only ends a canary


@dataclass(frozen=True)
class Releases:
    """Makes one caller's changes to one name. Every method blocks."""

    catalog: Catalog
    scope: Scope
    name: str
    key_id: str = ""

    def promote(self, number: int, expected: int | None = None) -> Manifest:
        event = Event("promote", number, time.time(), self.key_id)
        return self._change(lambda manifest: transitions.promote(manifest, event, expected))

    def rollback_target(self, number: int | None = None) -> RollbackTarget:
        """Chooses the version before the write, so that rollbacks that race step back once."""
        manifest = self.catalog.get(self.scope, self.name)
        version = manifest.find(number or transitions.rollback_target(manifest))
        if version is None:
            raise not_found(self.scope, Reference(self.name, number))
        return RollbackTarget(NamedVersion(self.scope, self.name, version), version.number == manifest.current)

    def roll_back(self, number: int) -> Manifest:
        event = Event("rollback", number, time.time(), self.key_id)
        return self._change(lambda manifest: transitions.roll_back(manifest, event))

    def set_alias(self, alias: str, number: int) -> Manifest:
        """Points the alias at a version. The number 0 removes it."""
        event = Event("alias", number, time.time(), self.key_id, alias=alias)
        return self._change(lambda manifest: transitions.set_alias(manifest, event))

    def set_canary(self, number: int, fraction: float) -> Manifest:
        """Sends a fraction of the name's requests to a version. The number 0 ends the canary."""
        event = Event("canary", number, time.time(), self.key_id, share=fraction)
        return self._change(lambda manifest: transitions.set_canary(manifest, event))

    def set_labels(self, labels: Mapping[str, str], remove: Collection[str] = ()) -> Manifest:
        return self._change(lambda manifest: transitions.set_labels(manifest, labels, remove))

    def delete_version(self, number: int) -> None:
        """Deletes one version. The name goes with the last of them, which can only be a staged one."""
        self.catalog.look_up(self.scope, Reference(self.name, number), fresh=True)
        self.catalog.change(self.scope, self.name, lambda manifest: transitions.delete_version(manifest, number))

    def prune(self, keep: int) -> tuple[int, ...]:
        """Returns the numbers that were removed."""
        self.catalog.get(self.scope, self.name)
        old, new = self.catalog.change(self.scope, self.name, lambda manifest: transitions.prune(manifest, keep))
        return old.numbers_not_in(new)

    def _change(self, change: Callable[[Manifest], Manifest]) -> Manifest:
        def if_stored(manifest: Manifest) -> Manifest:
            if not manifest.versions:
                raise not_found(self.scope, Reference(self.name))
            return change(manifest)

        return self.catalog.change(self.scope, self.name, if_stored)[1]
