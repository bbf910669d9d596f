"""Real chat templates, tools and a way to read whole answers, for the tests of `gpu_executor.front.structure`."""

import functools
import itertools
import json
import re
from importlib.metadata import distribution

import pytest

from gpu_executor.front.structure.formats import find_format
from gpu_executor.front.structure.parsers import new_parser
from loradock.text.templates import render

# TRL ships no template of these two families that calls tools, so each stands for one by its markers.
_STAND_INS = {
    "mistral_list": "{{ tools }}[TOOL_CALLS]",
    "granite": "<|start_of_role|>{{ tools }}<|tool_call|>",
}
HARMONY_TOKENS = ["<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|call|>", "<|return|>"]
GEMMA4_TOKENS = [
    *("<|turn>", "<turn|>", "<|channel>", "<channel|>", "<|think|>", '<|"|>', "<|tool>", "<tool|>"),
    *("<|tool_call>", "<tool_call|>", "<|tool_response>", "<tool_response|>"),
]
_END_TOKEN = re.compile(r"(<\|im_end\|>|<\|eot_id\|>|</s>|<\|call\|>|<\|tool_response>)\s*\Z")


def tool(name, parameters=None):
    return {"type": "function", "function": {"name": name, "description": "Does it.", "parameters": parameters or {}}}


WEATHER = tool(
    "weather",
    {
        "type": "object",
        "properties": {
            "city": {"type": "string"},
            "days": {"type": "integer"},
            "hourly": {"type": "boolean"},
            "fields": {"type": "array", "items": {"type": "string"}},
        },
        "required": ["city"],
    },
)
TOOLS = [WEATHER, tool("clock.now")]


@functools.cache
def template(name):
    return _STAND_INS.get(name) or distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja").read_text()


@functools.cache
def format_of(name):
    return find_format(template(name), None, None, trusted=True)


def prompt_of(name, *answers, **variables):
    messages = [{"role": "user", "content": "Is <think> a tag?"}, *answers]
    given = {"messages": messages, "tools": TOOLS, "add_generation_prompt": not answers}
    return render(template(name), given | {"bos_token": "<s>", "eos_token": "</s>"} | variables, 1 << 20)


def written_by(name, calls, reasoning=""):
    """The prompt, and the answer that the template would have the model write."""
    tool_calls = [
        {"id": "abcdefghi", "type": "function", "function": {"name": tool, "arguments": arguments}}
        for tool, arguments in calls
    ]
    message = {"role": "assistant", "content": "", "tool_calls": tool_calls}
    if reasoning:
        message |= {"reasoning_content": reasoning, "thinking": reasoning}
    prompt = prompt_of(name)
    whole = prompt_of(name, message)
    assert whole.startswith(prompt)
    return prompt, _END_TOKEN.sub("", whole[len(prompt) :])


def parse(format, pieces, prompt="", tools=TOOLS, is_cut=False, **options):
    """The text, the reasoning, and each call's name and arguments."""
    parser = new_parser(format, prompt, tools, **options)
    deltas = [*map(parser.feed, [pieces] if isinstance(pieces, str) else pieces), parser.finish(is_cut)]
    _check_call_deltas(deltas)
    calls = [(call.name, json.loads(call.arguments_json)) for delta in deltas for call in delta.tool_calls]
    return "".join(delta.text for delta in deltas), "".join(delta.reasoning for delta in deltas), calls


def _check_call_deltas(deltas):
    """Each call's pieces come in one run. They add up to the whole call, or are abandoned and no JSON."""
    whole = {call.id: (call.name, call.arguments_json) for delta in deltas for call in delta.tool_calls}
    pieces = (piece for delta in deltas for piece in delta.call_deltas)
    for (id, name), run in itertools.groupby(pieces, key=lambda piece: (piece.id, piece.name)):
        run = list(run)
        arguments = "".join(piece.arguments for piece in run)
        if run[-1].abandoned:
            with pytest.raises(json.JSONDecodeError):
                json.JSONDecoder().raw_decode(arguments)
        else:
            assert whole.pop(id) == (name, arguments)
    assert not whole
