"""The real runner around a model that computes nothing, optionally as slow as an H100 at the targets.

`python -m benchmarks.idle serve ...` is the loradock command with such an engine behind its front.
"""

import mmap
import sys
import time
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch

from gpu_executor.core.runner import startup
from gpu_executor.core.runner.runner import ForwardedStep, Runner
from gpu_executor.core.runner.runtime import Runtime
from gpu_executor.core.runner.step import Launched, Masks, Result, Step
from gpu_executor.settings import RuntimeSettings

_start_runtime = startup.start_runtime


def idle_runtime(settings: RuntimeSettings, host_cache: mmap.mmap, *args: Any, is_predictable: bool = False) -> Runtime:
    """Inputs are packed and copied, and results read, as for any replayed graph. Tokens count upwards,
    unless `is_predictable` is set: they then stay the same, so that every draft is right."""
    sampled = torch.zeros((settings.max_batch + 256, 2))
    hidden = torch.zeros(())
    decoder = SimpleNamespace(embed=lambda *args: None, forward=lambda *args: hidden, logits=lambda *args: None)

    def sample(logits: torch.Tensor, *args: object) -> torch.Tensor:
        sampled[:, 0].add_(int(not is_predictable)).remainder_(runtime.model.vocab_size)
        return sampled[: len(logits)].clone()

    ops = SimpleNamespace(sample=sample, find_thresholds=lambda *args: None, mask_scores=lambda *args: None)
    with (
        mock.patch("gpu_executor.core.runner.runtime.Decoder", lambda *args: decoder),
        mock.patch.object(startup, "choose_ops", lambda *args: ops),
        mock.patch.object(Runtime, "prepared", lambda runtime: runtime),
    ):
        runtime = _start_runtime(settings, host_cache, *args)
        runner = runtime.runner
    runner.capture_on_first_use(lambda forward: lambda: None)
    runner.logits = runner.logits[:, :1].clone()  # passes over the logits are the device's work
    return runtime


@dataclass(frozen=True)
class _PacedStep:
    launched: Launched
    ends: float
    replayed: bool = True

    def done(self) -> bool:
        return time.monotonic() >= self.ends

    def result(self) -> Result:
        time.sleep(max(self.ends - time.monotonic(), 0))
        return self.launched.result()


class Paced:
    """6.5 ms for one decoding request, 11 ms for 64, and 39,000 prompt tokens a second."""

    def __init__(self, runner: Runner) -> None:
        self.pool = runner.pool
        self.states = runner.states
        self.limits = runner.limits
        self.copy_page = runner.copy_page
        self.tower = None
        self.sampler = runner.sampler
        self.max_rank = runner.max_rank
        self._runner = runner
        self._busy_until = 0.0

    def forward(self, step: Step) -> ForwardedStep:
        forwarded = self._runner.forward(step)
        tokens = sum([len(chunk.ids) for chunk in step.chunks])
        duration = max(6.5e-3 + (len(step.chunks) - 1) * 4.5e-3 / 63, tokens / 39_000)
        self._busy_until = max(self._busy_until, time.monotonic()) + duration
        return forwarded

    def sample(self, forwarded: ForwardedStep, masks: Masks | None = None) -> _PacedStep:
        """The step cannot end before its sample is launched."""
        launched = self._runner.sample(forwarded, masks)
        self._busy_until = max(self._busy_until, time.monotonic())
        return _PacedStep(launched, self._busy_until)


def paced_runtime(*args: Any) -> Runtime:
    runtime = idle_runtime(*args)
    vars(runtime)["runner"] = Paced(runtime.runner)
    return runtime


if __name__ == "__main__" and sys.argv[1].isdigit():
    from gpu_executor.core import worker

    with mock.patch.object(startup, "start_runtime", paced_runtime):
        worker.main(int(sys.argv[1]), int(sys.argv[2]))
elif __name__ == "__main__":
    from gpu_executor.front.service import engine_process
    from loradock_cli.main import main

    with mock.patch.object(engine_process, "WORKER", "benchmarks.idle"):
        main()
