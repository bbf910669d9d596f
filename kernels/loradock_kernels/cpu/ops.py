"""`Ops` on a CPU, for fp32 activations. What takes a step's time has a kernel, and the rest are torch fallbacks."""

import logging

import numba
import torch

from loradock_kernels.backends import TorchOps
from loradock_kernels.cpu import attention, lora, matmul, rope, rows

log = logging.getLogger(__name__)


class CpuOps(TorchOps):
    add_norm = staticmethod(rows.add_norm)
    rope = staticmethod(rope.rope)
    attention = staticmethod(attention.attention)
    activate = staticmethod(rows.activate)
    add_up = staticmethod(rows.add_up)
    shrink = staticmethod(lora.shrink)
    expand = staticmethod(lora.expand)
    panel_matmul = staticmethod(matmul.panel_matmul)
    adapted_matmul = staticmethod(lora.adapted_matmul)

    def __init__(self) -> None:
        """Gives the calling thread, which must be the one that runs the kernels, as many cores as torch has."""
        numba.set_num_threads(min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS))
        if numba.threading_layer() == "workqueue":
            log.warning("Numba finds no OpenMP, so a step takes several times as long. Install libgomp1 (or libgomp).")
