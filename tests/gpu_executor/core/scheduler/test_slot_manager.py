"""Who gets a slot, and how long that can take."""

import pytest

from gpu_executor.protocol import Drop, Fetch, Preload, SetPins
from tests.support.simulated import SimulatedEngine, solo_answer

TURN = 0.1


@pytest.mark.parametrize(("eviction", "left"), [("lru", [0, 2]), ("fifo", [1, 2])])
def test_eviction_order(eviction, left):
    engine = SimulatedEngine([10] * 3, eviction=eviction)
    for adapter in (0, 1, 0, 2):
        engine.generate([1], adapter)
    assert engine.resident == left


@pytest.mark.parametrize(("max_tokens", "bound"), [(3, 1.0), (1000, 1.0 + 2.0)])
@pytest.mark.parametrize(("sizes", "slots"), [([10, 10], 1), ([10, 10, 10, 10], 3), ([300, 300, 300, 900], 8)])
def test_waiting_request_starts_within_the_bound_under_endless_traffic(sizes, slots, max_tokens, bound):
    engine = SimulatedEngine(sizes, max_slots=slots, max_batch=256, step_tokens=999, slot_wait=1.0, slot_drain=2.0)
    *busy, late = range(len(sizes))
    waiting = None
    for turn in range(60):
        for adapter in busy:
            engine.submit([1], adapter, max_tokens)
        if turn == 10:
            waiting = engine.submit([1], late)
        engine.turn()
    # Beyond the bound come the steps in flight, the short requests' last tokens, and the copy.
    assert waiting.started.queue_seconds <= bound + 8 * TURN
    assert waiting.tokens == solo_answer([1], late, 8)


def test_request_that_lacks_a_slot_holds_up_none_that_could_run():
    engine = SimulatedEngine([10, 10], max_slots=1, slot_wait=1e9)
    engine.submit([1], 0, max_tokens=50)
    waiting = engine.submit([1], 1)
    behind = [engine.submit([1], adapter) for adapter in (0, None)]
    for _ in range(20):
        engine.turn()
    assert [answer.reason for answer in behind] == ["length", "length"] and waiting.started is None


def test_queued_requests_load_their_adapters_before_a_row_is_free():
    engine = SimulatedEngine([10] * 3, max_batch=1, max_slots=3)
    first = engine.submit([1], 0, max_tokens=50)
    queued = [engine.submit([1], adapter) for adapter in (1, 2)]
    while len(first.tokens) < 5:
        engine.turn()
    assert sorted(engine.resident) == [0, 1, 2] and not any(answer.started for answer in queued)


def test_steps_go_on_while_a_fetch_and_a_copy_hang():
    engine = SimulatedEngine([10] * 3, max_slots=3)
    engine.generate([1], 0)
    engine.device.pool.instant_copies = False
    receive = engine.receive
    engine.receive = lambda event: None if event == Fetch(*engine.keys(1)) else receive(event)
    stuck, running = [engine.submit([1], adapter) for adapter in (1, 2)], engine.submit([1], 0)
    for _ in range(20):
        engine.turn()
    assert running.reason == "length" and not any(answer.started for answer in stuck)


def test_pins_stay_resident_and_never_take_the_last_slot():
    engine = SimulatedEngine([10] * 5, max_slots=3)
    engine.inbox.append(SetPins(engine.keys(0, 1, 2)))
    for adapter in (3, 2, 4):
        assert engine.generate([1], adapter).reason == "length"
    assert sorted(engine.resident) == [0, 1, 4]
    engine.inbox.append(SetPins(()))
    engine.generate([1], 3)
    assert engine.resident == [1, 4, 3]


def test_adapter_that_can_never_fit_is_refused_and_evicts_nothing():
    engine = SimulatedEngine([600, 100, 500], max_slots=4)
    engine.inbox.append(SetPins(engine.keys(0)))
    engine.generate([1], 1)
    refused = engine.generate([1], 2)
    assert refused.error.reason == "POOL_TOO_SMALL" and "--pool-size" in str(refused.error)
    assert engine.resident == [0, 1]


def test_preload_fills_free_slots_and_keeps_the_order():
    engine = SimulatedEngine([10] * 5, max_slots=3)
    engine.generate([1], 4)
    engine.inbox.append(Preload(engine.keys(0, 1, 2, 3)))
    engine.run()
    assert engine.resident == [1, 0, 4]


def test_dropped_adapter_goes_when_its_last_request_ends():
    engine = SimulatedEngine([10])
    answer = engine.submit([1], 0, max_tokens=20)
    while not answer.tokens:
        engine.turn()
    engine.inbox.append(Drop(*engine.keys(0)))
    engine.run()
    assert answer.tokens == solo_answer([1], 0, 20) and engine.resident == []
