"""The gateway, through the official `openai` package, in front of a real server."""

import json
import urllib.error
import urllib.request

import openai
import pytest

from testkit.clients import CHAT, GREEDY, Gateway

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the openai package, of /v1/completions

OPTIONS = {"temperature": 0, "max_tokens": 8, "extra_body": {"ignore_eos": True}}


@pytest.fixture(scope="module")
def gateway(served):
    # A key in the gateway's own environment must not stand in for a caller's.
    with Gateway(served.address, max_body_size="64KiB", env=served.env) as gateway:
        yield gateway


@pytest.fixture
def api(gateway, served):
    with gateway.openai(served.key) as api:
        yield api


def post(gateway, data, headers=None, path="/v1/completions"):
    with pytest.raises(urllib.error.HTTPError) as caught:
        urllib.request.urlopen(urllib.request.Request(gateway.url + path, data, headers or {}))
    with caught.value as response:
        return response.status, json.load(response)["error"]["code"]


@pytest.mark.parametrize("model, adapter", [("tiny-llama", None), ("a", "a"), ("b@1", "b")])
def test_model_names_the_adapter_or_the_base(api, served, model, adapter):
    expected = served.client.generate(CHAT, adapter=adapter, **GREEDY)
    reply = api.chat.completions.create(model=model, messages=CHAT, **OPTIONS)
    (choice,) = reply.choices
    assert (choice.message.role, choice.message.content, choice.finish_reason) == ("assistant", expected.text, "length")
    assert (reply.model, reply.system_fingerprint) == (model, expected.adapter_digest or None)
    assert (reply.usage.completion_tokens, reply.usage.total_tokens) == (8, expected.usage.prompt_tokens + 8)


@pytest.mark.parametrize("prompt", ["Hello", ["Hello"], [4, 5], [[4, 5]]])
def test_completions_stream_and_do_not(api, served, prompt):
    plain = "Hello" if "Hello" in prompt else [4, 5]
    expected = served.client.generate(plain, adapter="a", **GREEDY).text
    assert api.completions.create(model="a", prompt=prompt, **OPTIONS).choices[0].text == expected
    chunks = list(api.completions.create(model="a", prompt=prompt, stream=True, **OPTIONS))
    assert "".join(chunk.choices[0].text for chunk in chunks) == expected
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["length"]


def test_a_streamed_chat_has_n_samples_and_usage(api, served):
    expected = served.client.generate(CHAT, adapter="a", **GREEDY | {"temperature": 1, "seed": 7, "n": 3})
    options = OPTIONS | {"temperature": 1, "seed": 7, "n": 3, "stream_options": {"include_usage": True}}
    *chunks, last = api.chat.completions.create(model="a", messages=CHAT, stream=True, **options)
    for sample in expected.choices:
        deltas = [chunk.choices[0].delta for chunk in chunks if chunk.choices[0].index == sample.index]
        assert "".join(delta.content for delta in deltas) == sample.text
        assert [delta.role for delta in deltas] == ["assistant"] + [None] * (len(deltas) - 1)
    assert len({sample.text for sample in expected.choices}) == 3
    assert (last.choices, last.usage.completion_tokens) == ([], 24)


def test_usage_counts_cached_tokens(api):
    first, again = (api.completions.create(model="c", prompt="cache " * 50, **OPTIONS).usage for _ in range(2))
    assert first.prompt_tokens_details.cached_tokens == 0 and again.prompt_tokens_details.cached_tokens > 200


def test_stop_ends_the_text_and_completions_default_to_16_tokens(api):
    options = {"model": "a", "prompt": "Hello", "temperature": 0, "extra_body": {"ignore_eos": True}}
    whole = api.completions.create(**options)
    assert whole.usage.completion_tokens == 16
    stop = [character for character in whole.choices[0].text if character != "\ufffd"][-1]
    (choice,) = api.completions.create(stop=stop, **options).choices
    assert (choice.text, choice.finish_reason) == (whole.choices[0].text.partition(stop)[0], "stop")


def test_logprobs_in_both_shapes(api, served):
    expected = served.client.generate(CHAT, adapter="a", token_texts=True, **GREEDY).choices[0]
    content = (
        api.chat.completions.create(model="a", messages=CHAT, logprobs=True, top_logprobs=3, **OPTIONS)
        .choices[0]
        .logprobs.content
    )
    assert [token.logprob for token in content] == pytest.approx(expected.logprobs, abs=1e-4)
    assert [(len(token.top_logprobs), token.top_logprobs[0].token) for token in content] == [
        (3, text) for text in expected.token_texts
    ]
    expected = served.client.generate("Hi", adapter="a", token_texts=True, **GREEDY).choices[0]
    found = api.completions.create(model="a", prompt="Hi", logprobs=0, **OPTIONS).choices[0].logprobs
    assert found.token_logprobs == pytest.approx(expected.logprobs, abs=1e-4)
    assert tuple(found.tokens) == expected.token_texts
    assert found.text_offset == [len("".join(found.tokens[:n])) for n in range(8)]


@pytest.mark.parametrize("stream", [False, True])
def test_a_list_of_prompts_answers_as_each_does_alone(api, stream):
    options = OPTIONS | {"model": "a", "n": 2, "temperature": 1, "seed": 3}
    alone = [choice.text for prompt in "xy" for choice in api.completions.create(prompt=prompt, **options).choices]
    if stream:
        options |= {"stream": True, "stream_options": {"include_usage": True}}
    reply = api.completions.create(prompt=["x", "y"], **options)
    chunks = list(reply) if stream else [reply]
    choices = [choice for chunk in chunks for choice in chunk.choices]
    assert ["".join(choice.text for choice in choices if choice.index == index) for index in range(4)] == alone
    assert chunks[-1].usage.completion_tokens == 32


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("prompt", ["Hello", "H"])
def test_echo_scores_a_prompt_without_adding_to_it(api, served, stream, prompt):
    expected = served.client.generate(prompt, adapter="a", prompt_logprobs=True, max_tokens=1).prompt_logprobs
    reply = api.completions.create(model="a", prompt=prompt, echo=True, logprobs=2, max_tokens=0, stream=stream)
    (choice,) = (next(iter(reply)) if stream else reply).choices
    assert (choice.text, choice.logprobs.tokens, choice.finish_reason) == (prompt, list(prompt), "length")
    assert choice.logprobs.token_logprobs[0] is None and choice.logprobs.top_logprobs[0] is None
    assert choice.logprobs.token_logprobs[1:] == pytest.approx(expected, abs=1e-4)
    for logprob, top in zip(expected, choice.logprobs.top_logprobs[1:], strict=True):
        assert max(top.values()) >= logprob - 1e-4
    assert stream or reply.usage.completion_tokens == 0


def test_token_ids_are_those_of_tokenize_and_detokenize_gives_the_text(api, gateway, served):
    reply = api.chat.completions.create(
        model="a", messages=CHAT, temperature=0, max_tokens=8, extra_body={"return_token_ids": True}
    )
    tokenized = api.post(f"{gateway.url}/tokenize", body={"model": "a", "messages": CHAT}, cast_to=object)
    assert (tokenized["tokens"], tokenized["count"]) == (reply.prompt_token_ids, reply.usage.prompt_tokens)
    body = {"tokens": reply.choices[0].token_ids, "skip_special_tokens": True}
    assert (
        api.post(f"{gateway.url}/detokenize", body=body, cast_to=object)["prompt"] == reply.choices[0].message.content
    )

    tokenized = api.post(f"{gateway.url}/tokenize", body={"prompt": "Hi", "return_token_strs": True}, cast_to=object)
    assert (tokenized["token_strs"], tokenized["max_model_len"]) == (["H", "i"], 1024)
    (choice,) = api.completions.create(model="a", prompt="Hi", extra_body={"return_token_ids": True}).choices
    assert choice.prompt_token_ids == tokenized["tokens"] and choice.token_ids


def test_logit_bias_and_bytes_hold_for_part_of_a_character(api, served):
    first_half = served.client.tokenize("é").token_ids[0]
    reply = api.chat.completions.create(
        model="a", messages=CHAT, logprobs=True, logit_bias={first_half: 100}, max_tokens=2
    )
    assert [token.bytes for token in reply.choices[0].logprobs.content] == [[0xC3], [0xC3]]


def test_where_the_model_names_no_temperature_it_is_one(api):
    def answer(**options):
        return api.completions.create(model="a", prompt="Hi", seed=1, **options).choices[0].text

    assert answer() == answer(temperature=1) != answer(temperature=0)


def test_neutral_values_and_other_spellings_change_nothing(api):
    plain = [{"role": "system", "content": "Be brief"}, *CHAT]
    answer = api.chat.completions.create(model="a", messages=plain, **OPTIONS).choices[0].message
    spelt = [{"role": "developer", "content": [{"type": "text", "text": "Be brief"}]}, *CHAT]
    neutral = {"tools": [], "logit_bias": {}, "response_format": {"type": "text"}, "store": False, "audio": None}
    assert api.chat.completions.create(model="a", messages=spelt, **neutral, **OPTIONS).choices[0].message == answer
    assert api.chat.completions.create(model="a", messages=[*CHAT, answer.model_dump(), *CHAT], **OPTIONS).choices


@pytest.mark.parametrize(
    "param, fields",
    [
        ("tools[0].type", {"tools": [{"type": "custom", "custom": {"name": "f"}}]}),
        ("tool_choice", {"tool_choice": "required"}),
        ("response_format", {"response_format": {"type": "json_schema"}}),
        ("guided_regex", {"response_format": {"type": "json_object"}, "guided_regex": "a"}),
        ("structured_outputs.structural_tag", {"structured_outputs": {"structural_tag": "x"}}),
        ("functions", {"functions": [{"name": "f"}]}),
        ("top_k", {"top_k": -2}),
        ("logit_bias", {"logit_bias": {"five": 100}}),
        ("store", {"store": True}),
        ("temprature", {"temprature": 0}),
        ("temperature", {"temperature": "hot"}),
        ("n", {"n": 0}),
        ("top_logprobs", {"top_logprobs": 2}),
        ("max_tokens", {"max_tokens": 1, "max_completion_tokens": 2}),
        ("messages[0].audio", {"messages": [{"role": "assistant", "audio": {"id": "x"}}]}),
        ("messages[0].content", {"messages": [{"role": "user"}]}),
        ("messages[0].role", {"messages": [{"role": "function", "content": "x"}]}),
        ("messages[0].content[0]", {"messages": [{"role": "user", "content": [{"type": "input_audio"}]}]}),
        ("echo", {"echo": True}),
        ("suffix", {"prompt": "x", "suffix": "y"}),
        ("best_of", {"prompt": "x", "best_of": 2}),
        ("prompt[1]", {"prompt": ["x", 4]}),
        ("prompt", {"prompt": ["x"] * 1025, "n": 2}),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(api, param, fields):
    with pytest.raises(openai.BadRequestError) as refusal:
        if "prompt" in fields:
            api.completions.create(model="a", **fields)
        else:
            api.chat.completions.create(model="a", messages=CHAT, extra_body=fields)
    assert (refusal.value.param, refusal.value.type) == (param, "invalid_request_error")


@pytest.mark.parametrize("stream", [False, True])
def test_the_servers_refusals_are_http_statuses(api, stream):
    for model in ("misspelt", "", "other/base"):
        with pytest.raises(openai.NotFoundError) as refusal:
            api.completions.create(model=model, prompt="x", stream=stream)
        assert refusal.value.code == "model_not_found"
    with pytest.raises(openai.BadRequestError, match=r"1,?024"):
        api.completions.create(model="a", prompt="x" * 2000, stream=stream)


def test_keys_are_passed_through(api, gateway, served):
    assert {"tiny-llama", "a", "b"} <= {model.id for model in api.models.list()}
    assert api.models.retrieve("a").parent == "tiny-llama"
    with gateway.openai(served.other_key) as other, gateway.openai("wrong") as stranger:
        assert [model.id for model in other.models.list()] == ["tiny-llama"]
        with pytest.raises(openai.NotFoundError):
            other.completions.create(model="a", prompt="x")
        for call in (stranger.models.list, lambda: stranger.models.retrieve("tiny-llama")):
            with pytest.raises(openai.AuthenticationError):
                call()
    assert post(gateway, b'{"model": "a", "prompt": "x"}') == (401, "invalid_api_key")


def test_bad_bodies_and_paths_get_openai_errors(gateway, served):
    key = {"Authorization": f"Bearer {served.key}"}
    for body in (b"", b"{", b"[]", b"\xff", b"[" * 50_000):
        assert post(gateway, body) == (400, "invalid_json")
    for body in (rb'{"model": "a", "prompt": "\ud800"}', b'{"model": "a", "prompt": "x", "temperature": NaN}', b"{}"):
        assert post(gateway, body, key)[0] == 400
    assert post(gateway, bytes(70_000)) == post(gateway, iter([bytes(70_000)])) == (413, "request_too_large")
    assert post(gateway, b"{}", path="/v1/moderations") == (404, "unknown_url")


def test_health_needs_no_key(gateway):
    with urllib.request.urlopen(gateway.url + "/health") as response:
        assert json.load(response) == {"status": "ok"}
