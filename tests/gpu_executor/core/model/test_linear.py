"""Each weight format takes the weights that it should, weighs what it says, and multiplies like the stored weight."""

from dataclasses import replace

import pytest
import torch

from gpu_executor.core.model import linear
from gpu_executor.core.model.linear import Precision, WeightDevice, format_for
from gpu_executor.core.model.loading.nf4 import quantize_nf4
from gpu_executor.core.model.loading.pieces import StoredForm
from loradock_kernels.backends import TorchOps
from loradock_kernels.choices import Chip, Choices
from loradock_kernels.fp8 import activations_torch
from loradock_kernels.matmul import Matrices
from loradock_kernels.projection import read_torch

CPU = torch.device("cpu")
COLUMNS = 256
WIDENING = Precision(torch.float32, keep_fp8=False, quantize=False)
KEEPING = Precision(torch.float32, keep_fp8=True, quantize=False, keep_four_bit=True)
QUANTIZING = Precision(torch.float32, keep_fp8=True, quantize=True)
PANELS = Precision(torch.float32, keep_fp8=False, quantize=False, panels=True)


def stored_as(form, rows):
    """Returns a checkpoint's piece, and its values. `form` is "bf16", "nf4", or the span of FP8 scales."""
    weight = torch.randn(rows, COLUMNS).bfloat16()
    if form == "bf16":
        return Matrices(weight[None], None, COLUMNS), weight.float()
    if form == "nf4":
        codes = quantize_nf4(weight, CPU)
        return codes, torch.cat([*codes.widened(CPU)])
    weight, scales = weight.to(torch.float8_e4m3fn), 0.5 + torch.rand(COLUMNS // form, rows)
    return Matrices(weight[None], scales[None], form), weight.float() * scales.T.repeat_interleave(form, 1)


@pytest.mark.parametrize(
    ("form", "rows", "precision", "expected", "error"),
    [
        ("bf16", 48, WIDENING, linear.PlainLinear, 1e-5),
        ("bf16", 40, PANELS, linear.PanelLinear, 1e-5),
        ("bf16", 48, QUANTIZING, linear.Fp8ChannelLinear, 0.05),
        ("bf16", 40, QUANTIZING, linear.PlainLinear, 1e-5),  # FP8 tensor cores need multiples of 16
        (COLUMNS, 48, KEEPING, linear.Fp8ChannelLinear, 0.004),  # its GEMM gives bf16
        (128, 48, KEEPING, linear.Fp8BlockLinear, 1e-5),
        (16, 48, KEEPING, linear.PlainLinear, 1e-5),  # no FP8 dot is that short
        (128, 40, PANELS, linear.Fp8PanelLinear, 1e-5),
        ("bf16", 40, replace(PANELS, int8=True), linear.Int8PanelLinear, 0.01),
        ("bf16", 40, replace(PANELS, int8=True, round_inputs=True), linear.Int8PanelLinear, 0.01),
        ("nf4", 40, PANELS, linear.FourBitPanelLinear, 1e-5),
        ("nf4", 40, replace(PANELS, round_inputs=True), linear.FourBitPanelLinear, 0.01),
        ("nf4", 48, KEEPING, linear.FourBitLinear, 1e-5),
        ("nf4", 48, WIDENING, linear.PlainLinear, 1e-5),
    ],
)
def test_a_format_multiplies_like_the_stored_weight_and_weighs_what_it_says(form, rows, precision, expected, error):
    torch.manual_seed(0)
    piece, values = stored_as(form, rows)
    stored, device = StoredForm.of([piece], 1), WeightDevice(CPU, huge_pages=False)
    assert format_for(stored, precision) is expected
    layer = expected(expected.place([piece], stored, precision, device), None, 0, (rows,), device)
    order = torch.randperm(rows)
    layer.reorder_rows(order)

    x = activations_torch(torch.randn(3, COLUMNS), layer.fp8)
    inputs = x.narrow.data.float() * x.narrow.scales[:, None] if layer.fp8 else x.wide
    y = read_torch(layer.gemm(TorchOps(), x, Choices(Chip(triton=False, fp8=True), torch.float32), None))
    wanted = inputs @ values[order].T
    assert (y - wanted).norm() < error * wanted.norm()

    if issubclass(expected, linear.PanelLinear):
        panels = layer.matrices
        arrays = [panels.values, *([panels.coding.scales] if panels.coding else [])]
        placed = sum(array[0].mT.flatten(0, 1)[:rows].nbytes for array in arrays)  # without the last panel's padding
    else:
        placed = sum(field.nbytes for field in layer.matrices if isinstance(field, torch.Tensor))
    assert expected.nbytes(stored, precision) == pytest.approx(placed, rel=0.04)  # which leaves out FP8's scales
