"""A graph is captured once, on a step of pure padding, and must then be right for every step of its size."""

import pytest
import torch

from gpu_executor.runtime.hardware import Hardware
from tests.support.engine import LocalEngine
from tests.support.models import PROJECTIONS, make_adapter, make_model
from tests.support.recording import Streams, kernels_replaced_by

INTERPRETED = Hardware(torch.device("cpu"), "interpreter", triton=True, fp8=True)
PROMPT = list(range(40, 60))


def make_mix(folder, model):
    """Adapters of three ranks and two types, and one that needs the graphs with extras: name to folder and FP8."""
    moe = "moe" in model.name
    targets = PROJECTIONS[:4] if moe else PROJECTIONS
    extras = {"target_modules": ["v_proj", "lm_head"], "trainable_token_indices": [41], "modules_to_save": ["norm"]}
    if moe:
        extras["target_parameters"] = ["experts.gate_up_proj", "experts.down_proj", "gate.weight"]
    return {
        "wide": (make_adapter(folder / "wide", model, seed=1, r=32, target_modules=targets), False),
        "fp8": (make_adapter(folder / "fp8", model, seed=2, target_modules=targets), True),
        "narrow": (make_adapter(folder / "narrow", model, seed=3, r=4, target_modules=["k_proj"]), False),
        "extras": (make_adapter(folder / "extras", model, seed=4, r=4, **extras), False),
    }


def run_traffic(engine, mix):
    """With two slots, so that each changes its adapter, rank and type between replays of one graph."""
    answers = []
    for name, (folder, fp8) in mix.items():
        engine.add(name, folder, fp8=fp8)
    for batch in ([("wide", 3), ("fp8", 1), (None, 2)], [("narrow", 18), ("wide", 1)], [("extras", 2), ("fp8", 4)]):
        answers += [(name, engine.submit(PROMPT[:length], name, max_tokens=2)) for name, length in batch]
        engine.run()
    return [*answers, (None, engine.generate(PROMPT[:2], max_tokens=2))]


def assert_same(answers, others, tolerance=1e-3):
    for (_, answer), (_, other) in zip(answers, others, strict=True):
        assert (answer.reason, answer.tokens) == ("length", other.tokens)
        assert answer.logprobs == pytest.approx(other.logprobs, abs=tolerance)


@pytest.mark.interpreter
@pytest.mark.parametrize("model_type", ["qwen3", "qwen3_moe"])
def test_kernels_replayed_from_graphs_launch_alike_and_equal_twins_and_peft(
    model_type, tmp_path, monkeypatch, check, poisoned_memory
):
    model = make_model(tmp_path / model_type, model_type, num_hidden_layers=1)
    mix, settings = make_mix(tmp_path, model), {"max_batch": 3, "max_slots": 2, "max_step_tokens": 20, "max_rank": 32}
    eager = run_traffic(LocalEngine(model, **settings), mix)

    streams, captured, replays = Streams(), [], []
    monkeypatch.setattr(torch, "get_device_module", lambda device: streams)

    def capture(forward):
        graph = streams.record(forward)
        captured.append(graph)

        def replay():
            assert streams.record(forward).launches == graph.launches  # as they would be for the step now in place
            replays.append(graph)
            graph.replay(side_streams_first=len(replays) % 2)

        return replay

    engine = LocalEngine(model, INTERPRETED, **settings)
    with kernels_replaced_by(lambda *args, **kwargs: None):  # warming up only compiles
        engine.runner.prepare(capture)
    graphs = len(captured)
    answers = run_traffic(engine, mix)

    assert_same(answers, eager)
    for name, answer in answers:
        if name != "fp8":
            check(answer, name and mix[name][0], model)
    counters = engine.engine.counters
    assert counters.graph_steps == counters.steps == len(replays) > len(set(replays))
    assert counters.evictions >= 3 and len(captured) == graphs
    # Each delta is made beside its base product, on the other stream.
    kernels = [name for graph in replays for name, _ in graph.launches if isinstance(name, tuple)]
    assert {stream for name, stream, _ in kernels if name == "_expand"} > {0}


@pytest.mark.gpu
@pytest.mark.parametrize("model_type", ["llama", "qwen3", "qwen3_moe"])
@pytest.mark.parametrize("device", ["cuda"])
def test_cuda_graphs_equal_eager_launches_and_peft(model_type, start, check, tmp_path):
    model = make_model(tmp_path / model_type, model_type)
    mix = make_mix(tmp_path, model)
    replaying, eager = (start(model=model, max_slots=2, cuda_graphs=graphs) for graphs in (True, False))
    answers = run_traffic(replaying, mix)
    assert_same(answers, run_traffic(eager, mix))
    for name, answer in answers:
        if name != "fp8":
            check(answer, name and mix[name][0], model)
    assert replaying.engine.counters.graph_steps == replaying.engine.counters.steps
    assert eager.engine.counters.graph_steps == 0


def test_batch_limit_between_two_graph_sizes_runs_full_and_padding_changes_nothing(start, device, check, tiny_adapters):
    engine = start(tiny_adapters, max_batch=50, max_step_tokens=200)
    if device == "cpu":
        engine.runner.prepare(lambda forward: forward)  # pads every step as a graph would
    names = [[None, "a", "b", "c"][n % 4] for n in range(50)]
    answers = [engine.submit(range(n, n + 1 + n % 3), name, max_tokens=6 + n % 9) for n, name in enumerate(names)]
    fullest = 0
    while engine.open:
        engine.turn()
        fullest = max(fullest, len(engine.engine.scheduler.running))
    counters = engine.engine.counters
    assert fullest == 50 and counters.graph_steps == counters.steps
    for name, answer in zip(names, answers, strict=True):
        check(answer, tiny_adapters.get(name))
