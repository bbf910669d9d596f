"""Defines the routes of the Responses API."""

from contextlib import aclosing, suppress

from fastapi import APIRouter, Request, Response

from loradock.errors import FailedPrecondition, ResourceExhausted
from loradock_gateway.answers import parts_of
from loradock_gateway.errors import ApiError, json_response
from loradock_gateway.models import client_of, key_of
from loradock_gateway.parsing import unsupported
from loradock_gateway.responses.reply import ResponsesReply
from loradock_gateway.responses.request import ResponsesBody
from loradock_gateway.responses.stored import StoredResponses
from loradock_gateway.streams import EventStream

routes = APIRouter()


@routes.post("/v1/responses")
async def create(request: Request) -> Response:
    body = await ResponsesBody.read(await request.body())
    has_store = request.app.state.settings.response_store_size > 0
    if body.store and not has_store:
        raise unsupported("store", "This gateway stores nothing (--response-store-size 0), so leave it out.")
    is_stored = has_store and body.store is not False
    stored = await _stored(request) if is_stored or body.has_references else None
    if stored:
        await stored.resolve(body)
    parts = await parts_of(request, body)
    reply = ResponsesReply(body, is_stored)

    async def save() -> None:
        if stored and is_stored:
            await stored.save(reply.final_response(), body.messages())

    admission = request.app.state.pauses.admit(request)
    if body.stream:
        return EventStream(parts, reply, admission, before_ending=save)
    async with admission, aclosing(parts):
        response = reply.whole([answer async for _, answer in parts])
    await save()
    return json_response(response)


@routes.get("/v1/responses/{response_id}")
async def retrieve(request: Request, response_id: str) -> Response:
    await _check_role(request)
    if request.query_params.get("stream", "false") != "false":
        raise ApiError(400, "A stored response is not streamed again. Leave stream out.", "invalid_value", "stream")
    return json_response(await (await _stored(request)).retrieve(response_id))


@routes.delete("/v1/responses/{response_id}")
async def delete(request: Request, response_id: str) -> Response:
    await _check_role(request)
    await (await _stored(request)).delete(response_id)
    return json_response({"id": response_id, "object": "response", "deleted": True})


async def _stored(request: Request) -> StoredResponses:
    state = request.app.state
    tenant = await state.tenants.of(key_of(request), client_of(request))
    return StoredResponses(state.responses, tenant, state.settings)


async def _check_role(request: Request) -> None:
    """Refuses a key that may not generate. Only the server knows roles, and this is the cheapest call that needs it."""
    with suppress(FailedPrecondition, ResourceExhausted):  # no tokenizer, or a full queue
        await client_of(request).detokenize([])
