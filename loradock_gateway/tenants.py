"""Finds out whose key a request has.

The gateway holds no keys file, so it asks the server, and remembers the answer.
"""

import asyncio
import hashlib

from cachetools import TTLCache

from loradock.client import AsyncClient
from loradock.errors import LoradockError
from loradock.serving.logs import UNKNOWN_TENANT

_MAX_KEYS = 10_000
_KEEP_SECONDS = 3600.0  # a key's tenant changes only if someone edits the keys file by hand
_MAX_QUESTIONS = 256  # open at once
_ANSWER_SECONDS = 2.0
_CHECKED_SECONDS = 2.0  # a server takes longer than this to come back with other keys


class KeyOwners:
    """Knows each key's tenant, for logs and for taking turns only. The server checks the key of each call."""

    def __init__(self) -> None:
        self._known: TTLCache[bytes, str] = TTLCache(_MAX_KEYS, _KEEP_SECONDS)  # by the key's hash
        self._questions: dict[bytes, asyncio.Task[str]] = {}

    def recall(self, key: str | None, client: AsyncClient) -> str:
        """Returns what is known now. If that is nothing, it asks the server through `client`, which has that key."""
        hashed = _hash(key)
        if tenant := self._known.get(hashed):
            return tenant
        if hashed not in self._questions and len(self._questions) < _MAX_QUESTIONS:
            self._questions[hashed] = asyncio.create_task(self._ask(hashed, client))
        return UNKNOWN_TENANT

    async def find(self, key: str | None, client: AsyncClient) -> str:
        """Returns the tenant as `recall` does, but waits for the server's answer."""
        tenant = self.recall(key, client)
        question = self._questions.get(_hash(key))
        return await asyncio.shield(question) if question else tenant

    async def _ask(self, hashed: bytes, client: AsyncClient) -> str:
        try:
            async with asyncio.timeout(_ANSWER_SECONDS):
                tenant = (await client.status()).tenant
        except (LoradockError, TimeoutError):
            return UNKNOWN_TENANT
        finally:
            del self._questions[hashed]
        self._known[hashed] = tenant
        return tenant


class CheckedTenants:
    """Knows each key's tenant surely enough to decide whose stored responses a request reaches."""

    def __init__(self) -> None:
        self._known: TTLCache[bytes, str] = TTLCache(_MAX_KEYS, _CHECKED_SECONDS)

    async def of(self, key: str | None, client: AsyncClient) -> str:
        """Returns the tenant, or raises what the server answers to `client`, which has that key."""
        hashed = _hash(key)
        tenant = self._known.get(hashed)
        if tenant is None:
            tenant = self._known[hashed] = (await client.status()).tenant
        return tenant


def _hash(key: str | None) -> bytes:
    return hashlib.sha256((key or "").encode()).digest()
