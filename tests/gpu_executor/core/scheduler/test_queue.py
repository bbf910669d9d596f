"""What the queue keeps, and what a round has to look at."""

import sys

import pytest

from gpu_executor.core.scheduler.queue import MAX_DEBTORS, Queue
from gpu_executor.protocol import Sampling, Submit
from tests.support.simulated import SimulatedEngine


def test_tenants_that_have_left_are_remembered_only_up_to_a_limit():
    queue = Queue()
    waiting = queue.open(Submit(0, "stays", None, [1], Sampling(1)), 0.0)
    for n in range(MAX_DEBTORS + 50):
        request = queue.open(Submit(1 + n, str(n), None, [1], Sampling(1)), 0.0)
        request.tenant.num_served_tokens += 100
        queue.remove(request)
        queue.close(request)
    assert list(queue.tenants) == ["stays"]
    assert len(queue._debtors) == MAX_DEBTORS
    queue.remove(waiting)
    queue.close(waiting)
    assert queue.contenders(prefilling=()) == []
    assert not queue.tenants and not queue._debtors


def lines_run_in_a_turn(engine):
    lines = []

    def count(frame, event, arg):
        if frame.f_globals.get("__name__", "").startswith("gpu_executor"):  # not a garbage collector's callback
            lines.append(event)
        return count

    before = sys.gettrace()
    sys.settrace(count)
    try:
        engine.turn()
    finally:
        sys.settrace(before)
    return len(lines)


@pytest.mark.parametrize("waiting_for", ["rows", "slots", "one slot"])
def test_a_step_does_no_more_work_with_ten_times_the_queue(waiting_for):
    def work(waiting):
        owners = [f"tenant {n % 4}" for n in range(4 + waiting)]
        max_batch = 4 if waiting_for == "rows" else 8
        engine = SimulatedEngine([10] * len(owners), owners=owners, max_slots=4, max_batch=max_batch)
        for n in range(len(owners)):
            adapter = {"rows": n % 4, "slots": n, "one slot": min(n, 4)}[waiting_for]
            engine.submit([1], adapter, 1000, owners[adapter])
        for _ in range(25):
            engine.turn()
        assert len(engine.engine.scheduler.running) == 4
        return lines_run_in_a_turn(engine)

    assert work(1000) == work(100) > 0


def test_quick_steps_skip_rounds_that_would_repeat_and_delay_nobody():
    engine = SimulatedEngine([10] * 3, max_slots=2, slot_wait=0.2, slot_drain=0.1, turn_seconds=0.01)
    for adapter in (0, 1):
        engine.submit([1], adapter, 200)
    for _ in range(5):
        engine.turn()
    waiting = engine.submit([1], 2, 200)
    for _ in range(5):
        engine.turn()
    lines = sorted(lines_run_in_a_turn(engine) for _ in range(4))
    assert lines[2] < 0.75 * lines[3]

    newcomer = engine.submit([1], 0, 1)
    engine.turn()
    assert newcomer.started
    for _ in range(30):  # with the ten before, the wait and the drain and a few steps
        engine.turn()
    assert waiting.started


def test_priority_orders_a_tenants_own_requests_and_takes_nothing_from_another_tenant():
    engine = SimulatedEngine([], max_batch=1)
    priorities = [2, 0, -5, 0]
    answers = {n: engine.submit([1, 2], None, 2, "keen", priority=p) for n, p in enumerate(priorities)}
    answers["other"] = engine.submit([1, 2], None, 2, "other", priority=1000)
    engine.run()
    assert sorted(answers, key=lambda name: answers[name].started.queue_seconds) == [2, "other", 1, 3, 0]


def test_when_pages_run_out_the_least_urgent_request_makes_room():
    engine = SimulatedEngine([], kv_pages=5)
    patient = engine.submit([1] * 10, None, 50, priority=1)
    engine.turn()
    urgent = engine.submit([2] * 10, None, 50)
    while urgent.reason is None:
        engine.turn()
    assert engine.engine.counters.preemptions == 1 and patient.reason is None


def test_only_requests_with_one_salt_share_a_cached_prefix():
    engine = SimulatedEngine([])
    cached = [engine.generate(range(40), cache_salt=salt).started.cached_tokens for salt in ("a", "b", "", "a", "")]
    assert cached == [0, 0, 0, 32, 32]
