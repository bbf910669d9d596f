"""Compiles and launches the DeltaNet's kernels and the gates alone, at Qwen3.5-27B's sizes, for an absent GPU.

`python -m tests.support.compile_delta_net CAPABILITY` prints their machine code's description, as JSON.
"""

import json
import sys

import torch

from loradock_kernels.backends import TritonOps
from loradock_kernels.choices import Chip, Choices
from loradock_kernels.delta_rule import Decay
from loradock_kernels.norm import Norm
from loradock_kernels.sequences import SEQUENCE_COLUMNS, Sequences
from tests.support.absent import TOKENS, adapted, floats, ints, tensor
from tests.support.launcher import absent_gpu
from tests.support.machine_code import describe


def launch_all(ops, choices):
    sequences = Sequences(ints(8, SEQUENCE_COLUMNS), ints(8, 4), prefill=True, warps=choices.delta_warps())
    widths = (2048, 2048, 6144)
    qkv = ops.convolve(adapted(10240), widths, floats(4, 10240), floats(8, 3, 10240), sequences, torch.bfloat16)
    recalled = ops.delta_rule(qkv, adapted(96), Decay(floats(48), floats(48)), floats(8, 48, 128, 128), sequences)
    ops.gated_norm(recalled, adapted(6144), Norm(tensor(128), 1e-6))
    ops.gate_attention(tensor(TOKENS, 24, 256), adapted(14336))
    ops.add_gated(tensor(TOKENS, 2048), adapted(2048), adapted(1))


if __name__ == "__main__":
    capability = int(sys.argv[1])
    with absent_gpu(capability) as gpu:
        launch_all(TritonOps(), Choices(Chip(True, True, divmod(capability, 10)), torch.bfloat16))
    print(json.dumps(describe([kernel for kernel, _ in gpu.launches])))
