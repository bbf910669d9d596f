"""What rounding does to a delta: it is measured, kept small by refactoring, and refused beyond a limit."""

import re

import peft
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from testkit.models import load_model
from testkit.odd_adapters import PREFIX
from tests.adapter_store.conftest import Bench
from tests.support.merging import delta, packed_tensors

UP = f"{PREFIX}model.layers.1.mlp.up_proj"


def cancelling(rank, change, inputs=64, outputs=96):
    """The trained pair minus the initial one, as PEFT converts PiSSA."""
    a, b = torch.randn(rank, inputs), torch.randn(outputs, rank)
    return torch.cat([a + torch.randn_like(a) * change, a]), torch.cat([b + torch.randn_like(b) * change, -b], 1)


def pack_pair(bench, a, b, **options):
    bench.tensors = {f"{UP}.lora_A.weight": a, f"{UP}.lora_B.weight": b}
    bench.config |= {"r": len(a), "lora_alpha": len(a)}
    return bench.pack(**options)


def error_of(packed, expected, module="layers.1.up_proj", served_as=torch.float64):
    tensors = packed_tensors(packed)[1]
    for side in "ab":
        tensors[f"{module}.{side}"] = tensors[f"{module}.{side}"].to(served_as).double()
    return float((delta(tensors, module) - expected).norm() / expected.norm())


def reported(verdict):
    return float(re.search(r"off by ([\d.]+)% at worst", " ".join(verdict.notes))[1]) / 100


def is_refactored(verdict):
    return any(note.startswith("Refactored") for note in verdict.notes)


def test_pair_whose_ranks_cancel_is_rounded_as_well_as_any(plain):
    @settings(derandomize=True, deadline=None, database=None, max_examples=40)
    @given(
        rank=st.integers(1, 60),
        change=st.sampled_from([1e-5, 1e-3, 0.05]),
        lopsided=st.sampled_from([1, 1e-25, 1e18]),
        fp8=st.booleans(),
    )
    def check(rank, change, lopsided, fp8):
        torch.manual_seed(rank)
        a, b = cancelling(rank, change)
        a, b = a * lopsided, b / lopsided
        verdict = pack_pair(plain, a, b, fp8=fp8)
        error = error_of(plain.packed, b.double() @ a.double())
        assert is_refactored(verdict) and verdict.ranks == (2 * rank,)
        assert error < (0.045 if fp8 else 0.003)
        assert (verdict.fp8_error if fp8 else reported(verdict)) == pytest.approx(error, abs=6e-5)

    check()


def test_ordinary_pair_is_only_rounded_and_its_error_is_reported(plain):
    torch.manual_seed(0)
    a, b = torch.randn(16, 64), torch.randn(96, 16)
    verdict = pack_pair(plain, a, b)
    assert not is_refactored(verdict)
    assert reported(verdict) == pytest.approx(error_of(plain.packed, b.double() @ a.double()), abs=6e-5)
    assert verdict.digest == pack_pair(plain, a.bfloat16(), b.bfloat16()).digest


def test_fp16_pair_survives_an_executor_that_narrows_it_to_bf16(plain):
    torch.manual_seed(0)
    a, b = (factor.half() for factor in cancelling(8, 0.01))
    assert pack_pair(plain, a, b).dtype == "float16"
    assert error_of(plain.packed, b.double() @ a.double(), served_as=torch.bfloat16) < 0.003


def test_ranks_that_cancel_exactly_give_no_delta(plain):
    torch.manual_seed(0)
    a, b = cancelling(4, 0.0)
    pack_pair(plain, torch.cat([a[:4], a[:4]]), b)
    assert delta(packed_tensors(plain.packed)[1], "layers.1.up_proj").abs().max() < 1e-12


def test_only_the_expert_that_rounds_badly_is_refactored(odd):
    torch.manual_seed(0)
    adapter = odd("per-expert-up-only")
    path = f"{PREFIX}model.layers.0.mlp.experts.1.up_proj"
    adapter.pack()
    before = packed_tensors(adapter.packed)[1]["layers.0.experts.up_proj.a"]
    a, b = cancelling(1, 1e-3, outputs=len(adapter.tensors[f"{path}.lora_B.weight"]))
    adapter.tensors |= {f"{path}.lora_A.weight": a, f"{path}.lora_B.weight": b}
    adapter.pack()
    tensors = packed_tensors(adapter.packed)[1]
    expected = 3 * b.double() @ a.double()
    assert (delta(tensors, "layers.0.experts.up_proj")[1] - expected).norm() < 0.003 * expected.norm()
    assert torch.equal(tensors["layers.0.experts.up_proj.a"][::2], before[::2])


def test_delta_that_fp8_cannot_hold_is_refused(plain):
    """All values but each row's largest lie just below the middle between two of E4M3's."""
    a, b = torch.full((1, 64), 271.9), torch.full((96, 1), 271.9)
    a[0, 0] = b[0, 0] = 448
    assert not is_refactored(pack_pair(plain, a, b))
    message = plain.refusal("ROUNDING_ERROR", fp8=True)
    assert "layers.1.up_proj" in message and "limit of 10%" in message and "without --fp8" in message


def test_pissa_as_peft_converts_it_keeps_its_delta(tiny_llama, tmp_path):
    torch.manual_seed(0)
    config = peft.LoraConfig(r=8, lora_alpha=8, target_modules=["up_proj"], init_lora_weights="pissa")
    model = peft.get_peft_model(load_model(tiny_llama), config)
    model.peft_config["default"].init_lora_weights = True
    model.save_pretrained(tmp_path / "initial")
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += torch.randn_like(parameter) * 0.002
    model.save_pretrained(tmp_path / "converted", path_initial_model_for_weight_conversion=str(tmp_path / "initial"))
    adapter = Bench(tmp_path, tiny_llama, tmp_path / "converted")
    adapter.pack()
    expected = adapter.tensors[f"{UP}.lora_B.weight"].double() @ adapter.tensors[f"{UP}.lora_A.weight"].double()
    assert error_of(adapter.packed, expected) < 0.003
