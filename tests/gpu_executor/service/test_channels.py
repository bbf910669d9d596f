"""From a chat to its reply, where the engine's tokens are those that gpt-oss and Gemma 4 would write."""

import json

import pytest
from prometheus_client import CollectorRegistry

from gpu_executor.engine.messages import Ended, Tokens
from gpu_executor.service.generations import Generations
from gpu_executor.service.metrics import Metrics
from gpu_executor.text.handling import TextHandling
from gpu_executor.text.tokenizer import Tokenizer
from loradock.v1.executor_pb2 import GenerateRequest
from tests.support.front import Reader
from tests.support.structure import GEMMA4_TOKENS, HARMONY_TOKENS, WEATHER, template
from tests.support.tokenizers import byte_level

HARMONY_THOUGHT = "<|channel|>analysis<|message|>Tromsø?<|end|><|start|>assistant"
HARMONY_CALL = '<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{"city": "Tromsø"}<|call|>'
GEMMA_THOUGHT = "<|channel>thought\nTromsø?\n<channel|>"
GEMMA_CALL = '<|tool_call>call:weather{city:<|"|>Tromsø<|"|>}<tool_call|><|tool_response>'


async def streamed_choices(name, written, tools):
    """One for each token of `written` up to the first that ends the answer, and one for the ending."""
    backend = byte_level()
    backend.add_special_tokens(HARMONY_TOKENS if name == "gptoss" else GEMMA4_TOKENS)
    text = TextHandling(Tokenizer(backend), 300, {"default": template(name)})
    chat = {"messages": [{"role": "user", "content": "Rain?"}], "tools": map(json.dumps, tools)}
    job = await Reader(text, max_model_len=10_000).read(GenerateRequest(chat=chat))
    generations = Generations([].append, Metrics(CollectorRegistry()), max_backlog=10)
    choices = []
    with generations.run(job, "default", None, 0.0, streaming=True) as generation:
        for token_id in text.tokenizer.encode(written):
            generations.on_tokens(Tokens([0], [token_id], [-1.0], {}))
            choices += (await generation.next_message()).choices
            if token_id in job.samples[0].stop_token_ids:
                break
        generations.on_ended(Ended(0, "stop"))
        return [*choices, *(await generation.next_message()).choices]


@pytest.mark.parametrize(
    ("name", "written"),
    [
        ("gptoss", HARMONY_THOUGHT + "<|channel|>final<|message|>Dry 🦜<|return|>More."),
        ("gemma4_v5", GEMMA_THOUGHT + "Dry 🦜<turn|>More."),
    ],
)
async def test_a_plain_chat_streams_reasoning_and_text_without_headers(name, written):
    choices = await streamed_choices(name, written, tools=[])
    assert [choice.reasoning for choice in choices if choice.reasoning] == list("Tromsø?")
    assert "".join(choice.text for choice in choices) == "Dry 🦜"


@pytest.mark.parametrize(
    ("name", "written"), [("gptoss", HARMONY_THOUGHT + HARMONY_CALL * 2), ("gemma4_v5", GEMMA_THOUGHT + GEMMA_CALL * 2)]
)
async def test_the_answer_ends_where_the_model_waits_for_its_result(name, written):
    choices = await streamed_choices(name, written, tools=[WEATHER])
    calls = [(call.name, call.arguments) for choice in choices for call in choice.tool_calls]
    assert calls == [("weather", '{"city": "Tromsø"}')]
    assert "".join(choice.reasoning for choice in choices) == "Tromsø?"
    assert "".join(choice.text for choice in choices) == ""
