"""Runs the self-check's steps: each one kernel by kernel beside the reference, and then as it would be served.

It compares kernels and not answers. Deep models amplify rounding, so a bound on whole answers would have to be so loose
that it let real faults pass.
"""

import math
import mmap
import random
import time
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import contextmanager
from itertools import cycle, islice

import numpy as np
import torch
from torch import Tensor

from gpu_executor.core.runner.faults import GRAPHS, NO_KERNEL, KernelFailure, KernelFault
from gpu_executor.core.runner.kernels import WatchedOps, WrongResult
from gpu_executor.core.runner.runner import Runner
from gpu_executor.core.runner.runtime import Runtime
from gpu_executor.core.runner.step import Chunk, Masks, Step, mask_words
from gpu_executor.core.self_check.checked_ops import CheckedOps
from gpu_executor.core.self_check.environment import describe_environment
from gpu_executor.core.self_check.errors import LIMITS, describe, is_usable, relative_error
from gpu_executor.core.self_check.loading import Loading, MadeUpAdapter
from gpu_executor.core.self_check.made_up import MadeUp, checked_layers
from gpu_executor.core.self_check.report import Mismatch, Report
from gpu_executor.core.self_check.requests import Requests
from gpu_executor.protocol import ALL_KERNELS, StartupStage
from loradock.formats.packed import PackedAdapter
from loradock_kernels import tuning
from loradock_kernels.ops import OPERATIONS
from loradock_kernels.prefixes import prefix_sizes
from loradock_kernels.table import NO_SLOT

_SHORT_PROMPTS = (19, 1, 3, 2)  # more than a tile and a page, one token, and a few
_LONG_PROMPT = 80  # without Triton; long enough for its context to be cut
_LAST_TOKENS = 70  # of the context. No other step has from 65 to 256 rows, for which GEMMs have their own settings
_STAND_IN_PAGES = 64  # for the earlier tokens of that context. They are copied aside, so they must be few
_REPEATS = 3
_DRAFTS_EACH = 12


def run_self_check(runtime: Runtime, host_cache: mmap.mmap, report: Report | None = None) -> tuple[Runtime, Report]:
    """Replaces what fails and checks again, until all passes. Returns the runtime that did, or raises `Mismatch`."""
    report = report or Report(describe_environment(runtime.hardware))
    while True:
        runtime.on_stage(StartupStage.CHECKING)
        try:
            self_check(runtime, host_cache, report)
        except Mismatch as mismatch:
            mended = runtime.without(mismatch.faults)
            if mended is None:
                raise
        else:
            return runtime, report
        runtime = mended.prepared()


@torch.inference_mode()
def self_check(runtime: Runtime, host_cache: mmap.mmap, report: Report) -> None:
    """Fills in `report`, and raises `Mismatch` with all faults. No slot or byte of the host cache may be in use."""
    start = time.perf_counter()
    report.left_out.clear()
    faults: dict[str, KernelFault] = {}
    try:
        _Steps(runtime, host_cache, report, faults).run()
        faults |= {fault.kernel: fault for fault in runtime.on_any_rank([*faults.values()])}
    except WrongResult as wrong:  # in the pool or a collective. The other ranks are not asked, since all must stop.
        faults[NO_KERNEL] = KernelFault(NO_KERNEL, str(wrong))
    finally:  # also after a crash, so that the report has what was found before it
        report.faults += faults.values()
        report.seconds += time.perf_counter() - start
    if runtime.hardware.gpu:
        torch.cuda.empty_cache()
    if faults:
        raise report.mismatch([*faults.values()])


def checked_runner(
    runtime: Runtime,
    runner: Runner,
    layers: Container[int],
    report: Report,
    faults: dict[str, KernelFault],
    wanted: Callable[[str], bool] = lambda operation: True,
) -> Runner:
    """Returns a runner that holds the wanted operations of these layers to the reference, and notes those that fail."""
    device = runtime.hardware.device
    checked = CheckedOps(runtime.ops, runtime.kernels.dtype, report)
    for operation in OPERATIONS:
        if not wanted(operation):
            setattr(checked, operation, getattr(runtime.ops, operation))
    watched = runner.eager(WatchedOps(runtime.ops, device, faults), range(len(runtime.model.layers)))
    return watched.eager(WatchedOps(checked, device, faults), layers)


class _Steps:
    def __init__(self, runtime: Runtime, host_cache: mmap.mmap, report: Report, faults: dict[str, KernelFault]) -> None:
        self._runtime = runtime
        self._runner = runtime.runner
        self._report = report
        self._faults = faults
        self._loading = Loading(runtime, host_cache, report)
        self._requests = Requests(runtime)
        self._layers = checked_layers(runtime.model, runtime.weights)
        self._checked_runner = checked_runner(runtime, self._runner, self._layers, report, faults)
        self._eager_runner = self._runner.eager(runtime.ops, ())
        self._most_adapters = min(self._requests.most, runtime.limits.max_slots)

    def run(self) -> None:
        runtime = self._runtime
        if runtime.ranks.size > 1:
            self._check_collectives()
        made_up = MadeUp(runtime.model, self._runner.max_rank, self._layers)
        experts = {"experts": made_up.experts()} if runtime.model.expert_layers else {}
        vocabulary = {
            "vocabulary": made_up.vocabulary("BF16", self._runner.sampler.max_vocab_size),
            "FP8 vocabulary": made_up.vocabulary("F8_E4M3", runtime.model.vocab_size * 7 // 8),
        }
        self._serve({}, _SHORT_PROMPTS[:1])
        usual = {"wide": made_up.wide(), "FP8": made_up.fp8()}
        self._serve(usual | experts, self._long_prompts(2 + len(experts)), repeat=True)
        # The narrow one takes the slot and the bytes that the wide one had.
        self._serve({"narrow": made_up.narrow(), "FP8": made_up.fp8(), "wide": made_up.wide()}, _SHORT_PROMPTS)
        self._serve(vocabulary | experts, _SHORT_PROMPTS[::-1])
        # With fewer slots or requests, no step of this executor takes the vector kernels.
        vectors = runtime.kernels.choices.vectors().min_adapters
        many = max(vectors, tuning.VECTORS.min_adapters)
        if self._most_adapters >= vectors:
            self._serve(usual | {f"narrow {n}": made_up.narrow() for n in range(many - 2)}, (1,))
        if runtime.limits.spare_samples:
            self._check_drafts(usual)
            self._check_drafts({"vocabulary": vocabulary["vocabulary"]})
        if runtime.states:
            self._save_and_restore()
        self._reach(runtime.limits.max_model_len, _LAST_TOKENS)  # where positions and page tables are at their largest
        if self._runner.uses_cudnn:
            # cuDNN has a plan of its own for each number of keys that it is given.
            long_step = tuning.CUDNN_QUERIES + 1
            for keys in prefix_sizes(runtime.limits.max_model_len):
                self._reach(keys + long_step, long_step)

    def _check_collectives(self) -> None:
        """Checks the collectives on whole numbers, whose sums every type holds exactly."""
        ranks = self._runtime.ranks
        columns = torch.arange(self._runtime.model.hidden_size, device=self._runner.logits.device)
        terms = torch.stack([(columns + rank) % 4 for rank in range(ranks.size)]).to(self._runner.logits.dtype)
        summed = terms[ranks.rank].clone()
        ranks.all_reduce(summed)
        self._report.require("all-reduce", describe(summed), torch.equal(summed, terms.sum(0)), "gives another sum")
        taken = terms[ranks.rank].int()
        ranks.broadcast(taken)
        self._report.require("broadcast", describe(taken), torch.equal(taken, terms[0].int()), "gives other values")

    def _long_prompts(self, adapters: int) -> list[int]:
        """Returns lengths of which the last adapter's takes every kernel's large tiles, if the limits allow that."""
        runtime = self._runtime
        length = _LONG_PROMPT
        if runtime.hardware.triton:
            blocks = runtime.model.expert_layers.values()
            tokens_per_row = max((block.count / max(block.per_token, 1) for block in blocks), default=0)
            length = max(tuning.SMALL_STEP + 1, math.ceil((tuning.SMALL_MATMUL + 1) * tokens_per_row))
        return [*_SHORT_PROMPTS[: adapters - 1], length, _SHORT_PROMPTS[-1]]

    def _serve(self, adapters: dict[str, PackedAdapter], lengths: Sequence[int], repeat: bool = False) -> None:
        """Runs a request for each adapter and one for the base model."""
        for group in self._loading.rounds(adapters, self._most_adapters):
            with self._loading.loaded(group) as slots:
                vocab_sizes = [*(adapter.on_device.vocab_size for adapter in group), self._runtime.model.vocab_size]
                prompts = self._requests.prompts([*slots, NO_SLOT], vocab_sizes, lengths)
                with self._requests.preserved(prompts):
                    self._requests.poison_pages(prompts)
                    self._prefill_and_decode(prompts, group, repeat)

    def _check_drafts(self, adapters: dict[str, PackedAdapter]) -> None:
        """Checks a few drafts, and then more than a batch has rows. Every drafted row needs its request's adapter."""
        requests = self._requests
        for group in self._loading.rounds(adapters, self._most_adapters):
            with self._loading.loaded(group) as slots:
                count = max(self._runtime.limits.max_batch // _DRAFTS_EACH + 1, len(slots) + 1)
                own_slots = [*islice(cycle([*slots, NO_SLOT]), count)]
                vocab_size = min(self._runtime.model.vocab_size, *(one.on_device.vocab_size for one in group))
                prompts = requests.prompts(own_slots, [vocab_size] * count, (2,))
                with requests.preserved(prompts):
                    requests.poison_pages(prompts)
                    self._run(self._checked_runner, self._step(prompts, group))
                    following = [requests.next_token(chunk) for chunk in prompts]
                    for drafts in (len(prompts), count * _DRAFTS_EACH):
                        with requests.preserved(prompts):
                            self._compare_step(requests.with_drafts(following, drafts), group, repeat=False)

    def _save_and_restore(self) -> None:
        chunks = self._requests.saving_and_restoring()
        with self._requests.preserved(chunks[:1]):
            self._requests.poison_pages(chunks[:1])
            for chunk in chunks:
                self._compare_step([chunk], (), repeat=False)
            self._report.require("copying a page", "", self._requests.copies_pages(chunks[0]), "gives other values")

    def _reach(self, end: int, tokens: int) -> None:
        """Runs the last tokens of a long context, or of the longest that the limits allow."""
        prompts = self._requests.ending_at([NO_SLOT], tokens, end, _STAND_IN_PAGES)
        with self._requests.preserved(prompts):
            self._requests.fill_pages(prompts)
            self._prefill_and_decode(prompts, (), repeat=False)

    def _prefill_and_decode(self, prompts: list[Chunk], adapters: Sequence[MadeUpAdapter], repeat: bool) -> None:
        self._compare_step(prompts, adapters, repeat)
        self._compare_step([self._requests.next_token(chunk) for chunk in prompts], adapters, repeat)
        if states := self._runtime.states:
            for chunk in prompts:
                states.clear(chunk.row)
            left = any(tensor.any() for tensor in self._requests.states(prompts))
            self._report.require("zeroing a state", f"{len(prompts)} requests", not left, "leaves values behind")

    def _step(self, chunks: list[Chunk], adapters: Sequence[MadeUpAdapter]) -> Step:
        extras = any(adapter.on_device.extras for adapter in adapters)
        return Step(chunks, extras, experts=any(adapter.on_device.experts for adapter in adapters))

    def _compare_step(self, chunks: list[Chunk], adapters: Sequence[MadeUpAdapter], repeat: bool) -> None:
        step = self._step(chunks, adapters)
        tokens = sum(len(chunk.ids) for chunk in chunks)
        end = max(chunk.position + len(chunk.ids) for chunk in chunks)
        shapes = f"{tokens} tokens up to position {end - 1}, {len(adapters)} adapters"
        with self._requests.preserved(chunks):
            expected, _ = self._run(self._checked_runner, step)
        # After a fault, steps at full speed would launch the faulty kernel. They wait for the next run of the check.
        if self._runtime.on_any_rank([*self._faults.values()]):
            self._run(self._checked_runner, step)
            return
        with self._blaming(ALL_KERNELS):
            self._require_finite(expected, shapes)

        def compare(logits: Tensor, replayed: bool) -> None:
            name, suspect = ("graph replay", GRAPHS) if replayed else ("a step without a graph", ALL_KERNELS)
            with self._blaming(suspect):
                self._report.record(name, shapes, relative_error(logits, expected, scores=True), LIMITS[logits.dtype])

        # The checked run waits after each kernel, which would hide a race between the streams. The others do not.
        if self._runner.has_graphs:
            with self._requests.preserved(chunks):
                compare(self._run(self._eager_runner, step)[0], replayed=False)
        try:
            if repeat:
                self._require_repeatable(step, shapes)
            compare(*self._run(self._runner, step))
        except KernelFailure as failure:  # in capturing a rare graph at its first use
            self._faults |= {fault.kernel: fault for fault in failure.faults}
            self._run(self._eager_runner, step)

    def _require_repeatable(self, step: Step, shapes: str) -> None:
        """Requires the same bits from several runs of the step.

        A race may need other work to show, and its error may be within every limit.
        """
        results = [self._run_beside_other_work(self._runner, step).view(torch.uint8) for _ in range(_REPEATS)]
        same = all(torch.equal(result, results[0]) for result in results)
        if self._runtime.ranks.all_reduce_min(same, self._runtime.hardware.device):
            return self._report.record("a repeated step", shapes, 0.0, 0.0)
        layers = range(len(self._runtime.model.layers))
        fully_checked = checked_runner(self._runtime, self._runner, layers, self._report, self._faults)
        for _ in range(_REPEATS):  # to find the kernel, so that it alone is replaced
            self._run_beside_other_work(fully_checked, step)
        if not self._runtime.on_any_rank([*self._faults.values()]):
            with self._blaming(ALL_KERNELS):
                self._report.require("a repeated step", shapes, False, "gives other bits from one run to the next")

    def _run_beside_other_work(self, runner: Runner, step: Step) -> Tensor:
        """Runs the step while another stream reads the whole KV cache, and so takes multiprocessors and bandwidth."""
        with self._requests.preserved(step.chunks):
            if self._runtime.hardware.gpu:
                with torch.cuda.stream(torch.cuda.Stream()):
                    for tensor in self._requests.cache_tensors():
                        tensor.view(torch.uint8).amax()
            return self._run(runner, step)[0]

    def _run(self, runner: Runner, step: Step) -> tuple[Tensor, bool]:
        """Returns the logits, and whether they came from a graph."""
        runner.logits[:, : self._runtime.model.vocab_size] = math.nan
        launched = runner.sample(runner.forward(step), self._masks(step))
        launched.result()
        return runner.logits[: sum(chunk.num_sampled for chunk in step.chunks)].clone(), launched.replayed

    def _masks(self, step: Step) -> Masks | None:
        """Returns a mask that allows the last request of a decode step a random half of the tokens."""
        if step.chunks[-1].position == 0:
            return None
        words = mask_words(self._runner.sampler.max_vocab_size)
        bits = np.frombuffer(random.Random(0).randbytes(4 * words), np.int32)
        last = step.chunks[-1]
        return Masks([last.row] * last.num_sampled, np.tile(bits, (last.num_sampled, 1)))

    def _require_finite(self, logits: Tensor, shapes: str) -> None:
        """Requires finite logits.

        A request that read something undefined is NaN in the reference too, and so has escaped every comparison.
        """
        finite = is_usable(logits)
        may_overflow = logits.dtype == torch.float16 and bool(finite.any())
        self._report.require(
            "the model", shapes, may_overflow or bool(finite.all()), "gives logits that are not finite"
        )
        if not finite.all():
            self._report.left_out.append(f"{int((~finite).sum())} requests that are not finite in float16, of {shapes}")

    @contextmanager
    def _blaming(self, suspect: str) -> Iterator[None]:
        """Notes a wrong result of a whole step, unless a fault that is known already may explain it."""
        try:
            yield
        except WrongResult as wrong:
            if not self._faults:
                self._faults[suspect] = KernelFault(suspect, str(wrong))
