"""The operations' arguments as the arrays that kernels take. None of them is copied."""

import numpy as np
import torch
from torch import Tensor

from loradock_kernels.cpu.compiling import Floats, Ints
from loradock_kernels.norm import Norm, weights_torch
from loradock_kernels.pool import Pool

NO_FLOATS = np.empty((0, 0), np.float32)


def array(values: Tensor) -> np.ndarray:
    """Returns a numpy view, and keeps it on the tensor: making a step's 1,700 takes a tenth of a small model's time."""
    view = values.__dict__.get("array")
    if view is None:
        view = values.__dict__["array"] = values.numpy()
    return view


def tensor(values: np.ndarray) -> Tensor:
    result = torch.from_numpy(values)
    result.__dict__["array"] = values
    return result


def pool_arrays(pool: Pool) -> tuple[Ints, Floats, np.ndarray]:
    """Returns the slot table from the pool's module on, and its memory as floats and as bytes."""
    floats = array(pool.f32)
    return array(pool.entries), floats, floats.view(np.uint8)


def norm_arrays(norm: Norm | None) -> tuple[Floats, float]:
    """Returns a norm's weights, in one row for all or one for each, and its eps. For no norm there is no row."""
    if norm is None:
        return NO_FLOATS, 0.0
    weights = array(weights_torch(norm))
    return weights.reshape(-1, weights.shape[-1]), norm.eps
