"""Serves one forced tool on a model that knows no tools: the prompt describes it, and the answer is its arguments."""

import json

from gpu_executor.front.structure.tools import Tool, read_tools
from loradock.v1 import executor_pb2 as pb


def only_tool(chat: pb.Chat) -> Tool | None:
    """Returns the tool that the answer must call, if the request leaves the model no other."""
    if chat.tool_choice == pb.TOOL_CHOICE_NONE or chat.continue_final_message or not chat.messages:
        return None
    tools = read_tools(chat.tools)
    if chat.required_tool:
        return next((tool for tool in tools if tool["function"]["name"] == chat.required_tool), None)
    return tools[0] if chat.tool_choice == pb.TOOL_CHOICE_REQUIRED and len(tools) == 1 else None


def with_tool_as_text(request: pb.GenerateRequest, tool: Tool) -> pb.GenerateRequest:
    """Returns a copy without tools, whose last user message also describes this one."""
    function = tool["function"]
    schema = json.dumps(function.get("parameters") or {"type": "object", "properties": {}}, ensure_ascii=False)
    lines = [
        f"Answer with the arguments of the function {function['name']}, as one JSON object.",
        *([f"What it does: {function['description']}"] if function.get("description") else []),
        f"The JSON schema of its arguments: {schema}",
    ]
    changed = pb.GenerateRequest()
    changed.CopyFrom(request)
    del changed.chat.tools[:]
    messages = changed.chat.messages
    question = next((each for each in reversed(messages) if each.role == "user"), None) or messages.add(role="user")
    question.content = "\n\n".join(filter(None, [question.content, "\n".join(lines)]))
    return changed
