"""Where recurrent states are saved, who may start from them, and which are evicted."""

import pytest

from gpu_executor.protocol import Cancel
from tests.support.simulated import BASE, SimulatedEngine, solo_answer

SYSTEM = [n % 43 for n in range(200)]


def start(states=40, **options):
    return SimulatedEngine([100, 100], states=states, **({"step_tokens": 512} | options))


def cached(front, prompt, adapter=None, max_tokens=2, **options):
    answer = front.generate(prompt, adapter, max_tokens, **options)
    adapter = BASE if adapter is None else adapter
    assert answer.tokens == solo_answer(prompt, adapter, max_tokens, adapter_from=options.get("adapter_from", 0))
    return answer.started.cached_tokens


def test_a_second_turn_starts_where_the_answer_ended():
    front = start()
    first = front.generate(SYSTEM, 0, 45)
    assert cached(front, SYSTEM + first.tokens + [1, 2], 0) == 244
    assert cached(front, SYSTEM + first.tokens + [3], 0) == 244


def test_a_second_turn_without_the_earlier_thinking_starts_before_the_header():
    front = start()
    front.generate(SYSTEM[:190] + [44] * 7, 0, 45, save_at=(190,))
    assert cached(front, SYSTEM[:190] + [45] * 60, 0) == 176


@pytest.mark.parametrize("together", [False, True])
def test_a_system_prompt_is_shared_from_the_third_request_on(together):
    front = start()
    answers = []
    for question in range(44, 49):
        answers.append(front.submit(SYSTEM + [question] * 50, 0))
        if not together:
            front.run()
    front.run()
    assert [answer.started.cached_tokens for answer in answers] == [0, 0, 192, 192, 192]
    assert together or front.engine.counters.stateless_tokens == 192


@pytest.mark.parametrize("prefix_cache", [True, False])
def test_samples_run_their_prompt_once(prefix_cache):
    front = start(prefix_cache=prefix_cache)
    answers = front.submit_samples(6, SYSTEM, 0, 1, prompt_logprobs=True)
    front.run()
    assert front.device.tokens_run == 200 + 5 * 8
    assert [answer.tokens for answer in answers] == [solo_answer(SYSTEM, 0, 1, seed=seed) for seed in range(6)]


def test_samples_go_on_if_the_one_that_they_wait_for_is_cancelled():
    front = start(step_tokens=64)
    first, second = front.submit_samples(2, SYSTEM)
    front.turn()
    front.inbox.append(Cancel(first.id))
    front.run()
    assert second.tokens == solo_answer(SYSTEM, BASE, 8, seed=1)


@pytest.mark.parametrize("cache_answer", [True, False])
def test_a_preempted_request_resumes_from_its_own_state(cache_answer):
    front = start(max_slots=1, slot_wait=0, slot_drain=6)
    long = front.submit(SYSTEM, 0, 150, cache_answer=cache_answer)
    while not long.tokens:
        front.turn()
    front.generate([1], 1, 1)
    assert front.engine.counters.preemptions == 1 and front.device.tokens_run == 200 + 149 + 1
    assert long.tokens == solo_answer(SYSTEM, 0, 150)
    assert cached(front, SYSTEM + long.tokens + [1], 0) == (349 if cache_answer else 192)


def test_activated_loras_share_the_state_before_their_invocation_with_the_base():
    front = start()
    answers = [front.submit(SYSTEM + [44 + n] * 30, n, adapter_from=200) for n in (0, 1)]
    front.run()
    assert [answer.started.cached_tokens for answer in answers] == [0, 192]
    assert cached(front, [*SYSTEM, 5]) == 192


@pytest.mark.parametrize("other", [{"adapter": 1}, {"adapter": None}, {"tenant": "other"}, {"cache_salt": "x"}])
def test_a_state_serves_only_its_own_tenant_adapter_and_salt(other):
    front = start()
    turn = SYSTEM + front.generate(SYSTEM, 0, 45).tokens + [1]
    assert cached(front, turn, **({"adapter": 0} | other)) == 0


def test_without_the_prefix_cache_no_state_outlasts_its_request():
    front = start(prefix_cache=False)
    assert [cached(front, SYSTEM, 0, 45) for _ in range(3)] == [0, 0, 0]
    assert not front.device.states.values


def test_a_state_is_evicted_and_zeroed_with_its_page():
    front = start(kv_pages=16)
    front.generate(SYSTEM, 0, 45)
    assert len(front.device.states.values) == 2
    front.generate([44] * 250, 0, 2)
    assert len(front.device.states.values) == front.engine.scheduler.kv.num_saved_states == 1


def test_a_failed_request_leaves_no_state():
    front = start()
    front.device.broken_adapters.add(0)
    assert front.generate(SYSTEM, 0).reason == "error"
    assert not front.device.states.values


def test_short_prompts_do_not_push_out_the_state_of_a_long_one_until_it_has_long_been_unused():
    front = start(states=5, max_batch=1, kv_pages=2000)
    shorts = ([n % 50, n // 50] * 10 for n in range(2500))
    front.generate(SYSTEM * 4)
    for count, expected in ((50, 784), (300, 0)):
        for _ in range(count):
            front.generate(next(shorts), max_tokens=1)
        assert cached(front, SYSTEM * 4) == expected


def test_saving_states_takes_no_step_of_its_own():
    steps = []
    for prefix_cache in (True, False):
        front = start(prefix_cache=prefix_cache)
        for first in range(8):
            front.submit([first, *SYSTEM], max_tokens=3)
        front.run()
        steps.append(front.engine.counters.steps)
    assert steps[0] == steps[1]
