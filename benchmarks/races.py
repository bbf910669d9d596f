"""Repeats the 4-bit product 1,000 times beside other work, and counts the results that differ in any bit.

NVIDIA's assembler once gave this kernel a race: see kernels/loradock_kernels/hazards.py.
"""

from collections.abc import Iterator
from dataclasses import replace

import torch

from benchmarks.report import Row, finish
from gpu_executor.core.runner.hardware import find_hardware
from gpu_executor.core.self_check.errors import LIMITS, relative_error
from loradock_kernels import reference, tuning
from loradock_kernels.backends import TorchOps, TritonOps
from loradock_kernels.code_tables import NF4
from loradock_kernels.four_bit import FourBitMatrices, Section

SETTINGS = {
    "one token": (1, tuning.four_bit(1, 2)),
    "a batch": (64, tuning.four_bit(64, 2)),
    "a prompt": (1024, tuning.four_bit(1024, 2)),
    "a prompt, in the tiles of experts": (1024, tuning.four_bit_experts(64, 2)),
    "a prompt, through cuBLAS": (1024, replace(tuning.four_bit(1024, 2), library=True)),
}


def rows() -> Iterator[Row]:
    hardware = find_hardware("auto")
    device = hardware.device
    ops, size, repeats = (TritonOps, 4096, 1000) if hardware.gpu else (TorchOps, 64, 3)
    codes = torch.randint(256, (1, size, size // 2), dtype=torch.uint8, device=device)
    scales = torch.randn((1, size // 64, size), device=device).bfloat16()
    matrices = FourBitMatrices(codes, NF4, scales, None, 64, (Section(0, size, None),))
    streams = torch.get_device_module(device)
    other_stream, other_work = streams.Stream(), torch.zeros((size, size), device=device)
    for name, (tokens, settings) in SETTINGS.items():
        x = torch.randn((tokens, size), device=device).bfloat16()
        first = ops.four_bit_matmul(x, matrices, None, settings)
        error = relative_error(first, reference.four_bit_matmul(x, matrices, None, settings))
        yield Row(f"4-bit product, {name}: error", error, "of a row's peak", LIMITS[torch.bfloat16])
        differing = torch.zeros((), dtype=torch.int64, device=device)
        for _ in range(repeats):
            with streams.stream(other_stream):
                other_work += 1
            differing += (ops.four_bit_matmul(x, matrices, None, settings) != first).any()
        yield Row(f"4-bit product, {name}: other results", int(differing), f"of {repeats:,}", 0)


if __name__ == "__main__":
    finish(rows())
