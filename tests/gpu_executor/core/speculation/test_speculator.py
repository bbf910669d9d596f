"""Who gets drafts, from whose answers, and how many at what cost. The device is simulated, and so is its time."""

import pytest

from gpu_executor.protocol import Cancel, Drop
from tests.support.simulated import BASE, HABITUAL, SimulatedEngine, solo_answer


def start(weights=0.01, per_token=0.0, **options):
    """A step takes `weights` seconds, and `per_token` more for each token."""
    front = SimulatedEngine([100, 100], spare_samples=64, **{"max_batch": 32, "step_tokens": 512} | options)
    collected = {"seconds": 0.0}
    collect = front.engine.scheduler.collect

    def timed_collect(scheduled, result):
        collected["seconds"] += weights + per_token * scheduled.num_tokens
        collect(scheduled, result)

    front.engine.scheduler.collect = timed_collect
    front.engine._clock = lambda: collected["seconds"]
    return front


def ask(front, number, adapter=0, **options):
    """An answer of 12 tokens that mostly count on, which only earlier answers can have shown."""
    return front.submit([number % 50, number // 50], adapter, 12, seed=HABITUAL, **options)


def teach(front, **options):
    for number in range(60):
        ask(front, number, **options)
    front.run()


def accepted(front, **options):
    answer = ask(front, 777, **options)
    front.run()
    return answer.accepted


def test_an_adapter_earns_drafts_by_its_earlier_answers():
    front = start()
    assert accepted(start()) <= 1
    teach(front)
    assert accepted(front) >= 5


@pytest.mark.parametrize("other", [{"adapter": 1}, {"adapter": None}, {"tenant": "other"}, {"cache_salt": "x"}])
def test_answers_teach_nothing_to_another_tenant_version_or_salt(other):
    front = start()
    teach(front)
    assert accepted(front, **other) == accepted(start(), **other)


def test_habits_go_with_their_version_even_if_its_requests_end_later():
    front = start()
    teach(front)
    for number in range(60):
        ask(front, number)
    front.inbox.append(Drop(*front.keys(0)))
    front.run()
    assert front.engine.scheduler.speculator.habits.size == 0


@pytest.mark.parametrize(("answer_length", "learnt"), [(0, 0), (3, 3)])
def test_a_cancelled_answer_is_learnt_only_as_far_as_the_front_has_taken_it(answer_length, learnt):
    front = start()
    answer = front.submit([1], 0, 100)
    while len(answer.tokens) < 6:
        front.turn()
    front.inbox.append(Cancel(answer.id, answer_length))
    front.run()
    front.generate([1], 1)
    (habits,) = [
        one for owner, one in front.engine.scheduler.speculator.habits._habits.items() if owner.adapter[1] == "0"
    ]
    assert [token for token, _, _ in habits._contexts.values()] == [*map(chr, answer.tokens[:learnt])]


def seconds_for(front, requests, seed):
    front.generate([49, 49], None, 600, seed=seed)  # an earlier answer
    began = front.engine._clock()
    answers = [front.submit([n], None, 600, seed=seed) for n in range(requests)]
    front.run()
    assert answers[0].tokens == solo_answer([0], BASE, 600, seed=seed)
    return front.engine._clock() - began


@pytest.mark.parametrize(
    ("weights", "per_token", "requests", "seed", "least_gain"),
    [
        (0.01, 0.0001, 1, HABITUAL, 2),
        (0.01, 0.0001, 8, HABITUAL, 1.5),
        (0.0001, 0.001, 8, HABITUAL, 0.97),  # bound by arithmetic, so that no draft pays
        (0.005, 0.001, 1, 0, 0.97),  # no habits
        (0.005, 0.001, 20, 0, 0.97),
    ],
)
def test_the_length_follows_acceptance_and_cost_down_to_none(weights, per_token, requests, seed, least_gain):
    drafting, plain = start(weights, per_token, kv_pages=900), start(weights, per_token, kv_pages=900)
    plain.engine.scheduler.speculator = None
    assert seconds_for(plain, requests, seed) / seconds_for(drafting, requests, seed) >= least_gain


def test_steps_overlap_while_drafts_do_not_pay():
    front = start()
    answers = [front.submit([n], None, 200) for n in range(20)]
    turns = 0
    while not answers[0].reason:
        front.turn()
        turns += 1
    assert turns < 1.2 * front.engine.counters.steps
