"""Keeps each tenant's records for a while, in Redis or else in memory.

A record lasts for the lifetime after it was last written or read. When a tenant's room is full, the records that were
used longest ago go first.
"""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any, Protocol

from cachetools import TTLCache

from loradock.errors import Unavailable
from loradock.serving.redis_connection import FAILURES, RedisConnection
from loradock_gateway.settings import GatewaySettings

log = logging.getLogger(__name__)

_FULL_TENANTS = 16  # how many tenants' room a gateway's memory has in all
# redis-py fails a call that finds its 100 connections busy, so calls take turns here.
_CALLS_AT_ONCE = 64
_TENANT_CALLS_AT_ONCE = 8
_CALL_SECONDS = 5.0  # with the wait for a turn

# KEYS are the tenant's records, the time of each one's last use, and their total size. ARGV has the operation, the
# lifetime in milliseconds, the room, and then names, or for `put` names and records in turn.
_SCRIPT = """
local records, used, total = KEYS[1], KEYS[2], KEYS[3]
local operation, lifetime, room = ARGV[1], tonumber(ARGV[2]), tonumber(ARGV[3])
local time = redis.call('TIME')
local now = time[1] * 1000 + time[2] / 1000

local function remove(name)
  redis.call('DECRBY', total, redis.call('HSTRLEN', records, name))
  redis.call('HDEL', records, name)
  redis.call('ZREM', used, name)
end

if redis.call('EXISTS', records, used, total) < 3 then  -- Redis has evicted one of them
  redis.call('DEL', records, used, total)
end
for _, name in ipairs(redis.call('ZRANGEBYSCORE', used, '-inf', now - lifetime)) do
  remove(name)
end

local found = {}
for i = 4, #ARGV, operation == 'put' and 2 or 1 do
  local name = ARGV[i]
  if operation == 'get' then
    found[#found + 1] = redis.call('HGET', records, name) or ''
    redis.call('ZADD', used, 'XX', now, name)
  else
    remove(name)
  end
  if operation == 'put' then
    while tonumber(redis.call('GET', total)) + #ARGV[i + 1] > room do
      remove(redis.call('ZRANGE', used, 0, 0)[1])
    end
    redis.call('HSET', records, name, ARGV[i + 1])
    redis.call('INCRBY', total, #ARGV[i + 1])
    redis.call('ZADD', used, now, name)
  end
end
for _, key in ipairs(KEYS) do
  redis.call('PEXPIRE', key, lifetime)
end
return found
"""


class RecordStore(Protocol):
    """Holds records by tenant and name. Its methods raise Unavailable if Redis is unreachable."""

    async def put(self, tenant: str, records: Mapping[str, bytes]) -> None:
        """Stores the records. The caller has checked that together they fit a tenant's room."""

    async def get(self, tenant: str, names: Sequence[str]) -> list[bytes | None]: ...

    async def delete(self, tenant: str, names: Sequence[str]) -> None: ...

    async def aclose(self) -> None: ...


def open_store(settings: GatewaySettings) -> RecordStore:
    if settings.redis_url:
        return RedisStore(settings.redis_url, settings.response_store_size, settings.response_lifetime)
    return MemoryStore(settings.response_store_size, settings.response_lifetime)


class MemoryStore:
    def __init__(self, room: int, lifetime: float) -> None:
        self._room = room
        self._lifetime = lifetime
        self._tenants: TTLCache[str, TTLCache[str, bytes]] = TTLCache(
            _FULL_TENANTS * room, lifetime, getsizeof=lambda records: records.currsize
        )

    async def put(self, tenant: str, records: Mapping[str, bytes]) -> None:
        kept = self._tenants.pop(tenant, None)
        if kept is None:
            kept = TTLCache(self._room, self._lifetime, getsizeof=len)
        kept.update(records)
        self._tenants[tenant] = kept  # which counts its size anew

    async def get(self, tenant: str, names: Sequence[str]) -> list[bytes | None]:
        kept: Mapping[str, bytes] = self._tenants.get(tenant, {})
        found = {name: record for name in names if (record := kept.get(name))}
        if found:
            await self.put(tenant, found)
        return [found.get(name) for name in names]

    async def delete(self, tenant: str, names: Sequence[str]) -> None:
        kept: MutableMapping[str, bytes] = self._tenants.get(tenant, {})
        for name in names:
            kept.pop(name, None)

    async def aclose(self) -> None:
        self._tenants.clear()


class RedisStore:
    def __init__(self, url: str, room: int, lifetime: float) -> None:
        self._connection = RedisConnection(url)
        self._limits = (round(lifetime * 1000), room)
        self._turns = asyncio.Semaphore(_CALLS_AT_ONCE)
        self._tenant_turns: dict[str, asyncio.Semaphore] = defaultdict(lambda: asyncio.Semaphore(_TENANT_CALLS_AT_ONCE))

    async def put(self, tenant: str, records: Mapping[str, bytes]) -> None:
        await self._run("put", tenant, [each for pair in records.items() for each in pair])

    async def get(self, tenant: str, names: Sequence[str]) -> list[bytes | None]:
        return [record or None for record in await self._run("get", tenant, names)]

    async def delete(self, tenant: str, names: Sequence[str]) -> None:
        await self._run("delete", tenant, names)

    async def aclose(self) -> None:
        await self._connection.close()

    async def _run(self, operation: str, tenant: str, arguments: Sequence[object]) -> Any:
        keys = [f"loradock:responses:{{{tenant}}}:{part}" for part in ("records", "used", "total")]
        command = (_SCRIPT, len(keys), *keys, operation, *self._limits, *arguments)
        try:
            async with asyncio.timeout(_CALL_SECONDS), self._tenant_turns[tenant], self._turns:
                return await self._connection.client.eval(*command)
        except FAILURES as error:  # among them TimeoutError, which has no text
            log.warning("cannot reach the stored responses", extra={"cause": str(error) or "timed out"})
            message = "The stored responses are in Redis, which is unreachable. Try again."
            raise Unavailable(message, "REDIS_UNREACHABLE") from error
