"""Answers the calls that run an adapter's task head: Classify, Embed and Rerank."""

import asyncio
from collections.abc import AsyncIterator, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from gpu_executor.front.service.head_inputs import HeadInputReader
from gpu_executor.front.service.scorings import OpenScoring, ScoredSequence
from gpu_executor.front.service.tasks import check_task
from loradock.errors import InvalidArgument
from loradock.formats.task_head import Task, TaskHead
from loradock.settings import MIB
from loradock.v1 import executor_pb2 as pb

MAX_REPLY_BYTES = 64 * MIB  # it holds 2,048 vectors of 8,000 numbers

_TOKEN_BYTES = 32  # of a token's id and text in a reply
_SMALLEST_NORM = 1e-12  # as in torch's `normalize`
_DOCUMENT_PROMPTS = ("document", "passage", "corpus")  # the names that sentence-transformers looks for


@dataclass(frozen=True)
class HeadCalls:
    scoring: OpenScoring
    hidden_size: int

    async def classify(self, request: pb.ClassifyRequest) -> pb.ClassifyResponse:
        reader = self._reader(request.options, "classify", "classify_tokens")
        head = reader.head
        sequences = await reader.read(request.inputs, reader.chosen_prompt())
        per_token = head.task == "classify_tokens"
        rows = sum(len(sequence.token_ids) for sequence in sequences) if per_token else len(sequences)
        _check_reply_size(rows * (8 * len(head.labels) + _TOKEN_BYTES))
        reply = pb.ClassifyResponse(labels=head.labels, activation=head.probabilities)
        tokenizer = self.scoring.handling.tokenizer
        for sequence, logits in zip(sequences, await self.scoring.run(_each(sequences)), strict=True):
            result = reply.results.add()
            result.logits.extend(logits.ravel().tolist())
            result.probabilities.extend(_probabilities(logits, head).ravel().tolist())
            if per_token:
                ids = sequence.token_ids
                result.token_ids.extend(ids)
                result.token_texts.extend(map(tokenizer.piece, ids) if tokenizer else [""] * len(ids))
            await asyncio.sleep(0)
        return reply

    async def embed(self, request: pb.EmbedRequest) -> pb.EmbedResponse:
        reader = self._reader(request.options, "embed")
        head = reader.head
        width = head.dimensions or head.width(self.hidden_size)
        if request.dimensions > width:
            message = f"dimensions must be from 1 to {width} for this adapter, not {request.dimensions}."
            raise InvalidArgument(message, "OUT_OF_RANGE")
        _check_reply_size(4 * len(request.inputs) * head.width(self.hidden_size))
        sequences = await reader.read(request.inputs, reader.chosen_prompt())
        normalize = request.normalize if request.HasField("normalize") else None
        reply = pb.EmbedResponse()
        for (output,) in await self.scoring.run(_each(sequences)):
            reply.vectors.add(values=_vector(output, head, request.dimensions, normalize).tolist())
            await asyncio.sleep(0)
        return reply

    async def rerank(self, request: pb.RerankRequest) -> pb.RerankResponse:
        reader = self._reader(request.options, "classify", "embed")
        head = reader.head
        if head.task == "embed":
            return pb.RerankResponse(scores=await self._cosines(request.pairs, reader))
        if len(head.labels) != 1:
            message = (
                f"Reranking needs one score, and this classifier has {len(head.labels)} labels. Classify the pairs."
            )
            raise InvalidArgument(message, "WRONG_TASK")
        sequences = await reader.read([pb.Input(pair=pair) for pair in request.pairs], reader.chosen_prompt(), "Pair")
        logits = np.concatenate(await self.scoring.run(_each(sequences)))
        return pb.RerankResponse(scores=(logits if request.logits else _probabilities(logits, head))[:, 0].tolist())

    async def _cosines(self, pairs: Sequence[pb.TextPair], reader: HeadInputReader) -> list[float]:
        queries = list(dict.fromkeys(pair.query for pair in pairs))  # most calls have a single one
        _check_reply_size(2 * len(pairs) * reader.head.width(self.hidden_size))
        sequences = await reader.read([pb.Input(text=text) for text in queries], reader.chosen_prompt("query"), "Query")
        documents = [pb.Input(text=pair.document) for pair in pairs]
        sequences += await reader.read(documents, reader.own_prompt(*_DOCUMENT_PROMPTS), "Document")
        vectors = [_vector(output, reader.head, 0, True) for (output,) in await self.scoring.run(_each(sequences))]
        of_query = dict(zip(queries, vectors, strict=False))
        return [
            float(of_query[pair.query] @ vector) for pair, vector in zip(pairs, vectors[len(queries) :], strict=True)
        ]

    def _reader(self, options: pb.InputOptions, *tasks: Task) -> HeadInputReader:
        scoring = self.scoring
        check_task(scoring.handling, *tasks)
        head = scoring.handling.profile.task_head
        assert head is not None
        return HeadInputReader(scoring.prompts, scoring.tenant, scoring.handling, head, options)


async def _each(sequences: Iterable[ScoredSequence]) -> AsyncIterator[ScoredSequence]:
    for sequence in sequences:
        yield sequence


def _probabilities(logits: np.ndarray, head: TaskHead) -> np.ndarray:
    match head.probabilities:
        case "softmax":
            return np.exp(logits - np.logaddexp.reduce(logits.astype(np.float64), axis=-1, keepdims=True))
        case "sigmoid":
            return np.exp(-np.logaddexp(0, -logits))
    return logits


def _vector(output: np.ndarray, head: TaskHead, dimensions: int, normalize: bool | None) -> np.ndarray:
    """Normalises and cuts a head's output.

    sentence-transformers cuts after its normalising module, and OpenAI's `dimensions` cuts before it.
    """
    if normalize is None and not dimensions:
        return (_normalized(output) if head.normalize else output)[: head.dimensions]
    cut = output[: dimensions or head.dimensions]
    return _normalized(cut) if (head.normalize if normalize is None else normalize) else cut


def _normalized(vector: np.ndarray) -> np.ndarray:
    return vector / max(np.linalg.norm(vector.astype(np.float64)), _SMALLEST_NORM)


def _check_reply_size(size: int) -> None:
    if size > MAX_REPLY_BYTES:
        message = f"The results would be over the limit of {MAX_REPLY_BYTES // MIB} MiB. Send fewer inputs at once."
        raise InvalidArgument(message, "REPLY_TOO_LARGE")
