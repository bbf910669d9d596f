"""Decides which adapters /v1/models lists.

A vLLM pod lists what was loaded on it, and controllers load and unload until the pods' lists are as they want them.
Every stored adapter is served everywhere here, but a list that ignored those calls would keep a controller at it for
ever. So each gateway remembers the calls that it has answered, in memory, as vLLM does.
"""

from collections import defaultdict
from dataclasses import dataclass

from cachetools import LRUCache

from loradock.client import AdapterVersion

MAX_REMEMBERED_NAMES = 10_000  # of one tenant


@dataclass(frozen=True)
class _LastCall:
    version: int  # the one that was current
    path: str | None  # None after an unload


class Listing:
    """Each method takes a name's current version."""

    def __init__(self, lists_stored: bool) -> None:
        self._lists_stored = lists_stored
        self._calls: defaultdict[str, LRUCache[str, _LastCall]] = defaultdict(lambda: LRUCache(MAX_REMEMBERED_NAMES))

    def note_load(self, current: AdapterVersion, path: str) -> None:
        self._calls[current.tenant][current.name] = _LastCall(current.version, path)

    def note_unload(self, current: AdapterVersion) -> None:
        self._calls[current.tenant][current.name] = _LastCall(current.version, None)

    def has(self, current: AdapterVersion) -> bool:
        call = self._calls[current.tenant].get(current.name)
        if call and call.path:
            return True
        return self._lists_stored and call != _LastCall(current.version, None)

    def root(self, version: AdapterVersion) -> str:
        """Returns the path that this gateway loaded the version from, or else the adapter's name."""
        call = self._calls[version.tenant].get(version.name)
        return call.path if call and call.path and call.version == version.version else version.name
