"""Starts the calls for a request that generates, and sends their answer whole or as a stream."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from secrets import token_hex
from typing import Any, Protocol

from fastapi import Request, Response

from loradock.serving import logs
from loradock_gateway.calls import NumberedPart, generate_all
from loradock_gateway.models import adapter_of, client_of
from loradock_gateway.parsing import Json
from loradock_gateway.replies import Reply, json_in_steps
from loradock_gateway.requests import CanaryFields
from loradock_gateway.sizes import check_size, size_of, written
from loradock_gateway.streams import COMMENT, EventStream

CANARY_KEY_HEADER = "loradock-canary-key"


class Body(Protocol):
    """Describes what to generate, in the terms of any API."""

    model: str
    stream: bool
    canary_key: str | None

    def end_user(self) -> str | None: ...

    def prompts(self) -> list[Any]: ...

    def arguments(self) -> Json: ...


async def respond(request: Request, body: Body, reply: Reply, keep_alive: str = COMMENT) -> Response:
    parts = await parts_of(request, body)
    admission = request.app.state.pauses.admit(request)
    if body.stream:
        return EventStream(parts, reply, admission, keep_alive)
    async with admission:
        return await _whole(parts, reply)


def canary_key_of(request: Request, body: Body | CanaryFields) -> str | None:
    return body.canary_key or request.headers.get(CANARY_KEY_HEADER) or body.end_user()


async def parts_of(request: Request, body: Body) -> AsyncGenerator[NumberedPart, None]:
    """Returns the answer's parts. The calls begin when the first is asked for."""
    logs.summary().ask_for(body.model)  # for the line of a request that ends before its calls begin
    arguments = body.arguments()
    prompts = body.prompts()
    arguments.update(adapter=await adapter_of(request, body.model))
    canary_key = canary_key_of(request, body)
    if not canary_key and len(prompts) > 1:  # they must all get one version
        canary_key = token_hex(8)
    arguments.update(canary_key=canary_key)
    return generate_all(client_of(request), prompts, arguments, body.stream)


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
