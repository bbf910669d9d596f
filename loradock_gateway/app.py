"""Defines OpenAI's routes. Each is made of calls of the gRPC client, with the caller's own key."""

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from secrets import token_hex
from typing import Any

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.responses import StreamingResponse
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import Receive, Scope, Send

from loradock.client import AsyncClient, Generation
from loradock.errors import LoradockError, Unavailable
from loradock.names import REQUEST_ID_METADATA
from loradock_gateway import models, vllm_routes
from loradock_gateway.calls import NumberedPart, generate_all
from loradock_gateway.errors import IF_NO_KEYS, REFUSAL, ApiError, json_response
from loradock_gateway.gate import Gate, KeylessRules
from loradock_gateway.guard import Guard
from loradock_gateway.models import BaseCache, base_of, client_of
from loradock_gateway.replies import ChatReply, CompletionReply, Reply, json_in_steps
from loradock_gateway.request_log import RequestLog
from loradock_gateway.requests import ChatBody, CompletionBody, GenerationBody
from loradock_gateway.responses.reply import ResponsesReply
from loradock_gateway.responses.request import ResponsesBody
from loradock_gateway.responses.store import open_store
from loradock_gateway.settings import GatewaySettings
from loradock_gateway.sizes import check_size, size_of, written

CANARY_KEY_HEADER = "loradock-canary-key"

_routes = APIRouter()


def make_app(client: AsyncClient, settings: GatewaySettings) -> FastAPI:
    app = FastAPI(openapi_url=None, exception_handlers=dict.fromkeys([ApiError, LoradockError, HTTPException], _refuse))
    app.state.client = client
    app.state.base = BaseCache(settings.served_model_name)
    app.state.responses = open_store(settings)  # whoever runs the app closes it
    app.include_router(_routes)
    app.include_router(models.routes)
    app.include_router(vllm_routes.routes)
    app.add_middleware(Guard, settings)
    entry = KeylessRules.of(settings)
    if entry.origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=sorted(entry.origins),
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=[REQUEST_ID_METADATA],
        )
    app.add_middleware(RequestLog)
    app.add_middleware(Gate, entry)  # the outermost, so that every call for a request has its mark
    return app


@_routes.post("/v1/completions")
async def completions(request: Request) -> Response:
    body = await CompletionBody.read(await request.body())
    return await _answer(request, body, CompletionReply(body))


@_routes.post("/v1/chat/completions")
async def chat_completions(request: Request) -> Response:
    body = await ChatBody.read(await request.body())
    return await _answer(request, body, ChatReply(body))


@_routes.post("/v1/responses")
async def responses(request: Request) -> Response:
    body = await ResponsesBody.read(await request.body())
    return await _answer(request, body, ResponsesReply(body))


@_routes.get("/health")
async def health(request: Request) -> Response:
    if not await request.app.state.client.ready():
        raise Unavailable("The executor is starting or draining.")
    return json_response({"status": "ok"})


async def _answer(request: Request, body: GenerationBody, reply: Reply) -> Response:
    arguments = body.arguments()
    prompts = body.prompts()
    arguments.update(adapter=(await base_of(request)).adapter(body.model))
    canary_key = body.canary_key or request.headers.get(CANARY_KEY_HEADER) or body.end_user()
    if not canary_key and len(prompts) > 1:  # they must all get one version
        canary_key = token_hex(8)
    arguments.update(canary_key=canary_key)
    parts = generate_all(client_of(request), prompts, arguments, body.stream)
    if body.stream:
        # A refusal comes before the first part, while it can still be an HTTP status.
        return _Events(parts, await anext(parts), reply)
    return await _whole(parts, reply)


async def _whole(parts: AsyncGenerator[NumberedPart, None], reply: Reply) -> Response:
    answers = {}
    size = 0
    async with aclosing(parts):
        async for number, answer in parts:
            answers[number] = answer
            size += size_of(answer)
            check_size(size)
    in_order = [answers[number] for number in sorted(answers)]
    return Response(await written(size, lambda: json_in_steps(reply.whole(in_order))), media_type="application/json")


class _Events(StreamingResponse):
    def __init__(self, parts: AsyncGenerator[NumberedPart, None], first: NumberedPart, reply: Reply) -> None:
        self._parts = parts
        self._reply = reply
        super().__init__(self._events(first), headers={"cache-control": "no-cache"}, media_type="text/event-stream")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._scope = scope
        async with aclosing(self._parts):
            await self.stream_response(send)

    async def _events(self, first: NumberedPart) -> AsyncIterator[str]:
        try:
            yield await self._written(*first)
            async for number, part in self._parts:
                yield await self._written(number, part)
            yield "".join(self._reply.ending())
        except LoradockError as error:
            failure = ApiError.of(error)
            self._scope[REFUSAL] = failure.code
            yield "".join(self._reply.failure(failure))

    async def _written(self, number: int, part: Generation) -> str:
        return await written(size_of(part), lambda: "".join(self._reply.events(number, part)))


async def _refuse(request: Request, error: Any) -> Response:
    if isinstance(error, HTTPException):
        message = vllm_routes.not_served(request.method, request.url.path)
        return ApiError(error.status_code, message, "unknown_url").response()
    if isinstance(error, LoradockError) and error.reason == "NO_KEYS":
        error = request.scope.get(IF_NO_KEYS, error)
    return (ApiError.of(error) if isinstance(error, LoradockError) else error).response()
