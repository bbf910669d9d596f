"""Words each kind of question for a chat model, and turns its labels' probabilities into the answer."""

import json
from abc import abstractmethod
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Discriminator, Field
from pydantic_core import PydanticCustomError

from loradock_gateway.decisions.parts import Instructions
from loradock_gateway.messages import text_of
from loradock_gateway.parsing import Json, Shape, alternative

MAX_OPTIONS = 255  # of one question, as at OpenAI
_MAX_LABEL_LENGTH = 256  # the executor's limit
_KINDS = ("predicate", "choice", "score")
_OPTIONS = Field(fail_fast=True, min_length=2, max_length=MAX_OPTIONS)

Worded = tuple[str, list[str]]  # a question's text and its labels


class _Question(Shape):
    instructions: Instructions
    name: str | None = None

    @abstractmethod
    def num_labels(self) -> int: ...

    @abstractmethod
    def worded(self) -> Worded: ...

    @abstractmethod
    def answer(self, probabilities: Sequence[float]) -> Json:
        """Returns the answer's own fields. `probabilities` are in the order of the labels."""


class _Predicate(_Question):
    type: Literal["predicate"]

    def num_labels(self) -> int:
        return 2

    def worded(self) -> Worded:
        return f"{text_of(self.instructions)}\n\nAnswer with exactly one word, Yes or No.", ["Yes", "No"]

    def answer(self, probabilities: Sequence[float]) -> Json:
        return {"probability": probabilities[0]}


def _text_or_boolean(value: Any) -> Any:
    if not isinstance(value, str | bool):
        raise PydanticCustomError("bad_value", "Input should be a string or a boolean")
    return value


class _Option(Shape):
    value: Annotated[Any, AfterValidator(_text_or_boolean)]
    description: str = ""


def _unique(options: list[_Option]) -> list[_Option]:
    if len({option.value for option in options}) < len(options):
        raise PydanticCustomError("repeated_value", "Each choice needs a value of its own")
    return options


class _Choice(_Question):
    type: Literal["choice"]
    choices: Annotated[list[_Option], _OPTIONS, AfterValidator(_unique)]

    def num_labels(self) -> int:
        return len(self.choices)

    def worded(self) -> Worded:
        options = [(option.value, option.description) for option in self.choices]
        return _with_options(text_of(self.instructions), "Options:", options)

    def answer(self, probabilities: Sequence[float]) -> Json:
        listed = [
            {"value": option.value, "probability": probability}
            for option, probability in zip(self.choices, probabilities, strict=True)
        ]
        best = max(listed, key=lambda one: one["probability"])
        return {"choice": best["value"], "confidence": best["probability"], "probabilities": listed}


class _Level(Shape):
    label: str
    description: str = ""


class _Score(_Question):
    type: Literal["score"]
    levels: Annotated[list[_Level], _OPTIONS]

    def num_labels(self) -> int:
        return len(self.levels)

    def worded(self) -> Worded:
        options = [(level.label, level.description) for level in self.levels]
        return _with_options(text_of(self.instructions), "Options, from the lowest level to the highest:", options)

    def answer(self, probabilities: Sequence[float]) -> Json:
        listed = [
            {"label": level.label, "value": value, "probability": probability}
            for value, (level, probability) in enumerate(zip(self.levels, probabilities, strict=True))
        ]
        score = sum(value * probability for value, probability in enumerate(probabilities))
        return {"score": score, "confidence": max(probabilities), "probabilities": listed}


def _with_options(instructions: str, heading: str, options: Sequence[tuple[str | bool, str]]) -> Worded:
    """Lists the values with their descriptions. The values are the labels, unless any cannot be: then numbers are."""
    labels = [json.dumps(value) if isinstance(value, bool) else value.strip() for value, _ in options]
    if len(set(labels)) == len(labels) and all(map(_can_be_label, labels)):
        entries = [f"- {label}" for label in labels]
        request = "Answer with exactly one of the options, and nothing else."
    else:
        labels = [str(number) for number in range(1, len(options) + 1)]
        # As JSON, since the values may differ only in their type or their white space.
        entries = [f"{n}. {json.dumps(value, ensure_ascii=False)}" for n, (value, _) in enumerate(options, 1)]
        request = "Answer with the number of exactly one of the options, and nothing else."
    lines = [f"{entry}: {about}" if about else entry for entry, (_, about) in zip(entries, options, strict=True)]
    return "\n".join([instructions, "", heading, *lines, "", request]), labels


def _can_be_label(text: str) -> bool:
    return len(text) <= _MAX_LABEL_LENGTH and len(text.splitlines()) == 1


def _kind(question: Any) -> str | None:
    kind = question.get("type") if isinstance(question, dict) else None
    return f"[{kind}]" if kind in _KINDS else None


Question = Annotated[
    Annotated[_Predicate, alternative("predicate")]
    | Annotated[_Choice, alternative("choice")]
    | Annotated[_Score, alternative("score")],
    Discriminator(
        _kind,
        custom_error_type="unsupported_question",
        custom_error_message=f"A question's type must be one of {', '.join(_KINDS)}",
    ),
]
