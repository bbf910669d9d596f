"""Tries a back end's conditional writes. The catalog would lose versions on one that gets them wrong."""

import secrets
import threading
from concurrent.futures import ThreadPoolExecutor
from enum import Enum, auto

from adapter_store.storage.backend import Backend

# Many small races at once, because SeaweedFS holds up each loser of a race for a second, one after the other.
_RACES = 16
_WRITERS = 2


class BackendFault(Enum):
    IGNORES_CONDITIONS = auto()
    REFUSES_CURRENT_TAG = auto()
    SEVERAL_WINNERS = auto()


def find_fault(backend: Backend) -> BackendFault | None:
    if fault := _write_in_turn(backend):
        return fault
    with ThreadPoolExecutor(_RACES) as threads:
        races = [threads.submit(_count_winners, backend, replacing=n % 2 == 0) for n in range(_RACES)]
    return BackendFault.SEVERAL_WINNERS if max(race.result() for race in races) > 1 else None


def _write_in_turn(backend: Backend) -> BackendFault | None:
    key = _new_key()
    backend.read(key)  # the keys must be allowed to see that an object is missing
    first = backend.swap(key, b"first", None) and backend.read(key)
    try:
        if not first or backend.swap(key, b"again", None):
            return BackendFault.IGNORES_CONDITIONS
        if not backend.swap(key, b"second", first.tag):
            return BackendFault.REFUSES_CURRENT_TAG
        if backend.swap(key, b"stale", first.tag):
            return BackendFault.IGNORES_CONDITIONS
        return None
    finally:
        backend.delete(key)


def _count_winners(backend: Backend, replacing: bool) -> int:
    """Returns how many writers win a race to create an object, or to replace one."""
    key = _new_key()
    try:
        if replacing:
            backend.swap(key, b"first", None)
        stored = backend.read(key)
        return _race(backend, key, stored.tag if stored else None)
    finally:
        backend.delete(key)


def _race(backend: Backend, key: str, tag: str | None) -> int:
    start = threading.Barrier(_WRITERS)

    def write() -> bool:
        start.wait()
        return backend.swap(key, secrets.token_bytes(16), tag)

    with ThreadPoolExecutor(_WRITERS) as threads:
        writes = [threads.submit(write) for _ in range(_WRITERS)]
    return sum(one.result() for one in writes)


def _new_key() -> str:
    return f"probes/{secrets.token_hex(8)}"
