"""Turns the client's results into the replies of the routes that embed, classify and score."""

import time
from secrets import token_hex

from loradock.client import Classification, Embedding, Ranking
from loradock.client.scores import Scored
from loradock_gateway.parsing import Json
from loradock_gateway.replies import adapter_fields
from loradock_gateway.scoring.request import ClassifyBody, PoolingBody, RerankBody, ScoringBody
from loradock_gateway.scoring.vectors import VectorFormat


def embeddings_reply(body: ScoringBody, result: Embedding, encoding: VectorFormat) -> Json:
    items = [{"object": "embedding", "embedding": encoding.vector(vector)} for vector in result.vectors]
    return _list("embd", body, result, items)


def classify_reply(body: ClassifyBody, result: Classification) -> Json:
    rows = result.logits if body.wants_logits else result.probabilities
    items = [
        {"label": label, "probs": row, "num_classes": len(row)} for label, row in zip(result.label, rows, strict=True)
    ]
    return _list("classify", body, result, items) | {"labels": result.labels}


def pooled_vectors_reply(body: PoolingBody, result: Embedding, encoding: VectorFormat) -> Json:
    items = [{"object": "pooling", "data": encoding.vector(vector)} for vector in result.vectors]
    return _list("pool", body, result, items)


def pooled_classes_reply(body: PoolingBody, result: Classification, encoding: VectorFormat) -> Json:
    outputs = result.logits if body.wants_logits else result.probabilities
    items: list[Json]
    if result.token_ids:
        items = [
            {"object": "pooling", "data": encoding.matrix(rows), "token_ids": ids, "token_texts": texts}
            for rows, ids, texts in zip(outputs, result.token_ids, result.token_texts, strict=True)
        ]
    else:
        items = [{"object": "pooling", "data": encoding.vector(row)} for row in outputs]
    return _list("pool", body, result, items) | {"labels": result.labels}


def score_reply(body: ScoringBody, result: Ranking) -> Json:
    return _list("score", body, result, [{"object": "score", "score": score} for score in result.scores])


def rerank_reply(body: RerankBody, result: Ranking) -> Json:
    results = []
    for index in result.order[: body.top_n or None]:
        document = {"document": {"text": body.documents[index]}} if body.return_documents else {}
        results.append({"index": index, **document, "relevance_score": result.scores[index]})
    return _head("rerank", body, result) | {"results": results}


def _list(id_prefix: str, body: ScoringBody, result: Scored, items: list[Json]) -> Json:
    data = [{"index": index, **item} for index, item in enumerate(items)]
    return _head(id_prefix, body, result) | {"object": "list", "created": int(time.time()), "data": data}


def _head(id_prefix: str, body: ScoringBody, result: Scored) -> Json:
    usage = {
        "prompt_tokens": result.usage.prompt_tokens,
        "completion_tokens": 0,
        "total_tokens": result.usage.prompt_tokens,
        "prompt_tokens_details": {"cached_tokens": result.usage.cached_tokens},
    }
    return {"id": f"{id_prefix}-{token_hex(12)}", "model": body.model, **adapter_fields(result), "usage": usage}
