"""The recency order on each kind of Redis: one server, with TLS or on a socket, a cluster, and sentinels."""

import asyncio
import subprocess
from contextlib import ExitStack, asynccontextmanager

import pytest
import redis

from gpu_executor.front.adapters.recency import Recency
from gpu_executor.front.adapters.record import ResolvedVersion
from loradock.serving.event_loop import cancel_and_wait
from testkit.services import RedisServer, free_port, program
from testkit.stack import eventually

SLOTS = 16384


class Configured(RedisServer):
    def __init__(self, *lines, sentinel=False):
        super().__init__()
        self._mode = ["--sentinel"] if sentinel else []
        lines = ["bind 127.0.0.1", f"port {self.port}", *lines]
        (self.folder / "redis.conf").write_text("\n".join(lines) + "\n")

    def command(self):
        return [program("redis-server"), str(self.folder / "redis.conf"), *self._mode]

    def ask(self, *words):
        with self.client() as client:
            return client.execute_command(*words)


@pytest.fixture
def start():
    with ExitStack() as cleanup:
        yield lambda *lines, **options: cleanup.enter_context(Configured(*lines, **options))


def version(name):
    return ResolvedVersion("tenant", name, 1, "sha256:" + "0" * 64, 1, "", "")


@asynccontextmanager
async def executors(url):
    """Yields a check that a new order of one executor, and its status, reach another."""
    writer = Recency(url, "model", "writer")
    reader = Recency(url, "model", "reader")
    order = []
    writing = asyncio.create_task(writer.write_behind(lambda: list(order), lambda: b"status"))

    async def fleet_of_a_newcomer():
        newcomer = Recency(url, "model", "newcomer")
        try:
            return await newcomer.read_fleet()
        finally:
            await newcomer.close()

    async def check(*names):
        order[:] = map(version, names)
        expected = [("tenant", one.reference) for one in reversed(order)]
        async with asyncio.timeout(90):
            while await reader.read_hottest(8) != expected or not writer.reachable:
                assert not writing.done(), writing.exception()
                await asyncio.sleep(0.05)
            # A newcomer may ask a node that has not yet heard of a failover, and then finds no fleet.
            while not (fleet := await fleet_of_a_newcomer()):
                await asyncio.sleep(0.05)
        assert fleet == [b"status"]

    try:
        yield check
    finally:
        writing.cancel()
        await writer.close()
        await reader.close()


async def test_the_writer_ends_at_whichever_turn_of_the_loop_it_is_cancelled(start, monkeypatch):
    monkeypatch.setattr("gpu_executor.front.adapters.recency._BATCH_SECONDS", 0)
    monkeypatch.setattr("loradock.serving.event_loop._REPEAT_SECONDS", 0.01)
    recency = Recency(start().url, "model", "writer")
    for turns in range(40):
        writing = asyncio.create_task(recency.write_behind(list, lambda: b"status"))
        for _ in range(turns):
            await asyncio.sleep(0)
        async with asyncio.timeout(60):
            await cancel_and_wait([writing])
        assert writing.cancelled()
    await recency.close()


async def test_one_server_by_tls_and_by_socket(start, tmp_path):
    cert = tmp_path / "cert.pem"
    key = tmp_path / "key.pem"
    new_key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-keyout", key]
    names = ["-subj", "/CN=redis", "-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run(["openssl", "req", "-x509", *new_key, *names, "-out", cert], check=True, capture_output=True)
    port = free_port()
    tls = [f"tls-port {port}", f"tls-cert-file {cert}", f"tls-key-file {key}", "tls-auth-clients no"]
    server = start(*tls, "unixsocket redis.sock", "user me on >p@ss/word ~* +@all")
    urls = [
        f"redis://me:p%40ss%2Fword@127.0.0.1:{port}/1?ssl=true&ssl_ca_certs={cert}",
        f"rediss://127.0.0.1:{port}/2?ssl_ca_certs={cert}",
        f"unix://{server.folder}/redis.sock?db=3",
    ]
    for url in urls:
        async with executors(url) as check:
            await check("a", "b")
    assert set(server.ask("INFO", "keyspace")) == {"db1", "db2", "db3"}


def start_cluster(start, replicas):
    """Three masters, and the replicas of the one that has loradock's keys. That one comes first."""
    nodes = []
    for _ in range(3 + replicas):
        bus_port = free_port()
        lines = ["cluster-enabled yes", f"cluster-port {bus_port}", "cluster-node-timeout 1000"]
        node = start(*lines, "repl-diskless-sync-delay 0")
        for other in nodes:
            other.ask("CLUSTER", "MEET", "127.0.0.1", node.port, bus_port)
        nodes.append(node)
    slot = nodes[0].ask("CLUSTER", "KEYSLOT", "{loradock}")
    for node, slots in zip(nodes, [(slot, slot), (0, slot - 1), (slot + 1, SLOTS - 1)], strict=False):
        node.ask("CLUSTER", "ADDSLOTSRANGE", *slots)
    eventually(lambda: all("cluster_state:ok" in node.ask("CLUSTER", "INFO") for node in nodes))
    for replica in nodes[3:]:
        replica.ask("CLUSTER", "REPLICATE", nodes[0].ask("CLUSTER", "MYID"))
        eventually(lambda replica=replica: replica.ask("INFO", "replication").get("master_link_status") == "up")
    return nodes


async def test_cluster_through_a_node_that_has_none_of_the_keys_and_through_a_failover(start):
    owner, second, third, replica = start_cluster(start, replicas=1)
    async with executors(f"redis+cluster://127.0.0.1:{free_port()},{second.address},{third.address}") as check:
        await check("a", "b")
        assert owner.ask("DBSIZE") == 3
        owner.kill()
        await check("b", "c")
        assert replica.ask("INFO", "replication")["role"] == "master"


async def test_cluster_that_is_unreachable_is_no_failure():
    recency = Recency(f"redis+cluster://127.0.0.1:{free_port()}", "model", "executor")
    writing = asyncio.create_task(recency.write_behind(list, bytes))
    while recency.reachable and not writing.done():
        await asyncio.sleep(0.05)
    assert not writing.done()
    writing.cancel()
    await recency.close()


async def test_sentinels_with_their_own_password_through_a_failover(start):
    master = start("repl-diskless-sync-delay 0")
    replica = start(f"replicaof 127.0.0.1 {master.port}")
    eventually(lambda: replica.ask("INFO", "replication")["master_link_status"] == "up")
    watching = [f"sentinel monitor main 127.0.0.1 {master.port} 1", "sentinel down-after-milliseconds main 1000"]
    sentinel = start(*watching, "sentinel failover-timeout main 3000", sentinel=True)
    eventually(lambda: sentinel.ask("SENTINEL", "REPLICAS", "main"))
    sentinel.ask("ACL", "SETUSER", "default", "resetpass", ">secret")
    with pytest.raises(redis.AuthenticationError):
        sentinel.ask("PING")

    url = f"redis+sentinel://127.0.0.1:{free_port()},{sentinel.address}/main/2?sentinel_password=secret"
    async with executors(url) as check:
        await check("a", "b")
        master.kill()
        await check("b", "c")
    assert set(replica.ask("INFO", "keyspace")) == {"db2"}
