"""Who gets through the gateway. The server is the real frame, around a service that records the calls it gets."""

from contextlib import AsyncExitStack
from functools import partial

import grpc
import httpx2
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from starlette.requests import Request

from loradock.client import AsyncClient
from loradock.errors import FailedPrecondition
from loradock.serving.server import Server
from loradock.serving.settings import ServerSettings
from loradock.v1 import adapter_store_pb2
from loradock.v1 import executor_pb2 as pb
from loradock_gateway import server as gateway_server
from loradock_gateway.app import make_app
from loradock_gateway.gate import KeylessRules
from loradock_gateway.settings import GatewaySettings

KEY = {"authorization": "Bearer right"}
WRONG_KEY = {"authorization": "Bearer wrong"}
PAGE = "https://page.example"
CHAT = [{"role": "user", "content": "x"}]
BODIES = {
    "/v1/completions": {"model": "a", "prompt": ["x", "y"], "stream": True},
    "/v1/chat/completions": {"model": "a", "messages": CHAT},
    "/v1/responses": {"model": "a", "input": "x"},
    "/v1/responses/{response_id}": None,
    "/v1/messages": {"model": "a", "messages": CHAT, "max_tokens": 1, "stream": True},
    "/v1/messages/count_tokens": {"model": "a", "messages": CHAT},
    **{path: {"model": "a", "input": "x"} for path in ("/v1/embeddings", "/classify", "/pooling")},
    **{path: {"model": "a", "queries": "x", "documents": "y"} for path in ("/score", "/v1/score")},
    **{path: {"model": "a", "query": "x", "documents": "y"} for path in ("/rerank", "/v1/rerank", "/v2/rerank")},
    "/v1/decisions": {"model": "a", "input": "x", "questions": [{"type": "predicate", "instructions": "y"}]},
    "/tokenize": {"prompt": "x"},
    "/detokenize": {"tokens": [1]},
    "/v1/load_lora_adapter": {"lora_name": "a", "lora_path": "s3://inbox/a", "load_inplace": True},
    "/v1/unload_lora_adapter": {"lora_name": "a"},
    **{path: {"any": 1} for path in ("/pause", "/resume", "/reset_prefix_cache")},
    **dict.fromkeys(["/is_paused", "/server_info", "/version", "/metrics"]),
    "/v1/models": None,
    "/v1/models/{name}": None,
}


class Recorder:
    name = "loradock.v1.ExecutorService"

    def __init__(self, calls):
        self.served = []
        self._calls = calls

    def register(self, server):
        for file in (pb.DESCRIPTOR, adapter_store_pb2.DESCRIPTOR):
            for service in file.services_by_name.values():
                handlers = {
                    name: grpc.unary_unary_rpc_method_handler(partial(self._answer, name))
                    for name in service.methods_by_name
                }
                server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(service.full_name, handlers)])

    async def _answer(self, method, request, context):
        async with self._calls.handle(context, method):
            self.served.append(method)
            status = pb.GetStatusResponse(executor=pb.ExecutorStatus(model_id="base"))
            return status.SerializeToString() if method == "GetStatus" else b""

    async def start(self):
        pass

    leave = close = start


@pytest.fixture
async def start():
    """No gateway here has a socket, whatever its `host` says."""
    async with AsyncExitStack() as stack:

        async def start(server_key=None, **options):
            server = Server(ServerSettings(port=0, api_key=server_key))
            stack.push_async_callback(server.stop)
            recorder = Recorder(server.calls)
            await server.start([recorder])
            app = make_app(await stack.enter_async_context(AsyncClient(server.address)), GatewaySettings(**options))
            http = httpx2.AsyncClient(transport=httpx2.ASGITransport(app), base_url="http://127.0.0.1:8000")
            http.served = recorder.served
            return await stack.enter_async_context(http)

        yield start


async def listing(http, **headers):
    reply = await http.get("/v1/models", headers={name.replace("_", "-"): value for name, value in headers.items()})
    return reply.status_code if reply.is_success else (reply.status_code, reply.json()["error"]["code"])


@pytest.mark.parametrize(
    "headers, code",
    [
        ({"origin": PAGE}, "origin_not_allowed"),
        ({"origin": "null", **WRONG_KEY}, "origin_not_allowed"),
        ({"sec-fetch-site": "cross-site"}, "origin_not_allowed"),
        ({"host": "page.example:8000", **WRONG_KEY}, "host_not_allowed"),
    ],
)
async def test_a_web_page_can_use_no_route_where_there_are_no_keys(start, headers, code):
    http = await start()
    assert await listing(http) == 200  # so the base is cached, and each route must be stopped at its own call
    http.served.clear()
    for path in make_app(None, GatewaySettings()).openapi()["paths"].keys() - {"/health"}:
        body = BODIES[path]
        reply = await http.request(
            "POST" if body else "GET", path.format(name="base", response_id="a"), json=body, headers=headers
        )
        error = reply.json()["error"]
        assert (path, reply.status_code, error.get("code") or error["details"]["error_code"]) == (path, 403, code)
    assert http.served == []
    assert (await http.get("/health", headers=headers)).status_code == 200


async def test_programs_reach_a_gateway_without_keys_by_any_address_or_an_allowed_name(start):
    http = await start(allow_host=("LLM.example",))
    for host in ("127.0.0.1:8000", "localhost", "LocalHost:9", "[::1]:8000", "10.1.2.3:80", "llm.example:443"):
        assert await listing(http, host=host, sec_fetch_site="none") == 200
    for host in ("localhost.page.example", "127.0.0.1.page.example", "page.example@localhost", "localhost/x", "[", ""):
        assert await listing(http, host=host) == (403, "host_not_allowed")


async def test_a_page_of_an_allowed_origin_may_call_and_read_the_reply(start):
    http = await start(allow_origin=("HTTPS://Page.example:443/",))
    asking = {"access-control-request-method": "POST", "access-control-request-headers": "authorization,content-type"}
    for origin, allowed in ((PAGE, True), (f"{PAGE}:8443", False), ("http://page.example", False)):
        preflight = await http.options("/v1/chat/completions", headers={"origin": origin, **asking})
        reply = await http.get("/v1/models", headers={"origin": origin, "sec-fetch-site": "cross-site"})
        for one in (preflight, reply):
            assert one.is_success == allowed
            assert one.headers.get("access-control-allow-origin") == (origin if allowed else None)


async def test_behind_a_server_with_keys_the_key_alone_decides(start):
    http = await start("right", host="0.0.0.0", api_key="the gateway's")
    assert await listing(http, origin=PAGE, host="llm.example", **KEY) == 200
    assert await listing(http, origin=PAGE, host="llm.example") == (401, "invalid_api_key")
    assert await listing(http, authorization="Bearer the gateway's") == (401, "invalid_api_key")


async def test_the_gateways_own_key_is_required_where_the_server_has_none(start):
    http = await start(api_key="right\n")
    assert await listing(http, host="llm.example", **KEY) == 200
    assert await listing(http) == await listing(http, **WRONG_KEY) == (401, "invalid_api_key")


@pytest.mark.parametrize("options", [{"host": "0.0.0.0"}, {"keys_file": "keys.json", "api_key": "right"}])
async def test_a_gateway_that_counts_on_the_servers_keys_serves_nobody_if_it_has_none(start, options):
    http = await start(**options)
    assert await listing(http, **KEY) == (503, "no_keys")
    assert http.served == []


async def test_allowing_anonymous_programs_lets_no_web_page_in(start):
    http = await start(host="0.0.0.0", allow_anonymous=True)
    assert await listing(http) == 200
    assert await listing(http, host="page.example") == (403, "host_not_allowed")


@pytest.mark.parametrize(
    "option, value",
    [
        *(("allow_origin", one) for one in ("page.example", f"{PAGE}/app", "https://*.example", "null", "http://a:b")),
        *(("allow_host", one) for one in ("llm.example:8000", "http://llm.example", "*.example", "")),
    ],
)
def test_an_origin_or_a_host_that_could_never_match_stops_the_start(option, value):
    with pytest.raises(FailedPrecondition, match=option.replace("_", "-")):
        KeylessRules.of(GatewaySettings(**{option: (value,)}))


@settings(derandomize=True, deadline=None)
@given(*[st.lists(st.sampled_from(["localhost", "127.0.0.1", "::1", *".:@/#?[]\\% 8a"]), max_size=5).map("".join)] * 2)
def test_no_host_header_with_a_foreign_name_passes(before, after):
    request = Request({"type": "http", "headers": [(b"host", f"{before}page.example.{after}".encode())]})
    assert KeylessRules.of(GatewaySettings()).refusal(request).code == "host_not_allowed"


@pytest.fixture
def run(loradock, monkeypatch):
    """Runs the command up to the point where it would open its socket."""

    def listen(host, port, flag):
        raise FailedPrecondition(f"would listen on {host}")

    monkeypatch.setattr(gateway_server, "listen", listen)
    monkeypatch.setattr(gateway_server, "_SERVER_SECONDS", 0.2)
    monkeypatch.setattr("loradock.serving.logs.configure_logging", lambda *_: None)
    return lambda *flags: loradock("gateway", "--host", "0.0.0.0", *flags, code=1).err


def test_beyond_loopback_the_gateway_starts_only_with_keys_or_when_told_to(run, executor, served, monkeypatch):
    assert "Start the server first" in run()
    assert "would listen" in run("--allow-anonymous")
    assert "would listen" in run("--api-key", "own")
    monkeypatch.setattr(gateway_server, "_SERVER_SECONDS", 60)
    assert "pass --allow-anonymous" in run("--address", executor.address)
    assert "would listen" in run("--address", served.address)
