"""With --kernels auto, a kernel with a planted fault is replaced, costs only its own feature, and is never called."""

import itertools
from array import array
from dataclasses import asdict, replace
from functools import partial

import pytest
import torch

from gpu_executor.core.runner import startup
from gpu_executor.core.runner.faults import KernelFailure, KernelFault
from gpu_executor.core.runner.graphs import Graphs
from gpu_executor.core.runner.hardware import Hardware, find_hardware
from gpu_executor.core.runner.kernels import Kernels
from gpu_executor.core.runner.runtime import Runtime
from gpu_executor.core.runner.step import Chunk, Step
from gpu_executor.core.self_check.report import Mismatch
from gpu_executor.protocol import Sampling
from loradock.settings import MIB
from loradock_kernels import names, table, tuning
from loradock_kernels.backends import TorchOps, TritonOps
from loradock_kernels.code_tables import NF4
from loradock_kernels.four_bit import FourBitMatrices
from testkit.engine import LocalEngine
from testkit.models import make_adapter
from tests.support.ranks import ThreadTeam

PROMPT = range(40, 60)
H100 = replace(Hardware.card(torch.device("meta"), "H100", (9, 0)).chip, libraries=frozenset(names.STAND_INS))


class Planted:
    """Wraps the operations of the engines that start after it, and counts the calls that met a fault."""

    def __init__(self, monkeypatch, device):
        self.calls = 0
        # On a CPU the fallbacks stand in for the kernels, which keeps shrink and expand apart as they are on a GPU.
        self.ops = TritonOps() if device == "cuda" else TorchOps()
        monkeypatch.setattr(startup, "choose_ops", lambda *args: self.ops)
        if device == "cpu":
            precision = startup._precision
            monkeypatch.setattr(startup, "_precision", lambda *args: replace(precision(*args), panels=False))
            monkeypatch.setattr(Runtime, "needs_preparing", True)
            monkeypatch.setattr("gpu_executor.core.runner.runtime.cuda_capture", lambda: lambda forward: forward)
            monkeypatch.setattr("gpu_executor.core.runner.graphs._DECODE_SIZES", (1, 4))
            monkeypatch.setattr("gpu_executor.core.runner.graphs._MIXED_SIZES", (32,))

    def plant(self, operation, fault, when=lambda *args: True):
        """`fault` gets the real operation, and then its arguments."""
        real = getattr(self.ops, operation)

        def faulty(*args):
            if not when(*args):
                return real(*args)
            self.calls += 1
            return fault(real, *args)

        setattr(self.ops, operation, faulty)


@pytest.fixture
def planted(monkeypatch, device):
    return Planted(monkeypatch, device)


@pytest.fixture
def start(start):
    return partial(start, kernels="auto", self_check=True, max_step_tokens=32)


def doubled(real, *args):
    return real(*args) * 2


def crash(real, *args):
    raise RuntimeError("ptxas failed\nwith error code 255")


def replaced(engine):
    return {one.kernel: one.by for one in engine.runtime.kernels.replacements}


def has_graph(engine, slots, extras=False):
    chunks = [Chunk(slot, row, 0, [1], array("i", [row]), Sampling(1)) for row, slot in enumerate(slots)]
    return engine.runner.sample(engine.runner.forward(Step(chunks, extras))).replayed


def assert_right_without_the_fault(engine, planted, check, adapter):
    planted.calls = 0
    engine.add("a", adapter)
    check(engine.generate(PROMPT, "a"), adapter)
    assert planted.calls == 0


def test_every_bad_kernel_is_replaced_in_one_run_and_the_answers_are_right(start, planted, check, tiny_adapters):
    planted.plant("expand", doubled)
    planted.plant("rope", doubled)
    planted.plant("activate", crash)
    engine = start()
    assert replaced(engine) == dict.fromkeys(["activate", "rope", "expand"], "torch")
    reasons = [one.reason for one in engine.runtime.kernels.replacements]
    assert reasons[0] == "activate fails with RuntimeError: ptxas failed with error code 255"
    assert reasons[1].startswith("rope is off by 1 where")
    assert_right_without_the_fault(engine, planted, check, tiny_adapters["a"])


@pytest.mark.parametrize(
    ("fault", "error", "message"),
    [(doubled, Mismatch, "The self-check failed: rope is off"), (crash, KernelFailure, "rope fails with Runtime")],
)
def test_with_triton_a_bad_kernel_stops_the_start(start, planted, fault, error, message):
    planted.plant("rope", fault)
    with pytest.raises(error, match=message):
        start(kernels="triton")


def test_torch_calls_none_of_our_kernels_and_has_no_graph(start, planted, check, tiny_adapters):
    planted.plant("rope", doubled)
    engine = start(kernels="torch")
    assert replaced(engine) == {"all kernels": "torch"} and not has_graph(engine, [-1])
    assert_right_without_the_fault(engine, planted, check, tiny_adapters["a"])


@pytest.mark.parametrize("kind", ["wrong", "crash"])
def test_bad_code_for_fp8_adapters_means_widening_and_keeps_the_graphs(kind, start, planted, device, tiny_adapters):
    if device == "cuda" and not find_hardware(device).fp8:
        pytest.skip("needs compute capability 8.9")
    sound = start(self_check=False)

    def wrong(real, sums, pool, widths, tiles):
        is_fp8 = pool.entries[tiles.slots, 0, table.IS_FP8]
        return real(sums * (1 + is_fp8[:, None, None, None]), pool, widths, tiles)

    sound.add("a", tiny_adapters["a"], fp8=True)
    expected = sound.generate(PROMPT, "a")
    planted.plant("expand", wrong if kind == "wrong" else crash, when=lambda sums, pool, *rest: pool.fp8 is not None)
    engine = start()
    assert replaced(engine) == {"expand": "its 16-bit code, with FP8 adapters widened"}
    planted.calls = 0
    engine.add("a", tiny_adapters["a"], fp8=True)
    answer = engine.generate(PROMPT, "a")
    assert answer.tokens == expected.tokens and answer.logprobs == pytest.approx(expected.logprobs, abs=1e-3)
    assert planted.calls == 0 and engine.engine.counters.graph_steps == engine.engine.counters.steps


def test_a_crash_that_widening_does_not_mend_leaves_fp8_adapters_in_fp8(start, planted):
    planted.plant("shrink", crash)
    engine = start()
    assert replaced(engine) == {"shrink": "torch"}
    assert engine.runtime.kernels.fp8_adapters == engine.runtime.hardware.fp8
    assert has_graph(engine, [-1]) and not has_graph(engine, [0])


def test_bad_vector_kernels_give_way_to_the_tile_kernels(start, planted):
    planted.plant("shrink", doubled, when=lambda x, pool, parts, tiles: tiles.table is None)
    engine = start(max_batch=17)
    assert replaced(engine) == {"shrink (vectors)": "the tile kernels"}
    planted.calls = 0
    assert has_graph(engine, range(17)) and planted.calls == 0


def test_bad_kernels_for_the_vocabulary_and_for_sampling_cost_no_other_step_its_graph(
    start, planted, check, tiny_llama, tmp_path
):
    planted.plant("embed", doubled, when=lambda ids, sampled, embedding, pool, slots: pool is not None)
    planted.plant("mask_scores", crash)
    engine = start()
    assert replaced(engine) == dict.fromkeys(["mask_scores", "embed (adapters)"], "torch")
    assert has_graph(engine, [-1, 0]) and not has_graph(engine, [0], extras=True)
    adapter = make_adapter(tmp_path, tiny_llama, trainable_token_indices=[41])
    assert_right_without_the_fault(engine, planted, check, adapter)


@pytest.mark.parametrize("kind", ["wrong", "crash", "crash at first use"])
def test_bad_graphs_give_way_to_single_launches(kind, start, planted, monkeypatch, check, tiny_adapters):
    def capture(forward):
        (layout,) = forward.args
        if kind == "crash" or (kind == "crash at first use" and layout.shape.tokens == 4 and layout.shape.variant.rare):
            raise RuntimeError("operation not permitted when stream is capturing")
        return (lambda: None) if kind == "wrong" else forward

    monkeypatch.setattr("gpu_executor.core.runner.runtime.cuda_capture", lambda: capture)
    engine = start()
    assert replaced(engine) == {"CUDA graphs": "single launches"}
    assert_right_without_the_fault(engine, planted, check, tiny_adapters["a"])


def test_a_last_bit_that_varies_from_run_to_run_is_caught(start, planted, check, tiny_adapters):
    turns = itertools.count()
    planted.plant("rope", lambda real, *args: real(*args) * (1 + next(turns) % 7 * 2**-22))
    engine = start(cuda_graphs=False)
    (replacement,) = engine.runtime.kernels.replacements
    assert replacement.kernel == "all kernels" and replacement.reason.startswith("a repeated step gives other bits")
    assert_right_without_the_fault(engine, planted, check, tiny_adapters["a"])


@pytest.mark.parametrize("device", ["cpu"])
def test_a_fault_that_torch_has_too_stops_the_start(start, planted, monkeypatch):
    rope = TorchOps.rope
    monkeypatch.setattr(TorchOps, "rope", staticmethod(partial(doubled, rope)))
    with pytest.raises(Mismatch, match="rope is off"):
        start()


@pytest.mark.parametrize("device", ["cpu"])
def test_a_rare_graph_is_captured_at_its_first_use_and_only_once(start, planted, monkeypatch):
    engine = start(self_check=False)
    captured = []
    real = Graphs.capture
    monkeypatch.setattr(Graphs, "capture", lambda *args: captured.append(args[1].shape) or real(*args))
    assert has_graph(engine, [0]) and not captured
    assert has_graph(engine, [0], extras=True) and has_graph(engine, [1], extras=True)
    assert [shape.variant.extras for shape in captured] == [True]


def test_a_cpu_kernel_that_fails_is_not_served_inside_another(tiny_llama, check, tiny_adapters, monkeypatch):
    from loradock_kernels.cpu import lora

    calls = []
    real = lora._shrink
    monkeypatch.setattr(lora, "_shrink", lambda tasks, x, *rest: calls.append(real(tasks, 2 * x, *rest)))
    engine = LocalEngine(tiny_llama, kernels="auto", self_check=True, max_batch=4, pool_size=16 * MIB)
    assert replaced(engine) == {"shrink": "torch"}
    calls.clear()
    engine.add("a", tiny_adapters["a"])
    check(engine.generate(PROMPT, "a"), tiny_adapters["a"])
    assert not calls


def test_all_ranks_replace_a_kernel_that_fails_on_one(tiny_llama, check, tiny_adapters):
    def plant(runtime):
        runtime.ops.rope = partial(crash, None)

    team = partial(ThreadTeam, prepare=plant)
    settings = {"kernels": "auto", "self_check": True, "max_batch": 4, "pool_size": 16 * MIB}
    engine = LocalEngine(tiny_llama, team=team, tensor_parallel=2, **settings)
    try:
        assert replaced(engine) == {"rope": "torch"}
        assert engine.team.runtimes[1].kernels.replacements == engine.runtime.kernels.replacements
        engine.add("a", tiny_adapters["a"])
        check(engine.generate(PROMPT, "a"), tiny_adapters["a"])
    finally:
        engine.close()


def test_a_library_and_our_kernel_stand_in_for_each_other():
    kernels = Kernels(TritonOps(), H100, torch.bfloat16)
    matrices = FourBitMatrices(torch.empty((1, 64, 32)), NF4, torch.empty(0), None, 64, ())

    def libraries(kernels):
        choices = kernels.choices
        four_bit = [choices.four_bit_matmul(matrices, rows).library for rows in (1, 1000)]
        return [choices.attention(False, 32, 8, 128, 0).library, *four_bit]

    assert libraries(kernels) == [True, False, True]
    without_libraries = kernels.after([KernelFault(names.CUDNN_ATTENTION, ""), KernelFault(names.WIDENED_FOUR_BIT, "")])
    assert libraries(without_libraries) == [False, False, False]
    assert libraries(kernels.after([KernelFault(names.FUSED_FOUR_BIT, "")])) == [True, True, True]
    without_both = without_libraries.after([KernelFault(names.FUSED_FOUR_BIT, "")])
    assert [one.by for one in without_both.replacements] == ["the Triton kernel", "torch", "torch"]


@pytest.mark.parametrize(("crashed", "by"), [(True, "its default settings"), (False, "torch")])
def test_tuned_settings_that_do_not_compile_give_way_to_the_defaults(crashed, by):
    wanted = replace(tuning.LORA_SMALL, block_n=128)
    kernels = Kernels(TritonOps(), H100, torch.bfloat16, tuned={"lora, up to 512 tokens": asdict(wanted)})
    assert kernels.choices.lora(1) == wanted
    mended = kernels.after([KernelFault("expand", "", crashed)])
    assert mended.choices.lora(1) == tuning.LORA_SMALL and mended.replacements[0].by == by


def test_without_a_c_compiler_it_runs_on_torch_and_says_why(tiny_llama):
    hardware = replace(find_hardware("cpu"), launcher_problem="Triton needs a C compiler")
    engine = LocalEngine(tiny_llama, hardware, kernels="auto")
    assert engine.runtime.kernels.replacements == (("all kernels", "torch", "Triton needs a C compiler"),)
    with pytest.raises(KernelFailure, match="needs a C compiler"):
        LocalEngine(tiny_llama, hardware, kernels="triton")
