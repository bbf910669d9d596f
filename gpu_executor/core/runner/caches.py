"""Allocates what layers keep of earlier tokens: KV pages, and recurrent states."""

import math
from collections.abc import Sequence

import torch

from gpu_executor.core.runner.step import EngineLimits
from loradock.model.description import Attention, DeltaNet, Model
from loradock_kernels.rope import LayerCache
from loradock_kernels.sequences import LayerState
from loradock_kernels.tuning import PAGE_TOKENS


def state_bytes(blocks: Sequence[DeltaNet]) -> int:
    """Returns the size of one state in all of these layers."""
    return sum(math.prod(shape) for block in blocks for shape in block.state_shapes) * torch.float32.itemsize


class StatePool:
    """Holds all states. The layers share one tensor of each kind, so that clearing a state takes two launches."""

    def __init__(self, blocks: Sequence[DeltaNet], count: int, memory: torch.Tensor) -> None:
        """Takes `memory`, which is zeros of uint8 [count * state_bytes(blocks)]."""
        inputs_shape, memory_shape = blocks[0].state_shapes
        values = memory.view(torch.float32)
        end = len(blocks) * count * math.prod(memory_shape)
        self._memory = values[:end].view(len(blocks), count, *memory_shape)
        self._inputs = values[end:].view(len(blocks), count, *inputs_shape)
        self.layers = [LayerState(*tensors) for tensors in zip(self._inputs, self._memory, strict=True)]

    def clear(self, state: int) -> None:
        """Zeroes the state on the steps' own stream, so after every step that was launched and before the next."""
        for tensor in self.tensors_of(state):
            tensor.zero_()

    def tensors_of(self, state: int) -> list[torch.Tensor]:
        return [self._inputs[:, state], self._memory[:, state]]


def new_caches(
    model: Model, limits: EngineLimits, kv_dtype: torch.dtype, states: StatePool | None, device: torch.device
) -> list[LayerCache | LayerState]:
    """Returns what each layer keeps of earlier tokens. A layer that reads another's KV gets that one's cache."""
    layer_states = iter(states.layers if states else ())
    caches: list[LayerCache | LayerState] = []
    for layer in model.layers:
        mixer = layer.mixer
        if not isinstance(mixer, Attention):
            caches.append(next(layer_states))
        elif mixer.kv_layer is not None:
            caches.append(caches[mixer.kv_layer])
        else:
            pages = limits.window_pages if limits.slides(mixer.window) else limits.kv_pages
            caches.append(_new_cache(mixer, pages, kv_dtype, device))
    return caches


def copy_page(caches: Sequence[LayerCache | LayerState], source: int, target: int) -> None:
    """Copies a KV page in every layer, on the steps' own stream."""
    for cache in caches:
        for tensor in cache if isinstance(cache, LayerCache) else ():
            if tensor is not None:
                pages = tensor.unflatten(0, (-1, PAGE_TOKENS))
                pages[target] = pages[source]


def _new_cache(attention: Attention, pages: int, dtype: torch.dtype, device: torch.device) -> LayerCache:
    heads = (pages * PAGE_TOKENS, attention.kv_heads)
    tensors = [torch.empty((*heads, attention.head_dim), dtype=dtype, device=device) for _ in "kv"]
    if dtype == torch.float8_e4m3fn:
        tensors += [torch.empty(heads, device=device) for _ in "kv"]
    return LayerCache(*tensors)
