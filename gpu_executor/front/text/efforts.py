"""Maps a request's `reasoning_effort` and `enable_thinking` to the variables and levels that its template has."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from gpu_executor.front.structure import harmony
from gpu_executor.front.structure.call_formats import HARMONY
from gpu_executor.front.text.chat_template import ChatTemplate

LEVELS = ("minimal", "low", "medium", "high", "xhigh", "max")
_LEVEL_VARIABLES = ("reasoning_effort", "reasoning_strength")
_NO_LEVEL = "unheardof"
_CHAT = [{"role": "user", "content": "Probe text"}]


def with_own_effort(template: ChatTemplate, variables: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the variables in the template's own terms. One that the caller has set under such a name stays."""
    variables = dict(variables)
    effort = variables.get("reasoning_effort")
    if effort not in ("none", *LEVELS):
        return variables
    if "enable_thinking" in variables and _switch_is_named_thinking(template):
        variables.setdefault("thinking", variables["enable_thinking"])
    if effort == "none":
        is_switched_off = variables.get("enable_thinking") is False and "enable_thinking" in template.variables
        if is_switched_off and not template.probe(_CHAT, [], variables):
            del variables["reasoning_effort"]
        return variables
    for variable in template.variables.intersection(_LEVEL_VARIABLES):
        if variable == "reasoning_effort" or variable not in variables:
            variables[variable] = _nearest(effort, _levels(template, variable) or LEVELS)
    for flag in ("low_effort", "medium_effort"):  # such a flag asks for less than the default
        if flag in template.variables and LEVELS.index(effort) <= LEVELS.index(flag.removesuffix("_effort")):
            variables.setdefault(flag, True)
    return variables


def _nearest(effort: str, levels: tuple[str, ...]) -> str:
    """Returns the level that is nearest to the effort. Of two that are equally near, it takes the higher."""
    return min(reversed(levels), key=lambda level: abs(LEVELS.index(level) - LEVELS.index(effort)))


@lru_cache(128)
def _levels(template: ChatTemplate, variable: str) -> tuple[str, ...]:
    """Returns the levels that the template names and takes, or none if it also has a meaning for other words."""
    if template.call_format is HARMONY:
        return harmony.EFFORTS

    def prompt(level: str) -> str:
        return template.probe(_CHAT, [], {"enable_thinking": True, variable: level})

    prompts = {level: prompt(level) for level in LEVELS if level in template.literals}
    if prompt(_NO_LEVEL) not in ("", *prompts.values()):
        return ()
    return tuple(level for level, rendered in prompts.items() if rendered)


@lru_cache(128)
def _switch_is_named_thinking(template: ChatTemplate) -> bool:
    def is_switch(variable: str) -> bool:
        return template.probe(_CHAT, [], {variable: True}) != template.probe(_CHAT, [], {variable: False})

    return "thinking" in template.variables and is_switch("thinking") and not is_switch("enable_thinking")
