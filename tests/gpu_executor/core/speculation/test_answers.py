"""Drafts change no answer. Under a clock that counts turns they seem to cost nothing, so every step has many."""

import random
from unittest import mock

import pytest
from llguidance import LLMatcher

from gpu_executor.core.speculation.drafter import Draft, Drafter
from gpu_executor.protocol import Constraint
from testkit.models import EOS, make_adapter, make_model
from testkit.windowed import PHI4_MINI
from tests.support.ranks import ThreadTeam

PROMPT = [*range(40, 52), 7, *range(40, 48)]
SCHEMA = {
    "type": "object",
    "properties": {"customer": {"type": "string", "maxLength": 9}, "is_urgent": {"type": "boolean"}},
    "required": ["customer", "is_urgent"],
    "additionalProperties": False,
}
JSON = Constraint(LLMatcher.grammar_from_json_schema(SCHEMA, {"whitespace_flexible": False}))
FEW = tuple(range(40, 46))
OPTIONS = {
    "greedy": {},
    "seeded": {"temperature": 0.3, "top_p": 0.9, "top_logprobs": 2, "processed_logprobs": True},
    "penalties": {"allowed_token_ids": FEW, "repetition_penalty": 1.3, "frequency_penalty": 0.2, "presence_penalty": 1},
    "stop": {"allowed_token_ids": FEW, "temperature": 0.5, "stop_token_ids": frozenset({41}), "min_length": 40},
    "banned": {"allowed_token_ids": FEW, "temperature": 0.2, "banned_sequences": ((40, 40), (41, 42, 43), (44, 44))},
    "schema": {"constraint": JSON, "temperature": 1.0, "stop_token_ids": frozenset({EOS})},
}
# The second changes the vocabulary, so that drafted rows need their adapter in the head too.
ADAPTERS = {
    "a": {"target_modules": ["v_proj", "qkv_proj", "down_proj"]},
    "b": {"target_modules": ["o_proj"], "trainable_token_indices": [41], "modules_to_save": ["lm_head"]},
}


def answers_of(engine, options):
    answers = [engine.submit_samples(2, PROMPT, adapter, 44, **options) for adapter in (None, *ADAPTERS)]
    engine.run()
    return [answer for samples in answers for answer in samples]


def assert_same(engines, options):
    """Random models have no habits, so the drafts come from the plain answers, with a mistake now and then."""
    plain = answers_of(engines[0], options)
    texts = [PROMPT + answer.tokens for answer in plain]
    chance = random.Random(0)

    def draft(drafter, tokens, forced, least_chance, limit):
        text = chance.choice([text for text in texts if text[: len(tokens)] == tokens])
        right = text[len(tokens) :][: chance.randint(0, limit)]
        return Draft([chance.choice(FEW) if chance.random() < 0.2 else token for token in right], [1.0] * len(right))

    with mock.patch.object(Drafter, "draft", draft):
        drafting = answers_of(engines[1], options)
    for answer, expected in zip(drafting, plain, strict=True):
        assert (answer.tokens, answer.reason) == (expected.tokens, expected.reason)
        assert answer.reason in ("stop", "length")
        assert answer.logprobs == pytest.approx(expected.logprobs, abs=1e-3)
        assert [[token for token, _ in top] for top in answer.top] == [[t for t, _ in top] for top in expected.top]
    assert 30 < sum(answer.accepted for answer in drafting) < sum(answer.drafted for answer in drafting)


@pytest.fixture
def pair(start, tmp_path):
    def start_both(model, **settings):
        folders = {
            name: make_adapter(tmp_path / name, model, seed=ord(name), **kind) for name, kind in ADAPTERS.items()
        }
        settings |= {"tokenizer_json": (model / "tokenizer.json").read_text(), "seconds_per_turn": 0.01}
        return [start(folders, model, **{"max_batch": 24} | settings, speculation=on) for on in (False, True)]

    return start_both


@pytest.mark.parametrize("option", OPTIONS)
def test_each_way_of_sampling_gives_the_same_with_drafts(option, pair, tiny_llama):
    assert_same(pair(tiny_llama), OPTIONS[option])


@pytest.mark.parametrize(
    ("model_type", "config", "option"),
    [
        ("qwen3_5_text", {}, "greedy"),
        ("qwen3_5_text", {}, "schema"),
        ("gemma3_text", {"tie_word_embeddings": False}, "seeded"),
        ("phi3", PHI4_MINI | {"tie_word_embeddings": False}, "greedy"),
    ],
)
def test_states_windows_and_a_change_of_rope_give_the_same_with_drafts(model_type, config, option, pair, tmp_path):
    assert_same(pair(make_model(tmp_path / "model", model_type, **config)), OPTIONS[option])


@pytest.mark.parametrize("option", ["penalties", "schema"])
def test_preempted_requests_give_the_same_with_drafts(option, pair, tiny_llama):
    engines = pair(tiny_llama, kv_cache_size=15 * 8192, max_model_len=100)
    assert_same(engines, OPTIONS[option])
    assert engines[1].engine.counters.preemptions


def test_more_drafts_than_a_batch_has_rows_give_the_same(pair, tiny_llama):
    engines = pair(tiny_llama, max_batch=6)
    with mock.patch.object(engines[1].runner.sampler, "sample", wraps=engines[1].runner.sampler.sample) as sample:
        assert_same(engines, OPTIONS["greedy"])
    assert max(len(call.args[0]) for call in sample.call_args_list) > 12


@pytest.mark.parametrize("device", ["cpu"])
def test_two_ranks_give_the_same_with_drafts(pair, tmp_path):
    model = make_model(tmp_path / "model", "qwen3_5_text")
    assert_same(pair(model, team=ThreadTeam, tensor_parallel=2), {"temperature": 0.2})


def test_what_a_grammar_forces_is_drafted_in_the_first_answer(start, tiny_llama):
    engine = start(tokenizer_json=(tiny_llama / "tokenizer.json").read_text(), speculation=True, seconds_per_turn=0.01)
    answer = engine.generate([1], max_tokens=80, **OPTIONS["schema"])
    assert answer.reason == "stop" and answer.accepted >= len('"customer":') + len('"is_urgent"')
