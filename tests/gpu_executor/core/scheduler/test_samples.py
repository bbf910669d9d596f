"""The samples of one request run its prompt once, and answer as they would alone."""

import pytest

from gpu_executor.protocol import Cancel
from loradock_kernels.tuning import PAGE_TOKENS
from tests.support.simulated import BASE, SimulatedEngine, solo_answer

TAIL = 5
PROMPT = list(range(10 * PAGE_TOKENS + TAIL))

with_and_without_cache = pytest.mark.parametrize("prefix_cache", [False, True])


def assert_solo(samples, adapter, max_tokens):
    for seed, sample in enumerate(samples):
        if sample.reason != "cancelled":
            assert sample.tokens == solo_answer(sample.prompt, adapter, max_tokens, seed=seed)


@with_and_without_cache
@pytest.mark.parametrize("scores", [False, True])
@pytest.mark.parametrize(("max_batch", "step_tokens"), [(8, 2000), (8, 50), (3, 2000), (1, 50)])
def test_prompt_runs_once_and_other_samples_run_only_its_last_page(prefix_cache, scores, max_batch, step_tokens):
    engine = SimulatedEngine([10], max_batch=max_batch, step_tokens=step_tokens, prefix_cache=prefix_cache)
    samples = engine.submit_samples(8, PROMPT, 0, max_tokens=3, prompt_logprobs=scores)
    engine.run()
    assert engine.device.tokens_run == len(PROMPT) + 7 * TAIL + 8 * 2
    assert_solo(samples, 0, 3)
    assert samples[0].started.cached_tokens == 0  # the figure in the usage
    assert samples[0].prompt_logprobs == (PROMPT[1:] if scores else None)


def test_samples_start_in_one_step_and_fit_where_their_copies_would_not():
    engine = SimulatedEngine([], step_tokens=2000, kv_pages=30, prefix_cache=False)
    samples = engine.submit_samples(8, PROMPT)
    engine.run()
    assert [sample.started.queue_seconds for sample in samples] == [0] * 8
    assert_solo(samples, BASE, 8)


def test_without_the_prefix_cache_a_later_request_shares_nothing():
    engine = SimulatedEngine([], prefix_cache=False)
    engine.submit_samples(2, PROMPT)
    engine.run()
    later = [engine.submit(PROMPT), engine.submit_samples(2, PROMPT)[0]]
    engine.run()
    assert [answer.started.cached_tokens for answer in later] == [0, 0]


@with_and_without_cache
@pytest.mark.parametrize("cancelled", [0, 1])
def test_cancelling_a_sample_at_any_moment_leaves_the_others_whole(prefix_cache, cancelled):
    for moment in range(8):
        engine = SimulatedEngine([], max_batch=2, step_tokens=50, prefix_cache=prefix_cache)
        samples = engine.submit_samples(4, PROMPT, max_tokens=20)
        for _ in range(moment):
            engine.turn()
        engine.inbox.append(Cancel(samples[cancelled].id))
        engine.run()
        assert samples[cancelled].reason == "cancelled"
        assert_solo(samples, BASE, 20)
        assert engine.device.tokens_run < 2 * len(PROMPT)


@with_and_without_cache
def test_displaced_samples_resume_on_one_prompt(prefix_cache):
    engine = SimulatedEngine([10, 10], max_slots=1, slot_wait=0.5, slot_drain=0.5, prefix_cache=prefix_cache)
    samples = engine.submit_samples(4, PROMPT, 0, max_tokens=20)
    engine.submit([1], 1, max_tokens=2)
    engine.run()
    assert engine.engine.counters.preemptions == 4
    assert engine.device.tokens_run < len(PROMPT) + 4 * (TAIL + 20) * 2
    assert_solo(samples, 0, 20)
