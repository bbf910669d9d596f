"""Chats on a Qwen3.5 under its published template, through the store and an executor."""

import pytest
from transformers import AutoTokenizer

from testkit.models import Reference, make_adapter, make_model
from testkit.stack import Serve, eventually
from tests.support.chats import PUBLISHED

SYSTEM = {"role": "system", "content": "Answer questions about the harbour in one sentence. " * 4}
GREEDY = {"adapter": "a", "max_tokens": 6, "temperature": 0, "ignore_eos": True}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = make_model(tmp_path_factory.mktemp("model"), "qwen3_5_text")
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.chat_template = PUBLISHED["qwen3_5_think"].read_text()
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def versions(model, tmp_path_factory):
    return [make_adapter(tmp_path_factory.mktemp("a"), model, seed=n, target_modules="all-linear") for n in (0, 1)]


@pytest.fixture(scope="module")
def server(model):
    with Serve(model, dtype="float32") as server:
        yield server


def test_turns_reuse_the_last_although_thinking_is_dropped_until_the_version_is_replaced(server, model, versions):
    chat = [SYSTEM]
    earlier = 0
    with server.client() as client:
        for turn, version in enumerate([0, 0, 0, 1, 1]):
            client.upload("a", versions[version])
            chat.append({"role": "user", "content": f"When does boat {turn} leave?"})
            answer = client.generate(chat, **GREEDY)
            ids = list(client.tokenize(chat, adapter="a").token_ids)
            Reference(model, versions[version]).assert_greedy(ids, answer.token_ids, answer.logprobs)
            assert answer.usage.cached_tokens == (0 if turn in (0, 3) else earlier // 16 * 16)
            earlier = len(ids) - len("assistant\n") - 3
            chat.append({"role": "assistant", "content": "At noon.", "reasoning": "The timetable says so."})


def test_questions_about_one_input_run_it_once(server):
    questions = {f"{topic}?": ("yes", "no", "perhaps") for topic in ("Is it late", "Does it rain", "Was it paid")}
    with server.client() as client:
        together = client.choose([SYSTEM], questions)
        alone = [client.choose([SYSTEM], [one], cache_salt=one[0]) for one in questions.items()]
    assert together.usage.cached_tokens >= 2 * len(SYSTEM["content"])
    for answer, expected in zip(together.answers, alone, strict=True):
        assert answer.logprobs == pytest.approx(expected.answers[0].logprobs, abs=1e-3)


def test_a_metric_counts_the_tokens_that_lacked_only_a_state(server):
    with server.client() as client:
        before = server.metrics()["loradock_stateless_tokens_total"]
        answers = [client.generate([7] * 100 + [n] * 60, max_tokens=1) for n in (1, 2, 3)]
    assert [answer.usage.cached_tokens for answer in answers] == [0, 0, 96]
    eventually(lambda: server.metrics()["loradock_stateless_tokens_total"] == before + 96)
    assert 0 < server.metrics()["loradock_saved_states"] < server.metrics()["loradock_states"]
