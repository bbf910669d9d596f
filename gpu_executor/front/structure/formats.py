"""Finds out how a model marks its tool calls and its reasoning."""

import json
import re
from dataclasses import dataclass
from typing import Any

from gpu_executor.front.structure import harmony
from gpu_executor.front.structure.call_formats import CALL_FORMATS, GEMMA4, HARMONY, PHI, CallFormat
from gpu_executor.front.structure.regions import MARKER, THINKING, Region, RegionKind, Thinking
from gpu_executor.front.structure.response_templates import OwnFormat, read_response_template
from loradock.errors import InvalidArgument

# Templates are tenants' text. Whatever is left open runs to the end, so that no pattern scans twice.
_STRING = r""""(?:[^"\\]|\\.)*+"?|'(?:[^'\\]|\\.)*+'?"""
_JINJA_TAG = re.compile(rf"\{{#.*?(?:#\}}|\Z)|\{{[{{%]((?:{_STRING}|(?![%}}]\}}).)*+)", re.DOTALL)
_JINJA_STRING = re.compile(_STRING, re.DOTALL)

_ASSISTANT_HEADERS = ("assistant", "<\uff5cAssistant\uff5c>", "<|assistant|>", "[/INST]")
_TURN_MARKERS = ("<|", "<\uff5c", "[INST]")
_HEADER_LENGTH = 32
_TOOLS_OF_MESSAGE = ("['tools']", '["tools"]', "message.tools")


@dataclass(frozen=True)
class ResponseFormat:
    regions: tuple[Region, ...]  # other than that of `thinking`
    thinking: Thinking | None
    calls: CallFormat | None  # a response template says how to read calls, but not how to write them
    markers: frozenset[str]  # the parser must see these, also where they are special tokens
    shows_tools: bool
    reads_effort: bool  # the chat template has a variable for whether, or how hard, to think
    trusted: bool

    @property
    def is_harmony(self) -> bool:
        return self.calls is HARMONY

    @property
    def has_channels(self) -> bool:
        """Says whether answers have headers. Those are no text, so such answers are always taken apart."""
        return self.is_harmony or (self.thinking is not None and self.thinking.is_channel)

    @property
    def has_tools(self) -> bool:
        return self.is_harmony or any(region.kind is RegionKind.CALLS for region in self.regions)

    @property
    def has_reasoning(self) -> bool:
        if self.is_harmony or self.thinking is not None:
            return True
        return any(region.kind is RegionKind.REASONING for region in self.regions)

    def open_thought(self, prompt: str) -> str | None:
        """Returns the reasoning that the prompt leaves open, or None if it leaves none open."""
        if self.thinking is None:
            return None
        before, opening, thought = prompt.rpartition(self.thinking.opening)
        if not opening or self.thinking.closing in thought:
            return None
        if not thought.strip():
            return ""
        # A continued message, and not a user who mentions the marker. Qwen3's template puts empty reasoning first.
        begins_turn = before[-_HEADER_LENGTH:].rstrip().endswith((*_ASSISTANT_HEADERS, self.thinking.closing))
        is_last_turn = not any(marker in thought for marker in _TURN_MARKERS)
        return thought if begins_turn and is_last_turn else None

    def is_thinking(self, prompt: str) -> bool:
        return self.open_thought(prompt) is not None

    def has_thought(self, prompt: str) -> bool:
        """Returns whether the prompt ends by closing the reasoning, as it does with thinking switched off."""
        return self.thinking is not None and prompt.rstrip().endswith(self.thinking.closing)


def find_format(
    template: str | None, response_template: dict[str, Any] | None, forced: str | None, trusted: bool
) -> ResponseFormat:
    """Returns the format. The response template comes first, then what the chat template shows, then `forced`."""
    template = template or ""
    calls = call_format(template, forced)
    own = OwnFormat((), None, frozenset())
    if response_template and not _is_superseded(response_template, calls):
        own = read_response_template(response_template, trusted)
        if calls is HARMONY:  # its parser would leave the response template nothing to read
            calls = None
    kinds = {region.kind for region in own.regions}
    regions = own.regions
    markers = set(own.markers)

    if calls is not None and RegionKind.CALLS not in kinds:
        regions += calls.regions
        markers.update(calls.markers)

    thinking = own.thinking
    if thinking is None and RegionKind.REASONING not in kinds and calls is not HARMONY:
        thinking = _shown_thinking(template)
    if thinking is not None:
        markers.update(MARKER.findall(thinking.opening + thinking.closing))

    has_tenant_patterns = bool(own.regions) and not trusted
    return ResponseFormat(
        regions,
        thinking,
        calls,
        frozenset(markers),
        shows_tools=_reads(template, "tools") or takes_tools_in_message(template),
        reads_effort=_reads(template, "reasoning_effort") or _reads(template, "enable_thinking"),
        trusted=not has_tenant_patterns,
    )


def call_format(template: str, forced: str | None = None) -> CallFormat | None:
    """Returns only the format of calls. Unlike `find_format`, it is quick also on a tenant's template."""
    calls = _shown_calls(template)
    if calls is None and forced not in (None, "", "auto"):
        return CALL_FORMATS[str(forced)]
    return calls


def shows_channels(template: str, forced: str | None) -> bool:
    thinking = _shown_thinking(template)
    return call_format(template, forced) is HARMONY or (thinking is not None and thinking.is_channel)


def takes_tools_in_message(template: str) -> bool:
    """Returns whether the template wants the tools as a string on the system message, as Phi-4-mini's does."""
    return _shown_calls(template) is PHI and any(key in template for key in _TOOLS_OF_MESSAGE)


def check_tools(format: ResponseFormat) -> None:
    """Refuses tools that the model would not see, or whose calls could not be read."""
    if not format.shows_tools:
        raise InvalidArgument(
            "The chat template never reads `tools`, so the model would not see them. "
            "Force one tool with tool_choice, use a model or an adapter whose template does, or leave the tools out.",
            "TOOLS_UNSUPPORTED",
        )
    if not format.has_tools:
        raise unknown_format("Its calls cannot be read")


def check_effort(format: ResponseFormat, effort: Any, prompt: str) -> None:
    """Refuses to promise reasoning of a model that never thinks, or none of one that always does."""
    if format.is_harmony:
        if effort in harmony.EFFORTS:
            return
        cause = f"The model always thinks, with an effort of {' or '.join(harmony.EFFORTS)}"
    elif effort == "none":
        if not format.is_thinking(prompt):
            return
        cause = "The chat template begins every answer with reasoning"
    elif format.has_reasoning or format.reads_effort:
        return
    else:
        cause = "The chat template knows no reasoning"
    raise InvalidArgument(f"{cause}, so this reasoning_effort cannot be served. Leave it out.", "BAD_CHAT")


def unknown_format(consequence: str) -> InvalidArgument:
    return InvalidArgument(
        f"The chat template shows no known format of tool calls. {consequence} "
        f"unless the executor's --response-format names one of {', '.join(CALL_FORMATS)}.",
        "UNKNOWN_RESPONSE_FORMAT",
    )


def _is_superseded(response_template: dict[str, Any], calls: CallFormat | None) -> bool:
    """Returns whether it is a published template for harmony or Gemma 4, which miss calls that these models write."""
    if calls is not HARMONY and calls is not GEMMA4:
        return False
    patterns = json.dumps(response_template).replace("\\", "")
    return any(sign in patterns for sign in calls.signs)


def _shown_calls(template: str) -> CallFormat | None:
    if "<arg_key>" in template:  # GLM's format, which shares its marker with Hermes
        return None
    return next((calls for calls in CALL_FORMATS.values() if all(sign in template for sign in calls.signs)), None)


def _shown_thinking(template: str) -> Thinking | None:
    return next((each for each in THINKING if each.opening in template or each.closing in template), None)


def _reads(template: str, variable: str) -> bool:
    expressions = (code for code in _JINJA_TAG.findall(template) if variable in code)
    return any(re.search(rf"(?<![\w.]){variable}\b", _JINJA_STRING.sub("", code)) for code in expressions)
