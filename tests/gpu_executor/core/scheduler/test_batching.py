"""A request's answer does not depend on chunks, cached prefixes, preemption or its neighbours."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from loradock.errors import Internal
from loradock_kernels.tuning import PAGE_TOKENS
from testkit.models import make_adapter

PAGE_BYTES = 2 * 2 * PAGE_TOKENS * 2 * 16 * 4  # of the tiny model in fp32


def prompt(length, seed=0):
    return torch.randint(256, (length,), generator=torch.Generator().manual_seed(seed)).tolist()


def test_streams_that_join_and_leave_at_different_steps_equal_their_solo_runs(start, check, tiny_adapters):
    engine, answers = start(tiny_adapters, max_step_tokens=32), []
    for n, name in enumerate(["a", None, "b", "a", "c", None, "b"]):  # c is loaded while the others run
        answers.append((name, engine.submit(prompt(5 + 11 * n, n), name, max_tokens=30 - 4 * n)))
        for _ in range(3):
            engine.turn()
    engine.run()
    for name, answer in answers:
        check(answer, tiny_adapters.get(name))


def test_prompts_around_a_block_size(start, check, tiny_adapters):
    engine = start(tiny_adapters, max_step_tokens=1024)
    together = [engine.submit(prompt(length, length), "a") for length in (127, 128, 129, 500)]
    engine.run()
    for answer in together + [engine.generate(prompt(length), "b") for length in (127, 128, 129, 500)]:
        check(answer, tiny_adapters["a" if answer in together else "b"])


def test_non_finite_logits_fail_that_request_alone(start, check, tiny_llama, tiny_adapters, tmp_path):
    weights = make_adapter(tmp_path, tiny_llama) / "adapter_model.safetensors"
    save_file({name: tensor * 1e16 for name, tensor in load_file(weights).items()}, weights)
    engine = start(tiny_adapters | {"overflowing": tmp_path}, kv_cache_size=9 * PAGE_BYTES)
    answers = {name: engine.submit(prompt(20), name) for name in ("a", "overflowing", None)}
    engine.run()
    broken = answers.pop("overflowing")
    assert (broken.reason, broken.tokens, type(broken.error)) == ("error", [], Internal)
    answers["b"] = engine.generate(prompt(130, 1), "b")  # takes every page, with those that hold NaN
    for name, answer in answers.items():
        check(answer, tiny_adapters.get(name))


def test_prefix_is_reused_only_for_the_same_adapter_and_tenant(start, check, tiny_adapters):
    engine, long = start(tiny_adapters), prompt(200)
    for cached in (0, 192):
        for name, tenant in (("a", "one"), ("b", "one"), (None, "one"), (None, "two")):
            answer = engine.generate(long, name, tenant=tenant)
            assert answer.started.cached_tokens == cached
            check(answer, tiny_adapters.get(name))
    branch = engine.generate(long[:100] + prompt(30, 1), "a", tenant="one")
    assert branch.started.cached_tokens == 96
    check(branch, tiny_adapters["a"])


def test_answer_becomes_a_prefix_for_the_next_turn(start, check, tiny_adapters):
    engine = start(tiny_adapters)
    first = engine.generate(prompt(10), "a", max_tokens=40)
    second = engine.generate(first.prompt + first.tokens + [7], "a")
    assert second.started.cached_tokens == 48
    check(second, tiny_adapters["a"])


@pytest.mark.parametrize("prefix_cache", [False, True])
def test_kv_pressure_preempts_and_resumes_with_the_same_output(prefix_cache, start, tiny_adapters):
    kinds = [{}, {"temperature": 1.0, "seed": 5}, {"repetition_penalty": 1.3, "frequency_penalty": 0.4}, {}]

    def answers(engine):
        found = [engine.submit(prompt(12, n), "abca"[n], max_tokens=60, **kind) for n, kind in enumerate(kinds)]
        engine.run()
        return found

    tight = start(tiny_adapters, kv_cache_size=8 * PAGE_BYTES, prefix_cache=prefix_cache)
    for pressed, roomy in zip(answers(tight), answers(start(tiny_adapters)), strict=True):
        assert pressed.tokens == roomy.tokens
        assert pressed.logprobs == pytest.approx(roomy.logprobs, abs=1e-3)
    assert tight.engine.counters.preemptions >= 3


def test_request_displaced_from_the_only_slot_resumes_after_the_other_ran(start, check, tiny_adapters):
    engine = start(tiny_adapters, max_slots=1, slot_wait=0.5, slot_drain=1.0, seconds_per_turn=0.1)
    a, b = engine.submit(prompt(20), "a", max_tokens=80), engine.submit(prompt(20), "b", max_tokens=4)
    while b.reason is None:
        engine.turn()
    assert 0 < len(a.tokens) < 80 and engine.engine.counters.preemptions == 1
    engine.run()
    check(a, tiny_adapters["a"])
    check(b, tiny_adapters["b"])


def test_extra_adapter_waits_while_a_chunked_prompt_holds_its_slot(start, check, tiny_adapters):
    engine = start(tiny_adapters, max_slots=2, max_step_tokens=16, slot_wait=1e9)
    answers = {"a": engine.submit(prompt(4), "a", max_tokens=30), "b": engine.submit(prompt(200), "b", max_tokens=2)}
    answers["c"] = engine.submit(prompt(4), "c")
    while answers["b"].reason is None:
        assert answers["c"].started is None
        engine.turn()
    engine.run()
    for name, answer in answers.items():
        check(answer, tiny_adapters[name])


@pytest.mark.parametrize("prefix_cache", [False, True])
def test_samples_that_share_a_prompt_equal_their_solo_runs_under_kv_pressure(prefix_cache, start, tiny_adapters):
    options = {"max_tokens": 30, "temperature": 1.0, "repetition_penalty": 1.3, "frequency_penalty": 0.4}
    tight = start(tiny_adapters, max_batch=4, kv_cache_size=12 * PAGE_BYTES, prefix_cache=prefix_cache)
    samples = tight.submit_samples(6, prompt(75), "a", prompt_logprobs=True, **options)
    tight.run()
    assert [sample.started.cached_tokens for sample in samples] == [0] + [64] * 5
    assert tight.engine.counters.preemptions > 0
    alone = start(tiny_adapters, prefix_cache=False)
    for seed, sample in enumerate(samples):
        solo = alone.generate(prompt(75), "a", seed=seed, prompt_logprobs=seed == 0, **options)
        assert sample.tokens == solo.tokens
        assert sample.logprobs == pytest.approx(solo.logprobs, abs=1e-3)
        assert sample.prompt_logprobs == pytest.approx(solo.prompt_logprobs, abs=1e-3)


def test_samples_read_prompt_pages_that_their_own_step_writes(start, check, tiny_adapters):
    engine = start(tiny_adapters, max_step_tokens=256, prefix_cache=False)
    samples = engine.submit_samples(3, prompt(96), "a")
    engine.run()
    assert len({sample.started.queue_seconds for sample in samples}) == 1
    assert [sample.started.cached_tokens for sample in samples] == [0, 80, 80]
    for sample in samples:
        check(sample, tiny_adapters["a"])
