"""What the client returns from the calls that generate nothing: classify, embed, rerank and choose."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from loradock.client.results import Usage, read
from loradock.v1 import executor_pb2 as executor


@dataclass(frozen=True, kw_only=True)
class Scored:
    """Says which version answered. The fields are those of a `Generation`."""

    usage: Usage
    adapter_name: str
    adapter_version: int
    adapter_digest: str
    adapter_stale: bool


@dataclass(frozen=True, kw_only=True)
class Classification(Scored):
    """A classifier's result. All fields but `labels` and `activation` follow the shape of the prompt.

    For one prompt, `logits[n]` belongs to `labels[n]`. A list of prompts puts the prompt's index first, and a token
    classifier puts the token's index before the label's.
    """

    labels: tuple[str, ...]
    activation: str  # which gave the probabilities: softmax, sigmoid, or identity for a regression
    logits: Any
    probabilities: Any
    label: Any  # the likeliest one
    token_ids: Any = ()  # only from a token classifier, as is `token_texts`
    token_texts: Any = ()


@dataclass(frozen=True, kw_only=True)
class Embedding(Scored):
    vectors: tuple[tuple[float, ...], ...]  # one for each prompt

    @property
    def vector(self) -> tuple[float, ...]:
        """Returns the vector of a single prompt."""
        if len(self.vectors) != 1:
            raise ValueError(f"There are {len(self.vectors)} vectors. Use `vectors`.")
        return self.vectors[0]


@dataclass(frozen=True, kw_only=True)
class Ranking(Scored):
    scores: tuple[float, ...]  # in the order of the documents

    @property
    def order(self) -> tuple[int, ...]:
        """Returns the documents' indices, best first."""
        return tuple(sorted(range(len(self.scores)), key=lambda index: -self.scores[index]))


@dataclass(frozen=True)
class Chosen:
    """The answer to one question."""

    labels: tuple[str, ...]
    probabilities: tuple[float, ...]  # they add up to 1
    logprobs: tuple[float, ...]  # the model's own; if all are low, it would rather have answered otherwise
    label: str  # the likeliest one


@dataclass(frozen=True, kw_only=True)
class Decision(Scored):
    answers: tuple[Chosen, ...]  # in the order of the questions


def read_classification(reply: executor.ClassifyResponse, is_many: bool) -> Classification:
    labels = tuple(reply.labels)
    results = [_classified(result, labels) for result in reply.results]
    fields = {name: tuple(result[name] for result in results) for name in results[0]} if is_many else results[0]
    return Classification(labels=labels, activation=reply.activation, **fields, **_scored(reply))


def read_embedding(reply: executor.EmbedResponse) -> Embedding:
    return Embedding(vectors=tuple(tuple(vector.values) for vector in reply.vectors), **_scored(reply))


def read_ranking(reply: executor.RerankResponse) -> Ranking:
    return Ranking(scores=tuple(reply.scores), **_scored(reply))


def read_decision(reply: executor.ChooseResponse, questions: Sequence[executor.Question]) -> Decision:
    answers = (
        Chosen(tuple(asked.labels), tuple(one.probabilities), tuple(one.logprobs), _best(asked.labels, one.logprobs))
        for asked, one in zip(questions, reply.results, strict=True)
    )
    return Decision(answers=tuple(answers), **_scored(reply))


def _scored(reply: Any) -> dict[str, Any]:
    names = ("adapter_name", "adapter_version", "adapter_digest", "adapter_stale")
    return {"usage": read(Usage, reply.usage), **{name: getattr(reply, name) for name in names}}


def _classified(result: executor.Classified, labels: tuple[str, ...]) -> dict[str, Any]:
    if not result.token_ids:
        logits = tuple(result.logits)
        return {"logits": logits, "probabilities": tuple(result.probabilities), "label": _best(labels, logits)}
    rows = _rows(result.logits, len(labels))
    return {
        "logits": rows,
        "probabilities": _rows(result.probabilities, len(labels)),
        "label": tuple(_best(labels, row) for row in rows),
        "token_ids": tuple(result.token_ids),
        "token_texts": tuple(result.token_texts),
    }


def _rows(values: Sequence[float], width: int) -> tuple[tuple[float, ...], ...]:
    return tuple(tuple(values[start : start + width]) for start in range(0, len(values), width))


def _best(labels: Sequence[str], values: Sequence[float]) -> str:
    return labels[max(range(len(labels)), key=values.__getitem__)]
