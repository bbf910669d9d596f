"""Splits a classifier's reply into one prediction for each input or token, and says which labels each one chooses."""

from collections.abc import Iterator
from dataclasses import dataclass

from loradock.client.scores import Classification

_THRESHOLD = 0.5  # above which an independent label applies, as in transformers' examples


@dataclass(frozen=True)
class Prediction:
    labels: tuple[str, ...]
    activation: str
    logits: tuple[float, ...]
    probabilities: tuple[float, ...]

    @property
    def is_regression(self) -> bool:
        return self.activation == "identity"

    @property
    def chosen(self) -> tuple[str, ...]:
        """Returns the likeliest label. Where labels are independent, it returns all that apply, sorted by name."""
        if self.activation != "sigmoid":
            return (self.labels[self.logits.index(max(self.logits))],)
        return tuple(sorted(label for label, value in self.by_label.items() if value > _THRESHOLD))

    @property
    def by_label(self) -> dict[str, float]:
        return dict(zip(self.labels, self.probabilities, strict=True))


@dataclass(frozen=True)
class TokenPredictions:
    token_ids: tuple[int, ...]
    token_texts: tuple[str, ...]
    predictions: tuple[Prediction, ...]


def predictions(reply: Classification) -> Iterator[Prediction]:
    """Yields a sequence classifier's prediction for each of a list of inputs."""
    for logits, probabilities in zip(reply.logits, reply.probabilities, strict=True):
        yield Prediction(reply.labels, reply.activation, logits, probabilities)


def token_predictions(reply: Classification) -> Iterator[TokenPredictions]:
    """Yields a token classifier's predictions for each of a list of inputs."""
    for ids, texts, *rows in zip(reply.token_ids, reply.token_texts, reply.logits, reply.probabilities, strict=True):
        own = (Prediction(reply.labels, reply.activation, *row) for row in zip(*rows, strict=True))
        yield TokenPredictions(ids, texts, tuple(own))
