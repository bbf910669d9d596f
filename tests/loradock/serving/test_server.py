import asyncio
import json
import logging
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import grpc
import pytest

from loradock.client import AsyncClient, Client
from loradock.errors import FailedPrecondition, Internal, Unauthenticated, Unavailable
from loradock.serving.logs import JsonFormatter, TextFormatter
from loradock.serving.server import Server
from loradock.serving.settings import ServerSettings
from loradock.v1 import executor_pb2 as pb

SETTINGS = ServerSettings(port=0)


class Gated:
    """A service with one RPC, which starts and answers when it is told to."""

    name = "loradock.v1.ExecutorService"

    def __init__(self, calls):
        self.calls = calls
        self.may_start, self.may_answer, self.called = asyncio.Event(), asyncio.Event(), asyncio.Event()

    def register(self, server):
        handler = grpc.unary_unary_rpc_method_handler(self.pin, pb.PinAdapterRequest.FromString, lambda _: b"")
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(self.name, {"PinAdapter": handler})])

    async def pin(self, request, context):
        async with self.calls.handle(context, "PinAdapter"):
            if request.name == "bug":
                raise KeyError("a detail for the log only")
            self.called.set()
            await self.may_answer.wait()
            return pb.PinAdapterResponse()

    async def start(self):
        await self.may_start.wait()

    async def leave(self):
        pass

    async def close(self):
        pass


@pytest.fixture
async def running(request):
    server = Server(replace(SETTINGS, **getattr(request, "param", {})))
    service = Gated(server.calls)
    service.may_start.set()
    await server.start([service])
    async with AsyncClient(server.address, retries=0) as client:
        yield server, service, client
    await server.stop()


async def test_a_starting_server_is_not_serving_and_refuses_calls():
    server = Server(SETTINGS)
    service = Gated(server.calls)
    starting = asyncio.create_task(server.start([service]))
    async with AsyncClient(server.address, retries=0) as client:
        assert not await client.ready(timeout=30)
        with pytest.raises(Unavailable, match="starting"):
            await client.pin("a")
        service.may_start.set()
        await starting
        assert await client.ready()
    await server.stop()


async def test_a_drain_refuses_new_calls_and_waits_for_open_ones(running):
    server, service, client = running
    call = asyncio.create_task(client.pin("a"))
    await service.called.wait()
    draining = asyncio.create_task(server.drain())
    assert not await client.ready()
    with pytest.raises(Unavailable, match="stopping"):
        await client.pin("a")
    assert not draining.done()
    service.may_answer.set()
    await asyncio.gather(call, draining)


@pytest.mark.parametrize("running", [{"drain_delay": 600}], indirect=True)
async def test_calls_are_still_taken_during_the_drain_delay(running):
    server, service, client = running
    service.may_answer.set()
    draining = asyncio.create_task(server.drain())
    assert not await client.ready()
    await client.pin("a")
    draining.cancel()


@pytest.mark.parametrize("running", [{"grace": 0.1}], indirect=True)
async def test_a_call_that_outlasts_the_grace_is_unavailable(running):
    server, service, client = running
    call = asyncio.create_task(client.pin("a"))
    await service.called.wait()
    await server.drain()
    await server.stop()
    with pytest.raises(Unavailable):
        await call


async def test_a_call_that_arrives_as_the_server_stops_is_unavailable(running):
    server, _, _ = running
    with Client(server.address, retries=0) as client, ThreadPoolExecutor(8) as threads:
        assert await asyncio.to_thread(client.ready, timeout=60)
        calls = [threads.submit(client.pin, "a") for _ in range(8)]
        time.sleep(0.3)  # blocks the server, so that the calls wait inside gRPC
        await server.stop()
        assert {type(await asyncio.to_thread(call.exception)) for call in calls} == {Unavailable}


async def test_a_bug_is_internal_and_its_details_stay_in_the_log(running, caplog):
    server, _, client = running
    with pytest.raises(Internal) as raised:
        await client.pin("bug")
    assert "a detail" not in raised.value.message
    assert "a detail" in caplog.text
    assert server.registry.get_sample_value("loradock_refusals_total", {"reason": "INTERNAL"}) == 1


async def test_a_taken_port_names_the_flag():
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(FailedPrecondition, match="--port"):
        Server(ServerSettings(port=taken.getsockname()[1]))


async def test_bad_tls_files_are_refused_rather_than_served_in_the_clear(tmp_path):
    junk = tmp_path / "junk.pem"
    junk.write_text("junk")
    for files, message in (
        ({"tls_client_ca": junk}, "both --tls-cert and --tls-key"),
        ({"tls_cert": junk, "tls_key": junk}, "must be PEM"),
        ({"tls_cert": junk, "tls_key": tmp_path / "absent.pem"}, "absent.pem"),
    ):
        with pytest.raises(FailedPrecondition, match=message):
            Server(replace(SETTINGS, **files))


@pytest.mark.parametrize("running", [{"api_key": "secret", "allow_anonymous": True}], indirect=True)
async def test_a_server_with_one_api_key_requires_it_of_everyone(running):
    _, service, client = running
    service.may_answer.set()
    for key in (None, "wrong"):
        with pytest.raises(Unauthenticated):
            await client.with_api_key(key).pin("a")
    assert not service.called.is_set()
    await client.with_api_key("secret").with_key_check().pin("a")


def test_what_a_user_sent_cannot_forge_a_log_line():
    nasty = "x\n2026-01-01 error \x1b[31m\u202e"
    record = logging.makeLogRecord({"msg": nasty, "levelname": "INFO", "adapter": nasty})
    assert TextFormatter().format(record).isprintable()
    line = JsonFormatter().format(record)
    assert line.isprintable()
    assert json.loads(line)["adapter"] == nasty
