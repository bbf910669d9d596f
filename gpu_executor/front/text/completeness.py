"""Checks that a prompt holds each text of its chat.

Those texts are the messages' content, the names, keys and strings of calls, and the tools' names and descriptions.
Reasoning is not among them, since models are trained with templates that decide which of it to show.
"""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from gpu_executor.front.structure.regions import THINKING
from gpu_executor.front.structure.tools import Tool
from gpu_executor.front.text.chat_template import ChatTemplate
from gpu_executor.front.text.dialects import Message
from gpu_executor.front.text.image_marks import ImageMarks
from gpu_executor.front.text.tags import Tags

Change = Callable[[str], str]

_SHORT = 32  # characters; a longer text is not in a prompt by chance
_MARKUP_ROOM = 4096  # characters that a template may write around one message
_MAX_DETOURS = 64  # searches of the whole prompt, beyond which the quick check gives up
_MARK = re.compile(r"\d{25,}")  # a sandbox does not know the digits that the front chose for its marks
_THOUGHT_ENDS = ("\n", ".", "!", "?", "\u3002")


def with_texts(message: Message, change: Change) -> Message:
    """Returns a copy of the message in which each text that must reach the model has gone through `change`."""
    changed = dict(message)
    if message["content"]:
        reasoning, answer = _split_reasoning(message)
        changed["content"] = reasoning + change(answer)
    if "tool_calls" in message:
        changed["tool_calls"] = [call | {"function": _changed_call(call, change)} for call in message["tool_calls"]]
    return changed


def tagged_chat(
    template: ChatTemplate, messages: list[Message], tools: Sequence[Tool], tags: Tags, images: ImageMarks | None = None
) -> tuple[list[Message], list[Tool]]:
    """Returns a copy whose tags belong to the descriptions of the messages and tools."""

    def tagged(owner: str, text: str) -> str:
        pieces = images.pattern.split(text) if images else [text]
        return "".join(piece if n % 2 else tagged_between_images(owner, piece) for n, piece in enumerate(pieces))

    def tagged_between_images(owner: str, text: str) -> str:
        pieces = template.sought.split(text)  # the template may take these out, or cut the text at them
        return "".join(piece if n % 2 else tags.tagged(piece, owner) for n, piece in enumerate(pieces))

    def tagged_tool(tool: Tool) -> Tool:
        function = tool["function"]
        owner = f"the tool {function['name']}"
        texts = {key: tagged(owner, function[key]) for key in ("name", "description") if function.get(key)}
        return tool | {"function": function | texts}

    copies = [with_texts(message, partial(tagged, f"a message of the role {message['role']}")) for message in messages]
    return copies, [tagged_tool(tool) for tool in tools] if template.reads_tools else list(tools)


def surely_holds(template: ChatTemplate, prompt: str, messages: list[Message], tools: Sequence[Tool]) -> bool:
    """Returns whether each text has a place of its own in the prompt.

    It takes linear time, and False means "not sure".
    """
    search = _Search(prompt)

    def finds_details(texts: Iterator[str]) -> bool:
        """Looks for the texts of a call or a tool. The others among them vouch for a word such as `name`."""
        return search.finds([text for text in texts if len(text) > _SHORT or not template.could_write(text)])

    for tool in tools if template.reads_tools else ():
        if not finds_details(tool["function"].get(key) or "" for key in ("name", "description")):
            return False
    search.position = 0
    for message in messages:
        answer = _split_reasoning(message)[1].strip() if message["content"] else ""
        if answer and ((len(answer) <= _SHORT and template.could_write(answer)) or not search.finds([answer])):
            return False
        for call in message.get("tool_calls", ()):
            if not finds_details(_texts_of([call["function"]["name"], _arguments(call)])):
                return False
    return True


class _Search:
    """Gives out the places of a prompt. Texts mostly come in order, so it looks near the last one first."""

    def __init__(self, prompt: str) -> None:
        self.position = 0
        self._prompt = prompt
        self._is_taken = bytearray(len(prompt))
        self._detours = 0

    def finds(self, texts: list[str]) -> bool:
        """Returns whether `texts` come next in the prompt, together and in any order."""
        start = self.position
        end = start + 2 * sum(map(len, texts)) + _MARKUP_ROOM
        for text in sorted(filter(None, map(str.strip, texts)), key=len, reverse=True):
            if not self._takes_any_form(text, start, end):
                self._detours += 1
                if self._detours > _MAX_DETOURS:
                    return False
                if not (self._takes_any_form(text, start, len(self._prompt)) or self._takes_any_form(text, 0, end)):
                    return False
        return True

    def _takes_any_form(self, text: str, start: int, end: int) -> bool:
        return self._takes(text, start, end) or self._takes(json.dumps(text, ensure_ascii=False)[1:-1], start, end)

    def _takes(self, text: str, start: int, end: int) -> bool:
        for _ in range(_MAX_DETOURS):
            start = self._prompt.find(text, start, end)
            if start < 0:
                break
            stop = start + len(text)
            if self._is_taken.find(1, start, stop) < 0 and (len(text) > _SHORT or self._stands_alone(start, stop)):
                self._is_taken[start:stop] = b"\1" * len(text)
                self.position = max(self.position, stop)
                return True
            start += 1
        return False

    def _stands_alone(self, start: int, stop: int) -> bool:
        return not (self._prompt[max(start - 1, 0) : start].isalnum() or self._prompt[stop : stop + 1].isalnum())


def _split_reasoning(message: Message) -> tuple[str, str]:
    """Splits off the reasoning that an answer was sent back with. A marker in mid-sentence is only mentioned."""
    content = message["content"]
    for thinking in THINKING if message["role"] == "assistant" else ():
        if thinking.closing not in content:
            continue
        before, closing, answer = content.partition(thinking.closing)
        thought = _MARK.sub("", before)
        if not thought.strip() or thought.lstrip().startswith(thinking.opening):
            return before + closing, answer
        # Where the prompt opened the reasoning, the answer has only the closing marker.
        may_lack_opening = thinking.opening not in thought and "reasoning_content" not in message
        is_closed = thought.endswith(_THOUGHT_ENDS) or (answer.startswith("\n") and not thought.endswith(" "))
        if may_lack_opening and is_closed:
            return before + closing, answer
    return "", content


def _arguments(call: dict[str, Any]) -> Any:
    return call["function"]["arguments"]


def _changed_call(call: dict[str, Any], change: Change) -> dict[str, Any]:
    return {"name": change(call["function"]["name"]), "arguments": _changed(_arguments(call), change)}


def _changed(value: Any, change: Change) -> Any:
    match value:
        case str():
            return change(value)
        case list():
            return [_changed(item, change) for item in value]
        case dict():
            return {change(key): _changed(item, change) for key, item in value.items()}
    return value


def _texts_of(value: Any) -> Iterator[str]:
    match value:
        case str():
            yield value
        case list():
            for item in value:
                yield from _texts_of(item)
        case dict():
            yield from value
            yield from _texts_of(list(value.values()))
