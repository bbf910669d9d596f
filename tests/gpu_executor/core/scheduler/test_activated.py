"""Activated LoRAs share the base's pages up to their invocation, and nothing after it."""

import pytest

from tests.support.simulated import BASE, SimulatedEngine, solo_answer

TEXT = [n % 47 for n in range(200)]


@pytest.mark.parametrize("window", [(0, 0), (32, 100)])
@pytest.mark.parametrize("base_first", [True, False])
def test_five_of_them_compute_one_text_once_and_start_within_one_step(base_first, window):
    front = SimulatedEngine([10] * 5, max_slots=5, max_batch=10, step_tokens=512, window=window)
    for adapter in range(5):
        front.generate([1], adapter)
    if base_first:
        front.generate(TEXT)
    tokens, steps = front.device.tokens_run, front.engine.counters.steps
    answers = [front.submit([*TEXT, n, n], n, 1, adapter_from=200) for n in range(5)]
    front.run()
    assert front.device.tokens_run - tokens == 5 * (8 + 2) + (0 if base_first else 192)
    assert front.engine.counters.steps - steps == 1
    assert [answer.tokens for answer in answers] == [
        solo_answer([*TEXT, n, n], n, 1, adapter_from=200) for n in range(5)
    ]


def test_the_base_reuses_what_one_computed_before_its_invocation_and_no_other_tenant_does():
    front = SimulatedEngine([10])
    front.generate(TEXT, 0, adapter_from=100)
    answers = [front.generate(TEXT), front.generate(TEXT, tenant="other"), front.generate(TEXT, 0, adapter_from=105)]
    assert [answer.started.cached_tokens for answer in answers] == [96, 0, 96]
    assert answers[0].tokens == solo_answer(TEXT, BASE, 8)
    assert answers[2].tokens == solo_answer(TEXT, 0, 8, adapter_from=105)
