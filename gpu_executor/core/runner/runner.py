"""Runs a step on the device: copies its inputs, replays or launches the forward pass, and draws. It never waits."""

import math
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from functools import lru_cache, partial
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpu_executor.core.model.batch import AttentionInputs, Batch, TokenRows
from gpu_executor.core.model.decoder import Decoder
from gpu_executor.core.runner.faults import GRAPHS, KernelFailure, KernelFault, crash_of
from gpu_executor.core.runner.graphs import Capture, GraphShapes, Replay
from gpu_executor.core.runner.inputs import Layout, tile_table
from gpu_executor.core.runner.kernels import Kernels, WatchedOps
from gpu_executor.core.runner.meter import MemoryMeter
from gpu_executor.core.runner.pool import AdapterPool
from gpu_executor.core.runner.sampler import Sampler
from gpu_executor.core.runner.scoring import Scores, score_targets, scored_pieces
from gpu_executor.core.runner.shapes import Launch, Scored, StepShape
from gpu_executor.core.runner.states import StatePool
from gpu_executor.core.runner.step import Chunk, EngineLimits, Masks, Result, Step, pages_for
from gpu_executor.core.runner.transfer import download, pinned, upload
from gpu_executor.protocol import Candidates
from loradock.model.description import AttentionKind, Model
from loradock.settings import KIB
from loradock_kernels import tuning
from loradock_kernels.compiling import compile_only
from loradock_kernels.contexts import Contexts, Prefix
from loradock_kernels.ops import Ops
from loradock_kernels.prefixes import prefix_sizes
from loradock_kernels.rope import LayerCache
from loradock_kernels.sampling import SamplingInputs
from loradock_kernels.sequences import LayerState, Sequences
from loradock_kernels.tiles import Tiles
from loradock_kernels.tuning import CUDNN_QUERIES

_MOST_GRAPH_BYTES = 40 * 64 * KIB  # for each layer: at most 40 launches, of which an old driver takes 64 KB each

_targets = attrgetter("targets")


class ForwardedStep(NamedTuple):
    """Its logits are on their way into the runner's buffer."""

    step: Step
    layout: Layout
    replayed: bool
    targets: dict[int, Scores]


class _DrawInputs(NamedTuple):
    logits: Tensor
    draws: SamplingInputs
    filters: Tensor


@dataclass(frozen=True)
class LaunchedStep:
    """The tensors are host memory that the device is still filling."""

    replayed: bool
    finished: Any  # an event
    drawing: list[Chunk]
    drawn: Tensor | None
    top_counts: dict[int, int]  # by request row
    top: tuple[Tensor, Tensor] | None
    targets: dict[int, Scores]

    def done(self) -> bool:
        return self.finished.query()

    def result(self) -> Result:
        self.finished.synchronize()
        drawn = zip(self.drawing, [] if self.drawn is None else self.drawn.tolist(), strict=True)
        tokens = {chunk.row: [(int(token), logprob)] for chunk, (token, logprob) in drawn}
        result = Result(tokens, {}, {}, {})
        if self.top is not None:
            for (row, count), candidates in zip(self.top_counts.items(), _candidates(*self.top), strict=True):
                result.top[row] = candidates[:count]
        for row, scores in self.targets.items():
            result.targets[row] = scores.logprobs.tolist()
            if scores.candidate_ids.shape[1]:
                result.target_candidates[row] = _candidates(scores.candidate_ids, scores.candidate_logprobs)
        return result


def _candidates(ids: Tensor, logprobs: Tensor) -> list[Candidates]:
    return [list(zip(*row, strict=True)) for row in zip(ids.tolist(), logprobs.tolist(), strict=True)]


def _without_graph(forward: Replay) -> Replay:
    return forward


class Runner:
    def __init__(
        self,
        decoder: Decoder,
        sampler: Sampler,
        pool: AdapterPool,
        caches: list[LayerCache | LayerState],
        states: StatePool | None,
        model: Model,
        limits: EngineLimits,
        max_rank: int,
        kernels: Kernels,
    ) -> None:
        self.pool = pool
        self.limits = limits
        self.caches = caches
        self.states = states
        self.sampler = sampler
        self.max_rank = max_rank
        self.announce: Callable[[Launch], None] | None = None  # to the other ranks
        self._kernels = kernels
        self._choices = kernels.choices
        self._vectors = self._choices.vectors()
        self._decoder = decoder
        self._model = model
        self._attention_kinds = list(dict.fromkeys(mixer.kind for mixer in model.attentions))
        self._device = pool.memory.device
        self._streams = torch.get_device_module(self._device)
        self._graph_shapes = GraphShapes(limits, bool(model.expert_layers), self._vectors)
        self._on_torch: set[StepShape] = set()  # these call a torch fallback, and so can have no graph
        self._graph_layouts: dict[StepShape, Layout] = {}  # of the shapes that have a graph, or get one when used
        self._graphs: dict[StepShape, Replay] = {}
        self._capture: Capture = _without_graph
        self._largest = self._graph_shapes.variants(limits.max_step_tokens, decode=False)
        longest = max(self._layout(shape).pages_start for shape in (*self._largest, *self._graph_shapes.all()))
        pages = limits.max_batch * pages_for(limits.max_model_len) * (2 if limits.window else 1)
        # Every step reads and writes these two, whatever its shape.
        self._inputs = torch.zeros(longest + pages, dtype=torch.int32, device=self._device)
        self.logits = pool.views[0].wide.new_full((limits.max_batch, sampler.max_vocab_size), -math.inf)
        self._headroom_written = False
        # Making these views takes a dozen calls into torch, and most steps need those of the step before.
        self._draw_inputs = lru_cache(maxsize=1)(self._make_draw_inputs)

    @torch.inference_mode()
    def prepare(self, capture: Capture | None) -> None:
        """Compiles and launches every kernel that a step can use, on steps that are all padding, and captures graphs.

        Raises `KernelFailure`, with all kernels that failed.
        """
        if self._kernels.compiles:
            # Failures are ignored here, since they come again below. No fallback should read this pass's garbage.
            with compile_only():
                self._watched(self._kernels.primary, {})._warm_up()
        faults: dict[str, KernelFault] = {}
        self._on_torch = self._watched(self._kernels.ops, faults)._warm_up()
        self._streams.synchronize()
        if faults:
            raise KernelFailure.of([*faults.values()])
        if capture is not None:
            self.capture_graphs(capture)

    @torch.inference_mode()
    def capture_graphs(self, capture: Capture) -> None:
        """Follows `prepare`. A rare variant waits for its first use, except at the sizes that take the most memory."""
        self.capture_on_first_use(capture)
        largest = self._graph_shapes.largest()
        for shape, layout in self._graph_layouts.items():
            if shape in largest or not shape.variant.rare:
                self._copy_in(layout.pack([]))
                self._graph(shape)

    def capture_on_first_use(self, capture: Capture) -> None:
        """From now on steps are padded and replayed. Their kernels must have been launched once."""
        self.drop_graphs()
        self._capture = capture
        self._graph_layouts = {shape: self._layout(shape) for shape in self._graph_shapes.all()}
        for shape in self._on_torch:
            self._graph_layouts.pop(shape, None)

    @torch.inference_mode()
    def measure_graphs(self, capture: Capture, meter: MemoryMeter) -> int:
        """Follows `prepare`. Returns the device memory that all graphs will take, the rare ones included.

        The largest are captured three times. The first fills the buffers that all graphs share. The others show what
        one more graph costs in the driver, which depends on its number of launches and not on its size.
        """
        layouts = [self._layout(shape) for shape in self._graph_shapes.largest() if shape not in self._on_torch]
        graphs = []
        taken = []
        for _ in range(3):
            for layout in layouts:
                self._copy_in(layout.pack([]))
                graphs.append(self._captured(layout, capture))
            taken.append(meter.growth(len(layouts) * len(self._model.layers) * _MOST_GRAPH_BYTES))
        further = len(set(self._graph_shapes.all()) - self._on_torch) - len(layouts)
        return taken[0] + further * min(taken[1:]) // max(len(layouts), 1)

    def drop_graphs(self) -> None:
        self._graph_layouts = {}
        self._graphs = {}
        self._capture = _without_graph

    @property
    def has_graphs(self) -> bool:
        return bool(self._graph_layouts)

    @property
    def uses_cudnn(self) -> bool:
        return bool(self._layout(self._largest[0]).cudnn_kinds)

    def with_settings_of(self, kernels: Kernels) -> "Runner":
        """Returns a runner on the same model and memory, with other launch settings and no graphs."""
        memory = (self.pool, self.caches, self.states)
        return Runner(self._decoder, self.sampler, *memory, self._model, self.limits, self.max_rank, kernels)

    def eager(self, ops: Ops, layers: Container[int]) -> "Runner":
        """A runner on the same memory that pads steps alike, and launches each kernel itself: see `Decoder.using`."""
        other = copy(self)
        other._decoder = self._decoder.using(ops, layers)
        other.sampler = self.sampler.using(ops)
        other._graphs = {}
        other._capture = _without_graph
        return other

    @torch.inference_mode()
    def forward(self, step: Step) -> ForwardedStep:
        shape = StepShape.of(step, self._vectors)
        padded = self._graph_shapes.padded(shape)
        # A graph keeps only the logits that are drawn from, so prompt log-probabilities run outside of one.
        scored = scored_pieces(step) if any(map(_targets, step.chunks)) else []
        replayed = padded in self._graph_layouts and not scored
        layout = self._graph_layouts[padded] if padded and replayed else self._layout(shape)
        launch = Launch(layout.shape, replayed, scored, layout.pack(step.chunks))
        if self.announce is not None:
            self.announce(launch)
        logits = self._launch(launch, layout)
        return ForwardedStep(step, layout, replayed, score_targets(step, logits) if scored else {})

    @torch.inference_mode()
    def follow(self, launch: Launch) -> None:
        """Does what the first rank's `forward` announced."""
        layout = self._graph_layouts[launch.shape] if launch.replayed else self._layout(launch.shape)
        for _ in self._launch(launch, layout):
            pass

    @torch.inference_mode()
    def draw(self, forwarded: ForwardedStep, masks: Masks | None = None) -> LaunchedStep:
        step, layout, replayed, targets = forwarded
        drawing = [chunk for chunk in step.chunks if chunk.sampling]
        drawn = None
        if drawing:
            logits, draws, filters = self._draw_inputs(layout, len(drawing))
            drawn = download(self.sampler.draw(logits, drawing, draws, filters, masks))
        wanted = self.sampler.wishes(drawing).top_counts
        top = self.sampler.likeliest(self.logits, list(wanted), max(wanted.values())) if wanted else None
        finished = self.mark()
        top_counts = {drawing[n].row: count for n, count in wanted.items()}
        return LaunchedStep(replayed, finished, drawing, drawn, top_counts, top, targets)

    def mark(self) -> Any:
        """An event that follows all that has been launched."""
        event = self._streams.Event()
        event.record()
        return event

    def _launch(self, launch: Launch, layout: Layout) -> Iterator[Tensor]:
        """The logits of each scored piece are made as they are asked for, so that only one piece's exist at once."""
        extras = launch.shape.variant.extras
        # Only steps with extras write the logits of added tokens, so all others are spared a launch.
        if self._headroom_written:
            self.logits[:, self._model.vocab_size :].fill_(-math.inf)
        self._headroom_written = extras
        self._copy_in(launch.inputs)
        if launch.replayed:
            self._graph(launch.shape)()
            return iter(())
        hidden = self._forward(layout, bool(launch.scored), layout.prefixes(launch.inputs))
        return (self._all_logits(hidden, piece, extras) for piece in launch.scored)

    def _watched(self, ops: Ops, faults: dict[str, KernelFault]) -> "Runner":
        return self.eager(WatchedOps(ops, self._device, faults), range(len(self._model.layers)))

    def _warm_up(self) -> set[StepShape]:
        """Returns the shapes whose steps call a torch fallback."""
        for shape in reversed(self._largest):
            layout = self._layout(shape)
            self._copy_in(layout.pack([]))
            self._forward(layout, all_hidden_states=True)  # which takes the most memory
        if layout.cudnn_kinds:
            sizes = prefix_sizes(self.limits.max_model_len)
            prefixes = [Prefix(0, 0, CUDNN_QUERIES, keys) for keys in sizes]
            self._copy_in(layout.pack([]) + bytes(4 * pages_for(sizes[0])))
            self._forward(layout, prefixes=dict.fromkeys(layout.cudnn_kinds, prefixes))
        on_torch = set()
        for shape in self._graph_shapes.all():
            layout = self._layout(shape)
            self._copy_in(layout.pack([]))
            before = self._kernels.torch_calls
            self._forward(layout)
            if self._kernels.torch_calls > before:
                on_torch.add(shape)
        self.sampler.prepare(*self._draw_inputs(layout, 1))
        return on_torch

    def _graph(self, shape: StepShape) -> Replay:
        if shape not in self._graphs:
            self._graphs[shape] = self._captured(self._graph_layouts[shape], self._capture)
        return self._graphs[shape]

    def _captured(self, layout: Layout, capture: Capture) -> Replay:
        try:
            return capture(partial(self._forward, layout))
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise KernelFailure.of([KernelFault(GRAPHS, crash_of("capturing a graph", error))]) from error

    def _layout(self, shape: StepShape) -> Layout:
        return Layout(shape, self.limits, self._choices, self._attention_kinds, self.states is not None)

    def _copy_in(self, packed: bytearray) -> None:
        source = pinned(torch.frombuffer(packed, dtype=torch.int32), self._device)
        self._inputs[: len(packed) // 4].copy_(source, non_blocking=True)

    def _forward(
        self,
        layout: Layout,
        all_hidden_states: bool = False,
        prefixes: Mapping[AttentionKind, Sequence[Prefix]] | None = None,
    ) -> Tensor:
        """Leaves the logits in their buffer, and returns the hidden states. This is what a graph holds."""
        inputs = {name: self._inputs[section] for name, section in layout.sections.items()}
        variant = layout.shape.variant
        table = inputs["tiles"].view(-1, 4) if layout.tiled else None
        tiles = Tiles(table, inputs["slots"], self.max_rank, layout.lora) if variant.adapters else None
        output_tiles = self._small_tiles(inputs["output_tiles"], inputs["output_slots"]) if layout.draws_tiled else None
        attention = {}
        for kind, names in layout.attention.items():
            contexts = Contexts(
                tiles=inputs[names.contexts].view(-1, 4),
                kv_splits=inputs[names.kv_splits].view(-1, 2),
                token_splits=inputs[names.token_splits].view(-1, 2),
                pages=self._inputs[layout.pages_start :],
                tuning=names.tuning,
                window=kind.window,
                prefixes=prefixes.get(kind, ()) if prefixes else (),
            )
            attention[kind] = AttentionInputs(inputs["window_kv_indices" if names.slides else "kv_indices"], contexts)
        sequences = None
        if layout.recurrent:
            tables = (inputs["sequences"].view(-1, 4), inputs["sequence_tiles"].view(-1, 4))
            sequences = Sequences(*tables, prefill=not layout.shape.decode, warps=self._choices.delta_warps())
        batch = Batch(
            ids=inputs["ids"],
            positions=inputs["positions"],
            tokens=TokenRows(inputs["kv_indices"], inputs["slots"], tiles, prefill=not layout.shape.decode),
            outputs=TokenRows(inputs["output_kv_indices"], inputs["output_slots"], output_tiles, prefill=False),
            output_indices=inputs["output_indices"],
            all_hidden_states=all_hidden_states,
            last_token_ids=self.sampler.sampled,
            attention=attention,
            sequences=sequences,
            caches=self.caches,
            pools=self.pool.views,
            adapters=variant.adapters,
            extras=variant.extras,
            experts=variant.experts,
            choices=self._choices,
        )
        embeddings = self._decoder.embed(batch)
        hidden = self._decoder.forward(embeddings, batch)
        outputs = hidden.index_select(0, batch.output_indices) if all_hidden_states else hidden
        head_tiles = output_tiles if variant.extras else None
        self._decoder.logits(outputs, self.pool.views, head_tiles, self._choices, self.logits[: layout.shape.draws])
        return hidden

    def _small_tiles(self, table: Tensor, slots: Tensor) -> Tiles:
        return Tiles(table.view(-1, 4), slots, self.max_rank, self._choices.lora(tokens=1))

    def _make_draw_inputs(self, layout: Layout, count: int) -> _DrawInputs:
        def section(name: str, width: int) -> Tensor:
            start = layout.sections[name].start
            return self._inputs[start : start + width * count]

        temperatures = section("temperatures", 1).view(torch.float32)
        draws = SamplingInputs(temperatures, section("keys", 2).view(-1, 2), section("rows", 1))
        return _DrawInputs(self.logits[:count], draws, section("filters", 3).view(torch.float32).view(-1, 3))

    def _all_logits(self, hidden: Tensor, piece: Scored, extras: bool) -> Tensor:
        slots = [piece.slot] * piece.tokens
        tiles = None
        if extras and (table := tile_table(slots, tuning.LORA_SMALL.tile)):
            on_device = partial(upload, dtype=torch.int32, device=self._device)
            tiles = self._small_tiles(on_device(table), on_device(slots))
        rows = hidden[piece.first : piece.first + piece.tokens].clone()  # for its alignment
        logits = hidden.new_full((piece.tokens, self.sampler.max_vocab_size), -math.inf)
        self._decoder.logits(rows, self.pool.views, tiles, self._choices, logits)
        return logits[:, : self._model.vocab_size] if tiles is None else logits
