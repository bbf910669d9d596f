"""Pools hidden states and applies an adapter's task head to them, in fp32. See loradock/formats/task_head.py."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from gpu_executor.core.runner.pool import AdapterPool
from gpu_executor.protocol import Pooling
from loradock.formats.task_head import HeadLayer, tensor_shapes

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "identity": lambda x: x,
    "tanh": torch.tanh,
    "relu": torch.relu,
    "gelu": functional.gelu,
    "silu": functional.silu,
    "sigmoid": torch.sigmoid,
}
_BLOCK_TOKENS = 256  # so many tokens' hidden states are widened at once, which the memory plan need not count


class TaskHeads:
    def __init__(self, pool: AdapterPool) -> None:
        self._pool = pool
        # By request row: what the earlier chunks of a prompt have pooled. The next chunk is launched before the last
        # one is collected, so this stays on the device.
        self._partial: dict[int, Tensor] = {}

    def pool(self, pooling: Pooling, row: int, position: int, hidden: Tensor) -> Tensor | None:
        """Takes a chunk's hidden states, from `position` on. Returns the head's input, or None until that is whole."""
        positions = pooling.positions
        first = max(position, positions.start)
        hidden = hidden[first - position :]
        if pooling.mode == "none":
            return hidden
        pooled = hidden.amax(0).float() if pooling.mode == "max" else _weighted_sum(pooling, first, hidden)
        earlier = self._partial.pop(row, None)
        if first > positions.start:  # otherwise it is left from a request that was cancelled or preempted
            assert earlier is not None
            pooled = torch.maximum(earlier, pooled) if pooling.mode == "max" else earlier + pooled
        if first + len(hidden) == positions.stop:
            return pooled[None]
        self._partial[row] = pooled
        return None

    def apply(self, layers: Sequence[HeadLayer], slot: int, rows: Tensor) -> Tensor:
        """Returns the head's output for `rows` [n, hidden], as a new fp32 tensor."""
        tensors = self._pool.task_head(slot, tensor_shapes(layers, rows.shape[1]))
        return torch.cat([_through(layers, tensors, block.float()) for block in rows.split(_BLOCK_TOKENS)])


def _weighted_sum(pooling: Pooling, first: int, hidden: Tensor) -> Tensor:
    """Returns these tokens' part of the mean."""
    positions = pooling.positions
    if pooling.mode != "weighted_mean":
        divisor = math.sqrt(len(positions)) if pooling.mode == "sqrt_mean" else len(positions)
        return hidden.sum(0, dtype=torch.float32) / divisor
    weights = torch.arange(first + 1, first + len(hidden) + 1, dtype=torch.float32, device=hidden.device)
    weights /= (positions.start + 1 + positions.stop) * len(positions) / 2
    blocks = zip(weights.split(_BLOCK_TOKENS), hidden.split(_BLOCK_TOKENS), strict=True)
    return torch.stack([own @ block.float() for own, block in blocks]).sum(0)


def _through(layers: Sequence[HeadLayer], tensors: Sequence[Tensor], x: Tensor) -> Tensor:
    remaining = iter(tensors)
    for layer in layers:
        x = functional.linear(x, next(remaining), next(remaining) if layer.bias else None)
        x = _ACTIVATIONS[layer.activation](x)
    return x
