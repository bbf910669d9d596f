"""Who is served next: among tenants, and among one tenant's requests."""

import itertools

import pytest

from tests.support.simulated import BASE, SimulatedEngine, solo_answer

TURN = 0.1
A_FEW_STEPS = 5


def turns(engine, count):
    for _ in range(count):
        engine.turn()


def longest_pause(engine, answer, count):
    """In seconds, over `count` turns."""
    lengths = []
    for _ in range(count):
        engine.turn()
        lengths.append(len(answer.tokens))
    return TURN * max(len(list(same)) for _, same in itertools.groupby(lengths))


@pytest.mark.parametrize("others", ["one adapter", "an adapter each", "the base"])
def test_displaced_stream_keeps_its_place_and_pauses_no_longer_than_the_bound(others):
    engine = SimulatedEngine([10] * 102, max_slots=1, max_batch=2, step_tokens=999, slot_wait=1.0, slot_drain=2.0)
    stream = engine.submit([1], 0, max_tokens=400)
    turns(engine, 5)
    if others != "an adapter each":
        engine.submit([1], 1, max_tokens=400)
    for n in range(100):
        engine.submit([1], {"one adapter": 1, "an adapter each": 2 + n, "the base": None}[others], max_tokens=15)
    pause = longest_pause(engine, stream, 200)
    assert engine.engine.counters.preemptions >= 2
    assert pause <= 1.0 + 2.0 + A_FEW_STEPS * TURN
    assert stream.tokens == solo_answer([1], 0, len(stream.tokens))


def test_streams_that_displace_each_other_keep_no_new_request_out():
    engine = SimulatedEngine([10] * 5, max_slots=1, step_tokens=999, slot_wait=1.0, slot_drain=2.0)
    answers = [engine.submit([1], adapter, max_tokens=1000) for adapter in range(5)]
    turns(engine, 200)
    for n, answer in enumerate(answers):
        turns_ahead = 2 * n  # at most one resuming stream before each new request
        assert answer.started.queue_seconds <= 1.0 + (2.0 + A_FEW_STEPS * TURN) * turns_ahead


def test_one_tenants_requests_start_in_order_of_arrival_and_fill_every_row():
    engine = SimulatedEngine([10] * 3, max_slots=3, max_batch=4)
    for adapter in range(3):
        engine.generate([1], adapter)
    answers = [engine.submit([1] * (1 + 37 * n % 90), [0, 1, None, 2, 0][n % 5], 5 + n % 7) for n in range(40)]
    fullest = 0
    while engine.open:
        engine.turn()
        fullest = max(fullest, len(engine.engine.scheduler.running))
    waits = [answer.started.queue_seconds for answer in answers]
    assert waits == sorted(waits)
    assert fullest == 4
    assert engine.engine.counters.preemptions == 0


@pytest.mark.parametrize(
    ("limits", "prompt_length", "max_tokens"),
    [
        pytest.param({}, 900, 1, id="the step's tokens, by long prompts"),
        pytest.param({"step_tokens": 4}, 1, 200, id="the step's tokens, by long answers"),
        pytest.param({"max_batch": 4}, 1, 200, id="rows"),
        pytest.param({"kv_pages": 44}, 145, 30, id="pages"),
    ],
)
def test_second_tenant_gets_a_token_in_a_few_steps_whatever_the_first_has_filled(limits, prompt_length, max_tokens):
    engine = SimulatedEngine([], prefix_cache=False, **limits)
    first = [engine.submit([n] * prompt_length, None, max_tokens, "first") for n in range(10)]
    turns(engine, 12)
    prompt = [7] * (40 if "kv_pages" in limits else 1)
    second = engine.submit(prompt, tenant="second")
    turns(engine, A_FEW_STEPS)
    assert second.tokens
    engine.run()
    assert second.tokens == solo_answer(prompt, BASE, 8)
    for answer in first:
        assert answer.tokens == solo_answer(answer.prompt, BASE, max_tokens)


@pytest.mark.parametrize("limits", [{"max_slots": 4}, {"max_slots": 4, "max_batch": 4}, {"pool_size": 40}], ids=str)
def test_second_tenant_gets_a_slot_at_once_and_keeps_it_while_the_first_has_more(limits):
    limits = {"max_slots": 8, "slot_drain": 2.0} | limits
    engine = SimulatedEngine([10] * 41, owners=["first"] * 40 + ["second"], **limits)
    first = [engine.submit([1], adapter, 100, "first") for adapter in range(40)]
    turns(engine, 15)  # by now the first tenant's own queue is closing every slot
    second = engine.submit([1], 40, 100, "second")
    turns(engine, 2 * A_FEW_STEPS)  # it waits for the fetch, the slot, the copy and a row
    assert second.tokens
    assert longest_pause(engine, second, 80) == TURN
    engine.run()
    for adapter, answer in enumerate([*first, second]):
        assert answer.tokens == solo_answer([1], adapter, 100)


def test_tenants_take_turns_at_the_only_slot():
    engine = SimulatedEngine([10] * 21, owners=["first"] * 20 + ["second"], max_slots=1, slot_drain=2.0)
    for adapter in range(20):
        engine.submit([1], adapter, 1000, "first")
    turns(engine, 5)
    second = engine.submit([1], 20, tenant="second")
    turns(engine, 80)
    assert second.started.queue_seconds <= 1.0 + 2 * 2.0 + A_FEW_STEPS * TURN


def test_tenants_with_equal_shares_preempt_nobody():
    engine = SimulatedEngine([], max_batch=4)
    for tenant in ["one", "two"] * 10:
        engine.submit([1], None, 20, tenant)
    engine.run()
    assert engine.engine.counters.preemptions == 0


def prompt_tokens_done(answers):
    return sum(len(answer.prompt) for answer in answers if answer.reason)


@pytest.mark.parametrize("meanwhile", ["absent", "trickling"])
def test_tenants_get_equal_tokens_and_a_quiet_one_has_saved_up_nothing(meanwhile):
    engine = SimulatedEngine([], prefix_cache=False)
    if meanwhile == "trickling":
        engine.submit([1], None, 500, "quiet")
    busy = [engine.submit([1] * 200, None, 1, "busy") for _ in range(60)]
    turns(engine, 100)
    head_start = prompt_tokens_done(busy)
    quiet = [engine.submit([1] * 20, None, 1, "quiet") for _ in range(400)]
    turns(engine, 60)
    assert prompt_tokens_done(busy) - head_start == pytest.approx(prompt_tokens_done(quiet), abs=200 + 2 * 64)


def test_tenants_that_send_one_request_at_a_time_get_no_more_than_one_with_a_queue():
    engine = SimulatedEngine([], prefix_cache=False)
    queued = [engine.submit([1] * 20, None, 1, "queued") for _ in range(400)]
    single = {tenant: [] for tenant in "abc"}
    for _ in range(120):
        for tenant, answers in single.items():
            if not answers or answers[-1].reason:
                answers.append(engine.submit([1] * 64, None, 1, tenant))
        engine.turn()
    for answers in single.values():
        assert prompt_tokens_done(answers) <= prompt_tokens_done(queued) + 2 * 64


def turns_to_first_token(engine, answer, limit):
    for count in range(limit):
        if answer.tokens:
            return count
        engine.turn()
    return limit


def test_a_short_prompt_passes_one_that_waits_for_pages_and_short_prompts_cannot_starve_it():
    engine = SimulatedEngine([], kv_pages=40, step_tokens=512, max_batch=16)
    engine.submit([1] * 200, max_tokens=60, tenant="a")
    turns(engine, 3)
    large = engine.submit([2] * 560, max_tokens=2, tenant="b")
    turns(engine, 3)
    assert turns_to_first_token(engine, engine.submit([3], tenant="c"), 50) <= A_FEW_STEPS
    assert not large.started

    for number in range(400):  # always enough of them to keep the large prompt out
        engine.submit([number], max_tokens=20, tenant="c")
    assert turns_to_first_token(engine, large, 200) < 200


def test_pages_count_for_their_tenant_after_the_request_that_first_held_them_has_ended():
    engine = SimulatedEngine([], kv_pages=60, step_tokens=1024, max_batch=16)
    for number in range(4):
        engine.submit([number] * 200, max_tokens=3, tenant="a")
        turns(engine, 2)
        engine.submit([number] * 200, max_tokens=40, tenant="a")
        turns(engine, 3)
    assert len(engine.engine.scheduler.running) == 4
    assert turns_to_first_token(engine, engine.submit([9] * 160, tenant="b"), 50) <= A_FEW_STEPS
