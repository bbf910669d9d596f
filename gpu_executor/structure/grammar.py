"""The grammars of constraints and of required calls. Each goes through `check` before the engine sees it."""

from collections.abc import Sequence
from typing import Any

from llguidance import regex_to_lark

from gpu_executor.structure import compiling, schemas
from gpu_executor.structure.call_formats import LLAMA
from gpu_executor.structure.call_grammar import arguments_schema, write_calls
from gpu_executor.structure.formats import ResponseFormat, unknown_format
from gpu_executor.structure.lark import TokenId, Writer, literal, sequence
from gpu_executor.structure.schemas import Schema
from gpu_executor.structure.tools import Tool, parameters_by_name
from loradock.errors import InvalidArgument
from loradock.sandbox import LimitReached, ProgramFailed, Sandbox

MAX_CONSTRAINT_LENGTH = 128 << 10
MAX_CHOICES = 4096

_LINE_BREAKS = r"/\n{1,2}/?"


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
    """With `tools`, the model chooses between calls and an answer. `format` is None where the input is no chat."""
    writer = Writer(token_id)
    schema = _schema(kind, value)
    parameters = parameters_by_name(tools)
    if parameters and format and format.calls is LLAMA and schema is not None:
        answer = writer.json(_bare_call_or(schema, parameters))
    else:
        answer = _text(writer, kind, value) if schema is None else writer.json(schema)
        if parameters and format:
            answer = writer.rule(f"{answer} | {_calls(writer, format, parameters, parallel)}")
    thinking = _thinking(writer, format, prompt, may_think=separate_reasoning or bool(tools))
    return writer.grammar(sequence(thinking, answer))


def for_calls(
    tools: Sequence[Tool],
    required_tool: str | None,
    parallel: bool,
    format: ResponseFormat,
    prompt: str,
    token_id: TokenId,
) -> str:
    """One call of `required_tool`, or else calls of any of the tools."""
    parameters = parameters_by_name(tools)
    if not parameters:
        raise InvalidArgument("tool_choice requires a call, but the request has no tools.", "BAD_TOOL")
    if required_tool:
        if required_tool not in parameters:
            raise InvalidArgument(f"tool_choice names {required_tool[:128]!r}, which is not a tool.", "BAD_TOOL")
        parameters = {required_tool: parameters[required_tool]}
    writer = Writer(token_id)
    calls = _calls(writer, format, parameters, parallel and not required_tool)
    return writer.grammar(sequence(_thinking(writer, format, prompt, may_think=True), calls))


def check(grammar: str, sandbox: Sandbox) -> str:
    """Returns the grammar for `LLMatcher`. It blocks while the sandbox works."""
    try:
        return sandbox.call(compiling.prepare, grammar)
    except ProgramFailed as error:
        raise _refusal(f"The schema or grammar cannot be enforced: {error}") from error
    except LimitReached as error:
        raise _refusal(f"The schema or grammar is too large: compiling it {error}. Simplify it.") from error


def _schema(kind: str, value: Any) -> Schema | None:
    if kind == "json_object":
        return {"type": "object"}
    if kind != "json_schema":
        return None
    _check_length(kind, len(value))
    return schemas.simplified(schemas.read_object(value, "json_schema", "BAD_CONSTRAINT"))


def _text(writer: Writer, kind: str, value: Any) -> str:
    if kind == "choices":
        if not 1 <= len(value) <= MAX_CHOICES:
            raise _refusal(f"choices must have 1 to {MAX_CHOICES} texts, not {len(value)}.")
        _check_length(kind, sum(map(len, value)))
        return writer.terminal(" | ".join(literal(text) or '""' for text in value))
    _check_length(kind, len(value))
    if not value:
        raise _refusal(f"{kind} is empty.")
    if kind == "regex":
        return writer.rule(f"/{regex_to_lark(value, use_ascii='d')}/")
    return writer.lark_or_gbnf(value)


def _calls(writer: Writer, format: ResponseFormat, parameters: dict[str, Schema], parallel: bool) -> str:
    if format.calls is None:
        raise unknown_format("Calls cannot be required or constrained")
    return write_calls(writer, format.calls, parameters, parallel)


def _bare_call_or(answer: Schema, parameters: dict[str, Schema]) -> Schema:
    """Both begin with a brace. llguidance's lexer never goes back, so they must be one schema."""
    alternatives = [schemas.moved(answer, "#/anyOf/0")]
    for name, schema in parameters.items():
        arguments = schemas.moved(arguments_schema(schema), f"#/anyOf/{len(alternatives)}/properties/parameters")
        properties = {"name": {"const": name}, "parameters": arguments}
        alternatives.append(
            {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}
        )
    return {"anyOf": alternatives}


def _thinking(writer: Writer, format: ResponseFormat | None, prompt: str, may_think: bool) -> str:
    if format is None or format.thinking is None or format.has_thought(prompt):
        return ""
    closing = format.thinking.closing
    if format.is_thinking(prompt):
        return sequence(writer.text_through(closing) if may_think else writer.marked(closing), _LINE_BREAKS)
    if not may_think:
        return ""
    return f"({writer.marked(format.thinking.opening)} {writer.text_through(closing)} {_LINE_BREAKS})?"


def _check_length(kind: str, length: int) -> None:
    if length > MAX_CONSTRAINT_LENGTH:
        raise _refusal(f"{kind} has {length:,} characters, and the limit is {MAX_CONSTRAINT_LENGTH:,}.")


def _refusal(message: str) -> InvalidArgument:
    return InvalidArgument(message, "BAD_CONSTRAINT")
