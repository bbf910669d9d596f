"""Runs workloads under one set of launch settings: to compile it, to check it, and to time it."""

import math
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial

import torch

from gpu_executor.core.runner.faults import KernelFault
from gpu_executor.core.runner.graphs import Capture
from gpu_executor.core.runner.kernels import WatchedOps
from gpu_executor.core.runner.runtime import Runtime
from gpu_executor.core.runner.step import Step
from gpu_executor.core.runner.tuning_file import Tuned
from gpu_executor.core.self_check.errors import is_usable
from gpu_executor.core.self_check.made_up import checked_layers
from gpu_executor.core.self_check.report import Report
from gpu_executor.core.self_check.run import checked_runner
from loradock_kernels.choices import choice_is_for
from loradock_kernels.compiling import compile_only
from loradock_kernels.hazards import find_hazards

_SAMPLE_SECONDS = 0.02  # a short step repeats for this long, so that the wait at the end does not count

_hazards = cache(find_hazards)


class Trial:
    def __init__(self, runtime: Runtime, tuned: Tuned, steps: Sequence[Step], capture: Capture | None) -> None:
        self._runtime = runtime
        self._steps = steps
        self._runner = runtime.runner.with_settings_of(replace(runtime.kernels, tuned=tuned))
        if capture is not None:
            self._runner.capture_on_first_use(capture)
        self._layers = range(len(runtime.model.layers))
        self._repeats: list[int] = []

    def start_compiling(self) -> None:
        """Starts compiling the kernels of the steps. Call it inside `compile_only`."""
        ops = WatchedOps(self._runtime.kernels.primary, self._runtime.hardware.device, {})
        runner = self._runner.eager(ops, self._layers)
        for step in self._steps:
            runner.forward(step)

    def problem(self, choice: str) -> str | None:
        """Holds the kernels that this choice launches to the reference. Returns why they must not be used, or None."""
        runtime = self._runtime
        if runtime.kernels.compiles:
            with compile_only() as kernels:
                self.start_compiling()
            for kernel in kernels:
                if hazards := _hazards(kernel):
                    return f"{kernel.name} overwrites registers that a wgmma still reads, at {hazards[0]}"
        faults: dict[str, KernelFault] = {}
        layers = checked_layers(runtime.model, runtime.weights)
        runner = checked_runner(runtime, self._runner, layers, Report({}), faults, partial(choice_is_for, choice))
        for step in self._steps:
            runner.forward(step)
            if faults:
                return next(iter(faults.values())).finding
            if not is_usable(runner.logits[: len(step.chunks)]).any():
                return "the logits are not finite"
        return None

    def time(self) -> list[float]:
        """Returns the seconds that each step takes."""
        if not self._repeats:
            self._warm_up()
        return [self._seconds(step, repeats) for step, repeats in zip(self._steps, self._repeats, strict=True)]

    def _warm_up(self) -> None:
        kernels = self._runtime.kernels
        before = kernels.torch_calls
        if self._runner.has_graphs:  # a kernel's first launch must not fall into a capture
            for step in self._steps:
                self._runner.eager(kernels.ops, ()).forward(step)
        if kernels.torch_calls > before:
            self._runner.drop_graphs()
        for step in self._steps:
            self._runner.forward(step)
        self._repeats = [math.ceil(_SAMPLE_SECONDS / self._seconds(step, 1)) for step in self._steps]

    def _seconds(self, step: Step, repeats: int) -> float:
        synchronize = torch.get_device_module(self._runtime.hardware.device).synchronize
        synchronize()
        start = time.perf_counter()
        for _ in range(repeats):
            self._runner.forward(step)
        synchronize()
        return (time.perf_counter() - start) / repeats
