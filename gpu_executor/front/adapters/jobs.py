"""The I/O that `AdapterRegistry` asks of `Loader`. Each docstring names the events that end the job."""

from dataclasses import dataclass

from gpu_executor.front.adapters.record import ResolvedVersion
from gpu_executor.protocol import AdapterKey
from loradock.errors import LoradockError


@dataclass(frozen=True)
class Pull:
    """Get the packed file under any of these names, and keep it for a `Write`. `pulled` or `load_failed`."""

    key: AdapterKey
    versions: tuple[ResolvedVersion, ...]
    request_id: str


@dataclass(frozen=True)
class Write:
    """Put the pulled adapter's adapter into the host cache. `written` or `load_failed`."""

    key: AdapterKey
    offset: int


@dataclass(frozen=True)
class Discard:
    """No `Write` will follow the pull."""

    key: AdapterKey


@dataclass(frozen=True)
class Spill:
    """Copy an adapter from the host cache to the spill file. `spilled` or `copy_failed`."""

    key: AdapterKey
    offset: int
    file_offset: int
    size: int


@dataclass(frozen=True)
class Restore:
    """Copy it back. `restored` or `copy_failed`."""

    key: AdapterKey
    offset: int
    file_offset: int
    size: int


@dataclass(frozen=True)
class FreeMemory:
    """These bytes of the host cache may go back to the system, for as long as the registry leaves them free."""

    start: int
    end: int


@dataclass(frozen=True)
class FreeDisk:
    """The adapter at `file_offset` is not needed, and the spill file holds nothing from `file_size` on."""

    file_offset: int
    file_size: int


@dataclass(frozen=True)
class Measured:
    """The answer to `measure`: the adapter's size, or why there is no adapter."""

    key: AdapterKey
    outcome: int | LoradockError


Job = Pull | Write | Discard | Spill | Restore | FreeMemory | FreeDisk | Measured
