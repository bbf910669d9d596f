"""The rules on types, values and alignment."""

import json

import pytest
import torch

from loradock.formats.packed import read_packed
from testkit.odd_adapters import PREFIX
from tests.support.merging import delta, packed_tensors

Q = f"{PREFIX}model.layers.0.self_attn.q_proj"
A, B = f"{Q}.lora_A.weight", f"{Q}.lora_B.weight"
EXPERTS = f"{PREFIX}model.layers.0.mlp.experts"
FP8 = torch.float8_e4m3fn


def cast(adapter, dtype):
    adapter.tensors = {key: tensor.to(dtype) for key, tensor in adapter.tensors.items()}


@pytest.mark.parametrize(
    ("dtype", "packed"), [(torch.bfloat16, "bfloat16"), (torch.float16, "float16"), (FP8, "float8_e4m3")]
)
def test_16_bit_and_fp8_factors_are_kept_exactly(dtype, packed, plain):
    cast(plain, dtype)
    assert plain.pack().dtype == packed
    expected = plain.tensors[B].double() @ plain.tensors[A].double()
    torch.testing.assert_close(delta(packed_tensors(plain.packed)[1], "layers.0.q_proj"), expected)


def test_pair_of_two_16_bit_types_shares_one(plain):
    plain.tensors[A] = plain.tensors[A].half()
    assert any("Rounded from float16" in note for note in plain.pack().notes)
    assert read_packed(plain.packed).tensors["layers.0.q_proj.a"].dtype.name == "bfloat16"


@pytest.mark.parametrize(("dtype", "name"), [(torch.float8_e5m2, "E5M2"), (torch.float64, "F64"), (torch.int8, "I8")])
def test_other_types_are_refused_by_name(dtype, name, plain):
    cast(plain, dtype)
    assert name in plain.refusal("DTYPE")


def test_pair_with_one_fp8_factor_is_refused(plain):
    plain.tensors[B] = plain.tensors[B].to(FP8)
    assert Q in plain.refusal("MIXED_FP8")


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        *((dtype, torch.nan) for dtype in (torch.float32, torch.float16, torch.bfloat16, FP8)),
        *((dtype, -torch.inf) for dtype in (torch.float32, torch.float16, torch.bfloat16)),
        (torch.float32, 3.4e38),  # finite until it is rounded to bf16
    ],
)
@pytest.mark.parametrize("fp8", [False, True])
def test_values_that_are_not_finite_are_refused(dtype, value, fp8, plain):
    plain.tensors[B][-1, -1] = value
    cast(plain, dtype)
    assert "layers.0.self_attn.q_proj" in plain.refusal("NOT_FINITE", fp8=fp8)


@pytest.mark.parametrize(
    ("name", "key"), [("llama-saved-head", "lm_head.weight"), ("lora-bias", "lm_head.lora_B.bias")]
)
def test_nan_in_other_tensors_is_refused(name, key, odd):
    adapter = odd(name)
    adapter.tensors[PREFIX + key][3] = torch.nan
    assert key in adapter.refusal("NOT_FINITE")


def test_fp8_file_of_unaligned_rank_needs_pad(odd):
    adapter = odd("llama")
    cast(adapter, FP8)
    message = adapter.refusal("RANK_ALIGNMENT")
    assert "lora_A.weight: rank 4 is not a multiple of 16" in message and "--pad" in message
    adapter.pack(pad=True)
    expected = 6 / 4 * adapter.tensors[B].double() @ adapter.tensors[A].double()
    torch.testing.assert_close(delta(packed_tensors(adapter.packed)[1], "layers.0.q_proj"), expected)


def test_unaligned_width_is_refused_in_fp8_files_and_kept_in_16_bits_by_the_flag(plain, tmp_path):
    config = json.loads((plain.base / "config.json").read_text()) | {"intermediate_size": 90}
    plain.base = tmp_path / "narrow"
    plain.base.mkdir()
    (plain.base / "config.json").write_text(json.dumps(config))
    plain.tensors = {key: tensor[:90, :90] for key, tensor in plain.tensors.items()}
    assert any("width is not a multiple of 16" in note for note in plain.pack(fp8=True).notes)
    tensors = read_packed(plain.packed).tensors
    assert [tensors[f"layers.0.{name}.a"].itemsize for name in ("q_proj", "up_proj", "down_proj")] == [1, 2, 2]
    cast(plain, FP8)
    plain.refusal("WIDTH_ALIGNMENT", pad=True)
    messages = {(problem.place.split(".", 6)[-1], problem.message[:15]) for problem in plain.problems}
    assert {("up_proj.lora_B.weight", "output width 90"), ("down_proj.lora_A.weight", "input width 90 ")} <= messages


def test_experts_and_router_are_never_fp8(odd):
    adapter = odd("experts-by-module-names")

    def widths():
        tensors = read_packed(adapter.packed).tensors
        return [tensors[f"layers.0.{name}.b"].itemsize for name in ("q_proj", "router", "experts.up_proj")]

    assert any("Kept in 16 bits" in note for note in adapter.pack(fp8=True).notes)
    assert widths() == [1, 2, 2]
    cast(adapter, FP8)
    assert any("widened to the model's type" in note for note in adapter.pack(pad=True).notes)
    assert widths() == [1, 2, 2]
    widened = packed_tensors(adapter.packed)[1]["layers.0.experts.down_proj.a"]
    assert torch.equal(widened[:, :4].flatten(0, 1), adapter.tensors[f"{EXPERTS}.lora_A.weight"].double())
