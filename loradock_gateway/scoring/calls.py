"""Makes the one call of a request that generates nothing, under its tenant's pause and for its line in the log."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

from fastapi import Request

from loradock.serving import logs
from loradock_gateway.models import adapter_of
from loradock_gateway.parsing import Json
from loradock_gateway.request_log import Result, logged_result
from loradock_gateway.scoring.request import ScoringBody

Body = TypeVar("Body", bound=ScoringBody)


async def read(request: Request, shape: type[Body]) -> tuple[Body, Json]:
    """Returns the request's body, and the arguments for the client with the adapter among them."""
    body = await shape.read(await request.body())
    logs.summary().ask_for(body.model)  # for the line of a request that ends before its call begins
    return body, body.arguments() | {"adapter": await adapter_of(request, body.model)}


async def call(request: Request, method: Callable[..., Awaitable[Result]], arguments: Json) -> Result:
    async with request.app.state.pauses.admit(request):
        return await logged_result(method(**arguments))
