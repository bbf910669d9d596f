"""Holds a request's chat, marks it for its template, and finds the turn that its prompt leaves open."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from typing import Any

from gpu_executor.front.structure import harmony
from gpu_executor.front.structure.regions import MARKER, THINKING
from gpu_executor.front.text.control_tokens import GAP_MARK, MARK_PATTERN, MarkBudget, unguessable
from gpu_executor.front.text.handling import ROLES, TextHandling
from gpu_executor.front.text.image_marks import NUMBER_DIGITS, ImageMarks

_IMAGE_MARK = unguessable()
_THINKING_MARKERS = [marker for each in THINKING for marker in MARKER.findall(each.opening + each.closing)]
_WITHIN_TURN = frozenset((*_THINKING_MARKERS, harmony.CHANNEL, harmony.CONSTRAIN, harmony.MESSAGE))
_ANY_MARKER = re.compile("|".join(map(re.escape, (*_THINKING_MARKERS, *harmony.MARKERS))))


@dataclass(frozen=True)
class Conversation:
    """Holds a chat in the form that transformers gives to templates."""

    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]] = field(default_factory=list)
    template_kwargs: dict[str, Any] = field(default_factory=dict)
    continue_final_message: bool = False
    add_generation_prompt: bool = True
    images: list[bytes] = field(default_factory=list)  # the messages' texts have an `image_mark` for each

    def marked(self, handling: TextHandling, max_size: int = 0) -> dict[str, Any]:
        """Returns the argument of `render_chat`. All the caller's texts are marked, except the usual roles."""
        mark = partial(handling.control_tokens.mark, budget=MarkBudget(max_size))
        messages = [
            {key: value if key == "role" and value in ROLES else mark(value) for key, value in message.items()}
            for message in self._with_system_prompt(handling.profile.system_prompt)
        ]
        variables = {name: mark(value) for name, value in self.template_kwargs.items()}
        return {
            "template": handling.chat_template(bool(self.tools)),
            "named_tokens": handling.named_tokens,
            "fallback_format": handling.fallback_format,
            "messages": messages,
            "tools": mark(self.tools),
            "variables": variables | {"add_generation_prompt": self.add_generation_prompt},
            "continued": self.continue_final_message,
            "gap": GAP_MARK,
        }

    def _with_system_prompt(self, system_prompt: str | None) -> list[dict[str, Any]]:
        """Puts the system prompt that the adapter was trained with before a chat that has none."""
        if system_prompt is None or any(message["role"] in ("system", "developer") for message in self.messages):
            return self.messages
        return [{"role": "system", "content": system_prompt}, *self.messages]


def image_mark(index: int) -> str:
    return f"{_IMAGE_MARK}{index:0{NUMBER_DIGITS}}"


def image_marks(placeholder: str) -> ImageMarks:
    """Returns what `render_chat` takes as the chat's `images`."""
    return ImageMarks(_IMAGE_MARK, placeholder, MARK_PATTERN)


def last_turn_start(ids: Sequence[int], handling: TextHandling) -> int | None:
    """Returns the position of the last control token, not counting those that divide a turn."""
    added = handling.need_tokenizer("chat").added_tokens
    controls = (index for index in reversed(range(len(ids))) if ids[index] in handling.control_tokens)
    return next((index for index in controls if added[ids[index]].content not in _WITHIN_TURN), None)


def last_turn(ids: Sequence[int], conversation: Conversation, handling: TextHandling) -> str:
    """Returns the open turn, from which the parser and the grammar start.

    Where the tokenizer has a token for a marker, text that only spells that marker is left out.
    """
    tokenizer = handling.need_tokenizer("chat")
    added = tokenizer.added_tokens
    parts = []
    for is_added, run in groupby(ids[last_turn_start(ids, handling) or 0 :], added.__contains__):
        if is_added:
            parts += [added[id].content for id in run]
        else:
            spelt = tokenizer.decode(list(run))
            parts.append(_ANY_MARKER.sub(lambda marker: "_" if marker[0] in tokenizer.added_ids else marker[0], spelt))
    return _after_finished_messages("".join(parts), conversation, handling.chat_template(bool(conversation.tools)))


def _after_finished_messages(turn: str, conversation: Conversation, template: str) -> str:
    """Cuts off earlier messages, which stay in the turn if the template divides turns by ordinary text."""
    finished = conversation.messages[:-1] if conversation.continue_final_message else conversation.messages
    for message in reversed(finished):
        content = message["content"].strip()
        if len(content) <= len(turn) and _ANY_MARKER.search(content) and content not in template:
            return turn.rpartition(content)[2]
    return turn
