"""Turns the bodies of `/v1/messages` and `/v1/messages/count_tokens` into a chat for the client."""

import json
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Discriminator, Field

from loradock.canary import MAX_KEY_LENGTH
from loradock_gateway.anthropic.blocks import Message, Texts, plain_messages, text_of
from loradock_gateway.constraints import Schema
from loradock_gateway.errors import ApiError
from loradock_gateway.messages import (
    BuiltInTool,
    effort_variables,
    omitted_tools,
    only_type,
    plain_tools,
    tool_arguments,
)
from loradock_gateway.parsing import Count, Items, Json, JsonObject, Positive, Shape, alternative, invalid

_ANTHROPIC_TEMPERATURE = 1.0
# No template takes a number of tokens, so a budget becomes the first effort whose limit it is below.
_EFFORT_LIMITS = {"low": 4096, "medium": 16_384}


class _Function(Shape):
    LABELS: ClassVar = {"type", "cache_control", "eager_input_streaming", "defer_loading"}
    NEUTRAL: ClassVar = {"allowed_callers": [["direct"]]}

    name: str
    description: str = ""
    input_schema: JsonObject
    input_examples: Items[JsonObject] = Field(default_factory=list)
    strict: bool = False

    def function(self) -> Json:
        examples = [f"Example input: {json.dumps(example, ensure_ascii=False)}" for example in self.input_examples]
        description = "\n".join(filter(None, [self.description, *examples]))
        function = {"name": self.name, "description": description, "parameters": self.input_schema}
        return function | {"strict": True} if self.strict else function


def _tool_type(tool: Any) -> str:
    kind = tool.get("type") if isinstance(tool, dict) else None
    return "[function]" if kind in (None, "custom") or "input_schema" in tool else "[built-in]"


_Tool = Annotated[
    Annotated[_Function, alternative("function")]
    | Annotated[BuiltInTool, BeforeValidator(only_type), alternative("built-in")],
    Discriminator(_tool_type),
]


class _ToolChoice(Shape):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False

    def plain(self) -> str | Json:
        if (self.type == "tool") != (self.name is not None):
            raise invalid("tool_choice", "tool_choice: the type tool needs a name, and no other type takes one.")
        if self.name is not None:
            return {"type": "function", "name": self.name}
        return "required" if self.type == "any" else self.type


class _Thinking(Shape):
    LABELS: ClassVar = {"display"}  # the reply has the thinking itself

    type: Literal["enabled", "disabled", "adaptive"]
    budget_tokens: Positive | None = None


class _Format(Shape):
    type: Literal["json_schema"]
    text: Schema = Field(alias="schema")


class _OutputConfig(Shape):
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None
    format: _Format | None = None


class CountBody(Shape):
    """Holds all that decides the prompt."""

    LABELS: ClassVar = {"cache_control", "speed", "user_profile_id", "workspace_id"}

    model: str
    messages: Items[Message]
    system: Texts = Field(default_factory=list)
    tools: Items[_Tool] = Field(default_factory=list)
    tool_choice: _ToolChoice = Field(default_factory=_ToolChoice)
    thinking: _Thinking | None = None
    output_config: _OutputConfig = Field(default_factory=_OutputConfig)
    chat_template_kwargs: JsonObject = Field(default_factory=dict)
    canary_key: str | None = None

    def chat(self) -> list[Json]:
        system = [{"role": "system", "content": text_of(self.system)}] if self.system else []
        return system + plain_messages(self.messages)

    def functions(self) -> list[Json]:
        return [tool.function() for tool in self.tools if isinstance(tool, _Function)]

    def shown_tools(self) -> list[Json]:
        return [] if self.tool_choice.type == "none" else plain_tools(self.functions())

    def omitted_tools(self) -> Json:
        return omitted_tools(self.tools)

    def template_arguments(self) -> Json:
        """Returns how the template is used. An answer continues a last message that is the assistant's."""
        return {
            "chat_template_kwargs": self._thinking_variables() | self.chat_template_kwargs,
            "continue_final_message": any(message.role == "assistant" for message in self.messages[-1:]),
        }

    def _thinking_variables(self) -> Json:
        effort = self.output_config.effort
        match self.thinking:
            case None if effort is None:  # off by default, but a model that always thinks is served too
                return {"enable_thinking": False}
            case _Thinking(type="disabled"):
                return effort_variables("none")
            case _Thinking(type="enabled", budget_tokens=budget) if effort is None:
                fitting = (level for level, limit in _EFFORT_LIMITS.items() if budget and budget < limit)
                return effort_variables(next(fitting, "high"))
        return effort_variables(effort)


class _Metadata(Shape):
    user_id: str | None = None


class MessagesBody(CountBody):
    LABELS: ClassVar = CountBody.LABELS | {"service_tier"}

    max_tokens: Positive
    stream: bool = False
    temperature: float | None = None
    top_p: float | None = None
    top_k: Count | None = None
    stop_sequences: Items[str] = Field(default_factory=list)
    metadata: _Metadata = Field(default_factory=_Metadata)
    thread: Any = None  # a field so that its refusal can have the code that clients know

    def end_user(self) -> str | None:
        return (self.metadata.user_id or "")[:MAX_KEY_LENGTH].encode(errors="replace").decode() or None

    def prompts(self) -> list[Any]:
        return [self.chat()]

    def arguments(self) -> Json:
        """Returns the arguments of `AsyncClient.generate`, less the prompt and the adapter."""
        if self.thread is not None:  # on this code, the SDK's tool runner goes on with the whole history
            message = "loradock keeps no threads. Leave thread out, and send the whole history in messages."
            raise ApiError(400, message, "thread_unsupported_request", "thread")
        choice = self.tool_choice
        return {
            **self.model_dump(include={"max_tokens", "temperature", "top_p", "top_k"}),
            **self.template_arguments(),
            **tool_arguments(self.functions(), choice.plain(), not choice.disable_parallel_tool_use),
            "json_schema": self.output_config.format.text if self.output_config.format else None,
            "default_temperature": _ANTHROPIC_TEMPERATURE,
            "separate_reasoning": True,
            "stop": self.stop_sequences,
            "token_texts": bool(self.stop_sequences),  # they show which one has ended the answer
            "continuous_usage": self.stream,  # the first event has the prompt's tokens
        }
