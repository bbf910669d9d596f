"""Turns the body of `/v1/responses` into a chat for the client."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Discriminator, Field

from loradock_gateway.constraints import SCHEMA_LABELS, FormatType, Schema, format_constraint
from loradock_gateway.messages import (
    Arguments,
    Content,
    TemplateOptions,
    template_role,
    text_of,
    tool_arguments,
    tool_call,
)
from loradock_gateway.parsing import (
    Entries,
    Items,
    Json,
    JsonObject,
    Positive,
    Shape,
    alternative,
    invalid,
    unsupported,
)
from loradock_gateway.requests import GenerationBody


class _Item(Shape):
    LABELS: ClassVar = {"type", "id", "status", "phase", "parsed_arguments"}


class _Message(_Item):
    role: Literal["system", "developer", "user", "assistant"]
    content: Content
    name: str = ""


class _Reasoning(_Item):
    NEUTRAL: ClassVar = {"encrypted_content": [""]}

    content: Content = Field(default_factory=list)
    summary: Content = Field(default_factory=list)


class _Call(_Item):
    call_id: str
    name: str
    arguments: Arguments = ""


class _CallOutput(_Item):
    call_id: str
    output: Content
    name: str = ""


def _item_type(item: Any) -> str | None:
    kind = item.get("type") or "message" if isinstance(item, dict) else None
    return f"[{kind}]" if kind in ("message", "reasoning", "function_call", "function_call_output") else None


_InputItem = Annotated[
    Annotated[_Message, alternative("message")]
    | Annotated[_Reasoning, alternative("reasoning")]
    | Annotated[_Call, alternative("function_call")]
    | Annotated[_CallOutput, alternative("function_call_output")],
    Discriminator(
        _item_type,
        custom_error_type="unsupported_item",
        custom_error_message="An item's type must be message, reasoning, function_call or function_call_output. "
        "Nothing is stored, so send an item itself and not an item_reference",
    ),
]


def _as_items(given: Any) -> Any:
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


class _Tool(Shape):
    NEUTRAL: ClassVar = {"defer_loading": [False]}

    type: Literal["function"]
    name: str
    description: str | None = None
    parameters: JsonObject | None = None
    strict: bool | None = None

    def function(self) -> Json:
        return {name: value for name, value in self if name != "type" and value is not None}


class _Format(Shape):
    LABELS: ClassVar = SCHEMA_LABELS

    type: FormatType = "text"
    text: Schema | None = Field(default=None, alias="schema")


class _Text(Shape):
    NEUTRAL: ClassVar = {"verbosity": ["medium"]}

    format: _Format = Field(default_factory=_Format)


class _ReasoningOptions(Shape):
    LABELS: ClassVar = {"summary", "generate_summary"}  # the reply has the reasoning itself

    effort: str | None = None


class ResponsesBody(GenerationBody, TemplateOptions):
    NEUTRAL: ClassVar = GenerationBody.NEUTRAL | {
        "truncation": ["disabled"],
        "top_logprobs": [0],
        "include": [[], ["reasoning.encrypted_content"]],  # reasoning comes, and goes back, in the clear
    }

    input: Annotated[Items[_InputItem], BeforeValidator(_as_items)]
    instructions: str | None = None
    max_output_tokens: Positive | None = None
    tools: Items[_Tool] = Field(default_factory=list)
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    text: _Text = Field(default_factory=_Text)
    reasoning: _ReasoningOptions = Field(default_factory=_ReasoningOptions)
    metadata: Entries[str] = Field(default_factory=dict)
    # These need stored state. They are fields so that their refusal can say so.
    previous_response_id: Any = None
    conversation: Any = None
    prompt: Any = None
    background: Any = None
    store: Any = None

    def prompts(self) -> list[Any]:
        if not self.input:
            raise invalid("input", "input is empty. Give text, or at least one item.")
        messages: list[Json] = [{"role": "system", "content": self.instructions}] if self.instructions else []
        for item in self.input:
            _add(messages, item)
        return [messages]

    def arguments(self) -> Json:
        for param in ("previous_response_id", "conversation", "prompt", "background", "store"):
            if getattr(self, param):
                raise unsupported(param, "loradock stores nothing: leave it out, and send the history in input.")
        text_format = format_constraint("text.format", self.text.format.type, self.text.format.text)
        return {
            **super().arguments(),
            **self.constraint("text.format", text_format),
            **self.template_arguments(self.reasoning.effort),
            **tool_arguments([tool.function() for tool in self.tools], self.tool_choice, self.parallel_tool_calls),
            "separate_reasoning": True,
            "max_tokens": self.max_output_tokens,
        }


def _add(messages: list[Json], item: _Item) -> None:
    """Adds an item to the messages. An answer's reasoning, text and calls are several items, but one message."""
    match item:
        case _Reasoning():
            _assistant_turn(messages, lacking="reasoning")["reasoning"] = text_of(item.content or item.summary)
        case _Message(role="assistant"):
            _assistant_turn(messages, lacking="content").update(content=text_of(item.content), name=item.name)
        case _Call():
            calls = _assistant_turn(messages).setdefault("tool_calls", [])
            calls.append(tool_call(item.call_id, item.name, item.arguments))
        case _CallOutput():
            output = text_of(item.output)
            messages.append({"role": "tool", "content": output, "tool_call_id": item.call_id, "name": item.name})
        case _Message():
            messages.append({"role": template_role(item.role), "content": text_of(item.content), "name": item.name})


def _assistant_turn(messages: list[Json], lacking: str | None = None) -> Json:
    """Returns the last message, if it is the assistant's and lacks that field; otherwise a new one."""
    if not messages or messages[-1]["role"] != "assistant" or lacking in messages[-1]:
        messages.append({"role": "assistant"})
    return messages[-1]
