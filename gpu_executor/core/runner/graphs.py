"""Pads a step to the next shape that has a CUDA graph, and captures and replays those graphs.

A graph reads slots, ranks, types and lengths from device memory, so loading an adapter captures nothing. Sampling stays
outside of the graphs, so that requests can differ in it without multiplying the variants.
"""

import gc
import math
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial

import torch

from gpu_executor.core.runner.faults import GRAPHS, KernelFailure, KernelFault, crash_of
from gpu_executor.core.runner.inputs import Layout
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
# A size has a second graph for this fraction of the adapters that it can hold, which launches fewer empty tiles.
_FEW_ADAPTERS = 0.25
_EXPERT_ADAPTERS = (2, 8)
# Padding costs a CPU arithmetic, so it records each size of a decode step. Beyond this one, Python's share is small.
_MOST_RECORDED = 32
_RECORDED_MIXED_SIZES = (*range(2, 16), *range(16, 32, 2), *range(32, 65, 4))
_FEW_SAMPLES = 0.25  # of such a step's tokens. A prefill pays for the head only on those, and drafts need all


class GraphShapes:
    def __init__(self, limits: EngineLimits, has_experts: bool, vectors: VectorTuning, on_cpu: bool = False) -> None:
        self._vectors = vectors
        self._limits = limits
        self._has_experts = has_experts
        self._on_cpu = on_cpu
        self._sizes = {
            True: _up_to(_DECODE_SIZES, min(limits.max_batch, limits.max_step_tokens)),
            False: _up_to(_MIXED_SIZES, min(_MIXED_SIZES[-1], limits.max_step_tokens)),
        }
        if on_cpu:
            self._sizes = {
                True: [*range(1, min(self._sizes[True][-1], _MOST_RECORDED) + 1)],
                False: _up_to(_RECORDED_MIXED_SIZES, min(_RECORDED_MIXED_SIZES[-1], limits.max_step_tokens)),
            }
        self._shapes = {
            (size, decode): [
                shape._replace(samples=samples)
                for samples in self._sample_counts(size, decode)
                for shape in self.variants(size, decode)
            ]
            for decode, sizes in self._sizes.items()
            for size in sizes
        }

    def all(self) -> list[StepShape]:
        """Returns the shapes largest first, so that the others fit in the memory that the first leaves behind."""
        return sorted((shape for shapes in self._shapes.values() for shape in shapes), reverse=True)

    def largest(self) -> list[StepShape]:
        """Returns every variant of the largest prefill step and of the largest decode step."""
        return [shape for decode in (False, True) for shape in reversed(self._shapes[self._sizes[decode][-1], decode])]

    def padded(self, shape: StepShape) -> StepShape | None:
        """Returns the cheapest shape that holds the step, or None if the step is too long for a graph."""
        sizes = self._sizes[shape.decode]
        index = bisect_left(sizes, shape.tokens)
        if index == len(sizes):
            return None
        shapes = self._shapes[sizes[index], shape.decode]
        return next(one for one in shapes if one.samples >= shape.samples and one.variant.covers(shape.variant))

    def _sample_counts(self, size: int, decode: bool) -> list[int]:
        """Returns the numbers of outputs that graphs of this size have. Only steps with drafts pay for more rows."""
        limits = self._limits
        if decode:
            return [size]
        most = min(size, limits.max_samples)
        if self._on_cpu:
            return sorted({min(math.ceil(size * _FEW_SAMPLES), most), most})
        sizes = self._sizes[decode]
        holds_drafts = sizes.index(size) <= bisect_left(sizes, limits.max_samples)
        return sorted({min(size, limits.max_batch), most}) if holds_drafts else [min(size, limits.max_batch)]

    def variants(self, tokens: int, decode: bool) -> list[StepShape]:
        """Returns the shapes that between them hold every step of this size, cheapest first."""
        samples = min(tokens, self._limits.max_batch)
        most = min(samples, self._limits.max_slots)
        plain = [Variant(most)]
        if decode and most >= self._vectors.min_adapters:
            most_tiled = max(self._vectors.min_adapters - 1, int(self._vectors.max_tiled_fraction * tokens))
            plain = [Variant(min(most, most_tiled)), Variant(most, vectors=True)]
        variants = [Variant()]
        if (few := int(most * _FEW_ADAPTERS)) > 1:
            variants.append(Variant(few))
        variants += plain
        if self._has_experts and not decode:
            # In a prefill each further adapter adds a tile for every expert, so these come in finer steps.
            variants += [Variant(count, experts=True) for count in _EXPERT_ADAPTERS if count < most]
        if self._has_experts:
            variants += [variant._replace(experts=True) for variant in plain]
        variants += [variant._replace(extras=True) for variant in plain]
        if self._has_experts:
            variants += [variant._replace(extras=True, experts=True) for variant in plain]
        return [StepShape(tokens, samples, decode, variant) for variant in variants]


def _up_to(sizes: tuple[int, ...], limit: int) -> list[int]:
    return [size for size in sizes if size < limit] + [limit]


def _without_graph(forward: Replay) -> Replay:
    return forward


class Graphs:
    """The graphs of these layouts. Each is captured when it is first asked for."""

    def __init__(self, layouts: Mapping[StepShape, Layout], capture: Capture = _without_graph) -> None:
        self.layouts = layouts
        self._capture = capture
        self._replays: dict[StepShape, Replay] = {}

    def get(self, layout: Layout, forward: Callable[[Layout], object]) -> Replay:
        if layout.shape not in self._replays:
            self._replays[layout.shape] = self.capture(layout, forward)
        return self._replays[layout.shape]

    def capture(self, layout: Layout, forward: Callable[[Layout], object]) -> Replay:
        try:
            return self._capture(partial(forward, layout))
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise KernelFailure.of([KernelFault(GRAPHS, crash_of("capturing a graph", error))]) from error


def cuda_capture() -> Capture:
    """Returns a function that captures graphs on the current stream.

    The graphs share their memory. That is safe because only one runs at a time, and each leaves its result in a buffer
    outside of that memory.
    """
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
    """Pauses the garbage collector, which would invalidate a capture by destroying an old graph."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
