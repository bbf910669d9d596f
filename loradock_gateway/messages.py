"""Reads the messages and tools of a chat, and how its template is to be used."""

import json
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Discriminator, Field

from loradock.client import Message
from loradock_gateway.errors import ApiError
from loradock_gateway.images import CACHE_HINTS, ImagePart, plain_content
from loradock_gateway.parsing import Items, Json, JsonObject, Shape, alternative, invalid


class _TextPart(Shape):
    LABELS: ClassVar = CACHE_HINTS | {"annotations", "logprobs", "parsed", "id"}

    type: Literal["text", "input_text", "output_text", "reasoning_text", "summary_text"]
    text: str


def as_parts(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _refusal_as_text(part: Any) -> Any:
    """Turns a refusal in an earlier turn into text, since it is what the model answered."""
    match part:
        case {"type": "refusal", "refusal": str(text)}:
            return {"type": "text", "text": text}
    return part


def _as_json_text(arguments: Any) -> Any:
    """Agents that parse a call's arguments may send them back as an object."""
    return json.dumps(arguments, ensure_ascii=False) if isinstance(arguments, dict) else arguments


def _part_type(part: Any) -> str | None:
    kind = str(part.get("type")) if isinstance(part, dict) else ""
    if kind in ("image_url", "input_image"):
        return "[image]"
    return None if any(word in kind for word in ("audio", "video", "file", "image")) else "[text]"


_Text = Annotated[_TextPart, BeforeValidator(_refusal_as_text)]
_Part = Annotated[
    Annotated[_Text, alternative("text")] | Annotated[ImagePart, alternative("image")],
    Discriminator(
        _part_type,
        custom_error_type="unsupported_part",
        custom_error_message="A part must be text, an image_url or an input_image. loradock reads no sound, video or "
        "files",
    ),
]
Texts = Annotated[Items[_Text], BeforeValidator(as_parts)]
Content = Annotated[Items[_Part], BeforeValidator(as_parts)]
Arguments = Annotated[str, BeforeValidator(_as_json_text)]


def text_of(content: list[_TextPart]) -> str:
    return "\n".join(part.text for part in content)


def template_role(role: str) -> str:
    return "system" if role == "developer" else role


def tool_call(call_id: str, name: str, arguments: str) -> Json:
    # Some clients send back a call without arguments as an empty string.
    return {"id": call_id, "name": name, "arguments": arguments or "{}"}


class _CalledFunction(Shape):
    LABELS: ClassVar = {"parsed_arguments"}

    name: str
    arguments: Arguments = ""


class _ToolCall(Shape):
    LABELS: ClassVar = {"index", "provider_specific_fields"}

    type: Literal["function"] = "function"
    id: str = ""
    function: _CalledFunction


class ChatMessage(Shape):
    # SDKs add these to an answer, and send them back with it.
    LABELS: ClassVar = CACHE_HINTS | {"parsed", "annotations", "provider_specific_fields", "id"}
    NEUTRAL: ClassVar = {"images": [[]], "thinking_blocks": [[]]}

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content | None = None
    refusal: str = ""
    name: str = ""
    reasoning: str = ""
    reasoning_content: str = ""
    tool_calls: Items[_ToolCall] = Field(default_factory=list)
    tool_call_id: str = ""

    def plain(self) -> Message:
        calls = [tool_call(call.id, call.function.name, call.function.arguments) for call in self.tool_calls]
        parts = self.content or []
        if self.refusal:
            parts = [*(parts if plain_content(parts) else ()), _TextPart(type="text", text=self.refusal)]
        return {
            "role": template_role(self.role),
            "content": plain_content(parts),
            "name": self.name,
            "reasoning": self.reasoning or self.reasoning_content,
            "tool_calls": calls,
            "tool_call_id": self.tool_call_id,
        }


def plain_messages(messages: list[ChatMessage], place: str = "messages") -> list[Message]:
    if not messages:
        raise invalid(place, f"{place} is empty. Give at least one.")
    for index, message in enumerate(messages):
        if message.content is None and message.role != "assistant":
            param = f"{place}[{index}].content"
            raise ApiError(400, f"{param}: a {message.role} message needs it.", "missing_required_parameter", param)
    return [message.plain() for message in messages]


class ChatTool(Shape):
    LABELS: ClassVar = CACHE_HINTS

    type: Literal["function"]
    function: JsonObject  # templates print it, so it keeps its keys and their order


class BuiltInTool(Shape):
    """Stands for a tool that an API's vendor defines. No model here knows it, so it is left out."""

    type: Annotated[str, Field(max_length=128)]


def only_type(tool: Json) -> Json:
    return {"type": tool["type"]}


def omitted_tools(tools: Sequence[Shape]) -> Json:
    """Returns the reply's field that says which tools the model was not shown, if there are any."""
    types = [tool.type for tool in tools if isinstance(tool, BuiltInTool)]
    return {"omitted_tools": types} if types else {}


class TemplateOptions(Shape):
    chat_template_kwargs: JsonObject = Field(default_factory=dict)
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None

    def template_arguments(self, reasoning_effort: str | None = None) -> Json:
        return {
            "chat_template_kwargs": effort_variables(reasoning_effort) | self.chat_template_kwargs,
            "continue_final_message": self.continue_final_message,
            "add_generation_prompt": self.add_generation_prompt,
        }


def effort_variables(effort: str | None) -> Json:
    if effort is None:
        return {}
    return {"enable_thinking": effort != "none", "reasoning_effort": effort}


def plain_tools(functions: list[JsonObject]) -> list[Json]:
    return [{"type": "function", "function": function} for function in functions]


def read_tool_choice(choice: Any) -> str | Json:
    """Takes a function's name in the form of either API."""
    match choice:
        case "auto" | "none" | "required":
            return choice
        case {"type": "function", "function": {"name": str(name)}} | {"type": "function", "name": str(name)}:
            return {"type": "function", "name": name}
    raise invalid("tool_choice", "tool_choice must be 'auto', 'none', 'required' or name one function.")


def tool_arguments(functions: list[JsonObject], choice: Any, parallel: bool | None) -> Json:
    choice = read_tool_choice(choice)
    if functions:
        return {"tools": plain_tools(functions), "tool_choice": choice, "parallel_tool_calls": parallel}
    if choice not in ("auto", "none"):
        raise invalid("tool_choice", "tool_choice asks for a call, but no tool is a function.")
    return {}
