"""A CPU replays its decode steps from recordings, which must give the bits of calls that Python makes."""

from functools import partial

import pytest
import torch

from loradock_kernels.cpu.calls import Kernel
from testkit.models import PROJECTIONS, make_adapter, make_model


@pytest.fixture
def device():
    return "cpu"


@pytest.mark.parametrize("model_type", ["granitemoe", "qwen3_5_moe_text", "gemma4_text", "gpt_oss"])
def test_recorded_steps_on_three_threads_equal_single_calls_as_requests_come_and_go(
    model_type, start, tmp_path, request
):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    model = make_model(tmp_path / model_type, model_type)
    adapters = {
        name: make_adapter(tmp_path / name, model, seed=n, target_modules=PROJECTIONS[:4])
        for n, name in enumerate("abc")
    }
    results = []
    for recorded in (True, False):
        engine = start(adapters, model, cuda_graphs=recorded, max_slots=2)
        torch.set_num_threads(3)
        names = ["a", None, "b", "c", "a", "b"]
        answers = [
            engine.submit([*range(5, 150 - 25 * n)], name, 3 + 2 * n, temperature=0.7, top_p=0.9, seed=n)
            for n, name in enumerate(names)
        ]
        engine.run()
        results.append([(answer.tokens, answer.logprobs) for answer in answers])
        assert engine.runner.has_graphs == recorded
    assert results[0] == results[1]


def test_a_decode_step_calls_only_its_sampler_from_python(start, tiny_adapters, monkeypatch):
    engine = start(tiny_adapters)
    engine.generate([1, 2], "a", 2)
    calls = []
    real = Kernel.__call__
    monkeypatch.setattr(Kernel, "__call__", lambda *args: calls.append(real(*args)))
    counts = []
    for tokens in (1, 11):
        calls.clear()
        engine.generate([3, 4], "b", tokens)
        counts.append(len(calls))
    assert counts[1] - counts[0] == 10
