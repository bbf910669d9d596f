"""Runs a step on the device: copies its inputs, replays or launches the forward pass, and draws. It never waits."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gpu_executor.models.decoder import Batch, Decoder
from gpu_executor.runtime.graphs import Capture, GraphShapes, Replay
from gpu_executor.runtime.inputs import Layout, StepShape, Variant, tile_rows
from gpu_executor.runtime.pool import AdapterPool
from gpu_executor.runtime.sampler import Sampler
from gpu_executor.runtime.step import Chunk, Limits, Result, Step, pages_for
from gpu_executor.runtime.transfer import download, pinned, upload
from loradock.shapes import ModelShape
from loradock_kernels import tuning
from loradock_kernels.attention import Contexts
from loradock_kernels.rope import LayerCache
from loradock_kernels.sampling import Draws
from loradock_kernels.shrink import Tiles

_TARGET_ROWS = 128  # prompt tokens whose logits exist at once


@dataclass(frozen=True)
class LaunchedStep:
    """The tensors are host memory that the device is still filling."""

    replayed: bool
    finished: Any  # an event
    drawing: list[Chunk]
    drawn: Tensor | None
    top_counts: dict[int, int]  # by request row
    top: tuple[Tensor, Tensor] | None
    targets: dict[int, Tensor]

    def done(self) -> bool:
        return self.finished.query()

    def result(self) -> Result:
        self.finished.synchronize()
        result = Result({}, {}, {row: logprobs.tolist() for row, logprobs in self.targets.items()})
        if self.drawn is not None:
            for chunk, (token, logprob) in zip(self.drawing, self.drawn.tolist(), strict=True):
                result.tokens[chunk.row] = int(token), logprob
        if self.top is not None:
            for (row, count), ids, logprobs in zip(
                self.top_counts.items(), *(t.tolist() for t in self.top), strict=True
            ):
                result.top[row] = list(zip(ids[:count], logprobs[:count], strict=True))
        return result


class Runner:
    def __init__(
        self,
        decoder: Decoder,
        sampler: Sampler,
        pool: AdapterPool,
        caches: list[LayerCache],
        model: ModelShape,
        limits: Limits,
        max_rank: int,
    ) -> None:
        self.pool, self.limits, self.caches = pool, limits, caches
        self._decoder, self._sampler, self._model, self._max_rank = decoder, sampler, model, max_rank
        self._device = pool.memory.device
        self._streams = torch.get_device_module(self._device)
        self._graph_shapes = GraphShapes(limits)
        self._graphs: dict[StepShape, tuple[Layout, Replay]] = {}
        # Every step reads and writes these two, whatever its shape.
        self._largest = StepShape(limits.max_step_tokens, limits.max_batch, False, Variant.EXTRAS)
        longest = max(self._layout(shape).pages_start for shape in (self._largest, *self._graph_shapes.all()))
        pages = limits.max_batch * pages_for(limits.max_model_len)
        self._inputs = torch.zeros(longest + pages, dtype=torch.int32, device=self._device)
        self._logits = caches[0].k.new_zeros((limits.max_batch, model.vocab_size))

    @torch.inference_mode()
    def prepare(self, capture: Capture | None) -> None:
        """Compiles every kernel that a step can launch, and captures the graphs, on steps that are all padding."""
        for variant in reversed(Variant):
            layout = self._layout(self._largest._replace(variant=variant))
            self._copy_in(layout.pack([]))
            self._forward(layout)
        for shape in self._graph_shapes.all():
            layout = self._layout(shape)
            self._copy_in(layout.pack([]))
            self._forward(layout)
            if capture is not None:
                self._graphs[shape] = layout, capture(partial(self._forward, layout))
        self._sampler.prepare(self._logits, self._draws(layout, 1))
        self._streams.synchronize()

    @torch.inference_mode()
    def launch(self, step: Step) -> LaunchedStep:
        shape = StepShape.of(step)
        padded = self._graph_shapes.padded(shape)
        # A graph keeps only the logits that are drawn from, so prompt log-probabilities run outside of one.
        replayed = padded in self._graphs and not any(chunk.targets for chunk in step.chunks)
        targets = {}
        if padded and replayed:
            layout, replay = self._graphs[padded]
            self._copy_in(layout.pack(step.chunks))
            replay()
        else:
            layout = self._layout(shape)
            self._copy_in(layout.pack(step.chunks))
            targets = self._target_logprobs(step, self._forward(layout))

        drawing = [chunk for chunk in step.chunks if chunk.sampling]
        logits, drawn, top = self._logits[: len(drawing)], None, None
        if drawing:
            drawn = download(self._sampler.draw(logits, drawing, self._draws(layout, len(drawing))))
        wanted = {n: c.sampling.top_logprobs for n, c in enumerate(drawing) if c.sampling and c.sampling.top_logprobs}
        if wanted:
            top = self._sampler.likeliest(logits, list(wanted), max(wanted.values()))
        finished = self._streams.Event()
        finished.record()
        top_counts = {drawing[n].row: count for n, count in wanted.items()}
        return LaunchedStep(replayed, finished, drawing, drawn, top_counts, top, targets)

    def _layout(self, shape: StepShape) -> Layout:
        heads, kv_heads = self._model.num_heads, self._model.num_kv_heads
        attention = tuning.attention(shape.decode, shape.tokens, heads, kv_heads, self.caches[0].k[0, 0].nbytes)
        return Layout(shape, self.limits, attention, heads // kv_heads)

    def _copy_in(self, packed: bytearray) -> None:
        source = pinned(torch.frombuffer(packed, dtype=torch.int32), self._device)
        self._inputs[: len(packed) // 4].copy_(source, non_blocking=True)

    def _forward(self, layout: Layout) -> Tensor:
        """Leaves the logits in their buffer, and returns the hidden states. This is what a graph holds."""
        inputs = {name: self._inputs[section] for name, section in layout.sections.items()}
        variant = layout.shape.variant
        tiles = Tiles(inputs["tiles"].view(-1, 4), inputs["slots"], self._max_rank, layout.lora)
        batch = Batch(
            ids=inputs["ids"],
            positions=inputs["positions"],
            places=inputs["places"],
            slots=inputs["slots"],
            sampled=self._sampler.sampled,
            contexts=Contexts(inputs["contexts"].view(-1, 4), self._inputs[layout.pages_start :], layout.attention),
            caches=self.caches,
            pools=self.pool.views,
            tiles=None if variant == Variant.BASE else tiles,
            extras=variant == Variant.EXTRAS,
        )
        hidden = self._decoder.forward(batch)
        head_tiles = self._head_tiles(inputs["head_tiles"], inputs["head_slots"]) if batch.extras else None
        last = hidden.index_select(0, inputs["last_tokens"])
        self._decoder.logits(last, batch.pools, head_tiles, self._logits[: len(last)])
        return hidden

    def _head_tiles(self, table: Tensor, slots: Tensor) -> Tiles:
        return Tiles(table.view(-1, 4), slots, self._max_rank, tuning.LORA_SMALL)

    def _draws(self, layout: Layout, count: int) -> Draws:
        temperatures, keys, rows = (layout.sections[name].start for name in ("temperatures", "keys", "rows"))
        return Draws(
            self._inputs[temperatures : temperatures + count].view(torch.float32),
            self._inputs[keys : keys + 2 * count].view(-1, 2),
            self._inputs[rows : rows + count],
        )

    def _target_logprobs(self, step: Step, hidden: Tensor) -> dict[int, Tensor]:
        found, first = {}, 0
        for chunk in step.chunks:
            if chunk.targets:
                rows = hidden[first : first + len(chunk.targets)].split(_TARGET_ROWS)
                targets = upload(chunk.targets, torch.int64, self._device)[:, None].split(_TARGET_ROWS)
                pieces = [self._score(*piece, chunk.slot, step.extras) for piece in zip(rows, targets, strict=True)]
                found[chunk.row] = download(torch.cat(pieces))
            first += len(chunk.ids)
        return found

    def _score(self, hidden: Tensor, targets: Tensor, slot: int, extras: bool) -> Tensor:
        slots, tiles = [slot] * len(hidden), None
        if extras and (table := tile_rows(slots, tuning.LORA_SMALL.tile)):
            tiles = self._head_tiles(upload(table, torch.int32, self._device), upload(slots, torch.int32, self._device))
        logits = hidden.new_empty((len(hidden), self._model.vocab_size))
        self._decoder.logits(hidden.clone(), self.pool.views, tiles, logits)  # cloned for its alignment
        return logits.float().log_softmax(-1).gather(1, targets)[:, 0]
