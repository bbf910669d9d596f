"""Renders a chat so that the prompt holds all of it, or refuses it. It runs in a sandbox for all but short chats.

The chat is rendered as it was sent if the template shows all of it. Otherwise it is recast, as little as will do.
"""

import secrets
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from gpu_executor.front.structure.regions import THINKING
from gpu_executor.front.structure.tools import Tool
from gpu_executor.front.text.abilities import Abilities, as_parts, find_abilities
from gpu_executor.front.text.chat_template import ChatTemplate
from gpu_executor.front.text.completeness import surely_holds, tagged_chat, with_texts
from gpu_executor.front.text.dialects import Message
from gpu_executor.front.text.efforts import with_own_effort
from gpu_executor.front.text.image_marks import ImageMarks
from gpu_executor.front.text.recasting import Can, recast, with_speakers
from gpu_executor.front.text.tags import Tags
from gpu_executor.front.text.tool_schemas import fitted_tools, is_flat

_LOADED_TEMPLATES = 128
# Follows the message that is to be continued. Its space shows whether the template trims the message.
_CONTINUE_HERE = f"{10**24 + secrets.randbelow(10**24)} "
_MARKUP_ROOM = 256  # characters that a template may add within the message that is continued
_QUESTION = [{"role": "user", "content": "Probe text"}]
# A template may take these in its probes, and still not in every place or combination.
_UNUSUAL_TURNS = (
    *(Can.DEVELOPER, Can.LATER_SYSTEM, Can.TWO_QUESTIONS, Can.ANSWER_FIRST, Can.NO_QUESTION),
    *(Can.ANY_IDS, Can.UNANSWERED_CALLS, Can.STRAY_RESULTS),
)
_ROLES_WITHOUT_IMAGES = ("system", "developer", "tool")  # in many templates, and in a few the assistant too
_PLAINEST = Can.SYSTEM | Can.EMPTY_QUESTION


class Unshown(Exception):
    """Says that no form of the chat makes the template show the part that the message names."""


class _TooLong(Exception):
    pass


@lru_cache(_LOADED_TEMPLATES)
def load(
    source: str, named_tokens: tuple[tuple[str, str], ...], fallback_format: str
) -> tuple[ChatTemplate, Abilities]:
    """Compiles a template and finds out what it can show, once in each process."""
    template = ChatTemplate(source, dict(named_tokens), fallback_format)
    return template, find_abilities(template)


def render_chat(chat: dict[str, Any], max_length: int) -> dict[str, Any] | None:
    """Takes what `Conversation.marked` returns. Returns None if the prompt would have over `max_length` characters.

    Otherwise the result has the `prompt` and the `effort` that the template was given, or else what is `unshown`.
    """
    template, abilities = load(chat["template"], tuple(chat["named_tokens"].items()), chat["fallback_format"])
    messages, variables = _with_think_switch(chat, abilities.think_switch)
    variables = with_own_effort(template, variables)
    if Can.NAMES not in abilities.can:
        messages = with_speakers(messages)
    tools = chat["tools"]
    shows_tools = abilities.shows_any_tool or (abilities.shows_flat_tools and all(map(is_flat, tools)))
    if tools and template.reads_tools and not shows_tools:
        question = as_parts(_QUESTION) if abilities.takes_only_parts else _QUESTION
        if template.probe(question, [], variables):
            tools = fitted_tools(template, tools, question, variables)
    images = ImageMarks(*chat["images"]) if chat.get("images") else None
    rendering = _Rendering(template, abilities, tools, variables, chat["continued"], chat["gap"], images, max_length)
    try:
        return {"prompt": rendering.prompt(messages), "effort": variables.get("reasoning_effort")}
    except Unshown as error:
        return {"unshown": str(error)}
    except _TooLong:
        return None


def _with_think_switch(chat: dict[str, Any], switch: str) -> tuple[list[Message], dict[str, Any]]:
    """Sets `enable_thinking` in place of a system message's start, if that is what the variable would write."""
    messages, variables = chat["messages"], chat["variables"]
    first = messages[0]
    if not switch or first["role"] not in ("system", "developer") or variables.get("enable_thinking") is False:
        return messages, variables
    mark, found, rest = first["content"].lstrip().partition(switch)
    if not found or (mark and not (mark.isdigit() and len(mark) == len(chat["gap"]))):
        return messages, variables
    return [first | {"content": rest.lstrip()}, *messages[1:]], variables | {"enable_thinking": True}


def _lacks_reasoning(prompt: str, start: str) -> bool:
    """Returns whether the template took the reasoning out of `start`, the answer that is continued."""
    end = prompt[-len(start) - _MARKUP_ROOM :]
    return any(thinking.closing in start and thinking.closing not in end for thinking in THINKING)


@dataclass(frozen=True)
class _Rendering:
    template: ChatTemplate
    abilities: Abilities
    tools: list[Tool]
    variables: dict[str, Any]
    continued: bool
    gap: str  # a mark that divides a text for the template, and that is taken out of the prompt
    images: ImageMarks | None
    max_length: int

    def prompt(self, sent: list[Message]) -> str:
        """Raises what went wrong with the last form that the template took, or else with the chat as it was sent."""
        refusal: Exception | None = None
        tried: list[list[Message]] = []
        for messages, is_doubtful in self._forms(sent):
            if messages in tried or (self.continued and messages[-1]["role"] != sent[-1]["role"]):
                continue
            tried.append(messages)
            try:
                return self._complete_prompt(messages, is_doubtful)
            except (_TooLong, MemoryError):
                raise
            except Unshown as error:
                refusal = error
            except Exception as error:  # a template is a program, and may raise anything
                refusal = refusal or error
        assert refusal
        raise refusal

    def _forms(self, sent: list[Message]) -> Iterator[tuple[list[Message], bool]]:
        """Yields ever plainer forms of the chat, each with whether the probes say that it will fail."""
        can = self.abilities.can
        fitted = self._recast(sent, can)
        yield sent, fitted != sent
        yield fitted, False
        if self.images:
            sent = self.images.shown_by_user(sent, _ROLES_WITHOUT_IMAGES)
            yield self._recast(sent, can), False
            yield self._recast(self.images.shown_by_user(sent, ("assistant",)), can), False
        shielded = [with_texts(message, self._shielded) for message in sent]
        if self.continued:
            shielded[-1] |= {"content": self._shielded(sent[-1]["content"])}
        yield self._recast(shielded, can), False
        for ability in _UNUSUAL_TURNS:
            can &= ~ability
        for plainer in (can, can & _PLAINEST):
            yield self._recast(sent, plainer), False
            yield self._recast(shielded, plainer), False

    def _recast(self, messages: list[Message], can: Can) -> list[Message]:
        return recast(messages, can, self.template.call_format, self.continued)

    def _shielded(self, text: str) -> str:
        """Hides from the template the markup at which it would cut the text, or for which it would refuse it."""
        return self.template.sought.sub(lambda found: found[0][0] + self.gap + found[0][1:], text)

    def _complete_prompt(self, messages: list[Message], is_doubtful: bool) -> str:
        if is_doubtful:
            self._check_by_tags(messages)
        prompt = self._render(messages, self.tools)
        if self.images and self.images.start not in prompt:
            raise Unshown("the images")
        if not (is_doubtful or surely_holds(self.template, prompt, messages, self.tools)):
            self._check_by_tags(messages)
        return prompt

    def _check_by_tags(self, messages: list[Message]) -> None:
        tags = Tags(self.template.source, messages, self.tools, self.variables)
        tagged = tagged_chat(self.template, messages, self.tools, tags, self.images)
        if missing := tags.missing(self._render(*tagged)):
            raise Unshown(missing[0])

    def _render(self, messages: list[Message], tools: list[Tool]) -> str:
        start = messages[-1]["content"] or ""
        if self.continued:
            messages = [*messages[:-1], messages[-1] | {"content": start + _CONTINUE_HERE}]
        if self.abilities.takes_only_parts:
            messages = as_parts(messages)
        rendered = self.template.render(messages, tools, self.variables, self.max_length, self.images)
        if rendered is None:
            raise _TooLong
        if not self.continued:
            return rendered
        before, found, after = rendered.rpartition(_CONTINUE_HERE.strip())
        if not found or _lacks_reasoning(before, start):
            raise Unshown("the last message, which is to be continued")
        return before if after.startswith(" ") else before.rstrip()
