"""What vLLM has and we do not is refused by name, and docs/vllm.md lists exactly that."""

import re

import pytest

from loradock_gateway import unserved
from loradock_gateway.requests import ChatBody, CompletionBody
from testkit.clients import CHAT
from tests.support.plain_http import http_client, json_of

PATHS = " ".join(unserved.ROUTES.values()).split()

# Every optional field of vLLM 0.36's requests, at its default.
SHARED_DEFAULTS = {
    **dict.fromkeys(
        """frequency_penalty presence_penalty logit_bias seed stream_options temperature top_p user top_k min_p
        repetition_penalty watermarking skip_special_tokens truncate_prompt_tokens truncation_side allowed_token_ids
        prompt_logprobs logprob_token_ids response_format structured_outputs session_id return_tokens_as_token_ids
        return_token_ids return_mm_kwargs cache_salt kv_transfer_params ec_transfer_params vllm_xargs
        repetition_detection thinking_token_budget stream_interval""".split()  # noqa: SIM905
    ),
    **dict.fromkeys(["echo", "stream", "use_beam_search", "include_stop_str_in_output", "ignore_eos"], False),
    **dict.fromkeys(["return_weight_versions", "return_token_offsets"], False),
    **dict.fromkeys(["min_tokens", "priority", "routed_experts_prompt_start"], 0),
    "stop": [],
    "stop_token_ids": [],
    "bad_words": [],
    "n": 1,
    "length_penalty": 1.0,
    "mm_payload": "tensors",
    "spaces_between_special_tokens": True,
    "request_id": "any",
}
COMPLETION_DEFAULTS = {
    "max_tokens": 16,
    "add_special_tokens": True,
    "logprobs": None,
    "suffix": None,
    "prompt_embeds": None,
}
CHAT_DEFAULTS = {
    **dict.fromkeys(["max_tokens", "max_completion_tokens", "tools", "reasoning_effort", "documents", "chat_template"]),
    **dict.fromkeys(["chat_template_kwargs", "media_io_kwargs", "mm_processor_kwargs", "return_prompt_text"]),
    **dict.fromkeys(["include_reasoning", "parallel_tool_calls", "add_generation_prompt"], True),
    **dict.fromkeys(["logprobs", "continue_final_message", "add_special_tokens"], False),
    "top_logprobs": 0,
    "tool_choice": "none",
}
REQUESTS = {
    "/v1/completions": {"model": "a", "prompt": "x"} | SHARED_DEFAULTS | COMPLETION_DEFAULTS,
    "/v1/chat/completions": {"model": "a", "messages": CHAT} | SHARED_DEFAULTS | CHAT_DEFAULTS,
}


@pytest.fixture(scope="module")
def http(gateway):
    with http_client(gateway, "key") as http:
        yield http


def test_the_page_lists_what_the_code_refuses(pytestconfig):
    page = (pytestconfig.rootpath / "docs/vllm.md").read_text()

    def listed(heading):
        section = page.partition(f"\n### {heading}\n")[2].partition("\n#")[0]
        return sorted(re.findall(r"`(.+?)`", "".join(re.findall(r"^\| (.+?) \|", section, re.M))))

    assert listed("Routes") == sorted(PATHS)
    assert listed("Fields") == sorted(unserved.FIELDS)
    assert listed("Fields of the pooling routes") == sorted(unserved.POOLING_FIELDS)


def test_each_of_vllms_fields_is_served_or_listed():
    served = {*CompletionBody.model_fields, *ChatBody.model_fields, *ChatBody.LABELS}
    assert {name for body in REQUESTS.values() for name in body} - served == set(unserved.FIELDS)


def test_a_listed_route_is_a_404_that_says_so(http):
    for path in PATHS:
        for method in ("POST",) if path == "/v1/responses/render" else ("GET", "POST"):
            error = json_of(http.request(method, path.replace("/ID/", "/resp_1/")), 404)["error"]
            assert "a route of vLLM that is not supported" in error["message"]


@pytest.mark.parametrize("path", REQUESTS)
def test_vllms_defaults_are_accepted_and_other_values_of_a_listed_field_are_not(executor, http, path):
    executor.play(["x"])
    json_of(http.post(path, json=REQUESTS[path]))
    for name in unserved.FIELDS:
        error = json_of(http.post(path, json=REQUESTS[path] | {name: "other"}), 400)["error"]
        assert (error["code"], error["param"]) == ("unsupported_parameter", name)
