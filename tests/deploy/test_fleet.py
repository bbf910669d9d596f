"""Three executors on one store and one Redis, behind HAProxy as deploy/haproxy configures it.

Suspending an executor's engine process holds its streams open for as long as a test needs, while its health stays up.
"""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass

import pytest

from loradock.client import Client, Generation
from loradock.errors import InvalidArgument, Unavailable
from testkit.models import Reference, make_adapter
from testkit.services import Haproxy, RedisServer
from testkit.stack import Executor, Store, eventually

PROMPT = [5, 6, 7]
NAMES = [f"adapter-{n}" for n in range(12)]
LONG = 300  # tokens: far more than a model makes before the test can suspend it


@dataclass
class Fleet:
    executors: list[Executor]
    proxy: Haproxy
    client: Client
    adapters: dict
    model: object

    def generate(self, name, tokens=4, client=None):
        options = {"max_tokens": tokens, "temperature": 0, "ignore_eos": True, "timeout": 200}
        return (client or self.client).generate(PROMPT, adapter=name, **options)

    def check(self, name, answer, tokens=4):
        assert len(answer.token_ids) == tokens
        Reference(self.model, self.adapters[name]).assert_greedy(PROMPT, answer.token_ids[:32], answer.logprobs[:32])

    def served(self):
        return [status(executor).slot_hits + status(executor).slot_misses for executor in self.executors]

    def home(self, name):
        """The executor that answers for `name` while the fleet is idle."""
        before = self.served()
        self.generate(name)
        (index,) = eventually(lambda: [n for n, count in enumerate(self.served()) if count > before[n]])
        return self.executors[index]

    def name_at(self, executor):
        return next(name for name in NAMES if self.home(name) is executor)

    def hold_stream(self, name, executor, client=None):
        """Begins a stream and suspends the engine. Returns a function that reads the whole answer."""
        engine = executor.engine()
        stream = (client or self.client).stream(PROMPT, adapter=name, max_tokens=LONG, temperature=0, ignore_eos=True)
        first = next(stream)
        engine.suspend()
        return lambda: Generation.join([first, *stream])


def status(executor):
    with executor.client() as client:
        return client.status().executor


@pytest.fixture(scope="module")
def servers(tiny_llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("fleet")
    adapters = {name: make_adapter(folder / name, tiny_llama, seed=n) for n, name in enumerate(NAMES)}
    with ExitStack() as cleanup:
        redis, store = cleanup.enter_context(RedisServer()), cleanup.enter_context(Store(tiny_llama))
        executors = [Executor(tiny_llama, store.address, redis_url=redis.url, grace=200) for _ in range(3)]
        executors[1].flags["drain_delay"] = 10  # as in deploy/kubernetes
        for executor in executors:
            cleanup.callback(executor.close)
        proxy = cleanup.enter_context(Haproxy([executor.address for executor in executors], [store.address]))
        client = cleanup.enter_context(Client(proxy.address))
        for name, adapter in adapters.items():
            client.upload(name, adapter)
        yield Fleet(executors, proxy, client, adapters, tiny_llama)


@pytest.fixture
def fleet(servers):
    """With all three executors running, whatever the last test did to them."""
    with ThreadPoolExecutor() as threads:
        list(threads.map(Executor.start, servers.executors))
    for executor in servers.executors:
        executor.engine().resume()
    eventually(lambda: servers.proxy.up() >= {executor.address for executor in servers.executors})
    return servers


def test_each_adapter_stays_on_one_executor(fleet):
    homes = {name: fleet.home(name) for name in NAMES}
    assert set(homes.values()) == set(fleet.executors)
    loads = [status(executor).slot_loads for executor in fleet.executors]
    assert all(fleet.home(f"{name}@1") is home for name, home in homes.items())
    assert [status(executor).slot_loads for executor in fleet.executors] == loads
    eventually(lambda: len(fleet.client.status().fleet) == 2)


def test_a_popular_adapter_spills_to_other_executors(fleet):
    home = fleet.home(NAMES[0])
    home.engine().suspend()
    with ThreadPoolExecutor(9) as threads:
        try:
            answers = [threads.submit(fleet.generate, NAMES[0]) for _ in range(9)]
            eventually(lambda: any(answer.done() for answer in answers))
        finally:
            home.engine().resume()
    for answer in answers:
        fleet.check(NAMES[0], answer.result())


def test_one_channel_has_256_streams_open_at_the_executors(fleet):
    def open_requests():
        return sum(executor.metrics()["loradock_open_requests"] for executor in fleet.executors)

    def read(name):
        return Generation.join(list(fleet.client.stream(PROMPT, adapter=name, max_tokens=1, temperature=0)))

    names = [NAMES[n % len(NAMES)] for n in range(256)]
    with ThreadPoolExecutor(len(names)) as threads, ExitStack() as frozen:
        for executor in fleet.executors:
            frozen.enter_context(executor.engine_frozen())
        answers = threads.map(read, names)
        eventually(lambda: open_requests() == len(names))
    expected = {name: fleet.generate(name, tokens=1).token_ids for name in NAMES}
    assert [answer.token_ids for answer in answers] == [expected[name] for name in names]


def test_killing_an_executor_fails_only_its_own_open_streams(fleet):
    victim, *others = fleet.executors
    names = {executor: fleet.name_at(executor) for executor in fleet.executors}
    streams = {executor: fleet.hold_stream(name, executor) for executor, name in names.items()}
    accepted = victim.metrics()["loradock_prompt_tokens_total"]
    engine = victim.engine()
    with ThreadPoolExecutor() as threads:
        not_begun = threads.submit(fleet.generate, names[victim])
        try:
            eventually(lambda: victim.metrics()["loradock_prompt_tokens_total"] > accepted)
        finally:
            victim.kill()
            engine.kill()
            for executor in others:
                executor.engine().resume()

    with pytest.raises(Unavailable):  # a retry would repeat what the caller has already read
        streams[victim]()
    fleet.check(names[victim], not_begun.result())
    for executor in others:
        fleet.check(names[executor], streams[executor](), LONG)
    for name in NAMES:
        fleet.check(name, fleet.generate(name))


def test_draining_an_executor_fails_nothing(fleet):
    leaver = fleet.executors[1]
    name = fleet.name_at(leaver)

    def refuses_calls():
        with leaver.client(retries=0) as direct:
            try:
                direct.generate([], timeout=30)
            except (InvalidArgument, Unavailable) as error:
                return isinstance(error, Unavailable)

    with Client(fleet.proxy.address, retries=0) as client, ThreadPoolExecutor(8) as threads:
        stream = fleet.hold_stream(name, leaver, client)
        leaver.terminate()
        answers = []

        def keep_asking():
            answers.append(threads.submit(fleet.generate, name, client=client))
            return refuses_calls()

        try:
            eventually(keep_asking)
            assert leaver.address not in fleet.proxy.up()
            fleet.check(name, fleet.generate(name, client=client))
        finally:
            leaver.engine().resume()
        fleet.check(name, stream(), LONG)
        expected = fleet.generate(name).token_ids
        assert all(answer.result().token_ids == expected for answer in answers)
    assert leaver.wait() == 0
