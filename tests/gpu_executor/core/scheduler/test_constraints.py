"""Masks, biases and least lengths in the real engine. The model is random, so only they can make its answers fit."""

import json
import re
import string
import threading
from functools import partial

import jsonschema
import pytest
import tokenizers
import torch
from llguidance import LLMatcher, LLParserLimits

from gpu_executor.core.constraints import compiler as constraints
from gpu_executor.core.constraints import matcher
from gpu_executor.protocol import Cancel, Constraint
from testkit.engine import LocalEngine
from testkit.models import EOS, VOCAB_SIZE, Reference

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "tags": {"type": "array", "items": {"enum": [1, None]}, "maxItems": 3},
    },
    "required": ["name", "tags"],
    "additionalProperties": False,
}
JSON = Constraint(LLMatcher.grammar_from_json_schema(SCHEMA, {"whitespace_flexible": False}))
ENDS = frozenset({EOS})
PROMPT = list(range(40, 60))


def regex(pattern, **own):
    return Constraint(LLMatcher.grammar_from_regex(pattern), **own)


def start(model, **settings):
    return LocalEngine(model, tokenizer_json=(model / "tokenizer.json").read_text(), **settings)


@pytest.fixture(scope="module")
def engine(tiny_llama):
    return start(tiny_llama)


@pytest.fixture(scope="module")
def tokenizer(tiny_llama):
    return tokenizers.Tokenizer.from_file(str(tiny_llama / "tokenizer.json"))


def test_each_token_is_the_models_choice_among_the_allowed_and_keeps_its_own_logprob(engine, tiny_llama, tokenizer):
    alone = engine.generate(PROMPT)
    free = engine.submit(PROMPT)
    answer = engine.generate(PROMPT, max_tokens=20, constraint=regex("[a-f]{12}"), stop_token_ids=ENDS)
    letters = torch.tensor(tokenizer.encode("abcdef").ids)
    logprobs, choices = Reference(tiny_llama).logprobs(PROMPT + answer.tokens[:-1])[len(PROMPT) - 1 :, letters].max(1)
    assert (answer.reason, len(answer.tokens)) == ("stop", 12)
    assert answer.tokens == letters[choices].tolist()
    assert answer.logprobs == pytest.approx(logprobs.tolist(), abs=1e-4)
    assert free.tokens == alone.tokens


@pytest.mark.parametrize("overlap", [True, False])
def test_samples_hold_their_schema_and_their_draws_through_preemption(engine, tiny_llama, tokenizer, overlap):
    def samples(engine):
        options = {"max_tokens": 80, "temperature": 1.0, "top_p": 0.95, "stop_token_ids": ENDS}
        answers = engine.submit_samples(6, PROMPT, constraint=JSON, **options)
        engine.run()
        assert {answer.reason for answer in answers} == {"stop"}
        return [tokenizer.decode(answer.tokens) for answer in answers]

    tight = start(tiny_llama, overlap=overlap, kv_cache_size=9 * 8192, max_model_len=100)
    texts = samples(tight)
    assert tight.engine.counters.preemptions > 0
    assert texts == samples(engine)
    assert len(set(texts)) == 6
    for text in texts:
        jsonschema.validate(json.loads(text), SCHEMA)


def test_a_stop_token_is_output_only_where_the_answer_may_end(engine, tokenizer):
    (stop,) = tokenizer.encode("b").ids
    options = {"stop_token_ids": frozenset({stop}), "logit_bias": ((stop, 100.0),)}
    answer = engine.generate(PROMPT, constraint=regex("[ab]{3,}"), **options)
    assert tokenizer.decode(answer.tokens) == "aaab"


def test_a_redefined_token_counts_by_the_adapters_spelling(engine, tokenizer):
    (word, gone) = tokenizer.encode("zy").ids
    own = ((word, "yes, é".encode()), (gone, b""))
    bias = ((word, 90.0), (gone, 100.0))
    answer = engine.generate(PROMPT, constraint=regex("(y|z|n|yes, é){2}!", own_tokens=own), logit_bias=bias)
    assert answer.tokens == [word, word, *tokenizer.encode("!").ids]


def test_an_adapters_marker_counts_as_the_marker_and_not_as_its_text(engine, tokenizer):
    marker = tokenizer.token_to_id("<s>")
    grammar = Constraint(f'start: <[{marker}]> "a" | "xb"', own_tokens=((marker, b"x"),))
    answer = engine.generate(PROMPT, constraint=grammar, logit_bias=((marker, 100.0),))
    assert answer.tokens == [marker, *tokenizer.encode("a").ids]


def test_other_streams_go_on_while_a_grammar_compiles_and_it_can_be_cancelled(engine, monkeypatch):
    go_on = threading.Event()
    monkeypatch.setattr(constraints, "LLMatcher", lambda *args, **options: go_on.wait() and LLMatcher(*args, **options))
    kept, cancelled = engine.submit_samples(2, PROMPT, constraint=regex("a+"))
    free = engine.submit(PROMPT)
    engine.inbox.append(Cancel(cancelled.id))
    while free.reason is None:
        engine.turn()
    assert (kept.tokens, cancelled.reason) == ([], "cancelled")
    go_on.set()
    engine.run()
    assert len(kept.tokens) == 8


def test_a_grammar_that_cannot_be_served_fails_its_own_request(engine):
    free = engine.submit(PROMPT)
    unknown = engine.submit(PROMPT, constraint=Constraint("start: <|no such token|>"))
    # The token lies in the headroom for added tokens, so the base can never draw it.
    impossible = engine.generate(PROMPT, constraint=Constraint(f'start: "a" <[{VOCAB_SIZE + 3}]>'))
    assert free.reason == "length"
    assert (unknown.error.reason, impossible.error.reason) == ("BAD_CONSTRAINT", "BAD_CONSTRAINT")


def test_a_mask_that_fails_never_lets_the_answer_end_as_a_whole_one(engine, tokenizer, monkeypatch):
    monkeypatch.setattr(constraints, "LLParserLimits", partial(LLParserLimits, step_max_items=20))
    # The first mask is within that limit, and a later one is not.
    alternatives = " | ".join(f'"{letter}" /[0-9]/' for letter in string.ascii_letters)
    grammar = Constraint(f"start: /[ab]/ /[cd]/ word word\nword: {alternatives}")
    answer = engine.generate(PROMPT, constraint=grammar, stop_token_ids=ENDS, logit_bias=((EOS, 100.0),))
    assert answer.reason == "error"
    assert answer.error.reason == "BAD_CONSTRAINT"
    assert EOS not in answer.tokens


def test_a_constraint_that_needs_a_stop_token_says_so(engine, tokenizer):
    stops = frozenset({0, *tokenizer.encode("b").ids})
    answer = engine.generate(PROMPT, constraint=regex("abc"), stop_token_ids=stops)
    assert "stop_token_ids" in answer.error.message
    assert tokenizer.decode(answer.tokens, skip_special_tokens=False) == "a"


def test_a_token_that_the_base_cannot_spell_is_left_out(tiny_llama, tokenizer):
    content = json.loads((tiny_llama / "tokenizer.json").read_text())
    vocabulary = content["model"]["vocab"]
    vocabulary["zz"] = vocabulary.pop("z")  # SmolLM2 lacks several bytes
    (word,) = tokenizer.encode("y").ids
    engine = LocalEngine(tiny_llama, tokenizer_json=json.dumps(content))
    answer = engine.generate(PROMPT, constraint=regex("[a-z]", own_tokens=((word, b"z"),)), logit_bias=((word, 100.0),))
    assert answer.reason == "stop"
    assert word not in answer.tokens


def test_a_grammar_whose_masks_are_slow_fails_alone(engine, monkeypatch):
    monkeypatch.setattr(constraints, "_SLOW_STEP_SECONDS", 0)
    monkeypatch.setattr(matcher, "_SPARE_SECONDS", 0.02)
    monkeypatch.setattr(matcher, "_SECONDS_PER_MASK", 0.001)
    plain = engine.submit(PROMPT, max_tokens=20, constraint=regex("[a-z]+"))
    ambiguous = Constraint("start: x\nx: x x x x x | x x x | x x | /[a-z]/")  # each mask is slower than the last
    slow = engine.generate(PROMPT, max_tokens=200, constraint=ambiguous)
    assert "too long" in slow.error.message
    assert plain.reason == "length"


def test_a_model_without_a_tokenizer_refuses_constraints(tiny_llama):
    answer = LocalEngine(tiny_llama).generate(PROMPT, constraint=regex("a"))
    assert re.search("cannot be constrained: it has no tokenizer", answer.error.message)


def test_logit_bias_moves_the_choice_of_its_own_request_and_not_the_logprobs(engine, tiny_llama):
    free = engine.submit(PROMPT)
    first = engine.generate(PROMPT, max_tokens=1).tokens[0]
    bias = {first: -100.0, 7: 1.5, 9: 0.5}
    answer = engine.generate(PROMPT, logit_bias=tuple(bias.items()))
    logprobs = Reference(tiny_llama).logprobs(PROMPT + answer.tokens[:-1])[len(PROMPT) - 1 :]
    scores = logprobs.clone()
    scores[:, list(bias)] += torch.tensor(list(bias.values()))
    assert answer.tokens == scores.argmax(1).tolist() != free.tokens
    assert answer.logprobs == pytest.approx(logprobs[range(8), answer.tokens].tolist(), abs=1e-4)


def test_no_stop_token_comes_before_the_least_length(engine):
    options = {"stop_token_ids": ENDS, "logit_bias": ((EOS, 100.0),), "repetition_penalty": 1.1}
    answer = engine.generate(PROMPT, min_length=len(PROMPT) + 5, **options)
    assert (answer.tokens.index(EOS), answer.reason) == (5, "stop")


def test_the_prompts_candidates_are_the_models_across_chunks(tiny_llama):
    engine = LocalEngine(tiny_llama, max_step_tokens=8)
    answer = engine.generate(PROMPT, prompt_logprobs=True, prompt_top_logprobs=3)
    logprobs, ids = Reference(tiny_llama).logprobs(PROMPT[:-1]).topk(3)
    found = torch.tensor(answer.prompt_candidates)
    assert found[..., 0].tolist() == ids.tolist()
    torch.testing.assert_close(found[..., 1], logprobs, atol=1e-4, rtol=0)
