"""The self-check's steps. Each runs kernel by kernel beside the reference, and then as it would be served."""

import math
import mmap
import random
import time
from array import array
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import cycle

import numpy as np
import torch
from torch import Tensor

from gpu_executor.runtime.runner import Runner
from gpu_executor.runtime.startup import Runtime
from gpu_executor.runtime.step import (
    NO_PAGE,
    Chunk,
    History,
    Masks,
    Sampling,
    Step,
    first_page_in,
    mask_words,
    pages_for,
)
from gpu_executor.self_check.checked_ops import CheckedOps
from gpu_executor.self_check.environment import describe_environment
from gpu_executor.self_check.errors import LIMITS, describe, is_usable, relative_error
from gpu_executor.self_check.loading import Loading, MadeUpAdapter
from gpu_executor.self_check.made_up import MadeUp, checked_layers, replaced_tokens
from gpu_executor.self_check.report import Report
from loradock.packed import PackedAdapter
from loradock_kernels import tuning
from loradock_kernels.rope import LayerCache
from loradock_kernels.table import NO_SLOT
from loradock_kernels.tuning import PAGE_TOKENS

_SHORT_PROMPTS = (19, 1, 3, 2)  # more than a tile and a page, one token, and a few
_LONG_PROMPT = 80  # without Triton; long enough for its context to be cut
_SAMPLINGS = (
    Sampling(2),
    Sampling(2, temperature=0.8, top_k=50, top_p=0.9, min_p=0.01, seed=1),
    Sampling(2, temperature=1.0, seed=2),
    Sampling(2, temperature=0.7, top_p=0.8, repetition_penalty=1.2, seed=3),
)


def run_self_check(runtime: Runtime, host_cache: mmap.mmap) -> Report:
    report = Report(describe_environment(runtime.hardware))
    self_check(runtime, host_cache, report)
    return report


@torch.inference_mode()
def self_check(runtime: Runtime, host_cache: mmap.mmap, report: Report) -> None:
    """Fills in `report`, and raises `Mismatch` at the first fault. No slot or byte of the host cache may be in use."""
    start = time.perf_counter()
    _Steps(runtime, host_cache, report).run()
    if runtime.hardware.gpu:
        torch.cuda.empty_cache()
    report.seconds = time.perf_counter() - start


class _Steps:
    def __init__(self, runtime: Runtime, host_cache: mmap.mmap, report: Report) -> None:
        self._runtime = runtime
        self._runner = runtime.runner
        self._report = report
        self._loading = Loading(runtime, host_cache, report)
        self._random = random.Random(0)
        self._samplings = cycle(_SAMPLINGS)
        checked = CheckedOps(runtime.ops, self._runner.logits.dtype, report)
        self._checked_runner = self._runner.eager(checked, checked_layers(runtime.shape))
        self._eager_runner = self._runner.eager(runtime.ops, ())
        limits = self._runner.limits
        self._most_pages = min(limits.kv_pages, limits.window_pages or limits.kv_pages)
        self._most_requests = min(limits.max_batch, limits.max_step_tokens, self._most_pages)
        self._most_adapters = min(self._most_requests, limits.max_slots)

    def run(self) -> None:
        if self._runtime.ranks.size > 1:
            self._check_collectives()
        made_up = MadeUp(self._runtime.shape, self._runner.max_rank)
        experts = {"experts": made_up.experts()} if self._runtime.shape.expert_layers else {}
        vocabulary = {
            "vocabulary": made_up.vocabulary("BF16", self._runner.sampler.max_vocab_size),
            "FP8 vocabulary": made_up.vocabulary("F8_E4M3", self._runtime.shape.vocab_size * 7 // 8),
        }
        self._serve({}, _SHORT_PROMPTS[:1])
        self._serve({"wide": made_up.wide(), "FP8": made_up.fp8()} | experts, self._long_prompts(2 + len(experts)))
        # The narrow one takes the slot and the bytes that the wide one had.
        self._serve({"narrow": made_up.narrow(), "FP8": made_up.fp8(), "wide": made_up.wide()}, _SHORT_PROMPTS)
        self._serve(vocabulary | experts, _SHORT_PROMPTS[::-1])
        # With fewer slots or requests, no step of this executor takes the vector kernels.
        if self._most_adapters >= tuning.MIN_VECTOR_ADAPTERS:
            many = {f"narrow {n}": made_up.narrow() for n in range(tuning.MIN_VECTOR_ADAPTERS - 2)}
            self._serve({"wide": made_up.wide(), "FP8": made_up.fp8()} | many, (1,))

    def _check_collectives(self) -> None:
        """On whole numbers, whose sums every type holds exactly."""
        ranks = self._runtime.ranks
        columns = torch.arange(self._runtime.shape.hidden_size, device=self._runner.logits.device)
        terms = torch.stack([(columns + rank) % 4 for rank in range(ranks.size)]).to(self._runner.logits.dtype)
        summed = terms[ranks.rank].clone()
        ranks.add(summed)
        self._report.require("all-reduce", describe(summed), torch.equal(summed, terms.sum(0)), "gives another sum")
        taken = terms[ranks.rank].int()
        ranks.take_from_first(taken)
        self._report.require("broadcast", describe(taken), torch.equal(taken, terms[0].int()), "gives other values")

    def _long_prompts(self, adapters: int) -> list[int]:
        """The last adapter's prompt takes the large tiles of every kernel, if the limits let any step do so."""
        runtime = self._runtime
        length = _LONG_PROMPT
        if runtime.hardware.triton:
            blocks = runtime.shape.expert_layers.values()
            tokens_per_row = max((block.count / max(block.per_token, 1) for block in blocks), default=0)
            length = max(tuning.SMALL_STEP + 1, math.ceil((tuning.SMALL_MATMUL + 1) * tokens_per_row))
        return [*_SHORT_PROMPTS[: adapters - 1], length, _SHORT_PROMPTS[-1]]

    def _serve(self, adapters: dict[str, PackedAdapter], lengths: Sequence[int]) -> None:
        """A request for each adapter and one for the base model: a step with their prompts, and one that decodes."""
        for group in self._loading.rounds(adapters, self._most_adapters):
            with self._loading.loaded(group) as slots:
                vocab_sizes = {slot: adapter.image.vocab_size for slot, adapter in zip(slots, group, strict=True)}
                prompts = self._prompts(vocab_sizes | {NO_SLOT: self._runtime.shape.vocab_size}, lengths)
                with self._preserved(prompts):
                    self._poison_pages(prompts)
                    self._compare_step(prompts, group)
                    self._compare_step([self._next_token(chunk) for chunk in prompts], group)
                    self._release_states(prompts)

    def _prompts(self, vocab_sizes: dict[int, int], lengths: Sequence[int]) -> list[Chunk]:
        """Each is cut to what the limits leave. Their pages are the last of the cache, in no order."""
        limits = self._runner.limits
        slots = list(vocab_sizes)[: self._most_requests]
        vocab_size = self._runtime.shape.vocab_size
        chunks = []
        tokens_left = limits.max_step_tokens
        pages_left = self._most_pages
        for row, (slot, length) in enumerate(zip(slots, cycle(lengths))):
            later = len(slots) - 1 - row
            context = min((pages_left - later) * PAGE_TOKENS, limits.max_model_len)
            length = min(length, tokens_left - later, context - 1)
            rope_offset = limits.rope_switch if row % 2 or length >= limits.rope_switch else 0
            count = pages_for(length + 1)
            pages = self._pages(limits.kv_pages, pages_left, count)
            window_pages = self._pages(limits.window_pages, pages_left, count) if limits.window else None
            ids = self._random.choices(range(vocab_size), k=length)
            ids[-1] = self._random.choice(replaced_tokens(vocab_sizes[slot]))
            chunk = Chunk(slot, row, 0, ids, pages, next(self._samplings), History(ids, []))
            chunks.append(chunk._replace(window_pages=window_pages, rope_offset=rope_offset))
            tokens_left -= length
            pages_left -= count
        return sorted(chunks)

    def _pages(self, pool: int, pages_left: int, count: int) -> "array[int]":
        end = pool - (self._most_pages - pages_left)
        return array("i", self._random.sample(range(end - count, end), count))

    def _next_token(self, prompt: Chunk) -> Chunk:
        position = len(prompt.ids)
        window_pages = prompt.window_pages
        if window_pages is not None:
            first = first_page_in(self._runner.limits.window, position)
            window_pages = array("i", [NO_PAGE]) * first + window_pages[first:]
        return prompt._replace(position=position, ids=[~prompt.row], window_pages=window_pages)

    def _compare_step(self, chunks: list[Chunk], adapters: Sequence[MadeUpAdapter]) -> None:
        extras = any(adapter.image.extras for adapter in adapters)
        experts = any(adapter.image.experts for adapter in adapters)
        step = Step(chunks, extras, experts)
        logits = self._runner.logits[: len(chunks)]
        tokens = sum(len(chunk.ids) for chunk in chunks)
        shapes = f"{tokens} tokens, {len(adapters)} adapters, logits {describe(logits)}"
        with self._preserved(chunks):
            self._run(self._checked_runner, step)
        expected = logits.clone()
        self._require_finite(expected, shapes)

        def compare(name: str) -> None:
            self._report.record(name, shapes, relative_error(logits, expected, scores=True), LIMITS[logits.dtype])

        # The checked run waits after each kernel, which would hide a race between the streams. These two do not.
        if self._runner.has_graphs:
            with self._preserved(chunks):
                self._run(self._eager_runner, step)
            compare("a step without a graph")
        replayed = self._run(self._runner, step)
        compare("graph replay" if replayed else "a step without a graph")

    def _run(self, runner: Runner, step: Step) -> bool:
        """Returns whether it came from a graph."""
        runner.logits[:, : self._runtime.shape.vocab_size] = math.nan
        launched = runner.draw(runner.forward(step), self._masks(step))
        launched.result()
        return launched.replayed

    def _masks(self, step: Step) -> Masks | None:
        """The last request of a step that decodes may draw a random half of the tokens."""
        if step.chunks[-1].position == 0:
            return None
        words = mask_words(self._runner.sampler.max_vocab_size)
        bits = np.frombuffer(random.Random(0).randbytes(4 * words), np.int32)
        return Masks([step.chunks[-1].row], bits[None].copy())

    def _require_finite(self, logits: Tensor, shapes: str) -> None:
        """A request that read something undefined is NaN in the reference too, and so escaped every comparison."""
        finite = is_usable(logits)
        may_overflow = logits.dtype == torch.float16 and bool(finite.any())
        self._report.require(
            "the model", shapes, may_overflow or bool(finite.all()), "gives logits that are not finite"
        )
        if not finite.all():
            self._report.left_out.append(f"{int((~finite).sum())} requests that are not finite in float16, of {shapes}")

    def _page_bytes(self, chunks: list[Chunk]) -> list[Tensor]:
        places = sum(len(chunk.pages) for chunk in chunks) * PAGE_TOKENS
        caches = [cache for cache in self._runner.caches if isinstance(cache, LayerCache)]
        tensors = [tensor for cache in caches for tensor in cache if tensor is not None]
        return [tensor[-places:].view(torch.uint8) for tensor in tensors]

    def _states(self, chunks: list[Chunk]) -> list[Tensor]:
        states = self._runner.states
        return [tensor for chunk in chunks for tensor in states.of_row(chunk.row)] if states else []

    def _release_states(self, chunks: list[Chunk]) -> None:
        if self._runner.states is None:
            return
        for chunk in chunks:
            self._runner.states.clear(chunk.row)
        left = any(tensor.any() for tensor in self._states(chunks))
        self._report.require("zeroing a state", f"{len(chunks)} requests", not left, "leaves values behind")

    def _poison_pages(self, chunks: list[Chunk]) -> None:
        for pages in self._page_bytes(chunks):
            pages.fill_(0xFF)  # NaN in every type, like the remains of a request that failed

    @contextmanager
    def _preserved(self, chunks: list[Chunk]) -> Iterator[None]:
        """Puts back all that steps of these requests hand on to the next: their pages, latest tokens and states."""
        tensors = [*self._page_bytes(chunks), self._runner.sampler.sampled]
        saved = [(tensor, tensor.clone()) for tensor in tensors]
        # States take gigabytes, for which the device has no room.
        saved += [(state, state.to("cpu", copy=True)) for state in self._states(chunks)]
        yield
        for tensor, before in saved:
            tensor.copy_(before)
