"""A whole installation on loopback, and the faults that can strike it. Each returns once the site has recovered."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Literal, NamedTuple

import psutil

from loradock.errors import Unavailable
from loradock.serving.keys import add_key
from testkit.relay import Relay
from testkit.services import RedisServer, S3Server
from testkit.stack import Executor, Store, eventually

_OUTAGE_SECONDS = 1.0  # from when the executor has noticed
_STEP_TIMEOUT_SECONDS = 20
_LATE_TIMEOUT_SECONDS = 5  # half of the default --store-timeout
TENANTS = ("acme", "zeta")


class Site:
    def __init__(self, cleanup, model, **flags):
        self.redis, self.s3 = cleanup.enter_context(RedisServer()), cleanup.enter_context(S3Server())
        keys_file = self.redis.folder / "keys.json"
        keys = {tenant: add_key(keys_file, tenant, ["admin"])[1] for tenant in TENANTS}
        _, executors_key = add_key(keys_file, "operator", ["executor"])
        self.store = cleanup.enter_context(Store(model, self.s3, keys_file=keys_file))
        self.relay = cleanup.enter_context(Relay(self.store.port))
        flags |= {"redis_url": self.redis.url, "step_timeout": _STEP_TIMEOUT_SECONDS}
        flags |= {"keys_file": keys_file, "store_api_key": executors_key}
        self.executor = cleanup.enter_context(Executor(model, self.relay.address, **flags))
        options = {"store_address": self.store.address, "retries": 0}
        self.clients = {
            tenant: cleanup.enter_context(self.executor.client(api_key=key, **options)) for tenant, key in keys.items()
        }
        self.client = self.clients[TENANTS[0]]

    def status(self):
        return self.client.status().executor

    def is_well(self):
        with suppress(Unavailable), self.redis.client() as redis:
            status = self.status()
            return status.ready and status.store_reachable and status.redis_reachable and redis.keys("*:order:*")

    def fill_connection_pool(self, upload):
        """The store keeps as many connections to S3 as it has ever used at once, which is at most its threads."""
        calls = [self.client.resolve] * 40 + [self.client.delete] * 8 + [upload] * 8
        with ThreadPoolExecutor(len(calls)) as threads:
            self.s3.pause()
            for n, call in enumerate(calls):
                threads.submit(call, f"filler-{n}")
            time.sleep(3)
            self.s3.resume()
        time.sleep(2)
        eventually(self.is_well)

    def footprint(self):
        """Private memory and open files of each process. Mapped files are left out: the system drops their pages
        when it likes, which could hide a leak."""
        front, store = psutil.Process(self.executor.pid), psutil.Process(self.store.pid)
        processes = {"front": front, "engine": self.executor.engine(), "store": store}
        processes |= {f"rank {n}": rank for n, rank in enumerate(processes["engine"].children(), 1)}
        memory = {f"{name}, MiB": private_memory(process) / 2**20 for name, process in processes.items()}
        return memory | {f"{name}, open files": process.num_fds() for name, process in processes.items()}


class Fault(NamedTuple):
    name: str
    may_fail: Literal["all", "cold"] | None  # which requests; cold ones need the store for their adapter
    cause: Callable[[Site], None]

    def strike(self, site):
        self.cause(site)
        eventually(site.is_well)


def _outage(part, how):
    def cause(site):
        server, reachable = getattr(site, part), "redis_reachable" if part == "redis" else "store_reachable"
        server.kill() if how == "killed" else server.pause()
        try:
            eventually(lambda: not getattr(site.status(), reachable))
            time.sleep(_OUTAGE_SECONDS)
        finally:
            server.start() if how == "killed" else server.resume()
        # Calls that began during the outage may yet time out, and make the store look away once more.
        time.sleep(0 if part == "redis" else _LATE_TIMEOUT_SECONDS)

    return cause


def _flush_redis(site):
    with site.redis.client() as redis:
        redis.flushall()


def _spoil_pull(how):
    def cause(site):
        retries = site.executor.metrics()["loradock_pull_retries_total"]
        site.relay.faults.append(how)
        eventually(lambda: site.executor.metrics()["loradock_pull_retries_total"] > retries)
        time.sleep(1)

    return cause


def _end_executor(end, exit_code):
    def cause(site):
        engine = site.executor.engine()
        processes = [engine, *engine.children()]
        end(site.executor)
        assert site.executor.wait() == exit_code
        eventually(lambda: all(map(is_gone, processes)))
        site.executor.start()

    return cause


def private_memory(process):
    memory = process.memory_info()
    return memory.rss - memory.shared


def is_gone(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


# These end a process of the store or the executor, or take long to recover from.
FATAL = [
    Fault("S3 killed", "cold", _outage("s3", "killed")),
    Fault("store killed", "cold", _outage("store", "killed")),
    Fault("engine killed", "all", _end_executor(lambda executor: executor.engine().kill(), 1)),
    Fault("engine hung", "all", _end_executor(lambda executor: executor.engine().suspend(), 1)),
    Fault("rank killed", "all", _end_executor(lambda executor: executor.engine().children()[0].kill(), 1)),
    Fault("rank hung", "all", _end_executor(lambda executor: executor.engine().children()[0].suspend(), 1)),
    Fault("front killed", "all", _end_executor(lambda executor: executor.process.kill(), -9)),
    Fault("SIGTERM", "all", _end_executor(Executor.terminate, 0)),
]
PASSING = [
    Fault("Redis killed", None, _outage("redis", "killed")),
    Fault("store hung", "cold", _outage("store", "hung")),
    Fault("Redis hung", None, _outage("redis", "hung")),
    Fault("pull cut", "cold", _spoil_pull("cut")),  # with its connection, which other calls share
    Fault("S3 hung", "cold", _outage("s3", "hung")),
    Fault("pull damaged", None, _spoil_pull("damage")),
    Fault("Redis flushed", None, _flush_redis),
]
