"""The recurrent state of every request row, in all of a model's DeltaNets."""

import math
from collections.abc import Sequence

import torch

from loradock.model.description import DeltaNet
from loradock_kernels.sequences import LayerState


def state_bytes(blocks: Sequence[DeltaNet]) -> int:
    """Of one row."""
    return sum(math.prod(shape) for block in blocks for shape in block.state_shapes) * torch.float32.itemsize


class StatePool:
    """The layers are alike, and share one tensor of each kind, so that clearing a row takes two launches."""

    def __init__(self, blocks: Sequence[DeltaNet], rows: int, memory: torch.Tensor) -> None:
        """memory: zeros, uint8 [rows * state_bytes(blocks)]."""
        inputs_shape, memory_shape = blocks[0].state_shapes
        values = memory.view(torch.float32)
        end = len(blocks) * rows * math.prod(memory_shape)
        self._memory = values[:end].view(len(blocks), rows, *memory_shape)
        self._inputs = values[end:].view(len(blocks), rows, *inputs_shape)
        self.layers = [LayerState(*tensors) for tensors in zip(self._inputs, self._memory, strict=True)]

    def clear(self, row: int) -> None:
        """On the steps' own stream, so after every step that was launched and before the next."""
        for tensor in self.of_row(row):
            tensor.zero_()

    def of_row(self, row: int) -> list[torch.Tensor]:
        return [self._inputs[:, row], self._memory[:, row]]
