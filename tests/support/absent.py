"""Arguments for kernels that are launched on an absent GPU. They have shapes and no values."""

import torch

from loradock_kernels import table
from loradock_kernels.pool import pool_views
from loradock_kernels.projection import Projection

TOKENS = 32


def tensor(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def floats(*shape):
    return tensor(*shape, dtype=torch.float32)


def ints(*shape):
    return tensor(*shape, dtype=torch.int32)


def adapted(width):
    pool = pool_views(tensor(4096, dtype=torch.uint8), ints(2, 3, table.FIELDS), torch.bfloat16, fp8=False)[0]
    return Projection(tensor(TOKENS, width), delta=tensor(TOKENS, width), slots=ints(TOKENS), pool=pool)
