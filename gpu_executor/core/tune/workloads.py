"""Makes the steps on which launch settings are timed: whole steps of the model, with an adapter on every request.

A kernel timed alone would find its weights in the L2 cache, and would not share the card with the other stream.
"""

import mmap
from itertools import cycle, islice
from typing import NamedTuple

import torch

from gpu_executor.core.runner.runtime import Runtime
from gpu_executor.core.runner.step import Step
from gpu_executor.core.self_check.loading import device_target
from gpu_executor.core.self_check.made_up import MadeUp
from gpu_executor.core.self_check.requests import Requests
from loradock.formats.device_adapter import DeviceAdapter
from loradock_kernels.table import NO_SLOT


class _Mix(NamedTuple):
    requests: int
    adapters: int
    tokens: int  # of each request, in this step
    context: int  # of each request, with those


# A choice is timed on the steps of the first group that depends on it.
_GPU_GROUPS = (
    (
        _Mix(1, 1, 1, 512),
        _Mix(8, 8, 1, 4096),
        _Mix(16, 16, 1, 512),
        _Mix(32, 8, 1, 512),
        _Mix(32, 16, 1, 512),
        _Mix(64, 64, 1, 512),
    ),
    (_Mix(8, 8, 512, 512), _Mix(1, 1, 4096, 32768)),
    (_Mix(1, 1, 192, 192),),
)
_CPU_GROUPS = ((_Mix(1, 1, 1, 128), _Mix(16, 16, 1, 128)), (_Mix(1, 1, 256, 1024),))


class Workload(NamedTuple):
    name: str
    step: Step


class Workloads:
    """Fills the pool and the KV cache for the timed steps, so the runtime can serve nothing afterwards."""

    def __init__(self, runtime: Runtime, host_cache: mmap.mmap) -> None:
        self._runtime = runtime
        self._requests = Requests(runtime)
        groups = _GPU_GROUPS if runtime.hardware.triton else _CPU_GROUPS
        slots = _load_adapters(runtime, host_cache, max(mix.adapters for group in groups for mix in group))
        # Tight limits can make two mixes the same.
        self.groups = [
            [*{one.name: one for one in (self._of(mix, slots) for mix in group)}.values()] for group in groups
        ]
        self.reset()

    @property
    def all(self) -> list[Workload]:
        return [workload for group in self.groups for workload in group]

    def reset(self) -> None:
        """Replaces whatever a faulty kernel has left in the KV cache and the states."""
        steps = [workload.step.chunks for workload in self.all]
        self._requests.fill_pages(max(steps, key=self._requests.count_pages))
        for state in self._requests.states(max(steps, key=len)):
            state.zero_()

    def _of(self, mix: _Mix, slots: list[int]) -> Workload:
        own = list(islice(cycle(slots[: mix.adapters] or [NO_SLOT]), mix.requests))
        chunks = self._requests.ending_at(own, mix.tokens, mix.context, stand_ins=mix.context)
        tokens = len(chunks[0].ids)
        adapters = len({chunk.slot for chunk in chunks} - {NO_SLOT})
        what = f"decode {len(chunks)}" if tokens == 1 else f"prefill {len(chunks)} x {tokens}"
        name = f"{what}, adapters {adapters}, context {chunks[0].position + tokens}"
        return Workload(name, Step(chunks, extras=False))


def _load_adapters(runtime: Runtime, host_cache: mmap.mmap, wanted: int) -> list[int]:
    """Fills as many slots as fit with copies of one adapter, every second one in FP8. Returns the slots."""
    made_up = MadeUp(runtime.model, runtime.runner.max_rank, range(len(runtime.model.layers)))
    adapters = [DeviceAdapter(made_up.usual(dtype), device_target(runtime)) for dtype in ("BF16", "F8_E4M3")]
    size = max(adapter.size for adapter in adapters)
    count = min(wanted, runtime.limits.max_slots, runtime.pool.size // size) if size <= len(host_cache) else 0
    for first, adapter in enumerate(adapters[:count]):
        adapter.write(memoryview(host_cache))
        for slot in range(first, count, len(adapters)):
            runtime.pool.load(slot, slot * size, adapter.size, 0)
        torch.get_device_module(runtime.hardware.device).synchronize()
    return list(range(count))
