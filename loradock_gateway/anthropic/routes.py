"""Defines the routes of Anthropic's Messages API."""

from fastapi import APIRouter, Request, Response

from loradock_gateway.answers import CANARY_KEY_HEADER, respond
from loradock_gateway.anthropic.reply import PING, MessageReply
from loradock_gateway.anthropic.request import CountBody, MessagesBody
from loradock_gateway.errors import json_response
from loradock_gateway.models import adapter_of, client_of

routes = APIRouter()


@routes.post("/v1/messages")
async def create(request: Request) -> Response:
    body = await MessagesBody.read(await request.body())
    return await respond(request, body, MessageReply(body), PING)


@routes.post("/v1/messages/count_tokens")
async def count_tokens(request: Request) -> Response:
    body = await CountBody.read(await request.body())
    found = await client_of(request).tokenize(
        body.chat(),
        adapter=await adapter_of(request, body.model),
        canary_key=body.canary_key or request.headers.get(CANARY_KEY_HEADER),
        tools=body.shown_tools(),
        **body.template_arguments(),
    )
    return json_response({"input_tokens": len(found.token_ids), **body.omitted_tools()})
