"""Recasts a chat's messages into forms that its template can show.

The caller's texts are marked by now, so the only control tokens that count are those that are written here.
"""

import hashlib
import json
from collections.abc import Iterator
from enum import Flag, auto
from typing import Any

from gpu_executor.front.structure.call_formats import HARMONY, CallFormat
from gpu_executor.front.structure.regions import Notation
from gpu_executor.front.text.dialects import Message, calls_in_turn, results_by_call, rounds_of, without_calls

_INSTRUCTION_ROLES = ("system", "developer")
_REASONING_KEYS = ("reasoning_content", "thinking")
_ID_LENGTH = 9  # Mistral's templates insist on it


class Can(Flag):
    """Says what a template can show."""

    SYSTEM = auto()
    DEVELOPER = auto()
    LATER_SYSTEM = auto()  # a system message that is not the first message
    TWO_QUESTIONS = auto()  # two user messages in a row
    TWO_ANSWERS = auto()
    ANSWER_FIRST = auto()
    NO_QUESTION = auto()
    EMPTY_QUESTION = auto()
    EMPTY_ANSWER = auto()
    NAMES = auto()
    CALLS = auto()
    RESULTS = auto()
    OBJECT_ARGUMENTS = auto()  # and not only their JSON text
    TEXT_ARGUMENTS = auto()
    CALLS_WITH_EMPTY_TEXT = auto()  # and not only with a content of null
    ANY_IDS = auto()
    PARALLEL_CALLS = auto()
    TEXT_WITH_OPEN_CALLS = auto()
    TEXT_WITH_FINISHED_CALLS = auto()  # which an answer has followed
    UNANSWERED_CALLS = auto()
    STRAY_RESULTS = auto()
    QUESTION_AFTER_RESULT = auto()


def recast(messages: list[Message], can: Can, calls: CallFormat | None, continued: bool = False) -> list[Message]:
    """Returns an equal list if the template can show the messages as they are."""
    messages = _with_instructions_in_place(messages, can)
    messages = list(_with_rounds_recast(messages, can, calls))
    kept = [message for message in messages[:-1] if not _is_unshown_blank(message, can)]
    if continued or not _is_unshown_blank(messages[-1], can):
        kept.append(messages[-1])
    messages = _with_first_question(_with_turns_alternating(kept, can), can)
    if Can.CALLS_WITH_EMPTY_TEXT not in can:
        messages = [each | {"content": each["content"] or None} if "tool_calls" in each else each for each in messages]
    return messages


def with_speakers(messages: list[Message]) -> list[Message]:
    """Writes each speaker's name before the text, where one role has several speakers."""
    names = {role: {each.get("name") for each in messages if each["role"] == role} for role in ("user", "assistant")}
    return [
        message | {"content": f"{message['name']}: {message['content']}"}
        if "name" in message and message["content"] and len(names.get(message["role"], set()) - {None}) > 1
        else message
        for message in messages
    ]


def _with_instructions_in_place(messages: list[Message], can: Can) -> list[Message]:
    if Can.DEVELOPER not in can:
        messages = [each | {"role": "system"} if each["role"] == "developer" else each for each in messages]
    instructions = [message for message in messages if message["role"] in _INSTRUCTION_ROLES]
    if not instructions or (Can.SYSTEM | Can.LATER_SYSTEM) in can:
        return messages
    others = [message for message in messages if message["role"] not in _INSTRUCTION_ROLES]
    if Can.SYSTEM in can:
        return [_merged(instructions), *others]
    opening = 1 if others and others[0]["role"] == "user" else 0
    return [_merged([*instructions, *others[:opening]]) | {"role": "user"}, *others[opening:]]


def _with_rounds_recast(messages: list[Message], can: Can, calls: CallFormat | None) -> Iterator[Message]:
    rounds = rounds_of(messages)
    answers = (n for n, (each, _) in enumerate(rounds) if each["role"] == "assistant" and "tool_calls" not in each)
    last_answer = max(answers, default=-1)
    for number, (message, results) in enumerate(rounds):
        if "tool_calls" not in message:
            is_unshown = message["role"] == "tool" and (Can.RESULTS | Can.STRAY_RESULTS) not in can
            yield _result_as_text(message, message.get("name")) if is_unshown else message
        elif Can.CALLS not in can:
            yield from _round_as_text(message, results, can, calls)
        else:
            text = Can.TEXT_WITH_FINISHED_CALLS if number < last_answer else Can.TEXT_WITH_OPEN_CALLS
            if text not in can and message["content"].strip():
                yield without_calls(message)
                message = {"role": message["role"], "content": "", "tool_calls": message["tool_calls"]}
            yield from _fitted_round(message, results, can, number, is_last=number == len(rounds) - 1)


def _fitted_round(message: Message, results: list[Message], can: Can, number: int, is_last: bool) -> Iterator[Message]:
    calls = [_with_arguments_fitted(call, can) for call in message["tool_calls"]]
    by_call = results_by_call(message, results)
    if Can.UNANSWERED_CALLS not in can and (results or not is_last) and not all(by_call):
        by_call = [found or [_empty_result(call)] for call, found in zip(calls, by_call, strict=True)]
        results = [result for found in by_call for result in found]
    if Can.ANY_IDS not in can:
        ids = [hashlib.sha256(f"{number} {n}".encode()).hexdigest()[:_ID_LENGTH] for n in range(len(calls))]
        calls = [call | {"id": id} for call, id in zip(calls, ids, strict=True)]
        results = [result | {"tool_call_id": id} for id, found in zip(ids, by_call, strict=True) for result in found]
    message = message | {"tool_calls": calls}
    if Can.PARALLEL_CALLS not in can and len(calls) > 1:
        yield from calls_in_turn(message, results)
    else:
        yield from (message, *results)


def _with_arguments_fitted(call: dict[str, Any], can: Can) -> dict[str, Any]:
    """Arguments are text where the model wrote something else than a JSON object."""
    arguments = call["function"]["arguments"]
    if isinstance(arguments, str) and Can.TEXT_ARGUMENTS not in can:
        arguments = {"arguments": arguments}
    elif not isinstance(arguments, str) and Can.OBJECT_ARGUMENTS not in can:
        arguments = _json(arguments)
    return call | {"function": call["function"] | {"arguments": arguments}}


def _empty_result(call: dict[str, Any]) -> Message:
    return {"role": "tool", "content": "", "tool_call_id": call.get("id", "")}


def _round_as_text(message: Message, results: list[Message], can: Can, calls: CallFormat | None) -> Iterator[Message]:
    functions = [call["function"] for call in message["tool_calls"]]
    yield without_calls(message) | {"content": _joined([message["content"], _calls_as_text(functions, calls)])}
    for function, found in zip(functions, results_by_call(message, results), strict=True):
        yield from (result if Can.RESULTS in can else _result_as_text(result, function["name"]) for result in found)


def _calls_as_text(functions: list[dict[str, Any]], calls: CallFormat | None) -> str:
    """Writes calls as the model does if its way is known and uses JSON, and otherwise as lines of JSON."""
    if calls is None or calls is HARMONY or calls.notation is not Notation.JSON:
        return "\n".join(map(_json, functions))
    written = (
        calls.before_name + function["name"] + calls.after_name + _json(function["arguments"]) + calls.after
        for function in functions
    )
    return calls.start + ("\n" if calls.separator is None else calls.separator).join(written) + calls.end


def _result_as_text(result: Message, tool: str | None) -> Message:
    return {"role": "user", "content": f"Result of {tool or 'a tool'}:\n{result['content']}"}


def _is_unshown_blank(message: Message, can: Can) -> bool:
    needed = {"user": Can.EMPTY_QUESTION, "assistant": Can.EMPTY_ANSWER}.get(message["role"])
    return needed is not None and needed not in can and not message["content"] and "tool_calls" not in message


def _with_turns_alternating(messages: list[Message], can: Can) -> list[Message]:
    merged_roles = [
        role for role, two in (("user", Can.TWO_QUESTIONS), ("assistant", Can.TWO_ANSWERS)) if two not in can
    ]
    turns: list[list[Message]] = []
    for message in messages:
        role = message["role"]
        before = turns[-1][0]["role"] if turns else None
        if role == before and role in merged_roles:
            turns[-1].append(message)
            continue
        if (before, role) == ("tool", "user") and Can.QUESTION_AFTER_RESULT not in can:
            turns.append([_blank("assistant", Can.EMPTY_ANSWER in can)])
        turns.append([message])
    return [_merged(turn) for turn in turns]


def _with_first_question(messages: list[Message], can: Can) -> list[Message]:
    roles = [message["role"] for message in messages]
    first = next((n for n, role in enumerate(roles) if role not in _INSTRUCTION_ROLES), len(roles))
    lacks_any = "user" not in roles and Can.NO_QUESTION not in can
    if lacks_any or (roles[first : first + 1] in (["assistant"], ["tool"]) and Can.ANSWER_FIRST not in can):
        return [*messages[:first], _blank("user", Can.EMPTY_QUESTION in can), *messages[first:]]
    return messages


def _blank(role: str, may_be_empty: bool) -> Message:
    return {"role": role, "content": "" if may_be_empty else " "}


def _merged(messages: list[Message]) -> Message:
    if len(messages) == 1:
        return messages[0]
    texts = {key: _joined([message.get(key, "") for message in messages]) for key in _REASONING_KEYS}
    optional = texts | {"tool_calls": [call for message in messages for call in message.get("tool_calls", ())]}
    given = {key: value for key, value in optional.items() if value}
    return messages[0] | given | {"content": _joined([message["content"] for message in messages])}


def _joined(texts: list[str]) -> str:
    return "\n\n".join(filter(None, texts))


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
