"""Checks the tools of a request."""

import re
from collections.abc import Sequence
from typing import Any

from gpu_executor.front.structure.schemas import Schema, read_object
from loradock.errors import InvalidArgument

Tool = dict[str, Any]

MAX_TOOLS = 256
MAX_TOOLS_LENGTH = 256 << 10  # characters, of all together
NAME = r"[A-Za-z0-9_.:/-]{1,128}"  # OpenAI's and MCP's names, none of which needs escaping in any format


def read_tools(texts: Sequence[str]) -> list[Tool]:
    """Checks the tools, and returns each as it was given, since templates print it."""
    if len(texts) > MAX_TOOLS:
        raise _refusal(f"The request has {len(texts)} tools, and the limit is {MAX_TOOLS}.")
    length = sum(map(len, texts))
    if length > MAX_TOOLS_LENGTH:
        raise _refusal(f"The tools have {length:,} characters, and the limit is {MAX_TOOLS_LENGTH:,}.")
    tools: dict[str, Tool] = {}
    for index, text in enumerate(texts):
        place = f"tools[{index}]"
        tool = read_object(text, place, "BAD_TOOL")
        name = _checked_name(tool, place)
        if name in tools:
            raise _refusal(f"{place}: another tool is named {name!r} too. Give each its own name.")
        tools[name] = tool
    return list(tools.values())


def parameters_by_name(tools: Sequence[Tool]) -> dict[str, Schema]:
    return {tool["function"]["name"]: tool["function"].get("parameters") or {} for tool in tools}


def strict_names(tools: Sequence[Tool]) -> list[str]:
    """Returns the names of the tools whose calls must fit their schemas under any `tool_choice`."""
    return [tool["function"]["name"] for tool in tools if tool["function"].get("strict")]


def _checked_name(tool: Tool, place: str) -> str:
    function = tool.get("function")
    if tool.get("type", "function") != "function" or not isinstance(function, dict):
        raise _refusal(f'{place} must be {{"type": "function", "function": {{"name": ..., "parameters": ...}}}}.')
    name = function.get("name")
    if not isinstance(name, str) or not re.fullmatch(NAME, name):
        raise _refusal(f"{place} needs a name of 1 to 128 letters, digits and the characters _ . : / -")
    if not isinstance(function.get("description"), str | None):
        raise _refusal(f"{place}: the description of {name!r} must be a string.")
    if not isinstance(function.get("strict"), bool | None):
        raise _refusal(f"{place}: `strict` of {name!r} must be true or false.")
    parameters = function.get("parameters")
    if parameters is not None and not _describes_object(parameters):
        raise _refusal(f"{place}: the parameters of {name!r} must be the JSON schema of an object.")
    return name


def _describes_object(schema: Any) -> bool:
    return (
        isinstance(schema, dict)
        and schema.get("type", "object") == "object"
        and isinstance(schema.get("properties", {}), dict)
    )


def _refusal(message: str) -> InvalidArgument:
    return InvalidArgument(message, "BAD_TOOL")
