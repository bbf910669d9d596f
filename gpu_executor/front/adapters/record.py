"""Defines what the front knows of one adapter. Only `AdapterRegistry` changes it."""

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from gpu_executor.protocol import AdapterKey
from loradock.canary import goes_to_canary
from loradock.formats.device_adapter import TowerTensor


class ResolvedVersion(NamedTuple):
    """Describes the version that a reference means, as the store has answered."""

    tenant: str
    name: str
    number: int
    digest: str
    size: int  # of the packed file
    profile_digest: str = ""
    base_fingerprint: str = ""

    @property
    def key(self) -> AdapterKey:
        return AdapterKey(self.tenant, self.digest)

    @property
    def reference(self) -> str:
        return f"{self.name}@{self.digest}"


class VersionRoute(NamedTuple):
    """Holds the store's answer to a reference: a version and, for a bare name, perhaps a canary.

    The executor chooses between the two, and not the store, so that a key keeps its side during an outage.
    """

    version: ResolvedVersion
    canary: ResolvedVersion | None = None
    fraction: float = 0.0  # of the keys, which go to the canary
    revision: int = 0  # of the name; it grows with each change to what the name's references mean

    def choices(self, canary_key: str | None) -> list[ResolvedVersion]:
        """Returns the version that a request is to get, then any that may stand in if the store is unreachable."""
        canary = self.canary
        if canary and canary_key is not None and goes_to_canary(canary_key, canary.name, canary.number, self.fraction):
            return [canary, self.version]
        return [self.version]


class Gone(NamedTuple):
    """Says that a reference means no version."""

    revision: int


class ChangedName(NamedTuple):
    """Says that a name has changed, so that answers of a lower revision may be out of date."""

    tenant: str
    name: str
    revision: int


class DeviceAdapterInfo(NamedTuple):
    """Holds what an `Offer` says of an adapter, apart from its place."""

    size: int
    extras: bool = False
    experts: bool = False
    tower: tuple[TowerTensor, ...] = ()


class AdapterState(Enum):
    """Says where the front's copy of the adapter is."""

    KNOWN = auto()  # only the store has it
    PULLING = auto()
    PULLED = auto()  # it waits for room in the host cache
    WRITING = auto()
    IN_HOST_MEMORY = auto()
    OFFERED = auto()  # the engine may be reading it
    SPILLING = auto()
    ON_DISK = auto()
    RESTORING = auto()


TRANSITIONS = {
    AdapterState.KNOWN: {AdapterState.PULLING},
    AdapterState.PULLING: {AdapterState.PULLED, AdapterState.KNOWN},
    AdapterState.PULLED: {AdapterState.WRITING, AdapterState.KNOWN},
    AdapterState.WRITING: {AdapterState.IN_HOST_MEMORY, AdapterState.KNOWN},
    AdapterState.IN_HOST_MEMORY: {AdapterState.OFFERED, AdapterState.SPILLING, AdapterState.KNOWN},
    AdapterState.OFFERED: {AdapterState.IN_HOST_MEMORY},
    AdapterState.SPILLING: {AdapterState.ON_DISK, AdapterState.KNOWN},
    AdapterState.ON_DISK: {AdapterState.RESTORING, AdapterState.KNOWN},
    AdapterState.RESTORING: {AdapterState.IN_HOST_MEMORY, AdapterState.KNOWN},
}
LOADING = (AdapterState.PULLING, AdapterState.PULLED, AdapterState.WRITING)
CACHED = (AdapterState.IN_HOST_MEMORY, AdapterState.OFFERED)
AT_REST = (AdapterState.KNOWN, AdapterState.IN_HOST_MEMORY, AdapterState.ON_DISK)


@dataclass(eq=False)
class Record:
    """Holds the state of one adapter. Names with the same content share one record, one copy and one slot.

    `resident` and `retired` are beside the state, because an adapter may be either in any state.
    """

    key: AdapterKey
    latest: ResolvedVersion  # what status shows
    versions: dict[str, ResolvedVersion] = field(default_factory=dict)  # by name, oldest use first
    state: AdapterState = AdapterState.KNOWN
    info: DeviceAdapterInfo | None = None  # from the first pull on
    resident: bool = False  # it has a slot, by the engine's last word
    leases: int = 0  # open requests
    started: bool = False  # it has had a slot under these leases, so a stream may be halfway
    pinned: bool = False  # in the store; `AdapterRegistry.held_pins` has those within the limits
    fetches: int = 0  # the engine's, unanswered
    offers: int = 0  # not yet released
    measuring: bool = False  # it is pulled whether or not the engine asks, and `Measured` follows
    offered_before: bool = False  # since it was written; only then is finding it in the cache a hit
    kept_until: float = 0.0  # even if it is nowhere but in the store
    request_id: str = ""  # of the last request, which a pull is logged under

    @property
    def retired(self) -> bool:
        """Says whether all its names are deleted. It then goes with its last lease."""
        return not self.versions

    @property
    def size(self) -> int:
        """Returns its size on the device, or 0 before the first pull."""
        return self.info.size if self.info else 0

    @property
    def is_local(self) -> bool:
        """Says whether it can serve without the store."""
        return self.resident or self.state not in (AdapterState.KNOWN, *LOADING)

    @property
    def is_needed(self) -> bool:
        """Says whether a copy must stay within reach. A resident adapter's must: it can be used and then displaced."""
        return self.leases > 0 or self.resident

    @property
    def awaits_slot(self) -> bool:
        return self.leases > 0 and not self.resident

    @property
    def is_urgent(self) -> bool:
        """Says whether it waits for room in the host cache, where a prefetched adapter would give up."""
        return self.fetches > 0 or self.pinned or self.resident
