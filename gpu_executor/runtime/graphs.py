"""Which step shapes have a CUDA graph, and capturing them. A step is padded to the next such shape."""

from bisect import bisect_left
from collections.abc import Callable

import torch

from gpu_executor.runtime.inputs import StepShape, Variant
from gpu_executor.runtime.step import Limits

Replay = Callable[[], None]
Capture = Callable[[Callable[[], object]], Replay]

# Padding is nearly free while a step is bound by reading weights, so small sizes can be far apart.
_DECODE_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768)
# Beyond the last, a step of an 8B model takes longer than the host needs to launch its kernels one by one.
_MIXED_SIZES = (32, 64, 128, 192, 256, 320, 384, 448, 512, 640, 768, 896, 1024, 1280, 1536, 1792, 2048)


class GraphShapes:
    def __init__(self, limits: Limits) -> None:
        self._max_batch = limits.max_batch
        self._sizes = {
            True: _up_to(_DECODE_SIZES, min(limits.max_batch, limits.max_step_tokens)),
            False: _up_to(_MIXED_SIZES, min(_MIXED_SIZES[-1], limits.max_step_tokens)),
        }

    def all(self) -> list[StepShape]:
        """Largest first, so that the others fit in the memory that it leaves behind."""
        shapes = [
            self._shape(size, decode, v) for decode, sizes in self._sizes.items() for size in sizes for v in Variant
        ]
        return sorted(shapes, reverse=True)

    def padded(self, shape: StepShape) -> StepShape | None:
        sizes = self._sizes[shape.decode]
        index = bisect_left(sizes, shape.tokens)
        return self._shape(sizes[index], shape.decode, shape.variant) if index < len(sizes) else None

    def _shape(self, tokens: int, decode: bool, variant: Variant) -> StepShape:
        return StepShape(tokens, min(tokens, self._max_batch), decode, variant)


def _up_to(sizes: tuple[int, ...], limit: int) -> list[int]:
    return [size for size in sizes if size < limit] + [limit]


def cuda_capture() -> Capture:
    """Captures on the current stream. The graphs share their memory, which is safe because only one runs at a time
    and each leaves its result in a buffer outside of it."""
    memory = torch.cuda.graph_pool_handle()

    def capture(forward: Callable[[], object]) -> Replay:
        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        graph.capture_begin(pool=memory, capture_error_mode="thread_local")
        try:
            forward()
        finally:
            graph.capture_end()
        return graph.replay

    return capture
