"""Sampling fields mean what they mean in transformers, or for presence and frequency, in OpenAI's API."""

from collections import Counter

import pytest
import torch
from transformers import MinPLogitsWarper, RepetitionPenaltyLogitsProcessor, TopKLogitsWarper, TopPLogitsWarper

from testkit.models import Reference, make_adapter

PROMPT = list(range(40, 60))


@pytest.mark.parametrize(
    "fields",
    [
        {"top_k": 3},
        {"top_p": 0.15},
        {"min_p": 0.5},
        {"top_k": 20, "top_p": 0.5, "min_p": 0.3},
        {"top_k": 10**6, "top_p": 1e-9},
    ],
)
def test_filters_leave_the_tokens_that_transformers_leaves_in_their_proportions(fields, start, tiny_llama):
    scores = Reference(tiny_llama).logprobs([7])[-1:] / 0.8
    for name, warper in (("top_k", TopKLogitsWarper), ("top_p", TopPLogitsWarper), ("min_p", MinPLogitsWarper)):
        scores = warper(fields[name])(None, scores) if name in fields else scores
    expected = {token: 600 * share for token, share in enumerate(scores[0].softmax(0).tolist()) if share}
    engine = start(max_batch=64)
    answers = [engine.submit([7], max_tokens=1, temperature=0.8, seed=seed, **fields) for seed in range(600)]
    engine.run()
    drawn = Counter(answer.tokens[0] for answer in answers)
    assert drawn.keys() == expected.keys()
    assert all(abs(drawn[token] - count) <= 4 * count**0.5 for token, count in expected.items())


@pytest.mark.parametrize(
    ("repetition", "presence", "frequency"), [(1.5, 0, 0), (0.5, 0, 1.5), (1, -2, 0.3), (1, 0, -1)]
)
def test_penalties(repetition, presence, frequency, start, tiny_llama):
    engine = start()
    fields = {"repetition_penalty": repetition, "presence_penalty": presence, "frequency_penalty": frequency}
    engine.generate(range(100, 200), max_tokens=20, **fields)  # must leave nothing behind in its row
    answer, plain = engine.submit(PROMPT, max_tokens=40, **fields), engine.submit(PROMPT, max_tokens=40)
    engine.run()
    ids = torch.tensor([PROMPT + answer.tokens])
    logits = Reference(tiny_llama).model(ids).logits[0].detach()
    for n, token in enumerate(answer.tokens):
        at = len(PROMPT) + n
        counts = ids[0, len(PROMPT) : at].bincount(minlength=logits.shape[1])
        scores = RepetitionPenaltyLogitsProcessor(float(repetition))(ids[:, :at], logits[None, at - 1])[0]
        assert token == (scores - presence * (counts > 0) - frequency * counts).argmax()
        assert answer.logprobs[n] == pytest.approx(logits[at - 1].log_softmax(0)[token].item(), abs=1e-3)
    assert answer.tokens != plain.tokens
    Reference(tiny_llama).assert_greedy(PROMPT, plain.tokens, plain.logprobs)


def test_seeded_request_draws_the_same_whatever_shares_its_batch(start, tiny_adapters):
    engine, fields = start(tiny_adapters, max_step_tokens=16), {"max_tokens": 30, "temperature": 1.0, "top_p": 0.9}
    alone = engine.generate(PROMPT, "a", seed=3, **fields)
    others = [engine.submit(PROMPT, name, seed=n, **fields) for n, name in enumerate(["a", "b", None])]
    crowded = engine.generate(PROMPT, "a", seed=3, **fields)
    assert crowded.tokens == alone.tokens != others[0].tokens


@pytest.mark.parametrize("temperature", [1e-300, 1e300])
def test_extreme_temperatures_stay_finite(temperature, start):
    engine = start()
    answer = engine.generate(PROMPT, temperature=temperature, top_k=1)
    assert (answer.reason, answer.tokens) == ("length", engine.generate(PROMPT).tokens)


def test_top_and_prompt_log_probabilities_across_chunks(start, tiny_llama, tmp_path):
    adapter = make_adapter(tmp_path, tiny_llama, target_modules=["q_proj", "lm_head"])
    engine, prompt = start({"head": adapter}, max_step_tokens=160), [n % 251 for n in range(0, 2100, 7)]
    engine.generate(prompt, "head")  # a cached prefix has no logits, so it must not be used
    answers = {
        folder: engine.submit(prompt, name, top_logprobs=count, prompt_logprobs=True)
        for name, folder, count in (("head", adapter, 5), (None, None, 2))
    }
    engine.run()
    for (folder, answer), count in zip(answers.items(), (5, 2), strict=True):
        reference = Reference(tiny_llama, folder)
        assert answer.prompt_logprobs == pytest.approx(reference.prompt_logprobs(prompt).tolist(), abs=1e-3)
        logprobs, ids = reference.logprobs(prompt + answer.tokens[:-1])[len(prompt) - 1 :].topk(count)
        top = torch.tensor(answer.top)
        assert top[:, :, 0].tolist() == ids.tolist()
        torch.testing.assert_close(top[:, :, 1], logprobs, atol=1e-3, rtol=0)


def test_stop_token_ends_the_answer_and_the_token_computed_past_it_is_dropped(start):
    engine = start()
    whole = engine.generate(PROMPT, max_tokens=12).tokens
    stopped = engine.generate(PROMPT, max_tokens=12, stop_token_ids=frozenset({whole[5]}))
    assert (stopped.reason, stopped.tokens) == ("stop", whole[: whole.index(whole[5]) + 1])


@pytest.mark.parametrize(
    "fields",
    [{"temperature": 0.7}, {"temperature": 1.3, "top_k": 3}, {"temperature": 0.5, "top_p": 0.3, "min_p": 0.2}, {}],
)
def test_processed_logprobs_are_those_after_penalty_temperature_and_filters(fields, start, tiny_llama):
    engine = start()
    options = {"max_tokens": 6, "top_logprobs": 5, "repetition_penalty": 1.3, "seed": 3, **fields}
    processed, raw = engine.submit(PROMPT, processed_logprobs=True, **options), engine.submit(PROMPT, **options)
    engine.run()
    assert processed.tokens == raw.tokens
    ids = torch.tensor([PROMPT + raw.tokens])
    logits = Reference(tiny_llama).model(ids).logits[0].detach()
    for n, token in enumerate(raw.tokens):
        at = len(PROMPT) + n
        scores = RepetitionPenaltyLogitsProcessor(1.3)(ids[:, :at], logits[at - 1 : at]) / fields.get("temperature", 1)
        for name, warper in (("top_k", TopKLogitsWarper), ("top_p", TopPLogitsWarper), ("min_p", MinPLogitsWarper)):
            scores = warper(fields[name])(None, scores) if name in fields else scores
        for answer, expected in ((processed, scores[0].log_softmax(0)), (raw, logits[at - 1].log_softmax(0))):
            assert answer.logprobs[n] == pytest.approx(expected[token].item(), abs=1e-3)
            likeliest = {id: expected[id].item() for id in expected.topk(5).indices.tolist() if expected[id].isfinite()}
            assert dict(answer.top[n]) == pytest.approx(likeliest, abs=1e-3)


def test_allowed_tokens_and_banned_sequences_give_the_likeliest_token_that_is_left(start, tiny_llama):
    engine = start()
    free = engine.generate(PROMPT, max_tokens=8).tokens
    # The first of these would match only across the prompt's end.
    banned = ((PROMPT[-1], free[0]), tuple(free[1:4]), (free[6],))
    allowed = (5, 31, 32, 200)
    answers = [
        engine.submit(PROMPT, max_tokens=8, banned_sequences=banned),
        engine.submit(PROMPT, max_tokens=8, allowed_token_ids=allowed, banned_sequences=((31,),)),
    ]
    beside = engine.generate(PROMPT, max_tokens=8)
    assert beside.tokens == free != answers[0].tokens
    for answer, sequences, candidates in zip(answers, (banned, ((31,),)), (None, allowed), strict=True):
        logprobs = Reference(tiny_llama).logprobs(PROMPT + answer.tokens)[len(PROMPT) - 1 :]
        for n, token in enumerate(answer.tokens):
            left = [
                id
                for id in candidates or range(logprobs.shape[1])
                if not any((*answer.tokens[:n], id)[-len(one) :] == one for one in sequences)
            ]
            assert token == left[logprobs[n, left].argmax()]
