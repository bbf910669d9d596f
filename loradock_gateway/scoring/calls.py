"""Makes the one call of a request that generates nothing, under its tenant's pause and for its line in the log."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

from fastapi import Request

from loradock.errors import ResourceExhausted
from loradock.serving import logs
from loradock_gateway.errors import ApiError
from loradock_gateway.models import adapter_of
from loradock_gateway.parsing import Json
from loradock_gateway.request_log import Result, logged_result
from loradock_gateway.scoring.request import ScoringBody

_TOO_LARGE = "Received message larger than max"  # gRPC itself refuses such a call, and gives no reason

Body = TypeVar("Body", bound=ScoringBody)


async def read(request: Request, shape: type[Body]) -> tuple[Body, Json]:
    """Returns the request's body, and the arguments for the client with the adapter among them."""
    body = await shape.read(await request.body())
    logs.summary().ask_for(body.model)  # for the line of a request that ends before its call begins
    return body, body.arguments() | {"adapter": await adapter_of(request, body.model)}


async def call(request: Request, method: Callable[..., Awaitable[Result]], arguments: Json) -> Result:
    async with request.app.state.pauses.admit(request):
        try:
            return await logged_result(method(**arguments))
        except ResourceExhausted as error:
            if _TOO_LARGE not in error.message:
                raise
            # A body within its limit can come to this, since a query is repeated. Clients would retry after a 429.
            message = "The inputs are over the limit of 4 MiB, counting a query once for each document."
            raise ApiError(413, f"{message} Send fewer at once.", "request_too_large") from None
