"""What completions and chats ask of the executor, and what they make of its answers."""

import json

import openai
import pydantic
import pytest

from loradock.errors import InvalidArgument
from loradock.v1 import executor_pb2 as pb
from testkit.clients import CHAT
from tests.support.scripted import HANG

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the openai package, of /v1/completions

STOP = pb.FINISH_REASON_STOP
SCHEMA = {"type": "object", "properties": {"z": {"type": "string"}, "a": {"type": "integer"}}}
TOOL = {"type": "function", "function": {"parameters": SCHEMA, "name": "f"}}
CALLS = [
    {"id": "call_1", "name": "Weather", "arguments": '{"city": "Oslo"}'},
    {"id": "call_2", "name": "Weather", "arguments": '{"city": "Rome"}'},
]


class Weather(pydantic.BaseModel):
    city: str


def part(index=0, usage=None, **choice):
    return pb.GenerateStreamResponse(choices=[{"index": index, **choice}], usage=usage)


@pytest.fixture
def sent(executor, api):
    """The executor's request for a chat with these fields."""

    def send(messages=CHAT, **fields):
        executor.play(["x"])
        api.chat.completions.create(model="a", messages=messages, extra_body=fields)
        return executor.calls[0][0]

    return send


@pytest.mark.parametrize(
    "fields, constraint",
    [
        ({"response_format": {"type": "json_object"}}, {"json_object": True}),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"name": "n", "schema": SCHEMA}}},
            {"json_schema": json.dumps(SCHEMA)},
        ),
        ({"structured_outputs": {"json": SCHEMA}}, {"json_schema": json.dumps(SCHEMA)}),
        ({"structured_outputs": {"json_object": True}}, {"json_object": True}),
        ({"structured_outputs": {"regex": "a+"}}, {"regex": "a+"}),
        ({"structured_outputs": {"choice": ["a", "b"]}}, {"choices": {"texts": ["a", "b"]}}),
        ({"structured_outputs": {"grammar": 'start: "a"'}}, {"grammar": 'start: "a"'}),
        ({"guided_json": "{}"}, {"json_schema": "{}"}),
        ({"guided_json": {}}, {"json_schema": "{}"}),
        ({"guided_regex": "a+", "response_format": {"type": "text"}}, {"regex": "a+"}),
        ({"guided_choice": ["a"]}, {"choices": {"texts": ["a"]}}),
        ({"guided_grammar": 'start: "a"'}, {"grammar": 'start: "a"'}),
    ],
)
def test_every_spelling_of_a_constraint_reaches_the_executor(sent, fields, constraint):
    assert sent(**fields).constraint == pb.Constraint(**constraint)


def test_fields_beyond_openais_reach_the_executor(sent):
    request = sent(
        top_k=-1,
        min_tokens=3,
        logit_bias={"7": -100},
        skip_special_tokens=False,
        add_special_tokens=True,
        continue_final_message=True,
        add_generation_prompt=False,
        chat_template_kwargs={"enable_thinking": False},
    )
    assert request == pb.GenerateRequest(
        chat={
            "messages": CHAT,
            "template_kwargs": '{"enable_thinking": false}',
            "continue_final_message": True,
            "add_generation_prompt": False,
            "separate_reasoning": True,
        },
        adapter="a",
        n=1,
        top_k=0,
        min_tokens=3,
        logit_bias={7: -100},
        skip_special_tokens=False,
        add_special_tokens=True,
        default_temperature=1,
    )


def test_reasoning_effort_is_the_templates_to_apply(sent):
    for effort, thinks in (("none", False), ("low", True)):
        variables = json.loads(sent(reasoning_effort=effort).chat.template_kwargs)
        assert variables == {"enable_thinking": thinks, "reasoning_effort": effort}


def test_both_apis_report_reasoning_tokens(executor, api):
    reply = pb.GenerateResponse(choices=[{"text": "x"}], usage={"completion_tokens": 5, "reasoning_tokens": 3})
    executor.play([reply], [reply])
    assert api.chat.completions.create(model="a", messages=CHAT).usage.completion_tokens_details.reasoning_tokens == 3
    assert api.responses.create(model="a", input="x").usage.output_tokens_details.reasoning_tokens == 3


def test_a_large_reply_is_whole_and_one_over_the_limit_is_refused(executor, api):
    def echo(length):
        prompt = {"token_ids": range(length)}
        return [pb.GenerateResponse(choices=[{"index": index} for index in range(64)], prompt=prompt)]

    request = {"model": "a", "prompt": "x", "n": 64, "extra_body": {"return_token_ids": True}}
    executor.play(echo(100), echo(40_000))
    assert [choice.prompt_token_ids for choice in api.completions.create(**request).choices] == [list(range(100))] * 64
    with pytest.raises(openai.BadRequestError, match="over 2,000,000"):
        api.completions.create(**request)


def test_labels_and_nulls_change_nothing(sent):
    labels = {"metadata": {"a": "b"}, "prompt_cache_key": "k", "safety_identifier": "s", "service_tier": "flex"}
    plain = sent(canary_key="s")  # the end user is only the key of a canary
    assert sent(**labels, user="u", tools=None, tool_choice="auto", stream_options=None, unheard_of=None) == plain


def test_tools_keep_their_order_of_keys(sent):
    chat = sent(tools=[TOOL], tool_choice="required", parallel_tool_calls=False).chat
    assert list(chat.tools) == [json.dumps(TOOL)]
    assert chat.tool_choice == pb.TOOL_CHOICE_REQUIRED
    assert chat.HasField("parallel_tool_calls") and not chat.parallel_tool_calls
    assert sent(tools=[TOOL], tool_choice={"type": "function", "function": {"name": "f"}}).chat.required_tool == "f"


@pytest.mark.parametrize("stream", [False, True])
def test_an_answer_with_reasoning_and_calls_goes_back_as_the_sdk_got_it(executor, api, sent, stream):
    request = {"model": "a", "messages": CHAT, "tools": [openai.pydantic_function_tool(Weather)]}
    if stream:
        thoughts = [part(reasoning="Two "), part(reasoning="cities.")]
        executor.play([*thoughts, part(tool_calls=CALLS[:1]), part(tool_calls=CALLS[1:]), part(finish_reason=STOP)])
        with api.chat.completions.stream(**request) as events:
            (choice,) = events.get_final_completion().choices
    else:
        whole = {"reasoning": "Two cities.", "tool_calls": CALLS, "finish_reason": STOP}
        executor.play([pb.GenerateResponse(choices=[whole])])
        (choice,) = api.chat.completions.parse(**request).choices
        assert choice.message.content is None
    assert choice.finish_reason == "tool_calls"
    assert choice.message.reasoning == choice.message.reasoning_content == "Two cities."
    assert [call.function.parsed_arguments.city for call in choice.message.tool_calls] == ["Oslo", "Rome"]

    result = {"role": "tool", "tool_call_id": "call_1", "name": "Weather", "content": "Rain"}
    for message in (choice.message, choice.message.model_dump()):
        assert list(sent([*CHAT, message, result]).chat.messages[1:]) == [
            pb.ChatMessage(role="assistant", reasoning="Two cities.", tool_calls=CALLS),
            pb.ChatMessage(**result),
        ]


def test_each_sample_counts_its_own_calls_and_a_cut_answer_says_so(executor, api):
    cut = pb.FINISH_REASON_LENGTH
    executor.play([part(0, tool_calls=CALLS, finish_reason=STOP), part(1, tool_calls=CALLS[:1], finish_reason=cut)])
    chunks = api.chat.completions.create(model="a", messages=CHAT, tools=[TOOL], n=2, stream=True)
    _, first, _, second = (chunk.choices[0] for chunk in chunks)
    assert ([call.index for call in first.delta.tool_calls], first.finish_reason) == ([0, 1], "tool_calls")
    assert ([call.index for call in second.delta.tool_calls], second.finish_reason) == ([0], "length")


def test_bytes_are_the_tokens_own_even_for_half_a_character(executor, api):
    top = {"candidates": [{"text": "\ufffd", "token_bytes": b"\xc4", "logprob": float("-inf")}]}
    token = {"token_ids": [1], "logprobs": [-1], "token_texts": ["\ufffd"], "token_bytes": [b"\xc3"]}
    executor.play([pb.GenerateResponse(choices=[{**token, "top_logprobs": [top]}])])
    reply = api.chat.completions.create(model="a", messages=CHAT, logprobs=True, top_logprobs=1)
    (found,) = reply.choices[0].logprobs.content
    assert (found.bytes, found.top_logprobs[0].bytes, found.top_logprobs[0].logprob) == ([0xC3], [0xC4], -9999)


def test_a_sample_that_comes_before_the_prompts_logprobs_still_echoes_them(executor, api):
    token = {"text": "c", "token_ids": [3], "logprobs": [-3], "token_texts": ["c"], "token_bytes": [b"c"]}
    early = part(1, **token)
    early.prompt.CopyFrom(pb.Prompt(text="ab", token_ids=[1, 2], token_texts=["a", "b"], token_bytes=[b"a", b"b"]))
    late = part(0, **token)
    late.prompt_logprobs.append(-2)
    executor.play([early, late, part(1, **token)])
    chunks = api.completions.create(model="a", prompt="ab", n=2, echo=True, logprobs=0, stream=True)
    choices = [chunk.choices[0] for chunk in chunks]
    assert [(one.index, one.text, one.logprobs.token_logprobs, one.logprobs.text_offset) for one in choices] == [
        (1, "abc", [None, -2, -3], [0, 1, 2]),
        (0, "abc", [None, -2, -3], [0, 1, 2]),
        (1, "c", [-3], [3]),
    ]


def test_more_prompts_than_run_at_once_are_all_answered_in_order(executor, api):
    def script(request):
        usage = {"prompt_tokens": 2, "completion_tokens": 1}
        return [pb.GenerateResponse(choices=[{"text": request.prompt}], usage=usage)]

    prompts = [str(n) for n in range(100)]
    executor.play(*[script] * 100)
    reply = api.completions.create(model="a", prompt=prompts)
    assert [(choice.index, choice.text) for choice in reply.choices] == list(enumerate(prompts))
    assert reply.usage.total_tokens == 300


@pytest.mark.parametrize("stream", [False, True])
def test_one_prompts_failure_cancels_the_running_and_starts_no_more(executor, api, stream):
    def fail(request):
        assert executor.hanging.wait(60)
        return [InvalidArgument("No such token.")]

    executor.play([HANG], fail)
    with pytest.raises(openai.BadRequestError, match="No such token"):
        api.completions.create(model="a", prompt=["x"] * 9, n=32, stream=stream)  # two at a time
    assert executor.cancelled.wait(60)
    assert len(executor.calls) == 2


def test_leaving_a_stream_of_several_prompts_cancels_them(executor, api):
    executor.play(["first"], [HANG])
    with api.completions.create(model="a", prompt=["x", "y"], stream=True) as chunks:
        next(chunks)
        assert executor.hanging.wait(60)
    assert executor.cancelled.wait(60)


def test_one_reply_never_mixes_two_versions_of_an_adapter(executor, api):
    executor.play([pb.GenerateResponse(adapter_digest="one")], [pb.GenerateResponse(adapter_digest="two")])
    with pytest.raises(openai.InternalServerError) as refusal:
        api.completions.create(model="a", prompt=["x", "y"])
    assert (refusal.value.status_code, refusal.value.code) == (503, "adapter_changed")


def test_continuous_usage_is_in_every_chunk_and_totalled_once(executor, api):
    executor.play([part(text="x", usage={"prompt_tokens": 5, "completion_tokens": count}) for count in (1, 2)])
    options = {"include_usage": True, "continuous_usage_stats": True}
    chunks = api.chat.completions.create(model="a", messages=CHAT, stream=True, stream_options=options)
    assert [(len(chunk.choices), chunk.usage.total_tokens) for chunk in chunks] == [(1, 6), (1, 6), (1, 7), (0, 7)]
    assert executor.calls[0][0].continuous_usage


def test_too_long_has_the_code_and_the_words_that_clients_look_for(executor, api):
    executor.play([InvalidArgument("Shorten it.", "TOO_LONG")])
    with pytest.raises(openai.BadRequestError, match=r"prompt is too long.*Shorten it") as refusal:
        api.completions.create(model="a", prompt="x")
    assert refusal.value.code == "context_length_exceeded"


def test_the_first_chunk_of_each_choice_has_only_the_role(executor, api):
    executor.play([part(0, text="a"), part(1, tool_calls=CALLS[:1], finish_reason=STOP)])
    choices = [chunk.choices[0] for chunk in api.chat.completions.create(model="a", messages=CHAT, n=2, stream=True)]
    assert [(one.index, one.delta.role, one.delta.content, one.finish_reason) for one in choices] == [
        (0, "assistant", "", None),
        (0, None, "a", None),
        (1, "assistant", "", None),
        (1, None, "", "tool_calls"),
    ]
    assert choices[2].delta.tool_calls is None


def test_a_call_streams_in_pieces_and_only_a_whole_one_ends_with_tool_calls(api, executor):
    def piece(id, arguments, **fields):
        return [pb.ToolCallDelta(id=id, name="weather", arguments=arguments, **fields)]

    broken = [part(tool_call_deltas=piece("a", '{"city": "O')), part(tool_call_deltas=piece("a", '"]', abandoned=True))]
    call = pb.ToolCall(id="b", name="weather", arguments='{"city": "Rome"}')
    whole = [
        part(tool_call_deltas=piece("b", '{"city": "R')),
        part(tool_call_deltas=piece("b", 'ome"}'), tool_calls=[call]),
    ]
    executor.play([*broken, part(finish_reason=STOP)], [*broken, *whole, part(finish_reason=STOP)])
    for reason, count in (("stop", 1), ("tool_calls", 2)):
        with api.chat.completions.stream(model="base", messages=[{"role": "user", "content": "Hi"}]) as stream:
            (choice,) = stream.get_final_completion().choices
        calls = [(each.id, each.function.name, each.function.arguments) for each in choice.message.tool_calls]
        assert calls == [("a", "weather", '{"city": "O"]'), ("b", "weather", call.arguments)][:count]
        assert choice.finish_reason == reason
