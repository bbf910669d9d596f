"""Allocates a CPU's weights in huge pages. Every step reads them all, which in small pages would miss the TLB."""

import math
import mmap
from contextlib import suppress

import torch
from torch import Tensor

from loradock.settings import MIB

_BLOCK_BYTES = 64 * MIB  # what is never written of a block takes no memory
_SHARED_BELOW = 8 * MIB  # a small model's matrices are less than one huge page each
_CACHE_LINE = 64


class HugePages:
    """Allocates tensors from blocks of huge pages. A block is freed with the last tensor in it."""

    def __init__(self) -> None:
        self._rest = torch.empty(0, dtype=torch.uint8)

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        return self._take(size).view(dtype).view(shape)

    def _take(self, size: int) -> Tensor:
        if size >= _SHARED_BELOW:
            return map_zeros(size)
        if size > len(self._rest):
            self._rest = map_zeros(_BLOCK_BYTES)
        taken = self._rest[:size]
        self._rest = self._rest[math.ceil(size / _CACHE_LINE) * _CACHE_LINE :]
        return taken


def map_zeros(size: int) -> Tensor:
    """Returns bytes that the system provides, zeroed, as they are first touched."""
    block = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with suppress(OSError):  # a kernel without huge pages
        block.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(block, dtype=torch.uint8)
