"""Checks a request's chat, and puts it into the form that templates read."""

from typing import Any

from gpu_executor.front.structure.schemas import read_object
from gpu_executor.front.structure.tools import read_tools
from gpu_executor.front.text.chat import Conversation, image_mark
from loradock.errors import InvalidArgument
from loradock.v1 import executor_pb2 as pb

MAX_CHAT_MESSAGES = 4096
MAX_CHAT_PARTS = 8192
MAX_TEMPLATE_KWARGS_LENGTH = 1 << 20
# The request has fields for the first four. The others tell transformers what to do, and no template reads them.
_NOT_VARIABLES = ("messages", "tools", "add_generation_prompt", "continue_final_message", "chat_template", "tokenize")


def read_conversation(chat: pb.Chat) -> Conversation:
    if len(chat.messages) > MAX_CHAT_MESSAGES:
        raise InvalidArgument(
            f"The number of chat messages must be from 1 to {MAX_CHAT_MESSAGES}, not {len(chat.messages)}.",
            "OUT_OF_RANGE",
        )
    if chat.tool_choice not in pb.ToolChoice.values():
        raise _refusal(f"The tool_choice {chat.tool_choice} is unknown.")
    if chat.required_tool and chat.tool_choice == pb.TOOL_CHOICE_NONE:
        raise _refusal("A tool cannot be required while tool_choice is none.")
    if chat.continue_final_message and chat.add_generation_prompt:
        raise _refusal("continue_final_message and add_generation_prompt exclude each other.")
    opens_turn = chat.add_generation_prompt or not chat.HasField("add_generation_prompt")
    tools = read_tools(chat.tools)
    if sum(len(message.parts) for message in chat.messages) > MAX_CHAT_PARTS:
        raise InvalidArgument(f"The chat's messages have over {MAX_CHAT_PARTS} parts.", "OUT_OF_RANGE")
    images: list[bytes] = []
    return Conversation(
        messages=[_message(message, images) for message in chat.messages],
        images=images,
        tools=[] if chat.tool_choice == pb.TOOL_CHOICE_NONE else tools,
        template_kwargs=_template_kwargs(chat.template_kwargs),
        continue_final_message=chat.continue_final_message,
        add_generation_prompt=opens_turn and not chat.continue_final_message,
    )


def _message(message: pb.ChatMessage, images: list[bytes]) -> dict[str, Any]:
    if not message.role:
        raise _refusal("Every chat message needs a role, such as user.")
    optional = {
        "name": message.name,
        "tool_calls": [_tool_call(call) for call in message.tool_calls],
        "tool_call_id": message.tool_call_id,
        # Templates differ in which of the two they read.
        "reasoning_content": message.reasoning,
        "thinking": message.reasoning,
    }
    given = {name: value for name, value in optional.items() if value}
    return {"role": message.role, "content": _content(message, images), **given}


def _content(message: pb.ChatMessage, images: list[bytes]) -> str:
    """Returns the message's text, with a mark for each image. Those are added to `images`."""
    if message.content and message.parts:
        raise _refusal("A chat message has either content or parts.")
    pieces = [message.content]
    for part in message.parts:
        if part.WhichOneof("kind") == "image":
            pieces.append(image_mark(len(images)))
            images.append(part.image)
        else:
            pieces.append(part.text)
    return "".join(pieces)


def _tool_call(call: pb.ToolCall) -> dict[str, Any]:
    arguments: dict[str, Any] | str
    try:
        arguments = read_object(call.arguments.strip() or "{}", "The `arguments` of a tool call", "BAD_CHAT")
    except InvalidArgument:  # the model wrote them, so the caller cannot mend them
        arguments = call.arguments
    id = {"id": call.id} if call.id else {}
    return {**id, "type": "function", "function": {"name": call.name, "arguments": arguments}}


def _template_kwargs(text: str) -> dict[str, Any]:
    if len(text) > MAX_TEMPLATE_KWARGS_LENGTH:
        raise _refusal(f"chat_template_kwargs is over the limit of {MAX_TEMPLATE_KWARGS_LENGTH:,} characters.")
    variables = read_object(text or "{}", "chat_template_kwargs", "BAD_CHAT")
    for name in _NOT_VARIABLES:
        if name in variables:
            raise _refusal(f"chat_template_kwargs cannot set {name}.")
    return variables


def _refusal(message: str) -> InvalidArgument:
    return InvalidArgument(message, "BAD_CHAT")
