"""Keeps a copy of this executor's eviction order and status in Redis. Nothing ever waits for it.

The engine evicts by its own order. That order is written behind, whole, so a write that runs twice or a flushed
Redis does no harm. Losing Redis loses only the list to preload and the view of the fleet.

The keys share a hash tag, so that one MULTI covers them on a cluster too:

    {loradock}:v1:order:MODEL:EXECUTOR    sorted set of TENANT/NAME@DIGEST; the next victim has the lowest score
    {loradock}:v1:status:MODEL:EXECUTOR   the executor's status; expires within seconds of its last heartbeat
    {loradock}:v1:executors               sorted set of MODEL:EXECUTOR, by the time of that heartbeat
"""

import asyncio
import itertools
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from urllib.parse import quote

from gpu_executor.front.adapters.record import ResolvedVersion
from loradock.serving.redis_connection import FAILURES, RedisConnection

log = logging.getLogger(__name__)

_PREFIX = "{loradock}:v1"
_EXECUTORS = f"{_PREFIX}:executors"
_BATCH_SECONDS = 0.2
_HEARTBEAT_SECONDS = 1.0
_STATUS_TTL = 5
_ORDER_TTL = 7 * 24 * 3600
_MAX_FLEET = 1000
_PEERS_TO_COPY = 8


class Recency:
    def __init__(self, url: str, model_id: str, executor_id: str) -> None:
        self.reachable = True
        self._model = quote(model_id)  # leaves no colon and no brace
        self._member = f"{self._model}:{quote(executor_id, safe=':')}"
        self._connection = RedisConnection(url)
        self._redis = self._connection.client

    async def read_hottest(self, count: int) -> list[tuple[str, str]]:
        """Returns (tenant, reference) pairs, hottest first, from this executor's last run or else from its peers.

        It waits for as long as Redis is unreachable. Call it before `write_behind`, which overwrites the order.
        """
        while True:
            try:
                members = await self._order(self._member, count) or await self._peers_orders(count)
            except FAILURES as error:
                self._note(error)
                await asyncio.sleep(_HEARTBEAT_SECONDS)
            else:
                return [(member.partition("/")[0], member.partition("/")[2]) for member in members]

    async def write_behind(self, order: Callable[[], list[ResolvedVersion]], status: Callable[[], bytes]) -> None:
        """Writes the order when it has changed, and the status with each heartbeat, until it is cancelled."""
        written = None
        due = 0.0
        while True:
            await asyncio.sleep(_BATCH_SECONDS)
            current = order()
            if (current != written and self.reachable) or time.monotonic() >= due:
                try:
                    await self._write(current, status())
                except FAILURES as error:
                    self._note(error)
                else:
                    self._note(None)
                written = current
                due = time.monotonic() + _HEARTBEAT_SECONDS

    async def read_fleet(self) -> list[bytes]:
        """Returns the status of each other live executor, or none while Redis is unreachable."""
        if self.reachable:
            with suppress(*FAILURES):
                if others := sorted(await self._others()):
                    return [record for record in await self._redis.mget([_key("status", o) for o in others]) if record]
        return []

    async def close(self) -> None:
        """Leaves the fleet. The order stays, for the next start."""
        with suppress(*FAILURES):
            if self.reachable:
                await self._redis.delete(_key("status", self._member))
        with suppress(*FAILURES):
            await self._connection.close()

    async def _write(self, order: list[ResolvedVersion], status: bytes) -> None:
        order_key = _key("order", self._member)
        now = time.time()
        async with self._redis.pipeline(transaction=True) as batch:
            batch.delete(order_key)
            if order:
                batch.zadd(order_key, {f"{version.tenant}/{version.reference}": n for n, version in enumerate(order)})
                batch.expire(order_key, _ORDER_TTL)
            batch.set(_key("status", self._member), status, ex=_STATUS_TTL)
            batch.zadd(_EXECUTORS, {self._member: now})
            batch.zremrangebyscore(_EXECUTORS, "-inf", now - _ORDER_TTL)
            batch.expire(_EXECUTORS, _ORDER_TTL)
            await batch.execute()

    async def _peers_orders(self, count: int) -> list[str]:
        peers = [other for other in await self._others() if other.startswith(f"{self._model}:")]
        orders = [await self._order(peer, count) for peer in peers[:_PEERS_TO_COPY]]
        merged = dict.fromkeys(member for rank in itertools.zip_longest(*orders) for member in rank if member)
        return list(merged)[:count]

    async def _order(self, member: str, count: int) -> list[str]:
        return await self._highest(_key("order", member), count)

    async def _others(self) -> list[str]:
        return [member for member in await self._highest(_EXECUTORS, _MAX_FLEET) if member != self._member]

    async def _highest(self, key: str, count: int) -> list[str]:
        return [member.decode(errors="replace") for member in await self._redis.zrevrange(key, 0, count - 1)]

    def _note(self, failure: Exception | None) -> None:
        if failure and self.reachable:
            log.warning("Redis is unreachable; serving goes on without it", extra={"cause": str(failure)})
        elif not failure and not self.reachable:
            log.info("Redis is back")
        self.reachable = failure is None


def _key(kind: str, member: str) -> str:
    return f"{_PREFIX}:{kind}:{member}"
