"""Each rank loads its own shard of a checkpoint, in whatever form that is, and reads nothing else of it."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from gpu_executor.core.model.loading import stored_codes
from loradock.model.families import describe
from loradock.model.shards import as_slice, shard_of
from loradock.model_files import ModelFiles
from testkit.models import make_model
from tests.support.four_bit import FORMATS, loaded_weights, make_pair
from tests.support.fp8 import FP8_FORMS, make_fp8_pair


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    """Its experts' five runs of 32 split as three and two, in the middle of a group of 64 or 128."""
    return make_model(tmp_path_factory.mktemp("moe"), "qwen3_moe", moe_intermediate_size=160, num_hidden_layers=1)


def assert_shards_equal_the_whole(folder, **options):
    """Returns the names of the GEMMs that stay quantised on both ranks."""
    whole, quantized = loaded_weights(folder, **options)
    model = describe(ModelFiles(folder).config())
    del whole["lm_head"]
    for rank in range(2):
        own, kept = loaded_weights(folder, rank=rank, ranks=2, **options)
        for name, values in whole.items():
            parts = shard_of(model, rank, 2).matrices[name].parts
            by_part = zip(parts, values.split(model.matrices[name].widths, 2), strict=True)
            expected = [matrix[:, as_slice(part.inputs), as_slice(part.outputs)] for part, matrix in by_part]
            torch.testing.assert_close(own[name], torch.cat(expected, 2), atol=0, rtol=1e-6)
        quantized = quantized.keys() & kept.keys() if rank == 0 else quantized & kept.keys()
    return {name.split(".", 2)[2] for name in quantized}


@pytest.mark.parametrize("form", FORMATS)
def test_four_bit_shards_have_the_wholes_values_and_stay_in_four_bits(form, moe, tmp_path, monkeypatch):
    monkeypatch.setattr(stored_codes, "_PIECE_VALUES", 1)
    narrow, _ = make_pair(tmp_path, moe, form)
    by_output = {"q_proj", "experts.gate_proj"}
    by_input = set() if "act-order" in form else {"o_proj", "experts.down_proj"}
    assert assert_shards_equal_the_whole(narrow) == by_output | by_input


def test_nf4_at_load_is_the_same_base_on_any_number_of_ranks(moe):
    assert len(assert_shards_equal_the_whole(moe, nf4=True, nf4_experts=True)) == 4


@pytest.mark.parametrize("form", FP8_FORMS)
def test_fp8_shards_have_the_wholes_values_and_stay_in_fp8(form, tmp_path):
    narrow, _ = make_fp8_pair(tmp_path, "qwen3", form, intermediate_size=320)
    assert assert_shards_equal_the_whole(narrow, keep_fp8=True) == {"q_proj", "o_proj", "gate_proj", "down_proj"}


def test_a_rank_uses_nothing_of_the_other_ranks_shard(tiny_llama, tmp_path):
    model = shutil.copytree(tiny_llama, tmp_path / "model")
    weights = load_file(model / "model.safetensors")
    for name, tensor in weights.items():
        if name.endswith(("q_proj.weight", "k_proj.weight", "v_proj.weight")):
            tensor[: len(tensor) // 2] = float("nan")
        elif name.endswith(("gate_proj.weight", "up_proj.weight")):
            tensor[:64] = float("nan")
        elif tensor.ndim == 2:
            tensor[:, : 64 if "down_proj" in name else 32] = float("nan")
    save_file(weights, model / "model.safetensors", {"format": "pt"})
    assert all(values.isnan().all() for values in loaded_weights(model, rank=0, ranks=2)[0].values())
    assert all(values.isfinite().all() for values in loaded_weights(model, rank=1, ranks=2)[0].values())
