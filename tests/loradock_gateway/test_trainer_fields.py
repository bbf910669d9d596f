"""The fields that trainers send to vLLM, and what they read about the server, against transformers and PEFT."""

import pytest
import torch
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from testkit.clients import CHAT, Gateway
from testkit.models import Reference
from tests.support.plain_http import http_client, json_of

PROMPT = list(range(40, 80))


@pytest.fixture(scope="module")
def http(served):
    with (
        Gateway(served.address, logprobs_mode="processed_logprobs") as gateway,
        http_client(gateway, served.key) as http,
    ):
        yield http


@pytest.fixture(scope="module")
def reference(tiny_llama, tiny_adapters):
    return Reference(tiny_llama, tiny_adapters["a"])


def complete(http, status=200, **fields):
    body = {"model": "a", "prompt": PROMPT, "max_tokens": 8, "temperature": 0, "ignore_eos": True}
    return json_of(http.post("/v1/completions", json=body | {"return_token_ids": True} | fields), status)


def choice(http, **fields):
    return complete(http, **fields)["choices"][0]


@pytest.mark.parametrize("mode", [None, "processed_logprobs", "raw_logprobs"])
@pytest.mark.parametrize("top_k, top_p", [(0, 1.0), (12, 0.8)])
def test_logprobs_are_the_trainers_own(http, reference, mode, top_k, top_p):
    sampling = {"temperature": 0.7, "top_k": top_k, "top_p": top_p, "seed": 1}
    found = choice(http, logprobs=3, logprobs_mode=mode, return_tokens_as_token_ids=True, **sampling)
    ids = found["token_ids"]
    scores = reference.logprobs(PROMPT + ids[:-1])[-len(ids) :]
    if mode != "raw_logprobs":
        for warper in (TemperatureLogitsWarper(0.7), TopKLogitsWarper(top_k or 10**6), TopPLogitsWarper(top_p)):
            scores = warper(None, scores)
    expected = scores.log_softmax(-1)
    logprobs = found["logprobs"]
    assert logprobs["tokens"] == [f"token_id:{token}" for token in ids]
    assert logprobs["token_logprobs"] == pytest.approx(expected[range(len(ids)), ids].tolist(), abs=1e-3)
    for row, token, top in zip(expected, ids, logprobs["top_logprobs"], strict=True):
        listed = [one for one in {token, *row.topk(3).indices.tolist()} if row[one].isfinite()]
        assert top == pytest.approx({f"token_id:{one}": row[one].item() for one in listed}, abs=1e-3)


def assert_scored(entries, ids, reference, candidates):
    assert entries[0] is None
    for row, token, entry in zip(reference.logprobs(ids[:-1]), ids[1:], entries[1:], strict=True):
        assert set(map(int, entry)) == {token, *row.topk(candidates).indices.tolist()}
        for key, found in entry.items():
            assert found["logprob"] == pytest.approx(row[int(key)].item(), abs=1e-3)
            assert torch.sum(row > row[int(key)] + 1e-4) < found["rank"] <= torch.sum(row > row[int(key)] - 1e-4)


@pytest.mark.parametrize("candidates, others", [(0, {}), (2, {"n": 2}), (1, {"echo": True, "logprobs": 3})])
def test_prompt_logprobs_are_the_models_own_with_ranks(http, reference, candidates, others):
    for one in complete(http, prompt_logprobs=candidates, temperature=0.5, **others)["choices"]:
        assert_scored(one["prompt_logprobs"], PROMPT, reference, candidates)
        assert one["prompt_logprobs"][1][str(PROMPT[1])]["decoded_token"] == "J"


def test_a_chat_has_prompt_logprobs_and_token_ids_as_tokens(http, served, reference):
    fields = {"prompt_logprobs": 1, "logprobs": True, "top_logprobs": 1, "return_tokens_as_token_ids": True}
    body = {"model": "a", "messages": CHAT, "max_tokens": 1, "temperature": 0}
    reply = json_of(http.post("/v1/chat/completions", json=body | fields))
    ids = served.client.tokenize(CHAT, adapter="a").token_ids
    assert_scored(reply["prompt_logprobs"], ids, reference, 1)
    (token,) = reply["choices"][0]["logprobs"]["content"]
    assert token["token"] == token["top_logprobs"][0]["token"] == f"token_id:{reference.logprobs(ids)[-1].argmax()}"
    assert "prompt_token_ids" not in reply


def test_the_fields_that_shape_an_answer_apply(http):
    letters = {"allowed_token_ids": [64, 65]}  # a and b
    text = choice(http, **letters)["text"]
    assert len(text) == 8 and set(text) <= set("ab")
    assert set(choice(http, bad_words=[text[0]], **letters)["text"]) == set("ab") - {text[0]}
    assert choice(http, stop=text[:2], **letters)["text"] == ""
    assert choice(http, stop=text[:2], include_stop_str_in_output=True, **letters)["text"] == text[:2]
    assert choice(http, truncate_prompt_tokens=5)["prompt_token_ids"] == PROMPT[-5:]


def test_a_salt_and_a_reset_each_keep_cached_prefixes_from_a_request(http):
    def cached(salt):
        return complete(http, cache_salt=salt)["usage"]["prompt_tokens_details"]["cached_tokens"] > 0

    assert [cached("v1"), cached("v1"), cached("v2")] == [False, True, False]
    assert json_of(http.post("/reset_prefix_cache")) == {"success": True}
    assert [cached("v1"), cached("v1")] == [False, True]


def test_priority_reaches_the_executor(executor, api):
    executor.play(["x"])
    api.chat.completions.create(model="a", messages=CHAT, extra_body={"priority": -3})
    assert executor.calls[0][0].priority == -3


@pytest.mark.parametrize(
    "fields",
    [
        {"allowed_token_ids": []},
        {"truncate_prompt_tokens": 0},
        {"prompt_logprobs": -1},
        {"prompt_logprobs": 1, "stream": True},
        {"logprobs_mode": "raw_logits"},
        {"priority": 2**63},
    ],
)
def test_values_that_cannot_be_served_are_refused_by_name(http, fields):
    assert complete(http, status=400, **fields)["error"]["param"] == next(iter(fields))


def test_the_server_describes_itself_only_to_a_caller_with_a_key(http):
    config = json_of(http.get("/server_info", params={"config_format": "json"}))["vllm_config"]
    assert config["model_config"]["logprobs_mode"] == "processed_logprobs"
    assert json_of(http.get("/version"))["server"] == "loradock"
    for path in ("/server_info", "/version", "/is_paused"):
        assert http.get(path, headers={"authorization": "Bearer wrong"}).status_code == 401


def test_pausing_and_loading_a_folder_need_the_upload_role(http, served):
    other = {"authorization": f"Bearer {served.other_key}"}
    for path in ("/pause", "/resume", "/v1/load_lora_adapter"):
        reply = http.post(path, headers=other, json={"lora_name": "x", "lora_path": "/x"})
        assert json_of(reply, 403)["error"]["code"] == "missing_role"
