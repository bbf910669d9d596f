"""`--http-port`: first its child process beside a stand-in service, then `serve` and `executor` as users run them."""

import asyncio
import socket
from dataclasses import fields

import grpc
import httpx2
import openai
import psutil
import pytest

from adapter_store.settings import StoreSettings
from gpu_executor.front.service.settings import ExecutorSettings, RemoteStoreSettings
from loradock.client import AsyncClient, ChannelSecurity
from loradock.errors import FailedPrecondition, Unavailable
from loradock.serving.keys import add_key
from loradock.serving.server import Server
from loradock.serving.settings import ServerSettings
from loradock.v1 import executor_pb2 as pb
from loradock_cli.http_port import add_gateway
from loradock_gateway.settings import GatewaySettings
from testkit.models import Reference
from testkit.services import free_port
from testkit.stack import Executor, Serve, eventually
from tests.support.certificates import client_context, write_certificate

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the openai package, of /v1/completions

PROMPT = [5, 6, 7]


class StandIn:
    """An executor that answers GetStatus, and starts when it is told to."""

    name = "loradock.v1.ExecutorService"

    def __init__(self, calls):
        self.calls = calls
        self.starting, self.may_start = asyncio.Event(), asyncio.Event()

    def register(self, server):
        handler = grpc.unary_unary_rpc_method_handler(self.status)
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(self.name, {"GetStatus": handler})])

    async def status(self, request, context):
        async with self.calls.handle(context, "GetStatus"):
            return pb.GetStatusResponse(executor={"ready": True, "model_id": "base"}).SerializeToString()

    async def start(self):
        self.starting.set()
        await self.may_start.wait()

    async def wait_failed(self):
        await asyncio.Event().wait()

    async def leave(self):
        pass

    async def close(self):
        pass


@pytest.fixture
async def site():
    server, port = Server(ServerSettings(port=0)), free_port()
    add_gateway(server, GatewaySettings(port=port))
    service = StandIn(server.calls)
    starting = asyncio.create_task(server.start([service]))
    await service.starting.wait()
    async with httpx2.AsyncClient(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=60) as web:
        yield server, service, starting, web
    starting.cancel()
    await server.stop()
    assert not children()


def children():
    return [child for child in psutil.Process().children() if "loradock_cli.http_child" in child.cmdline()]


def refuses_connections(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) != 0


async def test_health_answers_from_the_start_and_a_drain_finishes_open_requests(site):
    server, service, starting, web = site
    assert (await web.get("/health")).status_code == 503
    service.may_start.set()
    await starting

    reader, writer = await asyncio.open_connection("127.0.0.1", web.base_url.port)
    writer.write(b"GET /v1/models/base HTTP/1.1\r\nHost: localhost\r\nContent-Length: 1\r\n\r\n")
    assert (await web.get("/health")).status_code == 200  # so the unfinished request has arrived
    draining = asyncio.create_task(server.drain())
    async with AsyncClient(server.address, retries=0) as client:
        assert not await client.ready()
        with pytest.raises(Unavailable, match="stopping"):
            await client.status()
    await asyncio.to_thread(eventually, lambda: refuses_connections(web.base_url.port))
    assert not draining.done()
    writer.write(b" ")
    assert (await reader.read()).startswith(b"HTTP/1.1 200")
    writer.close()
    await draining


async def test_a_crash_is_logged_and_mended_until_the_third_ends_the_server(site, caplog):
    server, service, starting, web = site
    service.may_start.set()
    await starting
    failed = asyncio.create_task(server.wait_failed())
    for crashes in (1, 2):
        children()[0].kill()
        while caplog.text.count("starting the HTTP process again") < crashes:
            await asyncio.sleep(0.02)
        assert (await web.get("/health", headers={"connection": "close"})).status_code == 200
        assert not failed.done()
    children()[0].kill()
    assert "signal 9" in await failed


async def test_a_bad_setting_stops_the_start_before_any_service():
    server = Server(ServerSettings(port=0))
    add_gateway(server, GatewaySettings(port=0, allow_origin=("example.com",)))
    service = StandIn(server.calls)
    with pytest.raises(FailedPrecondition, match="--allow-origin"):
        await server.start([service])
    await server.stop()
    assert not service.starting.is_set()


@pytest.mark.parametrize("command", [["serve"], ["executor", "--store-address", "unix:none"]])
def test_a_taken_port_and_a_flag_without_the_port_are_refused_before_the_model_is_read(loradock, monkeypatch, command):
    monkeypatch.setattr("loradock.serving.server.configure_logging", lambda *_: None)
    command = [*command, "--model", "/absent", "--port", 0]
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Change --http-port" in loradock(*command, "--http-port", taken.getsockname()[1], code=1).err
    assert "Give --http-port too" in loradock(*command, "--served-model-name", "m", code=2).err


def test_an_executor_lends_its_certificate_for_the_store_to_nobody_without_one(loradock):
    command = ["executor", "--model", "/absent", "--store-address", "unix:none", "--http-port", 0]
    assert "Add --tls-client-ca" in loradock(*command, "--store-tls-cert", "c.pem", code=1).err


def test_the_gateway_shares_only_the_flags_that_mean_the_same_to_the_server():
    classes = (ServerSettings, ExecutorSettings, RemoteStoreSettings, StoreSettings)
    types = {field.name: field.type for cls in classes for field in fields(cls)}
    shared = {field.name: field.type for field in fields(GatewaySettings) if field.name in types}
    assert shared.items() <= types.items()
    assert shared.keys() == {
        *("host", "port", "api_key", "keys_file", "allow_anonymous", "tls_cert", "tls_key", "tls_client_ca"),
        *("redis_url", "grace", "log_level", "log_format"),
    }


def test_serve_and_executor_apply_their_keys_and_tls_and_leave_no_child(tiny_llama, tiny_adapters, tmp_path):
    identity = cert, private_key = write_certificate(tmp_path, "trusted")
    keys = tmp_path / "keys.json"
    admin, other = add_key(keys, "acme", ["admin"])[1], add_key(keys, "zeta", ["generate"])[1]
    shared = {"tls_cert": cert, "tls_key": private_key, "tls_client_ca": cert, "keys_file": keys}
    shared["served_model_name"] = "tiny"
    to_store = {"store_tls_ca": cert, "store_tls_cert": cert, "store_tls_key": private_key}
    to_store["store_api_key"] = add_key(keys, "operator", ["executor"])[1]
    request = {"model": "a", "prompt": PROMPT, "temperature": 0, "extra_body": {"ignore_eos": True}}

    def api(server, key, identity=identity):
        return server.openai(key, http_client=httpx2.Client(verify=client_context(cert, identity), trust_env=False))

    with (
        Serve(tiny_llama, http_port=free_port(), **shared) as serve,
        Executor(tiny_llama, serve.address, http_port=free_port(), **to_store, **shared) as executor,
        serve.client(api_key=admin, security=ChannelSecurity(cert, cert, private_key)) as client,
    ):
        client.upload("a", tiny_adapters["a"])
        answer = client.generate(PROMPT, adapter="a", max_tokens=8, temperature=0, ignore_eos=True)
        Reference(tiny_llama, tiny_adapters["a"]).assert_greedy(PROMPT, answer.token_ids, answer.logprobs)
        for server in (serve, executor):
            assert api(server, admin).completions.create(max_tokens=8, **request).choices[0].text == answer.text
            assert [model.id for model in api(server, admin).models.list()] == ["tiny", "a"]
            assert [model.id for model in api(server, other).models.list()] == ["tiny"]
            with pytest.raises(openai.AuthenticationError):
                api(server, "unknown").models.list()
            with pytest.raises(openai.APIConnectionError):
                api(server, admin, identity=None).models.list()
            assert server.http_process().cmdline()[1:] == ["-P", "-m", "loradock_cli.http_child"]
            assert {"request", "call"} <= {
                event["message"] for event in server.events() if event.get("tenant") == "acme"
            }

        child = executor.http_process()
        stream = api(executor, admin).completions.create(max_tokens=300, stream=True, **request)
        next(stream)
        with executor.engine_frozen():
            child.terminate()  # as systemd does, to every process of a service
            executor.terminate()
            eventually(lambda: "draining" in executor.log)
        assert list(stream)[-1].choices[0].finish_reason == "length"
        assert executor.wait() == 0 and not child.is_running()
        assert [event for event in executor.events() if event["level"] == "error"] == []

        child = serve.http_process()
        serve.kill()
        eventually(lambda: not child.is_running() or child.status() == psutil.STATUS_ZOMBIE)
