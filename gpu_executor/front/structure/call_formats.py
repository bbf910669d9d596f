"""Describes how the common families of models write tool calls."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import regex

from gpu_executor.front.structure import gemma, harmony
from gpu_executor.front.structure.regions import Delimiter, Notation, Place, Region, RegionKind
from gpu_executor.front.structure.tools import NAME
from gpu_executor.front.structure.values import read_value

_SPACE = r"\s{0,32}"  # bounded, so that little text is ever held back
_OBJECT = _SPACE + r"(?P<body>\{)"
_PARAMETER = r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>(?=\s*+(?:<parameter=|\Z))"
_ONLY_PARAMETERS = regex.compile(rf"(?>\s*{_PARAMETER})*+\s*", regex.DOTALL)


@dataclass(frozen=True)
class CallFormat:
    """Calls are written `start CALL separator CALL end`, and each `before_name NAME after_name ARGUMENTS after`."""

    name: str
    signs: tuple[str, ...]  # a chat template that has all of these writes this format
    markers: tuple[str, ...]  # the first one opens a call
    regions: tuple[Region, ...]
    before_name: str
    after_name: str
    after: str = ""
    start: str = ""
    separator: str | None = ""  # None where the model makes one call in a turn
    end: str = ""
    notation: Notation = Notation.JSON
    # Patterns for the other ways in which the regions let a call begin: anywhere and through the brace of its object,
    # and at the answer's start and through that brace.
    other_opening: str | None = None
    bare_opening: str | None = None
    end_tokens: tuple[str, ...] = ()  # they end an answer, also where the model's configs leave them out


def _read_object(body: str, groups: Mapping[str, str]) -> Any:
    value = read_value(body)
    return {"name": groups["name"], "arguments": value} if "name" in groups else value


def _read_parameters(body: str, groups: Mapping[str, str]) -> Any:
    from transformers.utils.chat_parsing.content_parsers import parse_content

    if not _ONLY_PARAMETERS.fullmatch(body):
        raise ValueError("The call holds more than parameters.")
    return {"name": groups["name"], "arguments": parse_content(body, "xml-inline", {"tag_pattern": _PARAMETER})}


def _read_gemma_call(body: str, groups: Mapping[str, str]) -> Any:
    return {"name": groups["name"], "arguments": gemma.read_arguments("{" + body)}


def _object_call(opening: str, place: Place = Place.ANYWHERE) -> Region:
    return Region(
        RegionKind.CALLS,
        Delimiter.of(opening),
        place=place,
        ends_with_object=True,
        read=_read_object,
        notation=Notation.JSON,
    )


def arguments_region(tool: str) -> Region:
    """Returns the region for an answer that is nothing but the arguments of one tool."""
    region = _object_call(r"(?P<body>\{)", Place.START)
    return replace(region, read=lambda body, groups: _read_object(body, {"name": tool}), tool=tool)


def _after_call(pattern: str) -> Region:
    return Region(RegionKind.PUNCTUATION, Delimiter.of(pattern), place=Place.AFTER_CALL)


def _list_of_calls(marker: str) -> tuple[Region, ...]:
    return (
        _object_call(marker + _SPACE + r"\[" + _OBJECT),
        _object_call("," + _OBJECT, Place.AFTER_CALL),
        _after_call(r"\]"),
    )


QWEN_XML = CallFormat(
    name="qwen_xml",
    signs=("<tool_call>", "<function=", "<parameter="),
    markers=("<tool_call>", "</tool_call>"),
    regions=(
        Region(
            RegionKind.CALLS,
            Delimiter.of(rf"<tool_call>{_SPACE}<function=(?P<name>{NAME})>"),
            Delimiter.of(rf"</function>{_SPACE}</tool_call>"),
            read=_read_parameters,
            content="xml-inline",
            notation=Notation.XML,
        ),
    ),
    before_name="<tool_call>\n<function=",
    after_name=">\n",
    after="</function>\n</tool_call>",
    separator="\n",
    notation=Notation.XML,
)
HERMES = CallFormat(
    name="hermes",
    signs=("<tool_call>", '"arguments'),
    markers=("<tool_call>", "</tool_call>"),
    regions=(_object_call("<tool_call>" + _OBJECT), _after_call("</tool_call>")),
    before_name='<tool_call>\n{"name": "',
    after_name='", "arguments": ',
    after="}\n</tool_call>",
    separator="\n",
)
LLAMA = CallFormat(
    name="llama",
    signs=("<|start_header_id|>", "ipython", '"parameters'),
    markers=("<|python_tag|>",),
    regions=(
        _object_call(r"<\|python_tag\|>" + _OBJECT),
        # Other JSON is an answer, and need not wait for its end.
        _object_call(r"(?P<body>\{)" + _SPACE + '"(?:name|type|parameters)"', Place.START),
        _object_call("[;,]?" + _OBJECT, Place.AFTER_CALL),
    ),
    before_name='{"name": "',
    after_name='", "parameters": ',
    after="}",
    separator=None,
    bare_opening=r"\{",
)
MISTRAL = CallFormat(
    name="mistral",
    signs=("[TOOL_CALLS]", "[ARGS]"),
    markers=("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"),
    regions=(_object_call(rf"\[TOOL_CALLS\](?P<name>{NAME})(?:\[CALL_ID\]\w{{1,64}})?\[ARGS\]" + _OBJECT),),
    before_name="[TOOL_CALLS]",
    after_name="[ARGS]",
)
MISTRAL_LIST = CallFormat(
    name="mistral_list",
    signs=("[TOOL_CALLS]",),
    markers=("[TOOL_CALLS]",),
    regions=_list_of_calls(r"\[TOOL_CALLS\]"),
    start="[TOOL_CALLS][",
    before_name='{"name": "',
    after_name='", "arguments": ',
    after="}",
    separator=", ",
    end="]",
)
GRANITE = CallFormat(
    name="granite",
    signs=("<|start_of_role|>", "<|tool_call|>"),
    markers=("<|tool_call|>",),
    regions=_list_of_calls(r"<\|?tool_call\|?>"),
    start="<|tool_call|>[",
    before_name='{"name": "',
    after_name='", "arguments": ',
    after="}",
    separator=", ",
    end="]",
    other_opening=rf"(?:<tool_call\|?>|<\|tool_call>){_SPACE}\[{_SPACE}\{{",
)
PHI = CallFormat(
    name="phi",
    signs=("<|tool|>", "<|/tool|>"),
    markers=("<|tool_call|>", "<|/tool_call|>"),
    regions=(
        *_list_of_calls(r"(?:<\|tool_call\|>|functools)"),
        _object_call(r"<\|tool_call\|>" + _OBJECT),
        _object_call(r"\[" + _OBJECT + _SPACE + '"name"', Place.START),
        _after_call(rf"\]?{_SPACE}<\|/tool_call\|>"),
    ),
    start="<|tool_call|>[",
    before_name='{"name": "',
    after_name='", "arguments": ',
    after="}",
    separator=", ",
    end="]<|/tool_call|>",
    other_opening=rf"functools{_SPACE}\[{_SPACE}\{{",
    bare_opening=rf"\[{_SPACE}\{{",
)
GEMMA4 = CallFormat(
    name="gemma4",
    signs=(gemma.CALL_START, gemma.QUOTE),
    markers=(gemma.CALL_START, gemma.CALL_END, gemma.QUOTE),
    regions=(
        Region(
            RegionKind.CALLS,
            Delimiter.of(rf"{regex.escape(gemma.CALL_START)}{_SPACE}call:(?P<name>{NAME}){_SPACE}\{{"),
            Delimiter.literal(gemma.CALL_END),
            read=_read_gemma_call,
            notation=Notation.GEMMA,
        ),
    ),
    before_name=gemma.CALL_START + "call:",
    after_name="",
    after=gemma.CALL_END,
    notation=Notation.GEMMA,
    end_tokens=("<turn|>", "<|tool_response>"),
)
# Its calls are messages like all else in an answer, so it has a parser and a grammar of its own.
HARMONY = CallFormat(
    name="harmony",
    signs=(harmony.NEW_MESSAGE, harmony.CHANNEL, harmony.MESSAGE),
    markers=harmony.MARKERS,
    regions=(),
    before_name=" to=" + harmony.FUNCTIONS,
    after_name="",
    separator=None,
    end_tokens=(harmony.CALL, harmony.RETURN),
)

# Where the signs of several fit, the first is meant.
CALL_FORMATS = {
    each.name: each for each in (QWEN_XML, HERMES, LLAMA, MISTRAL, MISTRAL_LIST, GRANITE, HARMONY, GEMMA4, PHI)
}
