"""What only the CPU's kernels have. The other files here hold them to the same formulas as the rest."""

import os
import subprocess
import sys
from itertools import product

import numba
import numpy as np
import pytest
import torch

from loradock_kernels import reference
from loradock_kernels.backends import TorchOps
from loradock_kernels.code_tables import E2M1, INT4, NF4
from loradock_kernels.cpu import scalars
from loradock_kernels.cpu.compiling import has_feature
from loradock_kernels.cpu.ops import CpuOps
from loradock_kernels.four_bit import Section
from loradock_kernels.panels import Coding, Panels, pack_nibbles, to_panels
from loradock_kernels.tuning import PANELS

IMPLEMENTATIONS = {"cpu": CpuOps, "fallback": TorchOps, "reference": lambda: reference}


def pack_panels(weight):
    return Panels(to_panels(weight), weight.shape[1])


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


TABLES = {"int4": INT4, "e2m1": E2M1, "nf4": NF4}


def coded_weight(form, rounds, count, rows, columns):
    """Returns panels, and the weights that they stand for in fp64 with their columns in the inputs' order."""
    kind, span, *extras = form
    spans = -(-columns // span)
    scales = 0.5 + torch.rand(count, rows, spans)
    zeros = torch.randint(-3, 4, scales.shape).float() if "zeros" in extras else None
    table = None
    if kind == "fp8":
        stored = values = (torch.randn(count, rows, columns) * torch.logspace(-3, 2, columns)).to(torch.float8_e4m3fn)
    elif kind == "int8":
        values = torch.randint(-127, 128, (count, rows, columns), dtype=torch.int8)
        stored = values.clone().view(torch.int32)
    else:
        table = torch.tensor(TABLES[kind])
        table = (table * (127 / table.abs().max())).round().to(torch.int8) if rounds else table
        codes = torch.randint(0, 16, (count, rows, columns), dtype=torch.uint8)
        stored, values = pack_nibbles(codes), table[codes.int()]
    by_column = torch.arange(columns) // span
    weight = (values.double() - (0 if zeros is None else zeros[:, :, by_column])) * scales[:, :, by_column]
    sections = ()
    if "reordered" in extras:
        orders = [torch.rand(count, columns).argsort(1) for _ in range(2)]
        sections = (Section(0, 20, orders[0].int()), Section(20, rows - 20, orders[1].int()))
        for (first, size, _), order in zip(sections, orders, strict=True):
            own = weight[:, first : first + size]
            own.copy_(own.gather(2, order.argsort(1)[:, None].expand_as(own)))
    coding = Coding(to_panels(scales), span, None if zeros is None else to_panels(zeros), table, rounds, sections)
    return Panels(to_panels(stored.clone()), rows, coding), weight


CODED = [("int8", 64), ("nf4", 64), ("int4", 128, "zeros", "reordered"), ("e2m1", 16)]


@pytest.mark.parametrize(("form", "rounds"), [*product(CODED, (False, True)), (("fp8", 128), False)], ids=str)
def test_coded_weights_are_multiplied_as_the_numbers_that_they_stand_for(ops, form, rounds):
    panels, weight = coded_weight(form, rounds, 3, 70, 192)
    # Rounding changes none of these inputs, since each group has a value of 127 units.
    x = torch.where(torch.rand(23, 192) < 0.7, 127, torch.randint(0, 128, (23, 192))) * (
        torch.randn(23, 192).sign() / 4
    )
    limit = 1e-6 * float((x.abs().double() @ weight[0].abs().T).max())
    for rows in (1, 23):
        found = ops.panel_matmul(x[:rows], panels, None, PANELS)
        torch.testing.assert_close(found.double(), x[:rows].double() @ weight[0].T, atol=limit, rtol=0)
    experts = torch.randint(-1, 3, (46,), dtype=torch.int32)
    found = ops.panel_matmul(x, panels, TorchOps.group(experts, 3, 16), PANELS)
    expected = torch.einsum("pk,pnk->pn", x.double().repeat_interleave(2, 0), weight[experts])
    torch.testing.assert_close(found[experts >= 0].double(), expected[experts >= 0], atol=limit, rtol=0)


def test_inputs_are_rounded_by_groups_and_a_nan_or_an_infinity_spoils_only_its_own_row(ops):
    panels, weight = coded_weight(("int8", 64), True, 1, 40, 128)
    x = torch.randn(5, 128) * torch.tensor([1e-3, 1e3]).repeat_interleave(64)
    x[1, :64], x[2, 3], x[3, 70] = 0, torch.nan, -torch.inf
    found = ops.panel_matmul(x, panels, None, PANELS)
    units = x.view(5, 2, 64).abs().amax(2).double().clamp(min=1e-30).repeat_interleave(64, 1) / 127
    expected = ((x / units).round() * units) @ weight[0].T
    torch.testing.assert_close(
        found[[0, 1, 4]].double(), expected[[0, 1, 4]], atol=1e-5 * float(expected[0].abs().max()), rtol=0
    )
    assert not found[2:4].isfinite().any()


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


AVX2 = ["avx2", "fma", "f16c"]
ALL_KERNELS = ("cpu", "fused", "attention", "lora", "sampling", "filters", "experts", "delta_net")
OTHER_CHIPS = {
    "AVX2": ("haswell", AVX2, ALL_KERNELS),
    "SSE2 without F16C": ("x86-64", [], ALL_KERNELS),
    "AVX-VNNI": ("haswell", [*AVX2, "avxvnni"], ["cpu"]),
    "AVX-512 without VNNI": ("skylake-avx512", [*AVX2, "avx512f", "avx512bw"], ["cpu"]),
}


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize(("chip", "features", "tested"), OTHER_CHIPS.values(), ids=OTHER_CHIPS)
def test_the_kernels_are_right_on_other_processors(chip, features, tested, pytestconfig, tmp_path):
    if not all(map(has_feature, ["sse2", *features])):
        pytest.skip(f"needs an x86 processor with {features}")
    other = {"NUMBA_CPU_NAME": chip, "NUMBA_CPU_FEATURES": ",".join(f"+{name}" for name in features)}
    other["ATEN_CPU_CAPABILITY"] = "avx512" if "avx512f" in features else "avx2"
    environment = os.environ | other | {"NUMBA_CACHE_DIR": str(tmp_path), "OMP_NUM_THREADS": "2"}
    files = [f"tests/loradock_kernels/test_{name}.py" for name in tested]
    chosen = ["-m", "not slow", "-k", "not triton and not fallback and not reference"]
    command = [sys.executable, "-m", "pytest", "-q", *chosen, *files]
    done = subprocess.run(command, env=environment, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:]


def test_the_kernels_keep_to_the_threads_that_torch_was_given():
    program = """
import threading, torch
from loradock_kernels.cpu.ops import CpuOps
for threads in (1, 3, 2):
    torch.set_num_threads(threads)
    CpuOps.cap_logits(torch.zeros(1, 1), 1)
    print(threading.active_count())
"""
    assert subprocess.check_output([sys.executable, "-c", program]).split() == [b"1", b"3", b"2"]
