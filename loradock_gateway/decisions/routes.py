"""Serves `/v1/decisions`. All questions go in one call, so that they share the input's prefill."""

from fastapi import APIRouter, Request, Response

from loradock.client import Decision
from loradock_gateway.answers import canary_key_of
from loradock_gateway.decisions.request import DecisionsBody
from loradock_gateway.models import client_of
from loradock_gateway.parsing import Json
from loradock_gateway.replies import adapter_fields
from loradock_gateway.scoring.calls import call, read
from loradock_gateway.scoring.writing import ITEM_SIZE, json_in_chunks

routes = APIRouter()


@routes.post("/v1/decisions")
async def decisions(request: Request) -> Response:
    body, arguments = await read(request, DecisionsBody)
    result = await call(request, client_of(request).choose, arguments | {"canary_key": canary_key_of(request, body)})
    return await json_in_chunks(body.num_labels() * ITEM_SIZE, lambda: _reply(body, result))


def _reply(body: DecisionsBody, result: Decision) -> Json:
    answers = [
        {"type": question.type, "name": question.name, **question.answer(chosen.probabilities)}
        for question, chosen in zip(body.questions, result.answers, strict=True)
    ]
    usage = {
        "input_tokens": result.usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": result.usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": 0,
        "output_tokens_details": {"reasoning_tokens": 0},
        "total_tokens": result.usage.prompt_tokens,
    }
    return {"model": body.model, **adapter_fields(result), "answers": answers, "usage": usage}
