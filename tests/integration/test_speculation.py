"""Servers with and without speculation give the same answers, with tools, schemas and stop strings."""

import json
import shutil

import pytest

from testkit.services import free_port
from testkit.stack import Serve, eventually
from tests.support.chats import PUBLISHED

SCHEMA = {
    "type": "object",
    "properties": {"destination_city": {"enum": ["Tromsø", "Los Angeles"]}, "note": {"type": "string", "maxLength": 8}},
    "required": ["destination_city", "note"],
    "additionalProperties": False,
}
TOOL = {"type": "function", "function": {"name": "forecast", "parameters": SCHEMA}}
CHAT = [{"role": "user", "content": "Rain?"}]
LETTERS = {"allowed_token_ids": [*range(64, 68)], "max_tokens": 150}  # a to d


@pytest.fixture(scope="module")
def servers(tmp_path_factory, tiny_llama, tiny_adapters):
    model = shutil.copytree(tiny_llama, tmp_path_factory.mktemp("qwen") / "model")
    shutil.copy(PUBLISHED["qwen2_5"], model / "chat_template.jinja")
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 2048}))
    plain = Serve(model, dtype="float32")
    drafting = Serve(model, dtype="float32", speculation=None, cuda_graphs=True, http_port=free_port())
    with plain, drafting:
        for server in (plain, drafting):
            with server.client() as client:
                client.upload("a", tiny_adapters["a"])
        yield plain, drafting


@pytest.mark.parametrize(
    "options",
    [
        {"tools": [TOOL], "tool_choice": "required", "parallel_tool_calls": False, "max_tokens": 200},
        {"json_schema": SCHEMA, "n": 2},
        LETTERS | {"stop": ["ab", "ad", "ac"], "min_tokens": 40},
    ],
    ids=["tools", "schema", "stops"],
)
def test_answers_and_their_usage_are_those_without_speculation(options, servers):
    found = []
    for server in servers:
        with server.client() as client:
            found.append([client.generate(CHAT, adapter="a", temperature=0.5, seed=3, **options) for _ in range(4)])
    for expected, answer in zip(*found, strict=True):
        assert answer.usage.completion_tokens == expected.usage.completion_tokens
        assert expected.usage.drafted_tokens == 0 <= answer.usage.accepted_tokens <= answer.usage.drafted_tokens
        for choice, wanted in zip(answer.choices, expected.choices, strict=True):
            assert (choice.token_ids, choice.text, choice.finish_reason) == (wanted.token_ids, wanted.text, "stop")
            assert choice.logprobs == pytest.approx(wanted.logprobs, abs=1e-3)
            assert [call.arguments for call in choice.tool_calls] == [call.arguments for call in wanted.tool_calls]
    assert any(answer.usage.accepted_tokens for answer in found[1])


def test_openais_usage_and_the_metrics_show_the_drafts(servers):
    _, server = servers
    request = {"model": "a", "prompt": "x", "max_tokens": 60, "extra_body": {"allowed_token_ids": [70]}}
    usage = server.openai("none").completions.create(**request).usage
    details = usage.completion_tokens_details
    assert 0 < details.accepted_tokens <= details.drafted_tokens and usage.completion_tokens == 60
    eventually(lambda: server.metrics()["loradock_accepted_tokens_total"] >= details.accepted_tokens)
    assert server.metrics()["loradock_drafted_tokens_total"] >= details.drafted_tokens
