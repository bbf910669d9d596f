"""Which step shapes have a CUDA graph, and capturing them. A step is padded to the next such shape."""

import gc
from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import torch

from gpu_executor.core.runner.meter import release_memory
from gpu_executor.core.runner.shapes import StepShape, Variant
from gpu_executor.core.runner.step import EngineLimits
from loradock_kernels.tuning import VectorTuning

Replay = Callable[[], object]
Capture = Callable[[Callable[[], object]], Replay]

# Padding is nearly free while a step is bound by reading weights, so small sizes can be far apart.
_DECODE_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768)
# Beyond the last, a step of an 8B model takes longer than the host needs to launch its kernels one by one.
_MIXED_SIZES = (32, 64, 128, 192, 256, 320, 384, 448, 512, 640, 768, 896, 1024, 1280, 1536, 1792, 2048)
# A size has a second graph for this share of the adapters that it can hold, which launches fewer empty tiles.
_FEW_ADAPTERS = 0.25
_EXPERT_ADAPTERS = (2, 8)


class GraphShapes:
    def __init__(self, limits: EngineLimits, has_experts: bool, vectors: VectorTuning) -> None:
        self._vectors = vectors
        self._limits = limits
        self._has_experts = has_experts
        self._sizes = {
            True: _up_to(_DECODE_SIZES, min(limits.max_batch, limits.max_step_tokens)),
            False: _up_to(_MIXED_SIZES, min(_MIXED_SIZES[-1], limits.max_step_tokens)),
        }
        self._shapes = {
            (size, decode): self.variants(size, decode) for decode, sizes in self._sizes.items() for size in sizes
        }

    def all(self) -> list[StepShape]:
        """Largest first, so that the others fit in the memory that it leaves behind."""
        return sorted((shape for shapes in self._shapes.values() for shape in shapes), reverse=True)

    def largest(self) -> list[StepShape]:
        """Returns every variant of the largest step with prompts and of the largest decode step."""
        return [shape for decode in (False, True) for shape in reversed(self._shapes[self._sizes[decode][-1], decode])]

    def padded(self, shape: StepShape) -> StepShape | None:
        sizes = self._sizes[shape.decode]
        index = bisect_left(sizes, shape.tokens)
        if index == len(sizes):
            return None
        return next(one for one in self._shapes[sizes[index], shape.decode] if one.variant.covers(shape.variant))

    def variants(self, tokens: int, decode: bool) -> list[StepShape]:
        """The shapes that between them hold every step of this size, cheapest first."""
        draws = min(tokens, self._limits.max_batch)
        most = min(draws, self._limits.max_slots)
        plain = [Variant(most)]
        if decode and most >= self._vectors.min_adapters:
            most_tiled = max(self._vectors.min_adapters - 1, int(self._vectors.max_tiled_fraction * tokens))
            plain = [Variant(min(most, most_tiled)), Variant(most, vectors=True)]
        variants = [Variant()]
        if (few := int(most * _FEW_ADAPTERS)) > 1:
            variants.append(Variant(few))
        variants += plain
        if self._has_experts and not decode:
            # In a prompt each further adapter adds a tile for every expert, so these come in finer steps.
            variants += [Variant(count, experts=True) for count in _EXPERT_ADAPTERS if count < most]
        if self._has_experts:
            variants += [variant._replace(experts=True) for variant in plain]
        variants += [variant._replace(extras=True) for variant in plain]
        if self._has_experts:
            variants += [variant._replace(extras=True, experts=True) for variant in plain]
        return [StepShape(tokens, draws, decode, variant) for variant in variants]


def _up_to(sizes: tuple[int, ...], limit: int) -> list[int]:
    return [size for size in sizes if size < limit] + [limit]


def cuda_capture() -> Capture:
    """Captures on the current stream. The graphs share their memory, which is safe because only one runs at a time
    and each leaves its result in a buffer outside of it."""
    release_memory()  # the allocator can release nothing during a capture
    memory = torch.cuda.graph_pool_handle()

    def capture(forward: Callable[[], object]) -> Replay:
        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        with _without_collection():
            graph.capture_begin(pool=memory, capture_error_mode="thread_local")
            try:
                forward()
            finally:
                _end_capture(graph, memory)
        return graph.replay

    return capture


def _end_capture(graph: torch.cuda.CUDAGraph, memory: tuple[int, int]) -> None:
    try:
        graph.capture_end()
    except RuntimeError:
        # Some versions of torch fail here before they tell the allocator, which would then never free anything.
        with suppress(RuntimeError):
            torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), memory)
        raise


@contextmanager
def _without_collection() -> Iterator[None]:
    """A collection that destroyed an old graph would invalidate the capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
