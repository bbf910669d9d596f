"""Reads Anthropic's messages, whose content is a list of blocks, and turns them into a chat's messages."""

import json
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Discriminator, Field

from loradock_gateway.images import ImageBlock, plain_content
from loradock_gateway.messages import as_parts, tool_call
from loradock_gateway.parsing import Items, Json, JsonObject, Shape, alternative, invalid

_ROLES = {"thinking": "assistant", "tool_use": "assistant", "tool_result": "user"}


class _Text(Shape):
    LABELS: ClassVar = {"cache_control", "citations", "parsed_output"}

    type: Literal["text"]
    text: str


Texts = Annotated[Items[_Text], BeforeValidator(as_parts)]


class _Thinking(Shape):
    LABELS: ClassVar = {"cache_control", "signature"}

    type: Literal["thinking"]
    thinking: str


class _ToolUse(Shape):
    LABELS: ClassVar = {"cache_control"}
    NEUTRAL: ClassVar = {"caller": [{"type": "direct"}]}

    type: Literal["tool_use"]
    id: str
    name: str
    input: JsonObject


def _block_type(block: Any, kinds: tuple[str, ...] = ("text", "image", *_ROLES)) -> str | None:
    kind = block.get("type") if isinstance(block, dict) else None
    return f"[{kind}]" if kind in kinds else None


def _result_block_type(block: Any) -> str | None:
    return _block_type(block, ("text", "image"))


_ResultBlock = Annotated[
    Annotated[_Text, alternative("text")] | Annotated[ImageBlock, alternative("image")],
    Discriminator(
        _result_block_type,
        custom_error_type="unsupported_block",
        custom_error_message="A block's type must be text or image in a tool's result",
    ),
]


class _ToolResult(Shape):
    LABELS: ClassVar = {"cache_control"}
    NEUTRAL: ClassVar = {"status": ["completed"]}

    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[Items[_ResultBlock], BeforeValidator(as_parts)] = Field(default_factory=list)
    is_error: bool = False

    def plain(self) -> Json:
        content = plain_content(self.content)
        if self.is_error:  # no chat template has a place for the flag
            content = f"Error: {content}" if isinstance(content, str) else [*as_parts("Error: "), *content]
        return {"role": "tool", "content": content, "tool_call_id": self.tool_use_id}


_Block = Annotated[
    Annotated[_Text, alternative("text")]
    | Annotated[ImageBlock, alternative("image")]
    | Annotated[_Thinking, alternative("thinking")]
    | Annotated[_ToolUse, alternative("tool_use")]
    | Annotated[_ToolResult, alternative("tool_result")],
    Discriminator(
        _block_type,
        custom_error_type="unsupported_block",
        custom_error_message="A block's type must be text, image, thinking, tool_use or tool_result. loradock reads "
        "no documents, sound or video",
    ),
]


class Message(Shape):
    role: Literal["user", "assistant", "system"]
    content: Annotated[Items[_Block], BeforeValidator(as_parts)]


def text_of(blocks: list[Any]) -> str:
    return "\n".join(block.text for block in blocks if isinstance(block, _Text))


def plain_messages(messages: list[Message]) -> list[Json]:
    """Returns the messages as a chat has them, where each result of a tool is a message of its own."""
    if not messages:
        raise invalid("messages", "messages is empty. Give at least one.")
    chat: list[Json] = []
    for index, message in enumerate(messages):
        for block in message.content:
            if (role := _ROLES.get(block.type, message.role)) != message.role:
                param = f"messages[{index}].content"
                raise invalid(param, f"{param}: a {block.type} block belongs in a message with the role {role}.")
        results = [block.plain() for block in message.content if isinstance(block, _ToolResult)]
        chat += results
        if len(results) < len(message.content) or not results:
            chat.append(_plain(message))
    return chat


def _plain(message: Message) -> Json:
    calls = [block for block in message.content if isinstance(block, _ToolUse)]
    return {
        "role": message.role,
        "content": plain_content([block for block in message.content if isinstance(block, _Text | ImageBlock)]),
        "reasoning": "\n".join(block.thinking for block in message.content if isinstance(block, _Thinking)),
        "tool_calls": [tool_call(call.id, call.name, json.dumps(call.input, ensure_ascii=False)) for call in calls],
    }
