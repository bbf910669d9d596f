"""From a chat to its reply, where the engine's tokens are those that a model would write."""

import json
from types import SimpleNamespace

import pytest
from prometheus_client import CollectorRegistry

from gpu_executor.front.service.executor import _as_seen_by
from gpu_executor.front.service.generations import Generations
from gpu_executor.front.service.metrics import Metrics
from gpu_executor.front.text.handling import TextHandling
from gpu_executor.front.text.tokenizer import Tokenizer
from gpu_executor.protocol import Ended, Tokens
from loradock.errors import InvalidArgument
from loradock.v1 import executor_pb2 as pb
from loradock.v1.executor_pb2 import FINISH_REASON_STOP, TOOL_CHOICE_REQUIRED, GenerateRequest
from tests.support.front import Reader
from tests.support.structure import GEMMA4_TOKENS, HARMONY_TOKENS, TOOLS, WEATHER, template
from tests.support.tokenizers import byte_level

HARMONY_THOUGHT = "<|channel|>analysis<|message|>Tromsø?<|end|><|start|>assistant"
HARMONY_CALL = '<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{"city": "Tromsø"}<|call|>'
GEMMA_THOUGHT = "<|channel>thought\nTromsø?\n<channel|>"
GEMMA_CALL = '<|tool_call>call:weather{city:<|"|>Tromsø<|"|>}<tool_call|><|tool_response>'


def backend_of(name):
    backend = byte_level()
    backend.add_special_tokens({"gptoss": HARMONY_TOKENS, "gemma4_v5": GEMMA4_TOKENS}.get(name, []))
    return backend


async def streamed_choices(name, written, tools, **fields):
    """One for each token of `written` up to the first that ends the answer, and one for the ending."""
    text = TextHandling(Tokenizer(backend_of(name)), 300, {"default": template(name)})
    chat = {"messages": [{"role": "user", "content": "Rain?"}], "tools": map(json.dumps, tools)}
    chat |= {"separate_reasoning": name.startswith("qwen"), **fields.pop("chat", {})}
    job = await Reader(text, max_model_len=10_000).read(GenerateRequest(chat=chat, **fields))
    generations = Generations([].append, Metrics(CollectorRegistry()), max_backlog=10)
    choices = []
    with generations.submit(job, "default", None, 0.0, streaming=True) as generation:
        for token_id in text.tokenizer.encode(written):
            generations.on_tokens(Tokens([0], [token_id], [-1.0], {}))
            choices += (await generation.next_message()).choices
            if not generation.open_samples:
                return choices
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


QWEN_CALL = "<tool_call>\n<function=weather>\n<parameter=city>\nQ: a\n\nb\n</parameter>\n</function>\n</tool_call>"


@pytest.mark.parametrize(
    ("name", "lead", "calls", "stop"),
    [
        ("qwen3_5_think", "Q: a\n\nb\n</think>\n\n", 0, "\n\n"),
        ("qwen3_5_think", f"Q: a\n\nb\n</think>\n\n{QWEN_CALL}\n\n", 1, "Q:"),
        ("gemma4_v5", "<|channel>thought\nQ: a\n\nb<channel|>\n\n", 0, "\n\n"),
        (
            "gptoss",
            "<|channel|>analysis<|message|>Q: a\n\nb<|end|><|start|>assistant<|channel|>final<|message|>",
            0,
            "Q:",
        ),
    ],
)
async def test_stop_strings_cut_only_the_answer_and_end_it_at_once(name, lead, calls, stop):
    choices = await streamed_choices(name, f"{lead}Dry.{stop}More.", [WEATHER], stop=[stop, "<|end|>"])
    assert "".join(choice.reasoning for choice in choices) == "Q: a\n\nb"
    assert "".join(choice.text for choice in choices) == "Dry."
    assert sum(len(choice.tool_calls) for choice in choices) == calls
    assert len(choices) == len(backend_of(name).encode(f"{lead}Dry.{stop}").ids)


async def test_start_of_a_stop_string_comes_back_when_a_parsed_answer_ends():
    choices = await streamed_choices("qwen3_5_think", "Hm.</think>Dry. Q", [], stop=["Q:"])
    assert "".join(choice.text for choice in choices) == "Dry. Q"


FORCED = [{"required_tool": "weather"}, {"tool_choice": TOOL_CHOICE_REQUIRED}]


@pytest.mark.parametrize("choice", FORCED, ids=["named", "required"])
async def test_one_forced_tool_is_called_on_a_template_without_tools(choice):
    choices = await streamed_choices("gemma3", '{"city": "Oslo"}', [WEATHER], chat=choice)
    assert [(call.name, call.arguments) for each in choices for call in each.tool_calls] == [
        ("weather", '{"city": "Oslo"}')
    ]
    assert "".join(each.text for each in choices) == ""


async def test_a_template_without_tools_is_shown_the_forced_one_and_refuses_a_choice():
    text = TextHandling(Tokenizer(byte_level()), 300, {"default": template("gemma3")})
    reader = Reader(text, max_model_len=10_000)
    chat = {"messages": [{"role": "user", "content": "Rain?"}], "tools": list(map(json.dumps, TOOLS))}
    job = await reader.read(GenerateRequest(chat=chat | FORCED[0]))
    prompt = text.tokenizer.decode(job.prompt)
    assert all(
        part in prompt for part in ("Rain?", "weather", "Does it.", json.dumps(WEATHER["function"]["parameters"]))
    )
    assert "clock.now" not in prompt
    assert '"hourly"' in job.structure.constraint.grammar
    with pytest.raises(InvalidArgument, match="Force one tool"):
        await reader.read(GenerateRequest(chat=chat | FORCED[1]))
    with pytest.raises(InvalidArgument, match="reasoning_effort"):
        await reader.read(GenerateRequest(chat=chat | FORCED[0] | {"template_kwargs": '{"reasoning_effort": "low"}'}))


async def test_a_stop_string_ends_an_answer_as_usual_beside_a_strict_tool():
    strict = WEATHER | {"function": WEATHER["function"] | {"strict": True}}
    choices = await streamed_choices("qwen3", "Dry. Q: more", [strict], stop=["Q:"])
    assert ("".join(choice.text for choice in choices), choices[-1].finish_reason) == ("Dry. ", FINISH_REASON_STOP)


@pytest.mark.parametrize(("name", "lead"), [("gemma3", ""), ("qwen3_5_think", "[1, 1]</think>")])
async def test_a_set_comes_back_without_its_repeats(name, lead):
    schema = json.dumps({"type": "array", "uniqueItems": True})
    choices = await streamed_choices(name, lead + '["a", 1, "a", 1.0, 2]', [], constraint={"json_schema": schema})
    assert "".join(choice.text for choice in choices) == '["a", 1, 2]'


def test_status_shows_a_caller_only_its_own_waiting_adapters():
    waiting = [pb.WaitingAdapter(tenant=tenant, name=f"of {tenant}") for tenant in ("acme", "zeta")]
    caller = SimpleNamespace(tenant="zeta", roles={"admin"})
    assert list(_as_seen_by(caller, pb.ExecutorStatus(waiting_adapters=waiting)).waiting_adapters) == waiting[1:]
