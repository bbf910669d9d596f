"""Serves the routes that embed, classify and score. Each request is one call, so one version answers all inputs."""

from fastapi import APIRouter, Request, Response

from loradock.client import Classification, Embedding, Ranking
from loradock.names import quote
from loradock_gateway.answers import canary_key_of
from loradock_gateway.errors import ApiError
from loradock_gateway.models import base_of, client_of
from loradock_gateway.parsing import Json
from loradock_gateway.scoring import reply
from loradock_gateway.scoring.calls import call, read
from loradock_gateway.scoring.request import (
    ClassifyBody,
    EmbeddingsBody,
    OpenAiEmbeddingsBody,
    PoolingBody,
    RerankBody,
    ScoreBody,
    ScoringBody,
)
from loradock_gateway.scoring.writing import ITEM_SIZE, json_in_chunks

routes = APIRouter()


@routes.post("/v1/embeddings")
async def embeddings(request: Request) -> Response:
    body, arguments = await read(request, OpenAiEmbeddingsBody)
    encoding = body.vector_format()
    result = await _embed(request, body, arguments)
    return await json_in_chunks(_size_of(result), lambda: reply.embeddings_reply(body, result, encoding))


@routes.post("/classify")
async def classify(request: Request) -> Response:
    body, arguments = await read(request, ClassifyBody)
    result = await _classify(request, body, arguments, "classify")
    return await json_in_chunks(_size_of(result), lambda: reply.classify_reply(body, result))


@routes.post("/pooling")
async def pooling(request: Request) -> Response:
    body, arguments = await read(request, PoolingBody)
    encoding = body.vector_format()
    if body.task == "embed" or (body.task is None and await _embeds(request, arguments["adapter"])):
        vectors = await _embed(request, body, arguments)
        return await json_in_chunks(_size_of(vectors), lambda: reply.pooled_vectors_reply(body, vectors, encoding))
    body.check_for_classifier()
    result = await _classify(request, body, arguments, body.task)
    return await json_in_chunks(_size_of(result), lambda: reply.pooled_classes_reply(body, result, encoding))


@routes.post("/score")
@routes.post("/v1/score")
async def score(request: Request) -> Response:
    body, arguments = await read(request, ScoreBody)
    result = await _rerank(request, body, arguments)
    return await json_in_chunks(_size_of(result), lambda: reply.score_reply(body, result))


@routes.post("/rerank")
@routes.post("/v1/rerank")
@routes.post("/v2/rerank")
async def rerank(request: Request) -> Response:
    body, arguments = await read(request, RerankBody)
    result = await _rerank(request, body, arguments)
    echo = sum(map(len, body.documents)) // 256  # as many characters take as long to write as a number
    return await json_in_chunks(_size_of(result) + echo, lambda: reply.rerank_reply(body, result))


async def _embed(request: Request, body: EmbeddingsBody, arguments: Json) -> Embedding:
    """Passes no canary's key, since an embedding adapter cannot have a canary."""
    return await call(request, client_of(request).embed, arguments | body.embed_arguments())


async def _classify(request: Request, body: ClassifyBody, arguments: Json, task: str | None) -> Classification:
    """Calls a classifier of texts or of tokens. Unless `task` is None, it must be the one that vLLM calls so."""
    result = await call(request, client_of(request).classify, arguments | {"canary_key": canary_key_of(request, body)})
    unit, own_task = ("token", "token_classify") if result.token_ids else ("input", "classify")
    if task not in (None, own_task):
        message = f"{quote(body.model)} gives one result for each {unit}. Call /pooling with the task {own_task}."
        raise ApiError(400, message, "wrong_task", "model")
    return result


async def _rerank(request: Request, body: ScoringBody, arguments: Json) -> Ranking:
    return await call(request, client_of(request).rerank, arguments | {"canary_key": canary_key_of(request, body)})


async def _embeds(request: Request, adapter: str | None) -> bool:
    """Asks the store whether this is an embedding adapter. A canary has the task of the current version."""
    if adapter is None:
        return False
    version = await client_of(request).resolve(adapter, model_id=(await base_of(request)).id)
    return version.task == "embed"


def _size_of(result: Embedding | Classification | Ranking) -> int:
    if isinstance(result, Embedding):
        return sum(len(vector) + ITEM_SIZE for vector in result.vectors)
    if isinstance(result, Ranking):
        return len(result.scores) * ITEM_SIZE
    return (sum(map(len, result.token_ids)) or len(result.logits)) * (len(result.labels) + ITEM_SIZE)
