"""Constraints, tools, reasoning, echo and tokenising, through gRPC. The model is random, so nothing fits by luck."""

import json
import re
import shutil
from importlib.util import find_spec
from pathlib import Path

import jsonschema
import openai
import pytest
import torch
from transformers import AutoTokenizer

from loradock.client import Generation
from loradock.errors import InvalidArgument
from testkit.clients import Gateway
from testkit.models import Reference, make_adapter
from testkit.stack import Serve
from tests.support.structure import GEMMA4_TOKENS, HARMONY_TOKENS, template

QWEN3_TEMPLATE = Path(find_spec("trl").origin).parent / "chat_templates/qwen3.jinja"
PLACE = {
    "type": "object",
    "properties": {
        "city": {"enum": ["Tromsø", "Los Angeles"]},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
    },
    "required": ["city", "days"],
    "additionalProperties": False,
}
NOTHING = {"type": "object", "properties": {}, "additionalProperties": False}
TOOLS = [
    {"type": "function", "function": {"name": "forecast", "parameters": PLACE}},
    {"type": "function", "function": {"name": "now", "parameters": NOTHING}},
]
QUESTION = [{"role": "user", "content": "Rain?"}]
NO_THINKING = {"enable_thinking": False}


@pytest.fixture(scope="module")
def agent(tmp_path_factory, tiny_llama):
    """An adapter with Qwen3's template, whose markers are tokens of its own, some of them special."""
    folder = tmp_path_factory.mktemp("agent")
    tokenizer = AutoTokenizer.from_pretrained(tiny_llama)
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>", "<tool_call>", "</tool_call>"], special_tokens=True)
    tokenizer.add_tokens(["<think>", "</think>", "Los Angeles"])
    tokenizer.chat_template = QWEN3_TEMPLATE.read_text()
    tokenizer.save_pretrained(make_adapter(folder, tiny_llama))
    return folder


@pytest.fixture(scope="module")
def ids(agent):
    return AutoTokenizer.from_pretrained(agent).convert_tokens_to_ids


@pytest.fixture(scope="module")
def server(tmp_path_factory, tiny_llama):
    model = shutil.copytree(tiny_llama, tmp_path_factory.mktemp("longer") / "model")
    config = json.loads((model / "config.json").read_text()) | {"max_position_embeddings": 2048}
    (model / "config.json").write_text(json.dumps(config))
    with Serve(model) as server:
        yield server


@pytest.fixture(scope="module")
def client(server, agent):
    with server.client() as client:
        client.upload("agent", agent)
        yield client


@pytest.fixture(scope="module")
def api(server):
    with Gateway(server.address) as gateway, gateway.openai("any") as api:
        yield api


@pytest.fixture(scope="module")
def channel_ids(tmp_path_factory, tiny_llama, client):
    """Uploads an adapter for each format with channels, under its template's name. By that name, its tokens' ids."""
    ids = {}
    for name, tokens in {"gptoss": HARMONY_TOKENS, "gemma4_v10": GEMMA4_TOKENS}.items():
        folder = make_adapter(tmp_path_factory.mktemp(name), tiny_llama)
        tokenizer = AutoTokenizer.from_pretrained(tiny_llama)
        tokenizer.add_tokens(tokens, special_tokens=True)
        tokenizer.chat_template = template(name)
        tokenizer.save_pretrained(folder)
        client.upload(name, folder)
        ids[name] = tokenizer.get_vocab()
    return ids


@pytest.fixture(
    params=[("gptoss", "<|channel|>", "<|end|>"), ("gemma4_v10", "<|channel>", "<channel|>")], ids=["harmony", "gemma4"]
)
def thinker(request, channel_ids):
    """An adapter's name, and the sampling that makes it think a few `a` and then answer."""
    name, opening, closing = request.param
    ids = channel_ids[name]
    bias = {ids[opening]: 100, ids["a"]: 100, ids[closing]: 90}
    return name, {"logit_bias": bias, "frequency_penalty": 2, "temperature": 0}


def both_ways(client, prompt, **options):
    """The whole answer, once its stream has added up to the same."""
    options = {"seed": 1, "max_tokens": 300} | options
    whole = client.generate(prompt, **options)
    joined = Generation.join(client.stream(prompt, **options))

    def content(answer):
        return [
            (choice.text, choice.reasoning, [(call.name, call.arguments) for call in choice.tool_calls])
            for choice in answer.choices
        ]

    assert content(joined) == content(whole)
    return whole


@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        ({"regex": r"\d{3}-[a-cé]{2}"}, r"\d{3}-[a-cé]{2}"),
        ({"choices": ["yes", "no", 'a "b"']}, 'yes|no|a "b"'),
        ({"grammar": 'start: "(" start ")" | "x"'}, r"(\(*)x\)*"),
        ({"grammar": 'root ::= [ab] "=" [01]'}, "[ab]=[01]"),
    ],
    ids=["regex", "choices", "lark", "gbnf"],
)
def test_every_sample_fits_its_constraint(client, constraint, pattern):
    answer = both_ways(client, "Pick:", n=4, temperature=1, **constraint)
    for choice in answer.choices:
        assert re.fullmatch(pattern, choice.text)
        assert choice.finish_reason == "stop"


def test_a_schema_is_filled_in_with_the_adapters_own_tokens(client, ids):
    bias = {ids("Los Angeles"): 100}
    answer = both_ways(client, QUESTION, adapter="agent", json_schema=PLACE, logit_bias=bias, stop="\n\n\n\n")
    jsonschema.validate(json.loads(answer.text), PLACE)
    assert ids("Los Angeles") in answer.token_ids
    assert ids("Los Angeles") not in client.generate(QUESTION, json_schema=PLACE, logit_bias=bias).token_ids


def test_any_json_object_begins_as_one(client):
    assert client.generate("{}", json_object=True, max_tokens=3).text.startswith("{")


def test_a_stop_string_never_passes_off_part_of_an_answer_as_a_whole_one(client):
    jsonschema.validate(json.loads(client.generate("a", json_schema=PLACE, stop=[",", "}"]).text), PLACE)
    assert client.generate("a", choices=["a, b"], stop=",").text == "a, b"
    named = {"adapter": "agent", "tools": TOOLS, "chat_template_kwargs": NO_THINKING, "tool_choice": {"name": "now"}}
    assert len(client.generate(QUESTION, stop=["</tool_call>", "\n"], **named).tool_calls) == 1
    cut = both_ways(client, "a", regex="[ab]{4}STOP[ab]{4}", stop="STOP")
    assert re.fullmatch("[ab]{4}", cut.text)
    assert cut.finish_reason == "length"


def test_a_constraint_may_spell_an_added_token(client):
    assert client.generate("a", regex=r"<s>\d</s>").text in [f"<s>{digit}</s>" for digit in range(10)]


def test_a_required_call_that_is_cut_off_is_no_text(client):
    options = {"adapter": "agent", "tools": TOOLS, "chat_template_kwargs": NO_THINKING, "tool_choice": "required"}
    answer = both_ways(client, QUESTION, max_tokens=8, **options)
    assert (answer.text, answer.tool_calls, answer.finish_reason) == ("", (), "length")


@pytest.mark.parametrize(
    ("constraint", "named"),
    [
        ({"json_schema": {"type": "array", "uniqueItems": True, "minItems": 2}}, "uniqueItems"),
        ({"json_schema": {"description": "x" * 200_000}}, "limit"),
        ({"regex": "(a"}, "regex"),
    ],
)
def test_a_constraint_that_cannot_be_enforced_is_refused_by_name(client, constraint, named):
    with pytest.raises(InvalidArgument, match=named):
        client.generate("a", **constraint)


def test_a_named_call_fits_its_schema_and_goes_back_as_history(client):
    options = {"adapter": "agent", "tools": TOOLS, "chat_template_kwargs": NO_THINKING}
    answer = both_ways(client, QUESTION, tool_choice={"name": "forecast"}, **options)
    (call,) = answer.tool_calls
    assert (answer.text, answer.finish_reason, call.name) == ("", "stop", "forecast")
    jsonschema.validate(json.loads(call.arguments), PLACE)
    history = [*QUESTION, answer.message, {"role": "tool", "tool_call_id": call.id, "content": "Sunny."}]
    prompt = client.generate(history, max_tokens=1, echo=True, **options).prompt
    assert json.dumps(json.loads(call.arguments), ensure_ascii=False) in prompt.text
    assert "<tool_response>\nSunny." in prompt.text
    assert client.tokenize(history, **options).token_ids == prompt.token_ids


@pytest.mark.parametrize("parallel", [True, False])
def test_required_calls_are_several_only_where_that_is_allowed(client, ids, parallel):
    short_calls_without_end = {ids("}"): 100, ids("</s>"): -100}
    options = {"adapter": "agent", "tools": TOOLS[1:], "chat_template_kwargs": NO_THINKING, "max_tokens": 80}
    options |= {"tool_choice": "required", "parallel_tool_calls": parallel, "logit_bias": short_calls_without_end}
    answer = both_ways(client, QUESTION, **options)
    assert len(answer.tool_calls) > 1 if parallel else len(answer.tool_calls) == 1


def test_the_model_is_shown_no_tools_with_none(client):
    shown = client.tokenize(QUESTION, adapter="agent", tools=TOOLS).token_ids
    hidden = client.generate(QUESTION, adapter="agent", tools=TOOLS, tool_choice="none", max_tokens=1, echo=True)
    assert hidden.prompt.token_ids == client.tokenize(QUESTION, adapter="agent").token_ids != shown


def test_a_call_that_follows_text_is_found(client):
    started = {"role": "assistant", "content": "Look."}
    written = 'Wait.<tool_call>{"name": "now", "arguments": {}}</tool_call>'
    options = {"adapter": "agent", "tools": TOOLS, "continue_final_message": True, "choices": [written]}
    (first,) = client.tokenize("W").token_ids
    answer = both_ways(client, [*QUESTION, started], logit_bias={first: 100}, **options)
    assert (answer.text, [call.name for call in answer.tool_calls]) == ("Wait.", ["now"])


def test_reasoning_comes_apart_only_when_asked_for(client):
    options = {"adapter": "agent", "choices": ["<think>\nHm.\n</think>\n\nNo."], "ignore_eos": True}
    assert both_ways(client, QUESTION, **options).text == "<think>\nHm.\n</think>\n\nNo."
    answer = both_ways(client, QUESTION, separate_reasoning=True, chat_template_kwargs=NO_THINKING, **options)
    assert (answer.reasoning, answer.text) == ("Hm.", "No.")


def test_a_continued_thought_is_reasoning_and_its_tokens_are_counted(client, ids):
    started = [*QUESTION, {"role": "assistant", "content": "<think>\nWell"}]
    options = {"adapter": "agent", "continue_final_message": True, "separate_reasoning": True, "choices": ["No."]}
    bias = {ids("</think>"): 100, ids("x"): 90}
    assert both_ways(client, started, logit_bias={ids("x"): 100}, max_tokens=3, **options).reasoning == "xxx"
    answer = client.generate(started, logit_bias=bias, **options)
    assert (answer.text, answer.usage.reasoning_tokens) == ("No.", 1)


def test_reasoning_effort_is_refused_where_the_model_never_thinks(client):
    with pytest.raises(InvalidArgument, match="reasoning_effort"):
        client.generate(QUESTION, chat_template_kwargs={"reasoning_effort": "low"})


@pytest.mark.parametrize(
    ("adapter", "token", "finish_reason"),
    [
        ("gptoss", "<|return|>", "stop"),
        ("gptoss", "<|call|>", "stop"),
        ("gptoss", "<|end|>", "length"),
        ("gemma4_v10", "<turn|>", "stop"),
        ("gemma4_v10", "<|tool_response>", "stop"),
        ("gemma4_v10", "<channel|>", "length"),
    ],
)
def test_the_end_of_a_turn_ends_an_answer_and_that_of_a_channel_does_not(
    client, channel_ids, adapter, token, finish_reason
):
    answer = client.generate(QUESTION, adapter=adapter, logit_bias={channel_ids[adapter][token]: 100}, max_tokens=3)
    assert (answer.text, answer.finish_reason) == ("", finish_reason)


def test_a_schema_holds_after_the_channel_of_reasoning(client, thinker):
    name, sampling = thinker
    variables = {"enable_thinking": True}
    answer = both_ways(client, QUESTION, adapter=name, json_schema=PLACE, chat_template_kwargs=variables, **sampling)
    assert re.fullmatch("a+", answer.reasoning)
    assert answer.usage.reasoning_tokens > len(answer.reasoning)
    jsonschema.validate(json.loads(answer.text), PLACE)


def test_openais_sdk_gets_reasoning_and_a_call_and_sends_them_back(api, client, thinker):
    name, sampling = thinker
    choice = {"type": "function", "function": {"name": "forecast"}}
    options = {"model": name, "tools": TOOLS, "reasoning_effort": "high", "max_tokens": 200, **sampling}
    (whole,) = api.chat.completions.create(messages=QUESTION, tool_choice=choice, **options).choices
    (call,) = whole.message.tool_calls
    assert (whole.finish_reason, call.function.name) == ("tool_calls", "forecast")
    assert not whole.message.content
    assert re.fullmatch("a+", whole.message.reasoning)
    jsonschema.validate(json.loads(call.function.arguments), PLACE)

    chunks = api.chat.completions.create(messages=QUESTION, tool_choice=choice, stream=True, **options)
    deltas = [chunk.choices[0].delta for chunk in chunks]
    assert "".join(getattr(delta, "reasoning", "") for delta in deltas) == whole.message.reasoning
    streamed = [part.function.arguments for delta in deltas for part in delta.tool_calls or []]
    assert len(streamed) > 1 and "".join(streamed) == call.function.arguments

    history = [*QUESTION, whole.message, {"role": "tool", "tool_call_id": call.id, "content": "Sunny."}]
    extra = {"guided_choice": ["No."], "return_token_ids": True}
    reply = api.chat.completions.create(messages=history, extra_body=extra, **options | {"tool_choice": "none"})
    assert reply.choices[0].message.content == "No."
    prompt = client.detokenize(reply.prompt_token_ids, adapter=name)
    assert re.search(rf"Rain\?.*{whole.message.reasoning}.*forecast.*Sunny\.", prompt, re.DOTALL)
    assert "Reasoning: high" in prompt or "<|think|>" in prompt


def test_gpt_oss_cannot_be_told_not_to_think(api, channel_ids):
    with pytest.raises(openai.BadRequestError, match="always thinks"):
        api.responses.create(model="gptoss", input="Rain?", reasoning={"effort": "none"})


def test_an_echo_has_the_prompts_tokens_and_candidates_before_any_sample(client, tiny_llama):
    options = {"echo": True, "prompt_logprobs": True, "top_logprobs": 2, "token_texts": True, "max_tokens": 2}
    first, *rest = client.stream("Ahoy é", n=3, continuous_usage=True, **options)
    prompt = first.prompt
    assert (prompt.text, "".join(prompt.token_texts[:5])) == ("Ahoy é", "Ahoy ")
    assert not any(part.prompt for part in rest)
    logprobs, expected = Reference(tiny_llama).logprobs(prompt.token_ids[:-1]).topk(2)
    assert [[one.token_id for one in top] for top in prompt.top_logprobs] == expected.tolist()
    found = torch.tensor([[one.logprob for one in top] for top in prompt.top_logprobs])
    torch.testing.assert_close(found, logprobs, atol=1e-4, rtol=0)
    assert len(first.prompt_logprobs) == len(prompt.token_ids) - 1
    counts = [part.usage.completion_tokens for part in (first, *rest)]
    assert counts == sorted(counts) and counts[0] > 0 and counts[-1] == 6


def test_a_tokens_bytes_are_its_own_also_within_a_character(client):
    (choice,) = client.generate("a", choices=["é🦜"], token_texts=True).choices
    assert choice.token_bytes == tuple(bytes([byte]) for byte in "é🦜".encode())


def test_special_tokens_show_on_request_and_where_a_stop_string_needs_them(client, ids):
    options = {"logit_bias": {ids("<s>"): 100}, "max_tokens": 3}
    assert client.generate("a", **options).text == ""
    assert client.generate("a", skip_special_tokens=False, **options).text == "<s>" * 3
    stopped = client.generate("a", stop="<s><s>", **options)
    assert (stopped.text, stopped.finish_reason, len(stopped.token_ids)) == ("", "stop", 2)
    assert len(client.generate("a", logit_bias={ids("</s>"): 100}, min_tokens=4).token_ids) == 5


def test_tokenize_and_detokenize_use_the_adapters_vocabulary(client, ids):
    own = client.tokenize("<s>Los Angeles", adapter="agent", token_texts=True)
    assert (own.token_ids, own.token_texts) == ((ids("<s>"), ids("Los Angeles")), ("<s>", "Los Angeles"))
    assert client.detokenize(own.token_ids, adapter="agent") == "<s>Los Angeles"
    assert client.detokenize(own.token_ids, adapter="agent", skip_special_tokens=True) == "Los Angeles"
    assert len(client.tokenize("Los Angeles").token_ids) == len(b"Los Angeles")
    with pytest.raises(InvalidArgument, match="token id 999"):
        client.detokenize([999])
    with pytest.raises(InvalidArgument, match="not a valid adapter name"):
        client.tokenize("a", adapter="../a")
