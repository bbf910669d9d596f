"""4-bit checkpoints give the answers of transformers and PEFT on the same values, widened."""

import json
import shutil
from dataclasses import replace
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from gpu_executor.core.model.config import read_config
from gpu_executor.core.model.linear import Precision
from gpu_executor.core.model.loading import stored_codes
from gpu_executor.core.model.loading.nf4 import quantize_nf4
from gpu_executor.core.model.loading.quantization import FourBit, Fp8, read_quantization
from gpu_executor.core.model.loading.weights import open_checkpoint, weight_bytes
from gpu_executor.core.runner import startup
from gpu_executor.core.runner.hardware import Hardware
from gpu_executor.core.self_check.report import Mismatch, Report
from gpu_executor.core.self_check.run import run_self_check, self_check
from loradock.errors import FailedPrecondition
from loradock.fingerprint import check_base, fingerprint
from loradock.model_files import ModelFiles
from loradock_kernels.code_tables import NF4
from testkit.engine import LocalEngine
from testkit.models import PROJECTIONS, VOCAB_SIZE, load_model, make_adapter, make_model
from testkit.shapes import TINY, write_config
from tests.support.four_bit import (
    BITSANDBYTES,
    FORMATS,
    GPTQ,
    compressed,
    gptq,
    is_projection,
    loaded_weights,
    make_pair,
    save_pair,
    set_quantization,
    w4a16,
)

PROMPT = [n % 251 for n in range(0, 140, 7)]
CPU = torch.device("cpu")
EVEN_EXPERTS = {"moe_intermediate_size": 96, "shared_expert_intermediate_size": 64}


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    """It has biases, over 256 blocks of NF4 in a matrix, and rows that end within a block."""
    return make_model(tmp_path_factory.mktemp("dense"), "qwen2", intermediate_size=288)


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("moe"), "qwen3_moe", moe_intermediate_size=96)


@pytest.fixture(scope="module")
def adapter(dense, tmp_path_factory):
    return make_adapter(tmp_path_factory.mktemp("adapter"), dense)


@pytest.fixture
def kept_in_four_bits(monkeypatch):
    """In a GPU's layout. A CPU has its own, which test_coded_panels.py covers."""
    choose = startup._precision
    monkeypatch.setattr(startup, "_precision", lambda *args: replace(choose(*args), keep_four_bit=True))


def assert_same_weights(narrow, wide, **options):
    actual, coded = loaded_weights(narrow, **options)
    torch.testing.assert_close(actual, loaded_weights(wide)[0], atol=0, rtol=1e-6)
    return coded


@pytest.mark.parametrize("form", FORMATS)
def test_format_under_an_adapter_equals_peft(form, kept_in_four_bits, dense, adapter, start, check, tmp_path):
    narrow, wide = make_pair(tmp_path, dense, form)
    check(start({"a": adapter}, narrow).generate(PROMPT, "a", max_tokens=3), adapter, wide)


@pytest.mark.parametrize("form", FORMATS)
def test_experts_load_exactly_in_small_pieces_kept_or_widened(form, moe, tmp_path, monkeypatch):
    monkeypatch.setattr(stored_codes, "_PIECE_VALUES", 1)
    narrow, wide = make_pair(tmp_path, moe, form)
    assert len(assert_same_weights(narrow, wide)) == 8
    assert assert_same_weights(narrow, wide, keep_four_bit=False) == {}


@pytest.mark.parametrize("form", ["w4a16", "w4a16 with zero points", "mxfp4", "nvfp4"])
def test_experts_that_are_packed_in_one_tensor_load_exactly(form, moe, tmp_path):
    asymmetric = compressed("pack-quantized", strategy="group", group_size=32, symmetric=False)
    config, packer = FORMATS.get(form) or (asymmetric, partial(w4a16, group=32, symmetric=False))
    narrow, wide = (shutil.copytree(moe, tmp_path / kind) for kind in ("narrow", "wide"))
    kept = {name: tensor for name, tensor in load_file(moe / "model.safetensors").items() if ".experts." not in name}
    codes, values = dict(kept), dict(kept)
    torch.manual_seed(0)
    for layer in range(2):
        for parameter, shape in (("gate_up_proj", (192, 64)), ("down_proj", (64, 96))):
            name = f"model.layers.{layer}.mlp.experts.{parameter}"
            tensors, weights = zip(*(packer(*shape) for _ in range(3)), strict=True)
            values[name] = torch.stack(weights).float()
            for key in tensors[0]:
                suffix = key.removeprefix("weight") if key.startswith("weight") else f"_{key}"
                codes[name + suffix] = torch.stack([each[key] for each in tensors])
    save_file(codes, narrow / "model.safetensors")
    save_file(values, wide / "model.safetensors")
    set_quantization(narrow, config)
    assert "model.layers.0.mlp.experts.gate_up_proj_packed" in codes
    assert len(assert_same_weights(narrow, wide)) == 4
    assert assert_same_weights(narrow, wide, keep_four_bit=False) == {}


def test_adapter_on_act_order_experts_equals_peft(kept_in_four_bits, moe, start, check, tmp_path):
    narrow, wide = make_pair(tmp_path, moe, "gptq act-order")
    experts = ["experts.gate_up_proj", "experts.down_proj"]
    adapter = make_adapter(tmp_path / "adapter", wide, target_modules=PROJECTIONS[:4], target_parameters=experts)
    check(start({"a": adapter}, narrow).generate(PROMPT, "a"), adapter, wide)


@pytest.mark.parametrize(("model_type", "form"), [("qwen3_5", "awq"), ("qwen3_5_moe_text", "gptq act-order")])
def test_a_hybrid_under_an_adapter_equals_peft(model_type, form, kept_in_four_bits, start, check, tmp_path):
    source = make_model(tmp_path / "source", model_type, linear_value_head_dim=32, **EVEN_EXPERTS)
    wide_enough = ("_proj.weight", "in_proj_qkv.weight", "in_proj_z.weight")
    narrow, wide = make_pair(tmp_path, source, form, lambda name: name.endswith(wide_enough) and "visual" not in name)
    adapter = make_adapter(tmp_path / "adapter", wide, target_modules=["in_proj_qkv", "out_proj", "o_proj"])
    check(start({"a": adapter}, narrow).generate(PROMPT, "a", max_tokens=3), adapter, wide)


def test_nf4_of_a_hybrid_is_the_same_kept_or_widened(start, request, tmp_path):
    """Some of its GEMMs are too narrow for the kernel."""
    model = make_model(tmp_path, "qwen3_5_moe_text")
    widened = start(model=model, quantization="nf4-experts").generate(PROMPT, max_tokens=3)
    request.getfixturevalue("kept_in_four_bits")
    kept = start(model=model, quantization="nf4-experts").generate(PROMPT, max_tokens=3)
    assert kept.logprobs == pytest.approx(widened.logprobs, abs=1e-3)
    assert kept.logprobs != pytest.approx(start(model=model).generate(PROMPT, max_tokens=3).logprobs, abs=1e-3)


def test_self_check_passes_and_catches_a_fault_in_the_gemm(kept_in_four_bits, moe, start, tmp_path):
    narrow, _ = make_pair(tmp_path, moe, "gptq act-order")
    engine = start(model=narrow, dtype="bfloat16", max_batch=2, cuda_graphs=False)
    assert "four_bit_matmul" in run_self_check(engine.runtime, engine.host_cache)[1].comparisons
    real = engine.runtime.ops.four_bit_matmul
    engine.runtime.ops.four_bit_matmul = lambda *args: real(*args) * 1.05
    with pytest.raises(Mismatch, match="four_bit_matmul is off"):
        self_check(engine.runtime, engine.host_cache, Report({}))


@pytest.mark.slow
@pytest.mark.interpreter
@pytest.mark.timeout(900)
def test_the_triton_kernel_passes_the_self_check_in_bfloat16(moe, tmp_path, poisoned_memory):
    hardware = Hardware(CPU, "interpreter", triton=True, fp8=True)
    limits = {"max_batch": 2, "max_step_tokens": 5, "max_rank": 32}
    engine = LocalEngine(make_pair(tmp_path, moe, "awq")[0], hardware, dtype="bfloat16", self_check=True, **limits)
    assert "four_bit_matmul" in engine.report.comparisons


@pytest.mark.parametrize("form", ["awq", "nvfp4", "nf4 nested"])
def test_store_takes_an_adapter_with_copies_of_the_bases_weights(form, dense, start, check, tmp_path):
    narrow, wide = make_pair(tmp_path, dense, form)
    adapter = make_adapter(tmp_path / "adapter", wide, bias="all", modules_to_save=["lm_head", "norm"])
    check(start({"a": adapter}, narrow).generate(PROMPT, "a", max_tokens=3), adapter, wide)


def test_modules_that_were_left_in_16_bits_load_beside_the_others(dense, tmp_path):
    """As in Unsloth's dynamic checkpoints: a whole block, and one part of a fused GEMM."""
    skipped = ("layers.0.mlp.", "layers.1.self_attn.k_proj")
    pair = make_pair(
        tmp_path, dense, "nf4 nested", lambda name: is_projection(name) and not any(part in name for part in skipped)
    )
    coded = {name.removeprefix("layers.") for name in assert_same_weights(*pair)}
    assert coded == {"0.q_proj", "0.o_proj", "1.o_proj", "1.gate_proj", "1.down_proj"}


@pytest.mark.parametrize("form", ["gptq act-order", "w4a16", "nvfp4", "nf4"])
def test_memory_plan_counts_what_the_checkpoint_left_in_16_bits(form, dense, tmp_path):
    narrow, _ = make_pair(tmp_path, dense, form, lambda name: is_projection(name) and "0.mlp.up" not in name)
    files = ModelFiles(narrow)
    config = read_config(files)
    precision = Precision(torch.float32, keep_fp8=False, quantize=False, keep_four_bit=True)
    values, coded = loaded_weights(narrow)
    embedding = values["lm_head"]  # of the same size
    tensors = [embedding, *(values[name] for name in values.keys() - coded.keys())]
    tensors += [tensor for stored in coded.values() for tensor in (stored.codes, stored.scales, stored.zeros)]
    size = sum(tensor.nbytes for tensor in tensors if tensor is not None)
    assert weight_bytes(config, precision, False, open_checkpoint(files, config)) == size
    assert weight_bytes(config, precision, False) < size


def test_quantised_head_and_router_and_widths_that_the_kernel_cannot_take_are_widened(tmp_path):
    model = make_model(tmp_path / "model", "qwen3_moe", num_experts=8, moe_intermediate_size=48)
    pair = make_pair(tmp_path, model, "gptq act-order", lambda name: "norm" not in name and "embed" not in name)
    assert {name.rpartition(".")[2] for name in assert_same_weights(*pair)} == {"q_proj", "o_proj", "gate_proj"}


def test_parts_that_order_their_columns_alike_share_a_launch(dense, tmp_path):
    packed = {}
    for name, seed in (("q_proj", 1), ("k_proj", 1), ("v_proj", 2)):
        torch.manual_seed(seed)
        rows = 64 if name == "q_proj" else 32
        packed[f"model.layers.0.self_attn.{name}.weight"] = gptq(rows, 64, group=32, act_order=True)
    coded = assert_same_weights(*save_pair(tmp_path, dense, GPTQ, packed))
    assert [section[:2] for section in coded["layers.0.q_proj"].sections] == [(0, 96), (96, 32)]


def test_gptq_as_published_for_qwen3_5_has_its_zero_at_eight(dense, tmp_path):
    """Its config names no format, and has `dynamic` patterns that set nothing."""
    dynamic = {"lm_head": {}, "model.language_model.embed_tokens": {}, "-:.*attn.*": {}}
    packed = {"model.layers.0.mlp.down_proj.weight": gptq(64, 288, group=32, version=2, symmetric=True)}
    coded = assert_same_weights(*save_pair(tmp_path, dense, GPTQ | {"sym": True, "dynamic": dynamic}, packed))
    assert coded["layers.0.down_proj"].zeros is None


def test_symmetric_gptq_keeps_no_zero_points_and_no_order(dense, tmp_path):
    _, coded = loaded_weights(make_pair(tmp_path, dense, "gptq")[0])
    assert {(matrices.zeros, matrices.sections[0].columns) for matrices in coded.values()} == {(None, None)}


@settings(derandomize=True, max_examples=25, deadline=None)
@given(st.integers(1, 150), st.integers(1, 200), st.sampled_from([0.0, 1e-3, 5.0]))
def test_nf4_takes_the_nearest_value_and_rounds_each_blocks_scale_a_little(rows, columns, size):
    torch.manual_seed(0)
    weight = torch.randn(rows, columns) * size
    stored = quantize_nf4(weight, CPU)
    absmax = torch.cat([block.abs().max().expand(len(block)) for block in weight.flatten().split(64)]).view_as(weight)
    table = torch.tensor(NF4)
    distances = (weight[..., None] - absmax[..., None] * table).abs()
    codes = stored.codes(slice(0, rows), CPU).long()
    assert (distances.gather(2, codes[..., None])[..., 0] <= distances.amin(2) + 1e-6 * size).all()
    # The 8-bit type's widest step is 0.9 / 64, and it has no -1.
    limit = 0.008 * float(absmax.max() - absmax.min()) + 1e-6 * size
    torch.testing.assert_close(torch.cat([*stored.widened(CPU)]), table[codes] * absmax, atol=limit, rtol=0)


@pytest.mark.parametrize("kept", [False, True])
def test_nf4_at_load_equals_peft_on_the_quantised_weights(kept, dense, adapter, start, check, tmp_path, request):
    if kept:
        request.getfixturevalue("kept_in_four_bits")
    wide = shutil.copytree(dense, tmp_path / "wide")
    tensors = load_file(wide / "model.safetensors")
    for name in filter(is_projection, tensors):
        tensors[name] = torch.cat([*quantize_nf4(tensors[name], CPU).widened(CPU)])
    save_file(tensors, wide / "model.safetensors", {"format": "pt"})
    check(start({"a": adapter}, dense, quantization="nf4").generate(PROMPT, "a"), adapter, wide)


@pytest.mark.parametrize("model_type", ["qwen3_moe", "gemma4_text"])
def test_nf4_quantises_what_transformers_hands_to_bitsandbytes(model_type, start, check, tmp_path):
    """That is every nn.Linear but the head. Experts are none, and of these routers only Gemma's is."""
    source = make_model(tmp_path / "source", model_type)
    model = load_model(source)
    for module in model.model.modules():
        if type(module) is torch.nn.Linear:
            module.weight.data = torch.cat([*quantize_nf4(module.weight.data, CPU).widened(CPU)])
    wide = shutil.copytree(source, tmp_path / "wide")
    model.save_pretrained(wide)
    adapter = make_adapter(tmp_path / "adapter", wide, target_modules=["q_proj"])
    check(start({"a": adapter}, source, quantization="nf4").generate(PROMPT, "a", max_tokens=3), adapter, wide)


def test_nf4_experts_quantises_the_experts_too_and_plans_for_it(moe, start, check, tmp_path):
    wide = shutil.copytree(moe, tmp_path / "wide")
    tensors = load_file(wide / "model.safetensors")
    for name in filter(is_projection, tensors):
        tensors[name] = torch.cat([*quantize_nf4(tensors[name], CPU).widened(CPU)])
    save_file(tensors, wide / "model.safetensors", {"format": "pt"})
    check(start(model=moe, quantization="nf4-experts").generate(PROMPT, max_tokens=3), None, wide)
    config = read_config(ModelFiles(moe))
    nf4 = Precision(torch.bfloat16, keep_fp8=False, quantize=False, keep_four_bit=True, nf4=True)
    values = sum(tensor.numel() for name, tensor in tensors.items() if ".experts." in name)
    saved = weight_bytes(config, nf4, tied=False) - weight_bytes(config, replace(nf4, nf4_experts=True), tied=False)
    assert 1.4 * values < saved < 1.5 * values


@pytest.mark.parametrize("form", ["gptq", "awq", "w4a16", "modelopt", "nf4"])
def test_fingerprint_follows_the_codes_and_knows_a_quantised_copy(form, moe, tmp_path):
    one, other = (fingerprint(ModelFiles(make_pair(tmp_path / str(n), moe, form, seed=n)[0])) for n in range(2))
    assert one != other
    with pytest.raises(FailedPrecondition, match="looks like a quantised copy"):
        check_base(fingerprint(ModelFiles(moe)), one, [], "pirate")


W4A16 = compressed("pack-quantized", strategy="group", group_size=128)
FP8_CHANNELS = compressed("float-quantized", type="float", num_bits=8, strategy="channel")
FP8_BLOCKS = compressed("float-quantized", type="float", num_bits=8, strategy="block", block_structure=[128, 128])
INT8_INPUTS = {"group_0": W4A16["config_groups"]["group_0"] | {"input_activations": {"num_bits": 8}}}
MIXED_MODELOPT = {
    "quant_method": "modelopt",
    "quant_algo": "MIXED_PRECISION",
    "quantized_layers": {"attention": {"quant_algo": "FP8"}, "mlp": {"quant_algo": "W4A16_NVFP4", "group_size": 16}},
}
MIXED_COMPRESSED = {
    "quant_method": "compressed-tensors",
    "format": "mixed-precision",
    "config_groups": {
        name: config["config_groups"]["group_0"] | {"format": config["format"]}
        for name, config in (("attention", FP8_CHANNELS), ("mlp", FORMATS["nvfp4"][0]))
    },
}


@pytest.mark.parametrize(
    ("config", "form", "scale_shape"), [(MIXED_MODELOPT, "modelopt", ()), (MIXED_COMPRESSED, "nvfp4", (64, 1))]
)
def test_fp8_modules_load_beside_4_bit_ones_and_are_planned_as_fp8(config, form, scale_shape, dense, tmp_path):
    values = torch.randn(64, 64).to(torch.float8_e4m3fn)
    scales = 0.1 + torch.rand(scale_shape)
    packer = FORMATS[form][1]
    packed = {
        "model.layers.0.self_attn.o_proj.weight": ({"weight": values, "weight_scale": scales}, values.float() * scales),
        "model.layers.0.mlp.down_proj.weight": packer(64, 288),
        "lm_head.weight": packer(VOCAB_SIZE, 64),
    }
    narrow, wide = save_pair(tmp_path, dense, config, packed)
    assert assert_same_weights(narrow, wide).keys() == {"layers.0.down_proj"}
    files = ModelFiles(narrow)
    read = read_config(files)

    def planned(keep_fp8):
        precision = Precision(torch.bfloat16, keep_fp8, quantize=False, keep_four_bit=True)
        return weight_bytes(read, precision, False, open_checkpoint(files, read))

    assert planned(keep_fp8=False) - planned(keep_fp8=True) == values.numel()


@pytest.mark.parametrize(
    ("quantization", "named"),
    [
        ({"quant_method": "hqq"}, "quant_method is 'hqq'"),
        ({"quant_method": ["gptq"]}, "quant_method"),
        ("gptq", "quantization_config is 'gptq'"),
        (GPTQ | {"bits": 8}, "bits is 8"),
        (GPTQ | {"group_size": "128"}, "group_size"),
        (GPTQ | {"checkpoint_format": "marlin"}, "checkpoint_format is 'marlin'"),
        (GPTQ | {"pack_dtype": "int16"}, "pack_dtype"),
        (GPTQ | {"dynamic": {"+:.*down.*": {"bits": 8}}}, "dynamic"),
        (GPTQ | {"rotation": "hadamard"}, "rotation"),
        ({"quant_method": "awq", "version": "gemv"}, "version is 'gemv'"),
        ({"quant_method": "awq", "zero_point": False}, "zero_point"),
        (BITSANDBYTES | {"bnb_4bit_quant_type": None}, "bnb_4bit_quant_type is 'fp4'"),
        (BITSANDBYTES | {"load_in_8bit": True}, "load_in_8bit"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, "quant_algo"),
        (compressed("pack-quantized", num_bits=8, strategy="channel"), "group_0.weights.num_bits is 8"),
        (compressed("marlin-24", strategy="channel"), "format is 'marlin-24'"),
        (W4A16 | {"config_groups": INT8_INPUTS}, "input_activations"),
        (W4A16 | {"transform_config": {"config_groups": {"u": {}}}}, "transform_config"),
        (FP8_CHANNELS | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity_config.format"),
        (
            W4A16 | {"config_groups": W4A16["config_groups"] | {"b": FP8_BLOCKS["config_groups"]["group_0"]}},
            "config_groups is",
        ),
        (MIXED_MODELOPT | {"quantized_layers": {"head": {"quant_algo": "MXFP8"}}}, "head.quant_algo is 'MXFP8'"),
        (MIXED_MODELOPT | {"quantized_layers": None}, "quantized_layers is None"),
    ],
)
def test_other_forms_are_refused_by_their_setting_before_any_weight_is_read(quantization, named, tmp_path):
    with pytest.raises(FailedPrecondition, match=named):
        LocalEngine(write_config(tmp_path, TINY | {"quantization_config": quantization}))


@pytest.mark.parametrize(("stored", "flag"), [(GPTQ, "nf4"), (GPTQ, "fp8"), (FP8_CHANNELS, "nf4")])
def test_quantising_twice_is_refused(stored, flag, tmp_path):
    with pytest.raises(FailedPrecondition, match=f"--quantization {flag} needs a 16-bit checkpoint"):
        LocalEngine(write_config(tmp_path, TINY | {"quantization_config": stored}), quantization=flag)


@pytest.mark.parametrize(
    ("file", "written", "expected"),
    [
        ("hf_quant_config.json", {"quantization": {"quant_algo": "NVFP4", "group_size": 16}}, FourBit("modelopt", 16)),
        ("hf_quant_config.json", {"quantization": {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}}, Fp8(None)),
        ("quantize_config.json", {"bits": 4, "group_size": 64}, FourBit("gptq", 64)),
    ],
)
def test_settings_are_found_in_a_file_of_their_own(file, written, expected, tmp_path):
    (write_config(tmp_path, TINY) / file).write_text(json.dumps(written))
    assert read_quantization(ModelFiles(tmp_path)) == expected


@pytest.mark.parametrize(
    ("outer", "inner", "expected"),
    [
        ({}, {"dtype": "bfloat16"}, torch.bfloat16),
        ({"dtype": None}, {"torch_dtype": "float16"}, torch.float16),
        ({"dtype": "bfloat16"}, {"dtype": "float32"}, torch.bfloat16),
    ],
)
def test_a_type_is_found_in_a_vision_checkpoints_text_config_and_memory_planned_by_it(outer, inner, expected, tmp_path):
    def planned(written):
        config = read_config(ModelFiles(write_config(tmp_path, {"model_type": "qwen3_vl", **written})))
        return config.dtype, weight_bytes(config, Precision(torch.float32, False, False, panels=True), tied=False)

    assert planned(outer | {"text_config": inner}) == planned({"dtype": str(expected).removeprefix("torch.")})
    assert 2 * planned(outer | {"text_config": inner})[1] == planned({})[1]


def test_settings_are_found_in_a_vision_checkpoints_text_config(tmp_path):
    write_config(tmp_path, {"model_type": "qwen3_5", "text_config": {"quantization_config": GPTQ}})
    assert read_quantization(ModelFiles(tmp_path)) == FourBit("gptq", 32, zero_points=True)


@pytest.mark.parametrize(
    ("form", "key", "change", "named"),
    [
        ("gptq act-order", "g_idx", torch.zeros_like, "g_idx does not make groups of 32"),
        ("gptq", "bias", torch.ones_like, "does not use, such as .*o_proj.bias"),
        ("awq", "qweight", lambda tensor: tensor.T.contiguous(), "qweight has the shape"),
        ("mxfp4", "weight_scale", torch.Tensor.float, "weight_scale has the type"),
        ("nf4", "weight.quant_map", torch.neg, "is not the table of NF4"),
        ("nf4", "weight.quant_state.bitsandbytes__nf4", lambda tensor: tensor[:-1], "cannot be read"),
        ("nf4", "weight", lambda tensor: tensor[:-1], "does not hold 4096 codes"),
    ],
)
def test_tensor_that_belies_its_format_is_refused_by_name(form, key, change, named, dense, tmp_path):
    narrow, _ = make_pair(tmp_path, dense, form)
    tensors = load_file(narrow / "model.safetensors")
    name = f"model.layers.1.self_attn.o_proj.{key}"
    save_file(tensors | {name: change(tensors[name])}, narrow / "model.safetensors")
    with pytest.raises(FailedPrecondition, match=named):
        loaded_weights(narrow)


def test_group_size_that_belies_the_tensors_is_refused(dense, tmp_path):
    narrow, _ = make_pair(tmp_path, dense, "gptq")
    set_quantization(narrow, GPTQ | {"group_size": 16})
    with pytest.raises(FailedPrecondition, match="scales has the shape"):
        loaded_weights(narrow)
