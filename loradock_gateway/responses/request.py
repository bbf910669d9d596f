"""Turns the body of `/v1/responses` into a chat for the client."""

from copy import deepcopy
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Discriminator, Field, PrivateAttr

from loradock.names import quote
from loradock_gateway.constraints import SCHEMA_LABELS, FormatType, Schema, format_constraint
from loradock_gateway.images import plain_content
from loradock_gateway.messages import (
    Arguments,
    Content,
    TemplateOptions,
    Texts,
    template_role,
    text_of,
    tool_arguments,
    tool_call,
)
from loradock_gateway.parsing import (
    Entries,
    Items,
    Json,
    Positive,
    Shape,
    alternative,
    invalid,
    unsupported,
)
from loradock_gateway.requests import GenerationBody
from loradock_gateway.responses.tools import Tool, flat_name, functions_of

_NOT_SERVED = {
    "conversation": "loradock keeps no conversations. Use previous_response_id, or send the history in input.",
    "prompt": "loradock keeps no prompts. Send the text in instructions.",
    "background": "A response ends when its caller hangs up. Use stream for a long one.",
}


class _Item(Shape):
    LABELS: ClassVar = {"type", "id", "status", "phase", "parsed_arguments"}


class _Message(_Item):
    role: Literal["system", "developer", "user", "assistant"]
    content: Content
    name: str = ""


class _Reasoning(_Item):
    NEUTRAL: ClassVar = {"encrypted_content": [""]}

    content: Texts = Field(default_factory=list)
    summary: Texts = Field(default_factory=list)


class _Call(_Item):
    call_id: str
    name: str
    namespace: str = ""
    arguments: Arguments = ""


class _CallOutput(_Item):
    call_id: str
    output: Content
    name: str = ""
    namespace: str = ""


class ItemReference(Shape):
    LABELS: ClassVar = {"type"}

    id: str


_ITEM_TYPES = ("message", "reasoning", "function_call", "function_call_output", "item_reference")


def _item_type(item: Any) -> str | None:
    if not isinstance(item, dict):
        return None
    kind = item.get("type") or ("item_reference" if "id" in item and "role" not in item else "message")
    return f"[{kind}]" if kind in _ITEM_TYPES else None


InputItem = Annotated[
    Annotated[_Message, alternative("message")]
    | Annotated[_Reasoning, alternative("reasoning")]
    | Annotated[_Call, alternative("function_call")]
    | Annotated[_CallOutput, alternative("function_call_output")]
    | Annotated[ItemReference, alternative("item_reference")],
    Discriminator(
        _item_type,
        custom_error_type="unsupported_item",
        custom_error_message=f"An item's type must be one of {', '.join(_ITEM_TYPES)}",
    ),
]


def _as_items(given: Any) -> Any:
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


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


# Reasoning comes, and goes back, in the clear. The others are about items that no reply here has.
_Include = Literal[
    "reasoning.encrypted_content",
    "web_search_call.action.sources",
    "web_search_call.results",
    "file_search_call.results",
    "code_interpreter_call.outputs",
]


class ResponsesBody(GenerationBody, TemplateOptions):
    NEUTRAL: ClassVar = GenerationBody.NEUTRAL | {
        "truncation": ["disabled"],
        "top_logprobs": [0],
        "enable_response_messages": [False],
    }

    input: Annotated[Items[InputItem], BeforeValidator(_as_items)]
    instructions: str | None = None
    max_output_tokens: Positive | None = None
    tools: Items[Tool] = Field(default_factory=list)
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    text: _Text = Field(default_factory=_Text)
    reasoning: _ReasoningOptions = Field(default_factory=_ReasoningOptions)
    metadata: Entries[str] = Field(default_factory=dict)
    include: Items[_Include] = Field(default_factory=list)
    store: bool | None = None
    previous_response_id: str | None = None
    # These are fields so that their refusal can say what to do.
    conversation: Any = None
    prompt: Any = None
    background: Any = None

    _earlier: list[Json] = PrivateAttr(default_factory=list)

    @property
    def has_references(self) -> bool:
        return self.previous_response_id is not None or any(isinstance(item, ItemReference) for item in self.input)

    def follow(self, earlier: list[Json]) -> None:
        """Puts the previous response's messages before the input."""
        self._earlier = earlier

    def messages(self) -> list[Json]:
        """Returns the chat without the instructions, which a later response does not inherit."""
        return with_items(self._earlier, self.input)

    def prompts(self) -> list[Any]:
        if not (self.input or self._earlier):
            raise invalid("input", "input is empty. Give text, or at least one item.")
        instructions = [{"role": "system", "content": self.instructions}] if self.instructions else []
        return [instructions + self.messages()]

    def arguments(self) -> Json:
        for param, advice in _NOT_SERVED.items():
            if getattr(self, param):
                raise unsupported(param, advice)
        text_format = format_constraint("text.format", self.text.format.type, self.text.format.text)
        return {
            **super().arguments(),
            **self.constraint("text.format", text_format),
            **self.template_arguments(self.reasoning.effort),
            **tool_arguments(functions_of(self.tools), _flat_choice(self.tool_choice), self.parallel_tool_calls),
            "separate_reasoning": True,
            "max_tokens": self.max_output_tokens,
        }


def _flat_choice(choice: Any) -> Any:
    match choice:
        case {"type": "function", "namespace": str(namespace), "name": str(name)}:
            return {"type": "function", "name": flat_name(namespace, name)}
    return choice


def with_items(earlier: list[Json], items: list[InputItem]) -> list[Json]:
    """Returns the messages that follow from adding the items. It leaves `earlier` as it is."""
    messages = earlier[:-1] + deepcopy(earlier[-1:])
    for item in items:
        _add(messages, item)
    return messages


def _add(messages: list[Json], item: InputItem) -> None:
    """Adds an item to the messages. An answer's reasoning, text and calls are several items, but one message."""
    match item:
        case _Reasoning():
            _assistant_turn(messages, lacking="reasoning")["reasoning"] = text_of(item.content or item.summary)
        case _Message(role="assistant"):
            _assistant_turn(messages, lacking="content").update(content=plain_content(item.content), name=item.name)
        case _Call():
            calls = _assistant_turn(messages).setdefault("tool_calls", [])
            calls.append(tool_call(item.call_id, flat_name(item.namespace, item.name), item.arguments))
        case _CallOutput():
            name = item.name and flat_name(item.namespace, item.name)
            messages.append(
                {"role": "tool", "content": plain_content(item.output), "tool_call_id": item.call_id, "name": name}
            )
        case _Message():
            messages.append(
                {"role": template_role(item.role), "content": plain_content(item.content), "name": item.name}
            )
        case ItemReference():
            raise invalid("input", f"The item {quote(item.id)} has not been looked up.")


def _assistant_turn(messages: list[Json], lacking: str | None = None) -> Json:
    """Returns the last message, if it is the assistant's and lacks that field; otherwise a new one."""
    if not messages or messages[-1]["role"] != "assistant" or lacking in messages[-1]:
        messages.append({"role": "assistant"})
    return messages[-1]
