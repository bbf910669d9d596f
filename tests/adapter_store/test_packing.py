import json
import math
import subprocess
import sys

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from adapter_store import fp8
from loradock.formats.packed import read_packed
from testkit.odd_adapters import PREFIX, adapter_files, write_adapter
from tests.support.merging import delta, packed_tensors

UP = f"{PREFIX}model.layers.1.mlp.up_proj"


def test_packing_keeps_the_scaled_product(plain):
    @settings(derandomize=True, deadline=None, database=None, max_examples=60)
    @given(
        rank=st.integers(1, 70),
        alpha=st.sampled_from([0.01, 1, 16, -3, 100_000]),
        size=st.sampled_from([1e-3, 1, 2000]),
        dtype=st.sampled_from([torch.float32, torch.float16, torch.bfloat16]),
        rslora=st.booleans(),
        quantize=st.booleans(),
    )
    def check(rank, alpha, size, dtype, rslora, quantize):
        torch.manual_seed(rank)
        a, b = (torch.randn(rank, 64) * size).to(dtype), (torch.randn(96, rank) * torch.rand(rank) * 5).to(dtype)
        plain.tensors = {f"{UP}.lora_A.weight": a, f"{UP}.lora_B.weight": b}
        plain.config |= {"r": rank, "lora_alpha": alpha, "use_rslora": rslora}
        verdict = plain.pack(fp8=quantize)
        (entry,), tensors = packed_tensors(plain.packed)
        assert entry.rank == rank and len(tensors["layers.1.up_proj.a"]) == math.ceil(rank / 16) * 16
        assert not any(tensor[rank:].any() for tensor in tensors.values())
        if dtype == torch.float32 and not quantize:
            a, b = a.bfloat16(), b.bfloat16()
        expected = alpha / (math.sqrt(rank) if rslora else rank) * b.double() @ a.double()
        error = float((delta(tensors, entry.module) - expected).norm() / expected.norm())
        if quantize:
            assert error < 0.06 and verdict.fp8_error == pytest.approx(error, rel=1e-3)
        else:
            assert error < 1e-7

    check()


def test_fp8_halves_the_factors_and_reports_the_worst_module(plain):
    size = plain.pack().size_bytes
    exact = packed_tensors(plain.packed)[1]
    verdict = plain.pack(fp8=True)
    entries, quantized = packed_tensors(plain.packed)
    errors = {
        module: float((delta(quantized, module) - delta(exact, module)).norm() / delta(exact, module).norm())
        for module in (entry.module for entry in entries)
    }
    assert verdict.dtype == "float8_e4m3" and verdict.size_bytes < 0.6 * size
    assert verdict.fp8_error_module == max(errors, key=errors.get)


def test_untrained_factors_quantise_to_zero(plain):
    plain.tensors = {key: tensor * ("lora_B" not in key) for key, tensor in plain.tensors.items()}
    assert plain.pack(fp8=True).fp8_error == 0
    assert not delta(packed_tensors(plain.packed)[1], "layers.0.q_proj").any()


def test_fp8_cast_rounds_like_torch_and_saturates():
    grid = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    ties = (grid[1:] + grid[:-1]) / 2
    beyond = torch.tensor([449, 464, 465, 1e30, torch.inf])
    values = torch.cat([grid, ties, ties.nextafter(grid[1:]), ties.nextafter(grid[:-1]), beyond])
    values = torch.cat([values, -values])
    expected = values.clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8).numpy()
    assert np.array_equal(fp8.encode(values.numpy()).view(np.uint8), expected)


def test_packed_file_is_plain_safetensors(odd):
    adapter = odd("tied-tokens-and-lora-head")
    adapter.pack(fp8=True)
    assert safetensors.torch.load(adapter.packed).keys() == read_packed(adapter.packed).tensors.keys()


_MEASURE = """
import sys
from pathlib import Path
from adapter_store.validation import validate
def peak():
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
before = peak()
verdict = validate({path.name: path for path in Path(sys.argv[1]).iterdir()}, sys.argv[2])
print(peak() - before, verdict.size_bytes, "torch" in sys.modules)
"""


def test_one_large_tensor_is_packed_in_bounded_memory_without_torch(plain, tmp_path):
    vocabulary, base = 1_200_000, tmp_path / "wide"
    base.mkdir()
    config = json.loads((plain.base / "config.json").read_text())
    (base / "config.json").write_text(json.dumps(config | {"vocab_size": vocabulary, "tie_word_embeddings": False}))
    head = torch.zeros(vocabulary, 64)
    safetensors.torch.save_file({"lm_head.weight": head.bfloat16()}, base / "model.safetensors")
    head[::2] = 0.1
    folder = write_adapter(tmp_path / "head", {f"{PREFIX}lm_head.weight": head}, plain.config)
    command = [sys.executable, "-c", _MEASURE, folder, base]
    growth, size, has_torch = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    assert int(size) == pytest.approx(vocabulary / 2 * (64 + 1) * 4, abs=1000)
    assert int(growth) < 200e6 < head.nbytes and has_torch == "False"
    for path in (*adapter_files(folder).values(), base / "model.safetensors"):
        path.unlink()
