"""Compiles and launches the 4-bit kernel alone, for one token and for prefill, on an absent H100. Prints JSON."""

import json

import torch

from loradock_kernels import tuning
from loradock_kernels.code_tables import INT4, NF4
from loradock_kernels.four_bit import FourBitMatrices, Section, four_bit_matmul
from tests.support.launcher import absent_gpu
from tests.support.machine_code import describe

ROWS = 4096
COLUMNS = 14336


def launch(table, span, dtype, zero_points):
    codes = torch.empty((1, ROWS, COLUMNS // 2), dtype=torch.uint8, device="meta")
    scales = torch.empty((1, COLUMNS // span, ROWS), dtype=dtype, device="meta")
    zeros = torch.empty_like(scales) if zero_points else None
    matrices = FourBitMatrices(codes, table, scales, zeros, span, (Section(0, ROWS, None),))
    for settings in (tuning.four_bit(1, 2), tuning.four_bit(1000, 2), tuning.four_bit_experts(64, 2)):
        four_bit_matmul(scales.new_empty((settings.block_m, COLUMNS)), matrices, None, settings)


if __name__ == "__main__":
    with absent_gpu(90) as gpu:
        launch(NF4, 64, torch.bfloat16, zero_points=False)
        launch(INT4, 128, torch.float16, zero_points=True)
    print(json.dumps(describe([kernel for kernel, _ in gpu.launches])))
