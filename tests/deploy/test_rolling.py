"""Replicas behind one name and no proxy, which are replaced one by one while clients go on calling."""

import asyncio
import itertools
import queue
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import grpc
import pytest

from gpu_executor.front.adapters.store_client import StoreClient
from loradock.client import AsyncClient, Client
from loradock.errors import Unavailable
from loradock.rpc import ChannelSecurity, open_channel
from loradock.v1.adapter_store_pb2_grpc import AdapterStoreServiceStub
from testkit.services import free_port
from testkit.stack import Executor, Store, eventually
from tests.support.dns import Dns


class Replicas:
    """Servers with one port, each on a loopback address of its own, as pods are behind a headless service."""

    def __init__(self, make, cleanup):
        self._make = make
        self._cleanup = cleanup
        self._dns = cleanup.enter_context(Dns())
        self._port = free_port()
        self._hosts = (f"127.0.0.{n}" for n in itertools.count(2))
        self.address = self._dns.target(self._port)

    def add(self):
        host = next(self._hosts)
        server = self._make(host=host, port=self._port, grace=200)
        server.address = f"{host}:{self._port}"
        self._cleanup.enter_context(server)
        self._dns.hosts.append(host)
        return server

    def remove(self, server):
        assert server.wait() == 0
        self._dns.hosts.remove(server.flags["host"])


@pytest.fixture
def cleanup():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def stores(tiny_llama, tmp_path, cleanup):
    return Replicas(lambda **flags: Store(tiny_llama, data_dir=tmp_path / "data", **flags), cleanup)


def refuses(server, call):
    with Client(server.address, retries=0) as direct:
        try:
            call(direct)
        except Unavailable as error:
            return error.reason == "STOPPING"
    return False


@contextmanager
def draining(store):
    """An upload that sends nothing keeps the store in its grace period, where it turns new calls away."""
    messages = queue.SimpleQueue()
    with open_channel(store.address) as channel:
        stub = AdapterStoreServiceStub(channel)
        upload = stub.UploadAdapter.future(iter(messages.get, None))
        grpc.channel_ready_future(channel).result(60)
        with Client(store.address) as direct:
            direct.models()  # by its answer, the store has picked up the earlier call
        store.terminate()
        try:
            eventually(lambda: refuses(store, Client.models))
            yield
        finally:
            upload.cancel()
            messages.put(None)


async def test_calls_leave_a_draining_store_for_one_that_the_name_has_gained(stores, tiny_llama, tiny_adapters):
    old = stores.add()
    executor_side = StoreClient(stores.address, ChannelSecurity(), None, tiny_llama.name, timeout=30)
    async with AsyncClient(stores.address) as aio:
        with Client(stores.address, retries=1) as client:
            first = client.upload("a", tiny_adapters["a"]).version
            await aio.models()
            await executor_side.resolve("default", "a")

            with draining(old):
                with pytest.raises(Unavailable, match="The server is stopping"):
                    client.set_alias("a@1", "stable")
                with pytest.raises(Unavailable, match="The server is stopping"):
                    await executor_side.resolve("default", "a")
                assert client.ready() is False

                stores.add()
                assert client.upload("a", tiny_adapters["b"]).version.version == 2
                assert await aio.rollback("a") == first
                assert await asyncio.to_thread(client.pull, "a", old.folder / "pulled") == first
                version = (await executor_side.resolve("default", "a")).version
                assert bytes(await executor_side.pull(version, 60)) == (old.folder / "pulled").read_bytes()
                assert executor_side.reachable

            stores.remove(old)
            eventually(lambda: client.models())
            assert (await executor_side.resolve("default", "a")).version == version
    await executor_side.close()


@contextmanager
def traffic(*calls):
    """Makes each call over and over, and raises the first failure. Yields a function that waits for more of each."""
    counts = [0] * len(calls)
    over = threading.Event()

    def repeat(index):
        while not over.is_set():
            calls[index]()
            counts[index] += 1

    def go_on():
        before = list(counts)
        for index, loop in enumerate(loops):
            eventually(lambda index=index, loop=loop: loop.done() or counts[index] > before[index] + 2)

    with ThreadPoolExecutor(len(calls)) as threads:
        loops = [threads.submit(repeat, index) for index in range(len(calls))]
        try:
            yield go_on
        finally:
            over.set()
    for loop in loops:
        loop.result()


@pytest.mark.slow
def test_rolling_every_store_and_executor_fails_no_request(stores, cleanup, tiny_llama, tiny_adapters):
    executors = Replicas(lambda **flags: Executor(tiny_llama, stores.address, **flags), cleanup)
    store = stores.add()
    executor = executors.add()
    client = cleanup.enter_context(Client(executors.address, stores.address))
    client.upload("a", tiny_adapters["a"])
    options = {"max_tokens": 8, "temperature": 0, "ignore_eos": True}
    expected = client.generate([5, 6, 7], adapter="a", **options).token_ids
    numbers = itertools.count()

    def generate():
        answer = client.generate([5, 6, 7], adapter="a", **options)
        assert (answer.token_ids, answer.adapter_stale) == (expected, False)

    def upload_and_stream():
        name = f"new-{next(numbers)}"
        assert client.upload(name, tiny_adapters["a"]).version.version == 1
        parts = client.stream([5, 6, 7], adapter=name, **options)
        assert [token for part in parts for token in part.token_ids] == list(expected)

    with traffic(generate, upload_and_stream, lambda: client.set_alias("a@1", "stable")) as go_on:
        for holds_a_call in (True, False, False):
            successor = stores.add()
            if holds_a_call:
                with draining(store):
                    go_on()
            else:
                store.terminate()
            stores.remove(store)
            store = successor
            go_on()

        executors.add()
        with executor.engine_frozen():  # its open requests keep it in its grace period
            eventually(lambda: executor.metrics()["loradock_open_requests"] > 0)
            executor.terminate()
            eventually(lambda: refuses(executor, lambda direct: direct.tokenize("x")))
            generate()
        executors.remove(executor)
        go_on()
