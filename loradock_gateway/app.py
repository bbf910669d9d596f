"""The routes. Each is a call or two of the gRPC client, made with the caller's own key."""

import json
import time
from collections.abc import AsyncIterator
from secrets import token_hex
from typing import Any

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.responses import StreamingResponse
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from loradock.client import AdapterVersion, AsyncClient, AsyncStream, Generation
from loradock.errors import InvalidArgument, LoradockError, NotFound, Unavailable
from loradock.names import REQUEST_ID_METADATA, Reference, quote
from loradock_gateway.errors import ApiError, json_response
from loradock_gateway.guard import Guard
from loradock_gateway.replies import ChatReply, CompletionReply, Json, Reply
from loradock_gateway.requests import Body, ChatBody, CompletionBody
from loradock_gateway.settings import GatewaySettings

_BASE_ID_SECONDS = 2.0  # an executor takes longer than this to come back with another model

_routes = APIRouter()


def make_app(client: AsyncClient, settings: GatewaySettings) -> FastAPI:
    app = FastAPI(openapi_url=None, exception_handlers=dict.fromkeys([ApiError, LoradockError, HTTPException], _refuse))
    app.state.client = client
    app.state.base_id = ""
    app.state.base_id_expiry = 0.0
    app.include_router(_routes)
    app.add_middleware(Guard, settings)
    return app


@_routes.post("/v1/completions")
async def completions(request: Request) -> Response:
    return await _answer(request, CompletionBody.parse(await request.body()), CompletionReply)


@_routes.post("/v1/chat/completions")
async def chat_completions(request: Request) -> Response:
    return await _answer(request, ChatBody.parse(await request.body()), ChatReply)


@_routes.get("/v1/models")
async def models(request: Request) -> Response:
    base = await _base_id(request)
    listed = [_model(base)]
    async for adapter in _client(request).adapters(model_id=base):
        # The base model's id means the base model, so an adapter of that name goes by its version.
        name = f"{adapter.name}@{adapter.current.version}" if adapter.name == base else adapter.name
        listed.append(_model(name, adapter.current))
    return json_response({"object": "list", "data": listed})


@_routes.get("/v1/models/{name:path}")
async def model(request: Request, name: str) -> Response:
    if await _adapter(request, name):
        return json_response(_model(name, await _client(request).resolve(name, model_id=await _base_id(request))))
    await _client(request).status()  # the id was cached, so nothing has checked the key yet
    return json_response(_model(name))


@_routes.get("/health")
async def health(request: Request) -> Response:
    if not await request.app.state.client.ready():
        raise Unavailable("The executor is starting or draining.")
    return json_response({"status": "ok"})


async def _answer(request: Request, body: Body, reply_class: type[Reply]) -> Response:
    request_id = request.headers.get(REQUEST_ID_METADATA) or token_hex(12)
    arguments = body.arguments()
    arguments.update(request_id=request_id, adapter=await _adapter(request, body.model))
    reply = reply_class(token_hex(12), body.model, arguments["token_texts"])
    response: Response
    if body.stream:
        stream = _client(request).stream(**arguments)
        # A refusal comes before the first part, while it can still be an HTTP status.
        response = _Events(stream, await anext(stream), reply, body.include_usage)
    else:
        response = json_response(reply.whole(await _client(request).generate(**arguments)))
    response.headers[REQUEST_ID_METADATA] = request_id
    return response


class _Events(StreamingResponse):
    def __init__(self, stream: AsyncStream, first: Generation, reply: Reply, include_usage: bool) -> None:
        self._stream = stream
        self._reply = reply
        self._include_usage = include_usage
        super().__init__(self._events(first), headers={"cache-control": "no-cache"}, media_type="text/event-stream")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with self._stream:
            await self.stream_response(send)

    async def _events(self, part: Generation | None) -> AsyncIterator[str]:
        try:
            while part:
                yield "".join(map(_event, self._reply.chunks(part, self._include_usage)))
                part = await anext(self._stream, None)
            yield "data: [DONE]\n\n"
        except LoradockError as error:
            yield _event(ApiError.of(error).body)


def _event(data: Json) -> str:
    return f"data: {json.dumps(data, allow_nan=False)}\n\n"


def _client(request: Request) -> AsyncClient:
    scheme, _, key = request.headers.get("authorization", "").partition(" ")
    return request.app.state.client.with_api_key(key if scheme.lower() == "bearer" else None)


async def _base_id(request: Request) -> str:
    state = request.app.state
    if time.monotonic() >= state.base_id_expiry:
        state.base_id = (await _client(request).status()).executor.model_id
        state.base_id_expiry = time.monotonic() + _BASE_ID_SECONDS
    return state.base_id


async def _adapter(request: Request, name: str) -> str | None:
    """The reference that OpenAI's `model` stands for; None for the base model."""
    if name == await _base_id(request):
        return None
    try:
        Reference.parse(name)
    except InvalidArgument:
        raise NotFound(f"{quote(name)} is neither the base model nor an adapter. GET /v1/models lists them.") from None
    return name


def _model(name: str, version: AdapterVersion | None = None) -> Json:
    created, parent = (int(version.create_time.timestamp()), version.model_id) if version else (0, None)
    return {"id": name, "object": "model", "created": created, "owned_by": "loradock", "parent": parent}


async def _refuse(request: Request, error: Any) -> Response:
    if isinstance(error, HTTPException):
        served = "POST /v1/completions, POST /v1/chat/completions and GET /v1/models"
        message = f"{request.method} {quote(request.url.path)} is not supported. The gateway serves {served}."
        return ApiError(error.status_code, message, "unknown_url").response()
    return (ApiError.of(error) if isinstance(error, LoradockError) else error).response()
