"""Answers Choose: how likely a chat model is to answer each question with each of its labels.

Each label is a sequence of its own, which is the prompt and then the label's tokens. All of a call's sequences share
the pages of what they have in common, so the chat runs once.
"""

import asyncio
from collections.abc import AsyncIterator, Sequence
from typing import NamedTuple

import numpy as np

from gpu_executor.front.service.head_inputs import num_common
from gpu_executor.front.service.requests import check_prompt_ids, find_invocation
from gpu_executor.front.service.scorings import OpenScoring, ScoredSequence
from gpu_executor.front.service.tasks import check_task
from gpu_executor.protocol import Image
from loradock.errors import InvalidArgument
from loradock.names import quote
from loradock.v1 import executor_pb2 as pb

MAX_QUESTION_LABELS = 255
MAX_CALL_LABELS = 2048
MAX_LABEL_LENGTH = 256

_STAND_IN = "0"
_SMALLEST_PART = 1e-7  # of a probability, after others are taken from it; fp32 resolves no less
_SETTLED_FIELDS = {"messages", "tools", "template_kwargs"}


def count_labels(request: pb.ChooseRequest) -> int:
    """Checks the questions, and returns how many labels they have together."""
    count = sum(len(question.labels) for question in request.questions)
    if not request.questions or max(count, len(request.questions)) > MAX_CALL_LABELS:
        message = f"A call needs a question, and takes at most {MAX_CALL_LABELS:,} labels in all."
        raise InvalidArgument(message, "OUT_OF_RANGE")
    for index, question in enumerate(request.questions):
        labels = question.labels
        if not 2 <= len(set(labels)) == len(labels) <= MAX_QUESTION_LABELS:
            message = f"Question {index} needs from 2 to {MAX_QUESTION_LABELS} labels, which all differ."
            raise InvalidArgument(message, "BAD_LABEL")
        for label in labels:
            if not 0 < len(label) <= MAX_LABEL_LENGTH or label != label.strip():
                message = f"A label has 1 to {MAX_LABEL_LENGTH} characters, and no white space at either end."
                raise InvalidArgument(f"Question {index} has the label {quote(label, 60)}. {message}", "BAD_LABEL")
        if not (question.text or request.chat.messages):
            raise InvalidArgument(f"Question {index} has no text, and there is no chat.", "EMPTY_PROMPT")
    if others := [
        described.name for described, _ in request.chat.ListFields() if described.name not in _SETTLED_FIELDS
    ]:
        raise InvalidArgument(f"The answer is one of the labels, so the chat cannot set {others[0]}.", "BAD_CHAT")
    return count


class _Question(NamedTuple):
    prompt: list[int]  # up to the answer's text
    labels: list[list[int]]
    images: tuple[Image, ...]
    adapter_from: int = 0  # where an Activated LoRA's invocation starts


class Chooser:
    def __init__(self, scoring: OpenScoring) -> None:
        self._scoring = scoring
        self._prompts = scoring.prompts
        self._tenant = scoring.tenant
        self._handling = scoring.handling
        self._label_ids: list[list[list[int]]] = []  # for each question that has been read

    async def choose(self, request: pb.ChooseRequest) -> pb.ChooseResponse:
        check_task(self._handling, "generate")
        outputs = iter(await self._scoring.run(self._sequences(request), share_start=True))
        reply = pb.ChooseResponse()
        for labels in self._label_ids:
            logprobs = exclusive_logprobs(labels, [next(outputs).sum() for _ in labels])
            probabilities = np.exp(logprobs - np.logaddexp.reduce(logprobs))
            reply.results.add(logprobs=logprobs.tolist(), probabilities=probabilities.tolist())
            await asyncio.sleep(0)
        return reply

    async def _sequences(self, request: pb.ChooseRequest) -> AsyncIterator[ScoredSequence]:
        """Reads only one question ahead, since each has a copy of the chat's tokens."""
        following = await self._question(request, 0)
        for index in range(len(request.questions)):
            prompt, labels, images, adapter_from = following
            forks = {len(prompt) - 1}
            if index + 1 < len(request.questions):
                following = await self._question(request, index + 1)
                forks.add(await self._prompts.run_by_size(len(prompt), num_common, prompt, following.prompt))
            self._label_ids.append(labels)
            for number, label in enumerate(labels):
                uncounted = len(prompt) if number else 0
                yield ScoredSequence(prompt + label, None, len(prompt), adapter_from, uncounted, tuple(forks), images)

    async def _question(self, request: pb.ChooseRequest, index: int) -> _Question:
        try:
            read = await self._read(request, request.questions[index])
            invoked = self._handling.profile.invocation_tokens
            return read._replace(adapter_from=find_invocation(read.prompt, self._handling)) if invoked else read
        except InvalidArgument as error:
            raise InvalidArgument(f"Question {index}: {error.message}", error.reason) from None

    async def _read(self, request: pb.ChooseRequest, question: pb.Question) -> _Question:
        """Returns the tokens up to the answer's text, and those of each label.

        The chat ends with an answer that is continued. So the template itself closes the thinking, or opens the channel
        for the final answer. That answer is a digit, which is then dropped: before an empty one, transformers' way of
        continuing strips the template's own line breaks.
        """
        asked = pb.Chat(continue_final_message=True)
        asked.MergeFrom(request.chat)
        if question.text:
            asked.messages.add(role="user", content=question.text)
        asked.messages.add(role="assistant", content=_STAND_IN)
        chat = await self._prompts.read_chat(asked, self._tenant, self._handling, False, True, request.cache_salt)
        *prompt, last = chat.token_ids
        piece = self._handling.need_tokenizer("chat").piece
        space = piece(last).removesuffix(_STAND_IN)
        if len(prompt) > 1 and not space and piece(prompt[-1]) == " ":
            prompt, space = prompt[:-1], " "  # a word's first token has the space before it
        labels = [
            await self._prompts.encode_answer(space + text, self._tenant, self._handling) for text in question.labels
        ]
        if not prompt or not all(labels) or len(set(map(tuple, labels))) < len(labels):
            raise InvalidArgument("The model's tokenizer cannot tell all of its labels apart.", "BAD_LABEL")
        self._prompts.check_length(len(prompt) + max(map(len, labels)) - 1)
        for ids in (prompt, *labels):
            check_prompt_ids(ids, self._handling)
        return _Question(prompt, labels, chat.images)


def exclusive_logprobs(labels: Sequence[list[int]], starts: Sequence[float]) -> np.ndarray:
    """Returns, for each label, the log-probability that an answer starts with it and with no longer label.

    `starts` are those that an answer starts with each. Without this, `1` would always be likelier than `10`.
    """
    index_of = {tuple(label): index for index, label in enumerate(labels)}
    remaining = np.ones(len(labels))
    for label, start in zip(labels, starts, strict=True):
        shorter = (index_of.get(tuple(label[:end])) for end in range(len(label) - 1, 0, -1))
        if (parent := next((index for index in shorter if index is not None), None)) is not None:
            remaining[parent] -= np.exp(start - starts[parent])
    return np.array(starts) + np.log(np.maximum(remaining, _SMALLEST_PART))
