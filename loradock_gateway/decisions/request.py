"""Turns the body of `/v1/decisions` into arguments for the client."""

from typing import Annotated, ClassVar

from pydantic import Field

from loradock.names import quote
from loradock_gateway.decisions.parts import Input
from loradock_gateway.decisions.questions import Question
from loradock_gateway.parsing import Json, JsonObject, invalid
from loradock_gateway.responses.request import with_items
from loradock_gateway.scoring.request import ScoringBody

MAX_QUESTIONS = 400  # as at OpenAI
MAX_LABELS = 2048  # of all questions together; it is the executor's limit


class DecisionsBody(ScoringBody):
    LABELS: ClassVar = ScoringBody.LABELS | {"prompt_cache_key", "prompt_cache_options"}

    input: Input
    questions: Annotated[list[Question], Field(fail_fast=True, min_length=1, max_length=MAX_QUESTIONS)]
    chat_template_kwargs: JsonObject = Field(default_factory=dict)

    def num_labels(self) -> int:
        return sum(question.num_labels() for question in self.questions)

    def arguments(self) -> Json:
        if not self.input:
            raise invalid("input", "input is empty. Give text, or at least one item.")
        if self.num_labels() > MAX_LABELS:
            message = f"The questions have {self.num_labels():,} possible answers in all, and the limit is"
            raise invalid("questions", f"{message} {MAX_LABELS:,}. Ask them in several requests.")
        messages = with_items([], self.input)
        _check_outputs_have_calls(messages)
        return super().arguments() | {
            "prompt": messages,
            "questions": [question.worded() for question in self.questions],
            "chat_template_kwargs": self.chat_template_kwargs,
        }


def _check_outputs_have_calls(messages: list[Json]) -> None:
    calls: set[str] = set()
    for message in messages:
        calls.update(call["id"] for call in message.get("tool_calls", ()))
        if message["role"] == "tool" and message["tool_call_id"] not in calls:
            raise invalid("input", f"No earlier call has the call_id {quote(message['tool_call_id'])} of an output.")
