"""The self-check passes where all is well, changes nothing, and names each fault that is planted for it."""

from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from gpu_executor.core.model.linear import Linear
from gpu_executor.core.runner.hardware import Hardware
from gpu_executor.core.scheduler.loop import Engine
from gpu_executor.core.self_check.environment import describe_environment
from gpu_executor.core.self_check.report import Mismatch, Report
from gpu_executor.core.self_check.run import self_check
from loradock.formats.device_adapter import DeviceAdapter
from loradock_kernels import reference, table
from loradock_kernels.cpu.ops import CpuOps
from loradock_kernels.fp8 import Activations, Quantized
from loradock_kernels.ops import OPERATIONS as ALL_OPERATIONS
from loradock_kernels.routing import Groups, Routes
from testkit.engine import LocalEngine
from testkit.models import make_adapter, make_model
from testkit.odd_adapters import Case

INTERPRETED = Hardware(torch.device("cpu"), "interpreter", triton=True, fp8=True)
# These take other forms of weights. model/test_four_bit.py checks the first, and a test below the others.
OTHER_MATMULS = ("four_bit_matmul", "panel_matmul", "adapted_matmul")
OPERATIONS = [name for name in ALL_OPERATIONS if name not in OTHER_MATMULS]
ONLY_FOR_GPUS = {"quantize", "fp8_matmul", "grouped_matmul", "four_bit_matmul"}
HYBRID_OPERATIONS = {"convolve", "delta_rule", "gated_norm", "gate_attention", "add_gated"}
GEMMA_OPERATIONS = {"cap_logits"}
FP8 = {"quantization": "fp8", "kv_cache_dtype": "fp8"}


@pytest.fixture(scope="module")
def tiny_moe(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("moe"), "qwen3_moe")


@pytest.fixture(scope="module")
def tiny_hybrid(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("hybrid"), "qwen3_5_moe_text")


@pytest.fixture(scope="module")
def tiny_gemma(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("gemma"), "gemma4")


@pytest.fixture
def start(start, device):
    def start_if_possible(*args, **settings):
        if device == "cuda" and "fp8" in settings.values() and torch.cuda.get_device_capability() < (8, 9):
            pytest.skip("needs compute capability 8.9")
        return start(*args, speculation=True, **settings)

    return start_if_possible


def run_check(engine):
    report = Report(describe_environment(engine.runtime.hardware))
    self_check(engine.runtime, engine.host_cache, report)
    return report


def checked_operations(report):
    return {name.partition(",")[0] for name in report.comparisons}


def state_of(runner):
    caches = [tensor for cache in runner.caches for tensor in cache if tensor is not None]
    return [tensor.view(torch.uint8).clone() for tensor in (runner.pool.memory, runner.pool.table, *caches)]


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("fp8", [{}, FP8], ids=["wide", "fp8"])
def test_it_passes_and_leaves_every_slot_and_page_as_it_was(dtype, fp8, start, tiny_moe):
    engine = start(model=tiny_moe, dtype=dtype, max_batch=17, **fp8)
    engine.generate(range(40, 60))
    before = state_of(engine.runner)
    report = run_check(engine)
    assert all(map(torch.equal, state_of(engine.runner), before))
    assert report.left_out == []
    assert {"shrink, vectors", "expand, vectors, for experts", "expand, tiles of 16"} <= report.comparisons.keys()
    if fp8:
        assert checked_operations(report) >= set(OPERATIONS) - HYBRID_OPERATIONS - GEMMA_OPERATIONS


@pytest.mark.parametrize(("dtype", "fp8"), [("float32", {}), ("bfloat16", FP8)], ids=["wide", "fp8"])
def test_it_passes_with_delta_nets_and_leaves_every_state_zero(dtype, fp8, start, tiny_hybrid):
    engine = start(model=tiny_hybrid, dtype=dtype, **fp8)
    engine.generate(range(40, 60))
    before = state_of(engine.runner)
    assert checked_operations(run_check(engine)) >= HYBRID_OPERATIONS
    assert all(map(torch.equal, state_of(engine.runner), before))


@pytest.mark.parametrize(("dtype", "fp8"), [("float32", {}), ("bfloat16", FP8)], ids=["wide", "fp8"])
@pytest.mark.parametrize("base", ["gemma4", "gemma4_text", "gpt_oss", "ministral3", "phi4_mini"])
def test_it_passes_with_windows_and_leaves_both_kinds_of_page_as_they_were(base, dtype, fp8, start, tmp_path):
    engine = start(model=Case(base, None).make_base(tmp_path), dtype=dtype, **fp8)
    engine.generate(range(40, 60))
    before = state_of(engine.runner)
    assert run_check(engine).left_out == []
    assert all(map(torch.equal, state_of(engine.runner), before))


def test_answers_after_it_are_right(start, check, tiny_adapters):
    engine = start()
    run_check(engine)
    engine.add("b", tiny_adapters["b"])
    check(engine.generate(range(40, 60), "b"), tiny_adapters["b"])


@pytest.mark.slow
@pytest.mark.interpreter
@pytest.mark.timeout(900)
def test_the_triton_kernels_pass_in_bfloat16_and_fp8(tiny_hybrid, poisoned_memory):
    limits = {"max_batch": 2, "max_step_tokens": 5, "max_rank": 32}
    engine = LocalEngine(tiny_hybrid, INTERPRETED, dtype="bfloat16", self_check=True, **limits, **FP8)
    assert checked_operations(engine.report) >= set(OPERATIONS) - GEMMA_OPERATIONS


@pytest.mark.slow
@pytest.mark.interpreter
@pytest.mark.timeout(900)
@pytest.mark.parametrize("model_type", ["gemma4", "gemma4_text", "gpt_oss"])
def test_the_triton_kernels_of_the_windowed_families_pass(model_type, tmp_path, poisoned_memory):
    limits = {"max_batch": 2, "max_step_tokens": 12, "max_rank": 32}
    engine = LocalEngine(make_model(tmp_path, model_type), INTERPRETED, dtype="bfloat16", self_check=True, **limits)
    assert engine.report.left_out == []


@pytest.mark.parametrize(
    "limit",
    [
        {"max_batch": 1},
        {"max_slots": 1},
        {"max_step_tokens": 1},
        {"max_model_len": 2},
        {"max_rank": 1},
        {"kv_cache_size": 16 * 512},
        {"pool_size": 500_000},
    ],
    ids=str,
)
def test_no_limit_is_too_tight_for_it(limit, start):
    report = run_check(start(**limit))
    assert {"shrink", "expand", "replace_logits", "attention"} <= checked_operations(report)
    assert report.left_out == []


def test_adapters_that_do_not_fit_are_named_and_the_rest_is_checked(start):
    report = run_check(start(host_cache_size=100_000))
    assert any("wide adapter" in part and "--host-cache-size" in part for part in report.left_out)
    assert "expand" in checked_operations(report)


def test_huge_attention_scores_are_no_fault(start, tmp_path):
    """As in Qwen2.5's first layer, whose biases make scores of tens of thousands."""
    model = make_model(tmp_path, "qwen2", rope_parameters={"rope_type": "default", "rope_theta": 1e30})
    weights = load_file(model / "model.safetensors")
    for name, tensor in weights.items():
        if name.endswith(("q_proj.bias", "k_proj.bias")):
            tensor[-4:] = 150
    save_file(weights, model / "model.safetensors", {"format": "pt"})
    assert run_check(start(model=model)).comparisons["attention"].limit > 1e-3


def assert_caught(engine, finding):
    with pytest.raises(Mismatch, match=f"The self-check failed: {finding}") as caught:
        run_check(engine)
    return str(caught.value)


@pytest.mark.parametrize("skipped", ["memory", "table"])
def test_skipped_zeroing_is_caught(skipped, start):
    engine = start()
    pool = engine.runner.pool

    def clear(slot, offset, size):
        (pool.table[slot] if skipped == "memory" else pool.memory[offset : offset + size]).zero_()

    pool.clear = clear
    assert_caught(engine, "zeroing a slot leaves bytes behind")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_scale_that_is_a_twentieth_off_is_caught_and_named_with_shapes_and_versions(dtype, start):
    engine = start(dtype=dtype)
    expand = engine.runtime.ops.expand
    engine.runtime.ops.expand = lambda sums, *rest: expand(sums * 1.05, *rest)
    message = assert_caught(engine, rf"expand, tiles of 16 is off by 0\.0[45].*, for float32\[.*\], {dtype}\[")
    assert f"device {engine.runtime.hardware.name}" in message
    assert f"torch {torch.__version__}; Triton 3." in message


def test_a_scale_that_is_wrong_in_the_pool_is_caught(start, monkeypatch):
    write = DeviceAdapter.write

    def write_wrongly(image, out):
        write(image, out)
        offsets = torch.frombuffer(out, dtype=torch.int32, count=3 * table.FIELDS).view(3, table.FIELDS)
        torch.frombuffer(out, dtype=torch.float32, count=1, offset=int(offsets[2, table.SCALE]) * table.UNIT).mul_(2)

    monkeypatch.setattr(DeviceAdapter, "write", write_wrongly)
    assert_caught(start(), r"loading a slot is off .* layers\.0\.q_proj\.scale of the wide adapter")


@pytest.mark.parametrize("operation", ["shrink", "expand"])
def test_a_dropped_rank_block_is_caught(operation, start):
    engine = start(dtype="bfloat16")
    ops = engine.runtime.ops
    real = getattr(ops, operation)

    def without_third_block(sums):
        return sums.index_fill(3, torch.arange(32, 48, device=sums.device), 0)

    if operation == "shrink":
        ops.shrink = lambda *args: without_third_block(real(*args))
    else:
        ops.expand = lambda sums, *rest: real(without_third_block(sums), *rest)
    assert_caught(engine, f"{operation}, tiles of 16 is off")


def test_positions_that_go_wrong_only_at_the_end_of_the_context_are_caught(start, tmp_path):
    engine = start(model=make_model(tmp_path, max_position_embeddings=2049), cuda_graphs=False)
    rope = engine.runtime.ops.rope
    engine.runtime.ops.rope = lambda qkv, positions, *rest: rope(qkv, positions % 2048, *rest)
    assert_caught(engine, "rope.* is off")


def test_attention_that_misses_keys_of_a_long_context_is_caught(start, tmp_path):
    engine = start(model=make_model(tmp_path, max_position_embeddings=8192), cuda_graphs=False, max_batch=1)
    attention = engine.runtime.ops.attention

    def with_too_narrow_an_index(q, cache, contexts, *rest):
        pages = contexts.pages.clone()
        pages[256:300] = contexts.pages[:44]
        return attention(q, cache, replace(contexts, pages=pages), *rest)

    engine.runtime.ops.attention = with_too_narrow_an_index
    assert_caught(engine, "attention is off")


@pytest.mark.parametrize("operation", ["rope", "activate"])
def test_a_stale_delta_row_is_caught(operation, start):
    engine = start(dtype="bfloat16")
    real = getattr(engine.runtime.ops, operation)

    def adding_every_rows_delta(y, *rest):
        if y.slots is not None:
            y = y._replace(slots=torch.where(y.slots < 0, y.slots.max(), y.slots))
        return real(y, *rest)

    setattr(engine.runtime.ops, operation, adding_every_rows_delta)
    assert_caught(engine, f"{operation}.* is off by inf")


def test_a_stale_delta_row_that_the_reference_reads_too_is_caught(start, monkeypatch):
    project = Linear.forward

    def with_every_row_adapted(*args):
        y = project(*args)
        return y if y.slots is None else y._replace(slots=torch.where(y.slots < 0, y.slots.max(), y.slots))

    engine = start(dtype="bfloat16", cuda_graphs=False)
    monkeypatch.setattr(Linear, "forward", with_every_row_adapted)
    assert_caught(engine, "the model gives logits that are not finite")


def test_padding_that_writes_to_the_kv_cache_is_caught(start, device):
    engine = start()
    if device == "cpu":
        engine.runner.prepare(lambda forward: forward)  # pads every step as a graph would
    rope = engine.runtime.ops.rope
    engine.runtime.ops.rope = lambda qkv, positions, kv_indices, *rest: rope(
        qkv, positions, kv_indices.clamp(min=0), *rest
    )
    assert_caught(engine, "rope writes to another token's place")


@pytest.mark.parametrize("operation", ["convolve", "delta_rule"])
@pytest.mark.parametrize(("row", "finding"), [(0, ", into the state is off"), (1, " writes to another request's")])
def test_a_wrong_or_stray_write_to_a_state_is_caught(operation, row, finding, start, tiny_hybrid):
    engine = start(model=tiny_hybrid)
    real = getattr(engine.runtime.ops, operation)

    def spoiling_a_row(*args):
        result = real(*args)
        state = args[3]
        state[row] += 0.01
        return result

    setattr(engine.runtime.ops, operation, spoiling_a_row)
    assert_caught(engine, operation + finding)


@pytest.mark.parametrize("off_by", [0.002, 0.1])
def test_the_shared_experts_gate_is_held_to_the_size_of_its_terms(off_by, start, tiny_hybrid):
    """Its delta is one sum, and rounding each term can move that by any multiple of itself."""
    engine = start(model=tiny_hybrid, dtype="bfloat16", cuda_graphs=False)
    expand = engine.runtime.ops.expand

    def with_terms_off(sums, pool, widths, tiles):
        errors = off_by * torch.arange(sums.shape[3], device=sums.device).cos()
        return expand(sums * (1 + errors) if widths == (1,) else sums, pool, widths, tiles)

    engine.runtime.ops.expand = with_terms_off
    if off_by < 0.01:
        assert "add_gated" in checked_operations(run_check(engine))
    else:
        assert_caught(engine, r"expand, .* is off .*bfloat16\[\d+, 1\]")


def test_a_state_that_is_not_zeroed_is_caught(start, tiny_hybrid):
    engine = start(model=tiny_hybrid)
    engine.runner.states.clear = lambda row: None
    assert_caught(engine, "zeroing a state leaves values behind")


def test_a_graph_that_spoils_the_rows_of_drafts_is_caught(start):
    engine = start()
    graphs, logits = engine.runner._graphs, engine.runner.logits
    get = graphs.get
    graphs.get = lambda *args: lambda: (get(*args)(), logits[engine.settings.max_batch :].mul_(1.05))
    assert_caught(engine, "graph replay is off")


def test_a_page_that_is_not_copied_is_caught(start, tiny_hybrid):
    engine = start(model=tiny_hybrid)
    engine.runner.copy_page = lambda source, target: None
    assert_caught(engine, "copying a page gives other values")


def spoiled(operation, result, arguments):
    """A twentieth off, or for whole numbers, one."""
    if operation in ("add_up", "replace_logits"):
        arguments[-1].mul_(1.05)
    elif operation == "cap_logits":
        arguments[0].mul_(1.05)
    elif isinstance(result, Activations):
        result.narrow.scales.mul_(1.1) if result.narrow else result.wide.mul_(1.05)
    elif isinstance(result, Quantized):
        result.scales.mul_(1.1)
    elif isinstance(result, Routes):
        result.experts.copy_((result.experts + 1) % 3)
    elif isinstance(result, Groups):
        result.order[:2] = result.order[:2].flip(0)
    elif operation == "split_by_slot":
        result[0, 2] += 1
    elif operation == "find_thresholds":
        result += 0.5
    elif operation == "mask_scores":
        arguments[0].nan_to_num_(neginf=0.0)
    elif operation == "sample":
        result[:, 1] *= 1.05
    else:
        result *= 1.05
    return result


@pytest.mark.parametrize("operation", OPERATIONS)
def test_a_fault_in_any_operation_is_caught_and_named(operation, start, tiny_moe, tiny_hybrid, tiny_gemma):
    models = dict.fromkeys(HYBRID_OPERATIONS, tiny_hybrid) | dict.fromkeys(GEMMA_OPERATIONS, tiny_gemma)
    model = models.get(operation, tiny_moe)
    engine = start(model=model, dtype="bfloat16", cuda_graphs=False, **FP8)
    real = getattr(engine.runtime.ops, operation)
    setattr(engine.runtime.ops, operation, lambda *args: spoiled(operation, real(*args), args))
    assert_caught(engine, rf"{operation}\b")


@pytest.mark.parametrize("device", ["cpu"])
@pytest.mark.parametrize("operation", [name for name in ALL_OPERATIONS if name not in ONLY_FOR_GPUS])
def test_a_fault_in_any_of_the_cpus_kernels_is_caught_and_named(operation, start, tiny_moe, tiny_hybrid, tiny_gemma):
    models = dict.fromkeys(HYBRID_OPERATIONS, tiny_hybrid) | dict.fromkeys(GEMMA_OPERATIONS, tiny_gemma)
    engine = start(model=models.get(operation, tiny_moe))
    assert isinstance(engine.runtime.ops, CpuOps)
    real = getattr(engine.runtime.ops, operation)
    setattr(engine.runtime.ops, operation, lambda *args: spoiled(operation, real(*args), args))
    assert_caught(engine, rf"{operation}\b")


@pytest.mark.parametrize("device", ["cpu"])
def test_a_graph_that_replays_something_else_is_caught(start):
    engine = start()
    engine.runner.prepare(lambda forward: forward)
    assert run_check(engine).comparisons["graph replay"].count >= 8

    def capture_with_frozen_adapters(forward):
        def replay():
            now = engine.runner.pool.table.clone()
            engine.runner.pool.table.zero_()  # as it was during the capture
            forward()
            engine.runner.pool.table.copy_(now)

        return replay

    engine.runner.prepare(capture_with_frozen_adapters)
    assert_caught(engine, "graph replay is off")


@pytest.mark.parametrize("model_type", ["qwen3", "granitemoe", "qwen3_5_moe_text", "gemma4_text", "gpt_oss"])
def test_a_whole_model_on_the_reference_alone_equals_peft(model_type, start, check, tmp_path):
    model = make_model(tmp_path / "model", model_type)
    kind = {"target_modules": ["k_proj", "lm_head"], "trainable_token_indices": [41], "modules_to_save": ["norm"]}
    adapter = make_adapter(tmp_path / "adapter", model, **kind)
    engine = start({"a": adapter}, model)
    engine.engine = Engine(engine.settings, engine.runner.eager(reference, layers=range(2)))
    check(engine.generate(range(40, 60), "a"), adapter, model)
