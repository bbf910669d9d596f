"""Chats under the templates of gpt-oss, Gemma 3 and 4, Phi-4-mini and Ministral 3."""

import json
import re

import pytest
from transformers import PreTrainedTokenizerFast

from gpu_executor.front.text.handling import TextHandling
from gpu_executor.front.text.tokenizer import Tokenizer
from loradock.v1.executor_pb2 import GenerateRequest
from tests.support.front import Reader
from tests.support.structure import GEMMA4_TOKENS, HARMONY_TOKENS, WEATHER, template
from tests.support.tokenizers import byte_level

NAMED = {"bos_token": "<s>", "eos_token": "</s>"}
SPECIAL_TOKENS = {
    "gptoss": HARMONY_TOKENS,
    "gemma4": GEMMA4_TOKENS,
    "gemma3": ["<start_of_turn>", "<end_of_turn>"],
    "phi4": ["<|system|>", "<|user|>", "<|assistant|>", "<|end|>"],
    "ministral": ["[THINK]", "[/THINK]", "[TOOL_CALLS]", "[ARGS]"],
}
PLAIN_TOKENS = {"phi4": ["<|tool|>", "<|/tool|>", "<|tool_call|>", "<|/tool_call|>"]}
# TRL lacks Ministral 3's. Like that one, this takes reasoning only as a part of the content.
MINISTRAL = (
    "{{ tools or '' }}{% for message in messages %}"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{{ '[THINK]' ~ part.thinking ~ '[/THINK]' if part.type == 'thinking' else part.text }}{% endfor %}{% endif %}"
    "{% for call in message.tool_calls %}[TOOL_CALLS]{{ call.function.name }}[ARGS]"
    "{{ call.function.arguments | tojson }}{% endfor %}{% endfor %}"
)


def message(role, content, **fields):
    return {"role": role, "content": content, **fields}


QUESTION = message("user", "Rain?")
CALLS = [{"id": "1", "name": "weather", "arguments": '{"city": "Oslo"}'}, {"id": "2", "name": "now"}]
TOOL_ROUND = [
    QUESTION,
    message("assistant", "Wait.", reasoning="Hm.", tool_calls=CALLS),
    message("tool", "Noon.", tool_call_id="2"),
    message("tool", "Dry.", tool_call_id="1"),
]
GEMMA_ROUND = (
    '<|tool_call>call:weather{city:<|"|>Oslo<|"|>}<tool_call|><|tool_call>call:now{}<tool_call|>'
    '<|tool_response>response:now{value:<|"|>Noon.<|"|>}<tool_response|>'
    '<|tool_response>response:weather{value:<|"|>Dry.<|"|>}<tool_response|>'
)


def handling(name):
    family = name.partition("_")[0]
    backend = byte_level()
    backend.add_special_tokens(["</s>", *SPECIAL_TOKENS[family]])
    backend.add_tokens(PLAIN_TOKENS.get(family, []))
    source = MINISTRAL if name == "ministral" else template(name)
    return TextHandling(Tokenizer(backend), 300, {"default": source}, NAMED)


async def prompt_ids(text, messages, tools=()):
    return await Reader(text, max_model_len=10_000).chat(messages, tools=map(json.dumps, tools))


async def prompt(name, messages, tools=()):
    text = handling(name)
    return text.tokenizer.decode(await prompt_ids(text, messages, tools), at_start=True)


@pytest.mark.parametrize("name", ["gptoss", "gemma4_v10", "gemma3", "phi4_mini"])
@pytest.mark.parametrize("system", [[], [message("system", "Be brief.")]], ids=["plain", "system"])
async def test_a_chat_without_tools_gives_the_prompt_that_it_does_in_transformers(name, system):
    text = handling(name)
    messages = [*system, QUESTION, message("assistant", "No."), message("user", " Why? ")]
    reference = PreTrainedTokenizerFast(tokenizer_object=text.tokenizer.backend, chat_template=template(name), **NAMED)
    expected = reference.apply_chat_template(messages, add_generation_prompt=True)
    assert await prompt_ids(text, messages) == expected["input_ids"]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        (
            "gptoss",
            "<|end|><|start|>assistant<|channel|>analysis<|message|>Hm.\n\nWait.<|end|>"
            '<|start|>assistant to=functions.weather<|channel|>commentary json<|message|>{"city": "Oslo"}<|call|>'
            '<|start|>functions.weather to=assistant<|channel|>commentary<|message|>"Dry."<|end|>'
            "<|start|>assistant to=functions.now<|channel|>commentary json<|message|>{}<|call|>"
            '<|start|>functions.now to=assistant<|channel|>commentary<|message|>"Noon."<|end|><|start|>assistant',
        ),
        ("gemma4_v10", "<turn|>\n<|turn>model\n<|channel>thought\nHm.\n<channel|>Wait." + GEMMA_ROUND),
        ("gemma4", "<turn|>\n<|turn>model\n<|channel>thought\nHm.\n\nWait.\n<channel|>" + GEMMA_ROUND),
        (
            "phi4_mini",
            '<|end|><|assistant|>Wait.<|tool_call|>[{"name": "weather", "arguments": {"city": "Oslo"}}, '
            '{"name": "now", "arguments": {}}]<|/tool_call|><|end|><|tool|>Dry.<|end|><|tool|>Noon.<|end|>'
            "<|assistant|>",
        ),
        (
            "ministral",
            '[THINK]Hm.[/THINK]Wait.[TOOL_CALLS]weather[ARGS]{"city": "Oslo"}[TOOL_CALLS]now[ARGS]{}Dry.Noon.',
        ),
    ],
    ids=lambda value: value[:10],
)
async def test_the_model_sees_all_of_a_tool_round_and_may_go_on(name, expected):
    assert (await prompt(name, TOOL_ROUND, [WEATHER])).partition("Rain?")[2] == expected


@pytest.mark.parametrize("id", ["", "same"])
async def test_results_go_by_position_where_ids_do_not_tell_the_calls_apart(id):
    calls = [call | {"id": id} for call in CALLS]
    results = [message("tool", content, tool_call_id=id) for content in ("Dry.", "Noon.")]
    written = await prompt("gptoss", [QUESTION, message("assistant", "", tool_calls=calls), *results])
    assert re.findall(r'functions\.(\w+) to=assistant.*?"(.*?)"', written) == [("weather", "Dry."), ("now", "Noon.")]


@pytest.mark.parametrize("name", ["gptoss", "gemma4_v10"])
async def test_reasoning_of_finished_turns_is_left_out(name):
    written = await prompt(name, [*TOOL_ROUND, message("assistant", "No.", reasoning="Hm."), QUESTION], [WEATHER])
    assert "Hm." not in written
    assert re.search(r"Oslo.*Dry\..*No\..*Rain\?", written, re.DOTALL)


async def test_gpt_oss_sees_every_system_message():
    written = await prompt("gptoss", [message("system", "One."), QUESTION, message("system", "Two.")])
    assert "# Instructions\n\nOne.\n\nTwo.\n\n<|end|>" in written


async def test_gpt_oss_sees_a_tool_without_a_description_and_with_a_number_as_default():
    parameters = {"properties": {"days": {"type": "integer", "enum": [1, 7], "default": 7}}}
    written = await prompt("gptoss", [QUESTION], [{"function": {"name": "plan", "parameters": parameters}}])
    assert 'type plan = (_: {\n// JSON Schema: {"enum": [1, 7]}\ndays?: number, // default: 7' in written


@pytest.mark.parametrize("system", [[], [message("system", "Be brief.")]], ids=["plain", "system"])
async def test_phi_sees_its_tools_in_the_system_message(system):
    written = await prompt("phi4_mini", [*system, QUESTION], [WEATHER])
    shown = re.fullmatch(r"<\|system\|>(.+)<\|tool\|>(.+)<\|/tool\|><\|end\|><\|user\|>.*", written)
    assert json.loads(shown[2]) == [WEATHER["function"]]
    assert (shown[1] == "Be brief.") == bool(system)


@pytest.mark.parametrize("name", ["gptoss", "gemma4_v10", "gemma4", "phi4_mini", "ministral"])
async def test_no_part_of_a_recast_chat_becomes_a_control_token(name):
    text = handling(name)

    async def added_tokens(words):
        calls = [{"id": id, "name": "weather", "arguments": json.dumps({words: words})} for id in "12"]
        messages = [
            message("system", words),
            message("user", words),
            message("assistant", words, reasoning=words, tool_calls=calls),
            message("tool", words, tool_call_id="1"),
        ]
        parameters = {"properties": {"a": {"enum": [[words]], "default": [words]}}}
        tool = {"function": {"name": "weather", "description": words, "parameters": parameters}}
        return [id for id in await prompt_ids(text, messages, [tool]) if id in text.tokenizer.added_tokens]

    assert await added_tokens("Say " + "".join(text.tokenizer.added_ids)) == await added_tokens("Say it.")


@pytest.mark.parametrize(("name", "is_parsed"), [("gptoss", True), ("gemma4_v10", True), ("ministral", False)])
async def test_channels_come_apart_without_being_asked_for(name, is_parsed):
    job = await Reader(handling(name), max_model_len=10_000).read(GenerateRequest(chat={"messages": [QUESTION]}))
    assert (job.structure.new_parser is not None) == is_parsed
