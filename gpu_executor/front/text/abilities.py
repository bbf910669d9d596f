"""Finds out what a chat template can show, by rendering small chats with it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from gpu_executor.front.structure.regions import MARKER
from gpu_executor.front.text.chat_template import ChatTemplate
from gpu_executor.front.text.completeness import tagged_chat
from gpu_executor.front.text.dialects import Message
from gpu_executor.front.text.recasting import Can, recast
from gpu_executor.front.text.tags import Tags
from gpu_executor.front.text.tool_schemas import FLAT_TOOL, NESTED_TOOL, unshown_fields

# A chat is written with one letter for each message. `c` is a call, `t` a call with text, `p` two calls, `x` a call
# whose arguments are no object, `i` a call with an id of another server's, and `r` a result. Capitals are empty.
_ROLES = {"s": "system", "d": "developer", "u": "user", "r": "tool"}
_TURN_CHATS = {
    Can.SYSTEM: ["su"],
    Can.DEVELOPER: ["du"],
    Can.EMPTY_QUESTION: ["Uau"],
    Can.EMPTY_ANSWER: ["uAu"],
    Can.LATER_SYSTEM: ["ssu", "suasu"],
    Can.TWO_QUESTIONS: ["uu"],
    Can.TWO_ANSWERS: ["uaau"],
    Can.ANSWER_FIRST: ["au"],
    Can.NO_QUESTION: ["s"],
}
_CALL_CHATS = {
    Can.ANY_IDS: ["uir"],
    Can.TEXT_ARGUMENTS: ["uxr"],
    Can.PARALLEL_CALLS: ["uprr"],
    Can.TEXT_WITH_OPEN_CALLS: ["utr"],
    Can.TEXT_WITH_FINISHED_CALLS: ["utrau"],
    Can.UNANSWERED_CALLS: ["ucu"],
    Can.STRAY_RESULTS: ["uar"],
    Can.QUESTION_AFTER_RESULT: ["ucru"],
}
# The ways to write a call and its result, best first.
_CALL_FORMS = [
    *(
        Can.CALLS | Can.RESULTS | arguments | text
        for arguments in (Can.OBJECT_ARGUMENTS, Can.TEXT_ARGUMENTS)
        for text in (Can.CALLS_WITH_EMPTY_TEXT, Can(0))
    ),
    Can.RESULTS,
]
_TEXT = "Probe text"


@dataclass(frozen=True)
class Abilities:
    can: Can
    takes_only_parts: bool = False  # content must be a list of typed parts
    shows_flat_tools: bool = False
    shows_any_tool: bool = False
    think_switch: str = ""  # the token that `enable_thinking` puts at the start of the system message


def find_abilities(template: ChatTemplate) -> Abilities:
    for in_parts in (False, True):
        if _shows(template, _chat("u"), in_parts):
            break
    else:  # it needs a variable or a role of its own, so these chats would say nothing about it
        return Abilities(~Can(0))

    def shows(can: Can, chats: list[str]) -> bool:
        return all(_shows(template, recast(_chat(chat), can, template.call_format), in_parts) for chat in chats)

    can = Can(0)
    for ability, chats in _TURN_CHATS.items():
        if shows(can | ability, chats):
            can |= ability
    can |= next((form for form in _CALL_FORMS if shows(can | form, ["ucr", "ucrau"])), Can(0))
    for ability, chats in _CALL_CHATS.items():
        if shows(can | ability, chats):
            can |= ability
    question = as_parts(_chat("u")) if in_parts else _chat("u")
    if "Probe name" in template.probe([question[0] | {"name": "Probe name"}], [], {}):
        can |= Can.NAMES
    return Abilities(
        can,
        in_parts,
        shows_flat_tools=not unshown_fields(template, [FLAT_TOOL], question, {}),
        shows_any_tool=not unshown_fields(template, [FLAT_TOOL, NESTED_TOOL], question, {}),
        think_switch=_think_switch(template),
    )


def as_parts(messages: list[Message]) -> list[Message]:
    return [message | {"content": [{"type": "text", "text": message["content"] or ""}]} for message in messages]


def _shows(template: ChatTemplate, messages: list[Message], in_parts: bool) -> bool:
    tags = Tags(template.source)
    tagged, _ = tagged_chat(template, messages, [], tags)
    rendered = template.probe(as_parts(tagged) if in_parts else tagged, [], {})
    return bool(rendered) and not tags.missing(rendered)


def _think_switch(template: ChatTemplate) -> str:
    on, off = (
        template.probe(_chat("su"), [], {"enable_thinking": value}).partition(_TEXT)[0] for value in (True, False)
    )
    written = on.removeprefix(off).strip()
    return written if MARKER.fullmatch(written) else ""


def _chat(letters: str) -> list[Message]:
    messages = []
    ids: Iterator[str] = iter(())
    for position, letter in enumerate(letters):
        has_text = letter.islower() and letter not in "cpxi"
        message: Message = {"role": _ROLES.get(letter.lower(), "assistant"), "content": _TEXT if has_text else ""}
        if letter in "ctpxi":
            prefix = "call_of-another" if letter == "i" else "call000"
            message["tool_calls"] = [_call(f"{prefix}{position}{n}", letter) for n in range(2 if letter == "p" else 1)]
            ids = iter([call["id"] for call in message["tool_calls"]])
        elif letter == "r":
            message["tool_call_id"] = next(ids, "call00000")
        messages.append(message)
    return messages


def _call(id: str, letter: str) -> dict[str, Any]:
    arguments = _TEXT if letter == "x" else {"probe_key": _TEXT}
    return {"id": id, "type": "function", "function": {"name": "probe_tool", "arguments": arguments}}
