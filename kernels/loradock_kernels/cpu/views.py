"""The operations' arguments as the arrays that kernels take. None of them is copied."""

import numpy as np

from loradock_kernels.cpu.compiling import Floats, Ints
from loradock_kernels.norm import Norm, weights_twin
from loradock_kernels.pool import Pool

NO_FLOATS = np.empty((0, 0), np.float32)


def pool_arrays(pool: Pool) -> tuple[Ints, Floats, np.ndarray]:
    """The slot table from the pool's module on, and its memory as floats and as bytes."""
    floats = pool.f32.numpy()
    return pool.entries.numpy(), floats, floats.view(np.uint8)


def norm_arrays(norm: Norm | None) -> tuple[Floats, float]:
    """Its weights, in one row for all or one for each, and its eps. For no norm there is no row."""
    if norm is None:
        return NO_FLOATS, 0.0
    weights = weights_twin(norm).numpy()
    return weights.reshape(-1, weights.shape[-1]), norm.eps
