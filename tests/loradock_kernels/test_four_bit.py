import json
import os
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from loradock_kernels import four_bit, tuning
from loradock_kernels.code_tables import E2M1, INT4, NF4
from loradock_kernels.four_bit import FourBitMatrices, Section, pack

ROWS = 38  # these fill no block
COLUMNS = 160


def matrices(target, count, table, span, zero_points=False, reordered=False, rows=ROWS, columns=COLUMNS):
    """The kernel's form, and the same weights in fp64."""
    codes = torch.randint(16, (count, rows, columns), dtype=torch.uint8)
    spans = torch.arange(columns) // span
    scales = target.random(count, int(spans[-1]) + 1, rows)
    zeros = torch.randint(-8, 8, scales.shape).to(scales) if zero_points else None
    weight = torch.tensor(table, dtype=torch.float64)[codes.long()]
    if zero_points:
        weight -= zeros.cpu().mT[:, :, spans]
    weight *= scales.cpu().mT[:, :, spans]
    sections = [Section(0, rows, None)]
    if reordered:
        sections = []
        for first, end in ((0, 21), (21, rows)):
            orders = torch.stack([torch.randperm(columns) for _ in range(count)])
            sections.append(Section(first, end - first, orders.to(target.device, torch.int32)))
            for matrix, order in zip(weight, orders, strict=True):
                matrix[first:end, order] = matrix[first:end].clone()
    return FourBitMatrices(pack(codes).to(target.device), table, scales, zeros, span, tuple(sections)), weight


@pytest.mark.parametrize("table", [INT4, E2M1, NF4], ids=["int4", "e2m1", "nf4"])
def test_every_byte_gives_exactly_its_two_values(ops, target, table):
    codes = torch.arange(256, dtype=torch.uint8).view(1, 16, 16)
    ones = torch.ones((1, 1, 16), dtype=target.dtype, device=target.device)
    stored = FourBitMatrices(codes.to(target.device), table, ones, None, 32, (Section(0, 16, None),))
    x = torch.eye(32, dtype=target.dtype, device=target.device)
    actual = ops.four_bit_matmul(x, stored, None, tuning.four_bit(len(x), x.itemsize))
    expected = torch.tensor(table)[torch.cat((codes[0] % 16, codes[0] // 16), 1).long()].T
    assert torch.equal(actual.to("cpu", target.dtype), expected.to(target.dtype))


@pytest.mark.parametrize(
    ("tokens", "form"),
    [
        (1, {"table": NF4, "span": 64, "columns": 608}),
        (3, {"table": E2M1, "span": 16}),
        (35, {"table": INT4, "span": 128, "zero_points": True, "reordered": True, "columns": 288}),
        (260, {"table": INT4, "span": 32, "zero_points": True}),
    ],
    ids=["nf4", "nvfp4", "act-order", "prefill"],
)
def test_dense_gemm(ops, target, tokens, form):
    stored, weight = matrices(target, 1, **form)
    x = target.random(tokens, weight.shape[2])
    actual = ops.four_bit_matmul(x, stored, None, tuning.four_bit(tokens, x.itemsize))
    target.assert_close(actual, x.double().cpu() @ weight[0].T)


@pytest.mark.parametrize(
    "form",
    [
        {"table": NF4, "span": 64, "columns": 288, "rows": 294},
        {"table": E2M1, "span": 16},
        {"table": INT4, "span": 128, "zero_points": True, "reordered": True},
    ],
    ids=["nf4", "nvfp4", "act-order"],
)
def test_a_matrix_that_is_widened_in_pieces_gives_the_same_gemm(target, form, monkeypatch):
    monkeypatch.setattr(four_bit, "WIDENED_VALUES", 1)
    stored, weight = matrices(target, 1, **form)
    x = target.random(9, weight.shape[2])
    actual = four_bit.four_bit_matmul(x, stored, None, replace(tuning.four_bit(300, x.itemsize), library=True))
    target.assert_close(actual, x.double().cpu() @ weight[0].T)


@pytest.mark.parametrize(("tile", "fanout", "reordered"), [(16, 2, True), (64, 2, False), (16, 1, False)])
def test_each_pair_takes_its_own_experts_codes_scales_and_order(ops, target, tile, fanout, reordered):
    stored, weight = matrices(target, 3, INT4, 32, zero_points=True, reordered=reordered)
    experts = torch.tensor([2, 0] * 3 + [2] * 16 + [-1] * 2)
    x = target.random(len(experts) // fanout, COLUMNS)
    groups = ops.group(target.ints(experts.tolist()), 3, tile)
    actual = ops.four_bit_matmul(x, stored, groups, tuning.four_bit_experts(tile, x.itemsize))
    expected = torch.einsum("pk,pnk->pn", x.double().cpu().repeat_interleave(fanout, 0), weight[experts])
    target.assert_close(actual[:-2], expected[:-2])


@pytest.fixture(scope="module")
def compiled(pytestconfig):
    command = [sys.executable, "-m", "tests.support.compile_four_bit"]
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    done = subprocess.run(command, env=environment, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout)


@pytest.mark.compiles
def test_prefill_on_an_h100_never_overwrites_the_weights_of_a_running_wgmma(compiled):
    large = [kernel for kernel in compiled if any(name.startswith("HGMMA") for name in kernel["instructions"])]
    assert len(large) == 4
    assert [kernel["hazards"] for kernel in large] == [[]] * 4


def test_decoding_on_an_h100_keeps_the_weights_in_registers_and_never_waits_for_a_scale(compiled):
    kernels = [kernel for kernel in compiled if kernel["constants"].get("BLOCK_M") == tuning.FOUR_BIT_FEW_ROWS]
    assert len(kernels) == 2
    for kernel in kernels:
        instructions = kernel["instructions"]
        assert kernel["spilled"] == 0
        assert kernel["registers"] <= 128
        assert any(name.startswith("HMMA") for name in instructions)
        assert "LDGSTS.E.BYPASS.128" in instructions
        assert not [name for name in instructions if name.startswith("LDG.") and "16" in name]
        # A thread looks up 64 weights in a turn, with two `prmt` each. Only the final sums go through shared memory.
        assert instructions["PRMT"] <= 2 * 64 + 8
        assert "STS.128" not in instructions
