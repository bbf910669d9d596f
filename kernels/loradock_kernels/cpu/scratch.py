"""Keeps the memory of a step's tensors for the next step. Fresh memory would cost a fault for each page."""

import math
import weakref
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor


class Scratch:
    """Memory that is never given back. A tensor's block goes to the next one as soon as the tensor is gone."""

    def __init__(self) -> None:
        self.addresses: set[int] = set()
        self._free: dict[int, list[Tensor]] = defaultdict(list)  # by size

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        nbytes = math.prod(shape) * dtype.itemsize
        size = 1 << max(nbytes - 1, 63).bit_length()
        free = self._free[size]
        block = free.pop() if free else torch.empty(size, dtype=torch.uint8)
        self.addresses.add(block.data_ptr())
        lease = block.numpy()[:]  # which lives until the last view of the new tensor is gone
        weakref.finalize(lease, free.append, block)
        return torch.from_numpy(lease)[:nbytes].view(dtype).view(shape)
