"""Chooses the parser for a format."""

from collections.abc import Sequence

from gpu_executor.front.structure.formats import ResponseFormat
from gpu_executor.front.structure.harmony_parser import HarmonyParser
from gpu_executor.front.structure.parser import AnswerParser
from gpu_executor.front.structure.tools import Tool

Parser = AnswerParser | HarmonyParser


def new_parser(
    format: ResponseFormat,
    prompt: str,
    tools: Sequence[Tool],
    *,
    parallel: bool = True,
    requires_call: bool = False,
    is_constrained: bool = False,
) -> Parser:
    if format.is_harmony:
        return HarmonyParser(prompt, tools, parallel, requires_call, is_constrained)
    return AnswerParser(format, prompt, tools, parallel, requires_call, is_constrained)
