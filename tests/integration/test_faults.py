"""The two services as separate processes on real Redis and S3, and each way in which one of them can fail."""

import itertools
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from loradock.client import Generation
from loradock.errors import DataLoss, FailedPrecondition, LoradockError, NotFound, Unavailable
from loradock.v1 import executor_pb2 as pb
from loradock.v1.adapter_store_pb2 import SetPinRequest
from loradock.v1.executor_pb2_grpc import ExecutorServiceStub
from testkit.faults import is_gone
from testkit.models import make_adapter
from testkit.relay import Relay
from testkit.services import RedisServer, S3Server
from testkit.stack import Executor, Store, eventually
from testkit.traffic import PROMPT, ask, check, is_idle, open_stream, resident, streams_running, variant
from tests.support.store_calls import stub

ORDER = "{loradock}:v1:order:tiny-llama:first"
_numbers = itertools.count(1)
# Makes SIGUSR1 raise, wherever the process is, what torch raises when the GPU faults.
GPU_FAULT = """
import signal

def fault(*_):
    raise RuntimeError("CUDA error: an illegal memory access was encountered")

signal.signal(signal.SIGUSR1, fault)
"""


@pytest.fixture(scope="module")
def redis():
    with RedisServer() as redis:
        yield redis


@pytest.fixture(scope="module")
def s3():
    with S3Server() as s3:
        yield s3


@pytest.fixture(scope="module")
def store(s3, tiny_llama, tiny_adapters):
    with Store(tiny_llama, s3) as store, store.client() as client:
        for name, folder in tiny_adapters.items():
            client.upload(name, folder)
        yield store


@pytest.fixture(scope="module")
def relay(store):
    with Relay(store.port) as relay:
        yield relay


@pytest.fixture(scope="module")
def executor(relay, redis, tiny_llama):
    flags = {"executor_id": "first", "max_slots": 3, "max_batch": 8, "pool_size": "1280KiB", "grace": 240}
    executor = Executor(tiny_llama, relay.address, redis_url=redis.url, store_timeout=4, **flags)
    (executor.folder / "sitecustomize.py").write_text(GPU_FAULT)
    executor.env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(executor.folder), os.environ.get("PYTHONPATH")]))
    with executor:
        yield executor


@pytest.fixture
def client(executor, store):
    """Starts again whatever the test before has ended."""
    store.start()
    with executor.start().client(store_address=store.address, retries=0) as client:
        eventually(lambda: (status := client.status().executor).store_reachable and status.redis_reachable)
        yield client


@pytest.fixture
def fresh(client, tmp_path, tiny_adapters):
    """Uploads an adapter that no executor has seen, and returns its name and folder."""

    def upload():
        name = f"fresh{(number := next(_numbers))}"
        client.upload(name, folder := variant(tiny_adapters["a"], tmp_path / name, number))
        return name, folder

    return upload


@pytest.fixture
def streams(client, tiny_llama, tiny_adapters):
    """Runs streams on the base and on one adapter for as long as the test does."""
    with streams_running(client, tiny_llama, {None: None, "a": tiny_adapters["a"]}) as wait_for_more:
        yield wait_for_more


def order_in(redis):
    with redis.client() as connection:
        return [member.removeprefix("default/").partition("@")[0] for member in connection.zrange(ORDER, 0, -1)]


def use(client, names):
    for name in names:
        ask(client, name, max_tokens=2)


def test_redis_shows_the_eviction_order(client, redis):
    use(client, "abc")
    eventually(lambda: order_in(redis) == ["a", "b", "c"])
    use(client, "a")
    eventually(lambda: order_in(redis) == ["b", "c", "a"] == resident(client))


def test_the_victim_is_the_first_in_redis_and_comes_back_from_host_memory(client, redis, fresh):
    name, _ = fresh()
    use(client, ["c", "a", "b", name])
    eventually(lambda: order_in(redis) == ["a", "b", name])
    before = client.status().executor
    use(client, "c")
    after = client.status().executor
    assert (after.host_cache_hits, after.host_cache_misses) == (before.host_cache_hits + 1, before.host_cache_misses)


@pytest.mark.parametrize("fault", ["killed", "hung", "flushed"])
def test_no_stream_notices_redis_fail_and_the_order_is_written_back(client, redis, fresh, streams, tiny_llama, fault):
    name, folder = fresh()
    if fault != "flushed":
        redis.kill() if fault == "killed" else redis.pause()
        eventually(lambda: client.status().executor.redis_reachable is False)
    check(ask(client, name), tiny_llama, folder)
    streams()
    redis.resume() if fault == "hung" else redis.start()
    if fault == "flushed":
        eventually(lambda: name in order_in(redis))
        redis.client().flushall()
    eventually(lambda: {"a", name} <= set(order_in(redis)) and client.status().executor.redis_reachable)


@pytest.mark.parametrize("fault", ["store killed", "store hung", "S3 hung"])
def test_adapters_that_are_here_outlast_the_store(client, executor, store, s3, fresh, streams, tiny_llama, fault):
    (cached, cached_folder), (cold, cold_folder) = fresh(), fresh()
    use(client, [cached, "b", "a", "c"])
    eventually(lambda: cached not in resident(client))
    failing = s3 if fault == "S3 hung" else store
    failing.kill() if fault == "store killed" else failing.pause()
    try:
        with pytest.raises(Unavailable, match="store"):
            ask(client, cold, timeout=3)
        eventually(lambda: not client.status().executor.store_reachable)
        check(ask(client, cached), tiny_llama, cached_folder)
        streams()
        assert client.ready()
    finally:
        failing.start() if fault == "store killed" else failing.resume()
    eventually(lambda: client.status().executor.store_reachable)
    check(ask(client, cold), tiny_llama, cold_folder)
    assert executor.metrics()["loradock_stale_answers_total"] > 0


@pytest.mark.parametrize("fault", ["cut", "damage"])
def test_a_bad_pull_is_tried_again(client, executor, relay, fresh, streams, tiny_llama, fault):
    name, folder = fresh()
    before = executor.metrics()["loradock_pull_retries_total"]
    relay.faults.append(fault)
    check(ask(client, name), tiny_llama, folder)
    assert executor.metrics()["loradock_pull_retries_total"] > before


def test_an_adapter_that_never_arrives_whole_never_reaches_a_slot(client, relay, fresh, streams, tiny_llama):
    name, folder = fresh()
    relay.faults += ["damage"] * 1000
    try:
        with pytest.raises(DataLoss, match="digest"):
            ask(client, name)
    finally:
        relay.faults.clear()
    assert name not in resident(client)
    check(ask(client, name), tiny_llama, folder)


@pytest.mark.parametrize("fault", ["vanished", "damaged"])
def test_a_lost_blob_fails_only_its_own_requests(client, store, s3, fresh, streams, tiny_llama, fault):
    name, folder = fresh()
    bucket = s3.client()
    blobs = [entry for entry in bucket.list_objects_v2(Bucket=s3.bucket)["Contents"] if "/blobs/" in entry["Key"]]
    size = client.resolve(name).size_bytes
    (blob,) = (blob for blob in blobs if f"/{name}." in blob["Key"] and blob["Size"] == size)
    if fault == "vanished":
        bucket.delete_object(Bucket=s3.bucket, Key=blob["Key"])
    else:
        bucket.put_object(Bucket=s3.bucket, Key=blob["Key"], Body=bytes(blob["Size"]))
    for staged in store.folder.glob("data/**/blob-*"):
        staged.unlink()
    with pytest.raises(DataLoss):
        ask(client, name)
    client.upload(name, folder)
    check(ask(client, name), tiny_llama, folder)


@contextmanager
def then_cancelled(executor, adapter, n=1):
    request = pb.GenerateRequest(prompt_ids={"ids": PROMPT}, adapter=adapter, max_tokens=1000, ignore_eos=True, n=n)
    with grpc.insecure_channel(executor.address) as channel:
        call = ExecutorServiceStub(channel).GenerateStream(pb.GenerateStreamRequest(request=request))
        yield call
        assert call.cancel()
        eventually(lambda: executor.metrics()["loradock_open_requests"] == 0)


def test_cancels_in_every_state_and_a_delete_release_everything_once(client, executor, relay, fresh, tiny_llama):
    (running, _), (loading, _) = fresh(), fresh()
    known = executor.metrics()["loradock_known_adapters"]
    before = client.status().executor
    with then_cancelled(executor, running, n=32) as call:  # 8 run, and the others are queued
        next(call)
        eventually(lambda: (status := client.status().executor).queued_requests and status.running_requests)
    relay.flowing.clear()
    try:
        with then_cancelled(executor, loading):
            assert relay.holding.wait(60)
    finally:
        relay.flowing.set()
    client.delete(running)
    client.delete(loading)
    eventually(lambda: executor.metrics()["loradock_known_adapters"] <= known)
    eventually(lambda: is_idle(client) and not {running, loading, ""} & set(resident(client)))
    assert client.status().executor.host_cache_used_bytes == before.host_cache_used_bytes
    check(ask(client), tiny_llama)


def test_a_request_whose_version_is_pruned_before_it_arrives_is_told_to_try_again(client, relay, fresh, tiny_llama):
    name, _ = fresh()
    _, newer = fresh()
    with ThreadPoolExecutor(1) as threads:
        relay.flowing.clear()
        try:
            overtaken = threads.submit(ask, client, name)
            assert relay.holding.wait(60)
            client.upload(name, newer, keep=1)
            relay.faults.append("cut")
        finally:
            relay.flowing.set()
    with pytest.raises(Unavailable) as caught:
        overtaken.result()
    assert caught.value.reason == "ADAPTER_CHANGED"
    check(ask(client, name), tiny_llama, newer)


def test_one_request_id_runs_through_both_services_logs(client, executor, store, fresh):
    ask(client, fresh()[0], request_id="trace-me")

    def methods(process):
        return {event.get("method") for event in process.events() if event.get("request_id") == "trace-me"}

    eventually(lambda: "Generate" in methods(executor) and {"ResolveAdapter", "PullAdapter"} <= methods(store))


def test_pins_leave_a_slot_and_room_in_the_pool(client, tmp_path, tiny_llama, tiny_adapters):
    client.upload("large", make_adapter(tmp_path, tiny_llama, r=144))
    with pytest.raises(FailedPrecondition, match="--pool-size"):
        client.pin("large")
    with pytest.raises(NotFound):
        client.pin("absent")
    for name in "aba":
        client.pin(name)
    with pytest.raises(FailedPrecondition, match="--max-slots"):
        client.pin("c")
    check(ask(client, "c"), tiny_llama, tiny_adapters["c"])
    eventually(lambda: {slot.name for slot in client.status().executor.slots if slot.pinned} == {"a", "b"})
    client.unpin("a")
    client.unpin("b")
    eventually(lambda: not any(slot.pinned for slot in client.status().executor.slots))


@pytest.mark.parametrize("way", ["upload", "rollback", "another executor"])
def test_a_version_that_is_too_large_to_pin_serves_unpinned(client, store, tmp_path, tiny_llama, tiny_adapters, way):
    def pinned():
        return [slot.version for slot in client.status().executor.slots if slot.pinned]

    name = f"growing{next(_numbers)}"
    large = make_adapter(tmp_path, tiny_llama, r=144)
    first = client.upload(name, large).version
    if way == "another executor":  # one with a larger pool
        stub(store).SetPin(SetPinRequest(name=name, pinned=True, max_pins=2))
    else:
        client.upload(name, tiny_adapters["a"])
        client.pin(name)
        eventually(lambda: pinned() == [2])
        client.upload(name, large) if way == "upload" else client.rollback(name)
    try:
        client.unpin("a")  # returns after the executor's next look at the pins
        check(ask(client, name), tiny_llama, large)
        status = eventually(lambda: is_idle(client) and client.status().executor)
        (slot,) = (slot for slot in status.slots if slot.digest == first.digest)
        assert slot.size_bytes > 0.75 * status.pool_bytes
        assert not slot.pinned
        small = client.upload(name, tiny_adapters["a"]).version
        eventually(lambda: pinned() == [small.version])
    finally:
        client.delete(name)
        eventually(lambda: not pinned() and name not in resident(client))


def test_an_outage_brings_back_nothing_that_was_withdrawn_before_it(client, store, fresh):
    def served_by(reference):
        return ask(client, reference, max_tokens=1).adapter_version

    (rolled, _), (tried, _), (last, _), (_, folder) = fresh(), fresh(), fresh(), fresh()
    for name in (rolled, tried):
        served_by(name)
        client.upload(name, folder, promote=name == rolled)
    client.set_canary(f"{tried}@2", 1)
    assert [served_by(rolled), served_by(tried), served_by(last)] == [2, 2, 1]
    eventually(lambda: last in resident(client))
    client.rollback(rolled)
    client.rollback(tried)
    client.delete(last)
    eventually(lambda: last not in resident(client))  # so the executor has heard of the earlier changes too
    store.kill()
    eventually(lambda: not client.status().executor.store_reachable)
    assert [served_by(rolled), served_by(tried)] == [1, 1]


def test_a_new_executor_copies_the_fleets_hottest_and_a_delete_frees_both(client, store, redis, fresh, tiny_llama):
    name, _ = fresh()
    use(client, ["a", "b", name])
    eventually(lambda: order_in(redis) == ["a", "b", name])
    with (
        Executor(tiny_llama, store.address, redis_url=redis.url, executor_id="second", max_slots=2) as second,
        second.client() as other,
    ):
        eventually(lambda: set(resident(other)) == {"b", name})

        def fleet():
            return {one.executor_id: {slot.name for slot in one.slots} for one in client.status().fleet}

        eventually(lambda: fleet() == {"second": {"b", name}})
        used = other.status().executor.host_cache_used_bytes
        client.delete(name)
        eventually(lambda: fleet() == {"second": {"b"}} and resident(client) == ["a", "b"])
        assert other.status().executor.host_cache_used_bytes < used
    eventually(lambda: not fleet())


def test_sigterm_drains_and_a_restart_brings_back_pins_and_the_hottest(
    client, executor, store, redis, fresh, tiny_llama, tiny_adapters
):
    pinned, _ = fresh()
    client.pin(pinned)
    use(client, "abc")
    eventually(lambda: set(order_in(redis)) == {pinned, "b", "c"})
    stream = open_stream(client, "c", max_tokens=300, n=16)
    first = next(stream)
    with executor.engine_frozen():
        assert executor.metrics()["loradock_open_requests"] == 16
        executor.terminate()
        eventually(lambda: not client.ready())
        assert not client.status().executor.ready
        with pytest.raises(Unavailable, match="stopping"):
            ask(client)
    check(Generation.join([first, *stream]), tiny_llama, tiny_adapters["c"])
    assert executor.wait() == 0

    store.kill()  # the executor must not need it to start
    with executor.start().client(store_address=store.address) as client:
        check(ask(client), tiny_llama)
        store.start()
        eventually(lambda: set(resident(client)) == {pinned, "b", "c"})
        assert [slot.name for slot in client.status().executor.slots if slot.pinned] == [pinned]
        client.unpin(pinned)


@pytest.mark.parametrize(("number", "cause"), [(signal.SIGKILL, "signal 9"), (signal.SIGUSR1, "CUDA error")])
def test_when_the_engine_dies_or_faults_every_stream_ends_and_the_executor_exits(client, executor, number, cause):
    with grpc.insecure_channel(executor.address) as channel, ThreadPoolExecutor(1) as threads:
        health = HealthStub(channel).Watch(HealthCheckRequest())
        assert next(health).status == HealthCheckResponse.SERVING
        stream = open_stream(client, "a", n=32)
        next(stream)
        with executor.engine_frozen():
            waiting = threads.submit(ask, client, "b")
            eventually(lambda: executor.metrics()["loradock_open_requests"] == 33)
            executor.engine().send_signal(number)
        for finish in waiting.result, lambda: list(stream):
            with pytest.raises(Unavailable, match="engine failed"):
                finish()
        assert next(health).status == HealthCheckResponse.NOT_SERVING
    assert executor.wait() == 1
    assert any(cause in event.get("cause", "") for event in executor.events())


def test_an_engine_that_hangs_is_killed_every_stream_ends_and_the_executor_exits(store, tiny_llama):
    with Executor(tiny_llama, store.address, step_timeout=2) as executor, executor.client() as client:
        engine = executor.engine()
        stream = open_stream(client, n=8)
        next(stream)
        engine.suspend()
        with pytest.raises(Unavailable, match="engine failed"):
            list(stream)
        assert executor.wait() == 1
        assert any("silent for 2 seconds (--step-timeout)" in event.get("cause", "") for event in executor.events())
        assert is_gone(engine)


def test_a_killed_front_leaves_no_engine(client, executor):
    stream = open_stream(client, "a", n=32)
    next(stream)
    engine = executor.engine()
    executor.kill()
    with pytest.raises(LoradockError):
        list(stream)
    eventually(lambda: is_gone(engine))
