"""Plans and checks the grammars of constraints and of required calls.

Each `for_` function is quick, and gives a plan: equal plans make equal grammars. `check` makes the grammar.
"""

import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from gpu_executor.front.structure import compiling, harmony
from gpu_executor.front.structure.formats import ResponseFormat, unknown_format
from gpu_executor.front.structure.plan import GrammarPlan
from gpu_executor.front.structure.regions import MARKER
from gpu_executor.front.structure.tools import Tool, parameters_by_name, strict_names
from loradock.errors import InvalidArgument
from loradock.sandbox import LimitReached, ProgramFailed, Sandbox

TokenId = Callable[[str], int | None]

MAX_CONSTRAINT_LENGTH = 128 << 10
MAX_CHOICES = 4096


def for_constraint(
    kind: str,
    value: Any,
    format: ResponseFormat | None,
    prompt: str,
    token_id: TokenId,
    *,
    separate_reasoning: bool = False,
    tools: Sequence[Tool] = (),
    parallel: bool = True,
) -> str:
    """Plans a constrained answer, or with `tools` a choice between that and calls. Only a chat has a `format`."""
    plan = GrammarPlan(kind, _checked_value(kind, value), parameters_by_name(tools), parallel=parallel)
    if format is not None:
        may_think = separate_reasoning or bool(tools) or format.has_channels
        plan = _in_format(plan, format, prompt, token_id, may_think)
    return _written(plan, token_id)


def for_calls(
    tools: Sequence[Tool],
    required_tool: str | None,
    parallel: bool,
    format: ResponseFormat,
    prompt: str,
    token_id: TokenId,
) -> str:
    """Plans one call of `required_tool`, or else calls of any of the tools."""
    parameters = parameters_by_name(tools)
    if not parameters:
        raise InvalidArgument("tool_choice requires a call, but the request has no tools.", "BAD_TOOL")
    if required_tool:
        if required_tool not in parameters:
            raise InvalidArgument(f"tool_choice names {required_tool[:128]!r}, which is not a tool.", "BAD_TOOL")
        parameters = {required_tool: parameters[required_tool]}
    plan = GrammarPlan(parameters=parameters, parallel=parallel and not required_tool)
    return _written(_in_format(plan, format, prompt, token_id, may_think=True), token_id)


def for_strict_tools(
    tools: Sequence[Tool], parallel: bool, format: ResponseFormat, prompt: str, token_id: TokenId
) -> str:
    """Plans any answer in which each call of a strict tool fits its schema."""
    strict = strict_names(tools)
    parameters = {name: schema if name in strict else {} for name, schema in parameters_by_name(tools).items()}
    plan = _in_format(
        GrammarPlan(parameters=parameters, strict=strict, parallel=parallel), format, prompt, token_id, True
    )
    if format.thinking is not None:  # they stay as free as they are without a grammar
        plan = replace(plan, thinking_opening=format.thinking.opening, thinking_closing=format.thinking.closing)
    return _written(plan, token_id)


def for_arguments(tool: Tool, format: ResponseFormat, prompt: str, token_id: TokenId) -> str:
    """Plans an answer that is the arguments of one tool, as bare JSON."""
    (parameters,) = parameters_by_name([tool]).values()
    return _written(
        _in_format(GrammarPlan("arguments", parameters), format, prompt, token_id, may_think=True), token_id
    )


def check(plan: str, sandbox: Sandbox) -> str:
    """Returns the grammar for `LLMatcher`. It blocks while the sandbox works."""
    try:
        return sandbox.call(compiling.make_grammar, plan)
    except ProgramFailed as error:
        raise _refusal(f"The schema or grammar cannot be enforced: {error}") from error
    except LimitReached as error:
        raise _refusal(f"The schema or grammar is too large: compiling it {error}. Simplify it.") from error


def _written(plan: GrammarPlan, token_id: TokenId) -> str:
    unescaped = json.dumps([plan.value, plan.parameters], ensure_ascii=False).replace("\\", "")
    spells_token = any(token_id(marker) is not None for marker in MARKER.findall(unescaped))
    return json.dumps(vars(replace(plan, spells_token=spells_token)))


def _checked_value(kind: str, value: Any) -> str | list[str] | None:
    if kind == "json_object":
        return None
    if kind == "choices":
        if not 1 <= len(value) <= MAX_CHOICES:
            raise _refusal(f"choices must have 1 to {MAX_CHOICES} texts, not {len(value)}.")
        _check_length(kind, sum(map(len, value)))
        return list(value)
    if not value:
        raise _refusal(f"{kind} is empty.")
    _check_length(kind, len(value))
    return value


def _in_format(
    plan: GrammarPlan, format: ResponseFormat, prompt: str, token_id: TokenId, may_think: bool
) -> GrammarPlan:
    markers: list[str] = []
    if plan.parameters:
        if format.calls is None:
            raise unknown_format("Calls cannot be required, constrained or `strict`")
        plan = replace(plan, call_format=format.calls.name)
        markers += format.calls.markers
    if format.is_harmony:
        plan = replace(plan, harmony_stage=harmony.stage_after(prompt))
        markers += harmony.MARKERS
    if thinking := format.thinking:
        markers += MARKER.findall(thinking.opening + thinking.closing)
        if format.is_thinking(prompt):
            plan = replace(plan, thinking_closing=thinking.closing)
        elif may_think and not format.has_thought(prompt):
            plan = replace(plan, thinking_opening=thinking.opening, thinking_closing=thinking.closing)
    token_ids = {marker: token for marker in markers if (token := token_id(marker)) is not None}
    return replace(plan, may_think=may_think, token_ids=token_ids)


def _check_length(kind: str, length: int) -> None:
    if length > MAX_CONSTRAINT_LENGTH:
        raise _refusal(f"{kind} has {length:,} characters, and the limit is {MAX_CONSTRAINT_LENGTH:,}.")


def _refusal(message: str) -> InvalidArgument:
    return InvalidArgument(message, "BAD_CONSTRAINT")
