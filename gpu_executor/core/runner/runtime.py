"""Joins a loaded model to its memory and its kernels. Changing the kernels keeps the weights and the memory."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

from gpu_executor.core.model.collectives import Ranks
from gpu_executor.core.model.decoder import Decoder
from gpu_executor.core.model.linear import PanelLinear
from gpu_executor.core.model.loading.weights import Weights
from gpu_executor.core.runner.caches import StatePool
from gpu_executor.core.runner.faults import KernelFailure, KernelFault
from gpu_executor.core.runner.graphs import cuda_capture
from gpu_executor.core.runner.hardware import Hardware
from gpu_executor.core.runner.kernels import Kernels
from gpu_executor.core.runner.pool import AdapterPool
from gpu_executor.core.runner.runner import Runner
from gpu_executor.core.runner.sampler import Sampler
from gpu_executor.core.runner.step import EngineLimits
from gpu_executor.core.runner.tower import Tower
from gpu_executor.core.runner.tuning_file import TuningFile
from gpu_executor.protocol import StartupStage
from gpu_executor.settings import RuntimeSettings
from loradock.model.description import Model
from loradock_kernels.ops import Ops
from loradock_kernels.rope import LayerCache
from loradock_kernels.sequences import LayerState
from loradock_kernels.table import RANK_BLOCK


def _capture_graphs(runtime: "Runtime") -> None:
    runtime.runner.capture_graphs(cuda_capture())


@dataclass(frozen=True)
class Runtime:
    settings: RuntimeSettings
    hardware: Hardware
    ranks: Ranks
    whole: Model
    model: Model  # this rank's shard
    weights: Weights
    limits: EngineLimits
    pool: AdapterPool
    caches: list[LayerCache | LayerState]
    states: StatePool | None
    kernels: Kernels
    tuning_file: TuningFile
    host_cache_pinned: bool
    on_stage: Callable[[StartupStage], None]
    tower: Tower | None = None  # only rank 0 has one
    image_refusal: str = ""  # why the model is served without images

    @property
    def ops(self) -> Ops:
        return self.kernels.ops

    @property
    def dtype(self) -> str:
        return str(self.kernels.dtype).removeprefix("torch.")

    @property
    def needs_preparing(self) -> bool:
        """Returns whether there are a GPU's kernels to compile, and graphs to capture."""
        return self.hardware.gpu

    @property
    def wants_graphs(self) -> bool:
        return self.needs_preparing and self.settings.cuda_graphs and self.kernels.graphs

    @cached_property
    def runner(self) -> Runner:
        limits = self.limits
        vocab_size = self.settings.max_vocab_size(self.model.vocab_size)
        max_rank = math.ceil(self.settings.max_rank / RANK_BLOCK) * RANK_BLOCK
        self.pool.read_fp8(self.kernels.fp8_adapters)
        decoder = Decoder(self.model, self.weights, self.ops, limits.max_model_len, vocab_size, self.ranks)
        sampler = Sampler(self.ops, limits.max_batch, vocab_size, self.hardware.device)
        memory = (self.pool, self.caches, self.states)
        return Runner(decoder, sampler, *memory, self.model, limits, max_rank, self.kernels, self.tower)

    def prepared(
        self, stage: StartupStage = StartupStage.CAPTURING, with_graphs: Callable[["Runtime"], None] = _capture_graphs
    ) -> "Runtime":
        """Launches every kernel once and then calls `with_graphs`. Returns the runtime with which both succeeded."""
        if not self.needs_preparing:
            return self._prepared_on_cpu() if isinstance(self.weights.head, PanelLinear) else self
        runtime = self
        while True:
            faults = runtime._faults_in(partial(runtime.runner.prepare, None))
            if not faults and runtime.wants_graphs:
                self.on_stage(stage)
                faults = runtime._faults_in(partial(with_graphs, runtime))
            if not faults:
                return runtime
            mended = runtime.without(faults)
            if mended is None:
                raise KernelFailure.of(faults)
            runtime = mended

    @property
    def _can_record(self) -> bool:
        """A recording can hold no collective and no torch fallback, which is what simulates a GPU's FP8."""
        settings, kernels = self.settings, self.kernels
        has_fallbacks = self.ops is not kernels.primary or "fp8" in (settings.quantization, settings.kv_cache_dtype)
        return settings.cuda_graphs and kernels.graphs and self.ranks.size == 1 and not has_fallbacks

    def _prepared_on_cpu(self) -> "Runtime":
        self.on_stage(StartupStage.COMPILING)
        if faults := self._faults_in(self.runner.prepare_on_cpu):
            mended = self.without(faults)
            if mended is None:
                raise KernelFailure.of(faults)
            return mended._prepared_on_cpu()
        if self._can_record:
            from loradock_kernels.cpu.recording import cpu_capture  # late, since a GPU needs no Numba

            self.runner.record_on_first_use(cpu_capture())
        return self

    def on_any_rank(self, own: Sequence[KernelFault]) -> list[KernelFault]:
        """Returns the first fault of each kernel on any rank, so that all ranks replace the same ones."""
        faults: dict[str, KernelFault] = {}
        for found in self.ranks.all_gather(own, self.hardware.device):
            for kernel, *rest in found:
                faults.setdefault(kernel, KernelFault(kernel, *rest))
        return [*faults.values()]

    def without(self, faults: Sequence[KernelFault]) -> "Runtime | None":
        """Returns the runtime to use in place of this one, or None if none avoids the faults or --kernels says so."""
        kernels = None if self.settings.kernels == "triton" else self.kernels.after(faults)
        if kernels is None:
            return None
        self.runner.drop_graphs()
        return replace(self, kernels=kernels)

    def _faults_in(self, work: Callable[[], None]) -> list[KernelFault]:
        own: Sequence[KernelFault] = ()
        try:
            work()
        except KernelFailure as failure:
            own = failure.faults
        return self.on_any_rank(own)
