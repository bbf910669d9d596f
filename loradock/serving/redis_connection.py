"""Connects, on first use, to a Redis server, a cluster, or the master that sentinels name."""

from typing import Any

from redis import RedisError
from redis.asyncio import ConnectionPool, Redis, RedisCluster, Sentinel
from redis.asyncio.cluster import ClusterNode
from redis.asyncio.connection import Connection, SSLConnection, UnixDomainSocketConnection
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import RedisClusterException

from loradock.serving.redis_url import RedisUrl, bad_url, read_redis_url

FAILURES = (RedisError, RedisClusterException, OSError)

_TIMEOUT_SECONDS = 1.0


class RedisConnection:
    def __init__(self, url: str) -> None:
        target = read_redis_url(url)
        options = {
            "socket_timeout": _TIMEOUT_SECONDS,
            "socket_connect_timeout": _TIMEOUT_SECONDS,
            "retry": Retry(NoBackoff(), 0),  # the next heartbeat is the retry
            **target.options,
        }
        if options.get("ssl"):
            _check_tls(options)
        self._sentinels: Sentinel | None = None
        self.client: Any = self._open(target, options)

    async def close(self) -> None:
        try:
            await self.client.aclose()
        finally:
            for sentinel in self._sentinels.sentinels if self._sentinels else ():
                await sentinel.aclose()

    def _open(self, target: RedisUrl, options: dict[str, Any]) -> Redis | RedisCluster:
        match target.topology:
            case "socket":
                pool = ConnectionPool(UnixDomainSocketConnection, path=target.name, **options)
                return Redis.from_pool(pool)
            case "server":
                ((host, port),) = target.addresses
                kind = SSLConnection if options.pop("ssl", False) else Connection
                return Redis.from_pool(ConnectionPool(kind, host=host, port=port, **options))
            case "cluster":
                return RedisCluster(
                    startup_nodes=[ClusterNode(host, port) for host, port in target.addresses],
                    require_full_coverage=False,  # all our keys are in one slot
                    dynamic_startup_nodes=False,  # the given names outlast the nodes' addresses
                    **options,
                )
            case "sentinel":
                asking = {
                    name: value for name, value in options.items() if name.startswith(("socket_", "ssl", "retry"))
                }
                asking["username"] = options.pop("sentinel_username", None)
                asking["password"] = options.pop("sentinel_password", None)
                self._sentinels = Sentinel(target.addresses, sentinel_kwargs=asking, **options)
                return self._sentinels.master_for(target.name)


def _check_tls(options: dict[str, Any]) -> None:
    """Reads the TLS files now. redis-py would wait until it connects, where a mistake looks like an outage."""
    tls = {name: value for name, value in options.items() if name.startswith("ssl_")}
    try:
        SSLConnection(**tls).ssl_context.get()
    except (RedisError, OSError, ValueError) as error:
        raise bad_url(f"has TLS options that cannot be used ({', '.join(tls)}): {error}") from None
