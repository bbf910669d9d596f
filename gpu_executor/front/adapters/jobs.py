"""Defines the I/O that `AdapterRegistry` asks of `Loader`. Each docstring names the events that end the job."""

from dataclasses import dataclass

from gpu_executor.front.adapters.record import ResolvedVersion
from gpu_executor.protocol import AdapterKey
from loradock.errors import LoradockError


@dataclass(frozen=True)
class Pull:
    """Gets the packed file under any of these names, and keeps it for a `Write`. Ends in `pulled` or `load_failed`."""

    key: AdapterKey
    versions: tuple[ResolvedVersion, ...]
    request_id: str


@dataclass(frozen=True)
class Write:
    """Lays the pulled adapter out in the host cache. Ends in `written` or `load_failed`."""

    key: AdapterKey
    offset: int


@dataclass(frozen=True)
class Discard:
    """Drops a pulled adapter for which no `Write` will follow."""

    key: AdapterKey


@dataclass(frozen=True)
class Spill:
    """Copies an adapter from the host cache to the spill file. Ends in `spilled` or `copy_failed`."""

    key: AdapterKey
    offset: int
    file_offset: int
    size: int


@dataclass(frozen=True)
class Restore:
    """Copies an adapter from the spill file back to the host cache. Ends in `restored` or `copy_failed`."""

    key: AdapterKey
    offset: int
    file_offset: int
    size: int


@dataclass(frozen=True)
class FreeMemory:
    """Lets these bytes of the host cache go back to the system, for as long as the registry leaves them free."""

    start: int
    end: int


@dataclass(frozen=True)
class FreeDisk:
    """Frees the adapter at `file_offset`, and says that the spill file holds nothing from `file_size` on."""

    file_offset: int
    file_size: int


@dataclass(frozen=True)
class Measured:
    """Answers `measure` with the adapter's size on the device, or with the reason why it cannot be loaded."""

    key: AdapterKey
    outcome: int | LoradockError


Job = Pull | Write | Discard | Spill | Restore | FreeMemory | FreeDisk | Measured
