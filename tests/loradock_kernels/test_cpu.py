"""What only the CPU's kernels have. The other files here hold them to the same formulas as the rest."""

import os
import subprocess
import sys

import numba
import numpy as np
import pytest
import torch

from loradock_kernels import reference
from loradock_kernels.backends import TorchOps
from loradock_kernels.cpu import scalars
from loradock_kernels.cpu.ops import CpuOps
from loradock_kernels.panels import pack_panels
from loradock_kernels.tuning import PANELS

IMPLEMENTATIONS = {"cpu": CpuOps, "fallback": TorchOps, "reference": lambda: reference}


@pytest.fixture(params=IMPLEMENTATIONS)
def ops(request, poisoned_memory):
    torch.manual_seed(0)
    return IMPLEMENTATIONS[request.param]()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize(("rows", "width"), [(1, 64), (15, 70), (77, 1)])
def test_stored_weights_are_multiplied_in_fp32_and_further_columns_are_left_alone(ops, dtype, rows, width):
    weight = (torch.randn(1, width, 50) * torch.logspace(-7, 2, 50)).to(dtype)
    x = torch.randn(rows, 50) / torch.logspace(-7, 2, 50)
    out = torch.full((rows, width + 3), -7.0)
    ops.panel_matmul(x, pack_panels(weight.clone()), None, PANELS, out)
    torch.testing.assert_close(out[:, :width].double(), x.double() @ weight[0].double().T, atol=1e-5, rtol=0)
    assert (out[:, width:] == -7).all()


def test_each_pair_meets_its_own_expert(ops):
    weight, x = torch.randn(3, 40, 24).bfloat16(), torch.randn(100, 24)
    experts = torch.randint(-1, 3, (200,), dtype=torch.int32)
    found = ops.panel_matmul(x, pack_panels(weight.clone()), TorchOps.group(experts, 3, 16), PANELS)
    expected = torch.einsum("pk,pnk->pn", x.repeat_interleave(2, 0), weight[experts].float())
    torch.testing.assert_close(found[experts >= 0], expected[experts >= 0], atol=1e-5, rtol=0)


def test_panels_read_like_the_matrix_and_take_over_its_memory():
    weight = torch.randn(1, 96, 8).bfloat16()
    before = weight[0].float()
    panels = pack_panels(weight)
    assert panels.values.data_ptr() == weight.data_ptr() and panels.values.dtype == torch.bfloat16
    assert torch.equal(panels[torch.arange(96)], before)


def test_exp_is_within_two_steps_of_fp32_and_keeps_a_nan():
    exp = numba.njit(lambda values: np.array([scalars.exp(value) for value in values]))
    x = np.linspace(-60, 88, 100_001, dtype=np.float32)
    np.testing.assert_allclose(exp(x), np.exp(x.astype(np.float64)), rtol=2**-22)
    np.testing.assert_array_equal(exp(np.array([-np.inf, -61, np.nan], np.float32)), [0, 0, np.nan])


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("chip", ["haswell", "x86-64"], ids=["AVX2", "SSE2 without F16C"])
def test_the_kernels_are_right_on_older_processors(chip, pytestconfig, tmp_path):
    if torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        pytest.skip("needs an x86 processor with AVX2")
    features = "+avx2,+fma,+f16c" if chip == "haswell" else ""
    older = {"NUMBA_CPU_NAME": chip, "NUMBA_CPU_FEATURES": features, "ATEN_CPU_CAPABILITY": "avx2"}
    environment = os.environ | older | {"NUMBA_CACHE_DIR": str(tmp_path), "OMP_NUM_THREADS": "2"}
    files = [f"tests/loradock_kernels/test_{name}.py" for name in ("cpu", "fused", "attention", "lora")]
    command = [sys.executable, "-m", "pytest", "-q", "-k", "not triton and not fallback and not reference", *files]
    done = subprocess.run(command, env=environment, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:]


@pytest.mark.parametrize("layer", ["omp", "workqueue"])
def test_a_machine_without_openmp_is_told_what_to_install(layer, monkeypatch, caplog):
    monkeypatch.setattr(numba, "threading_layer", lambda: layer)
    CpuOps()
    assert ("Install libgomp1" in caplog.text) == (layer == "workqueue")


def test_the_kernels_keep_to_the_threads_that_torch_was_given():
    program = """
import numba, torch
from loradock_kernels.cpu.ops import CpuOps
CpuOps()
print(torch.get_num_threads(), numba.get_num_threads())
"""
    environment = os.environ | {"OMP_NUM_THREADS": "1", "NUMBA_NUM_THREADS": "4"}
    assert subprocess.check_output([sys.executable, "-c", program], env=environment).split() == [b"1", b"1"]
