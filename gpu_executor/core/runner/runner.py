"""Runs a step on the device: copies its inputs, replays or launches the forward pass, and samples. It never waits."""

import math
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpu_executor.core.model.batch import ImageInputs
from gpu_executor.core.model.decoder import Decoder
from gpu_executor.core.runner.caches import StatePool, copy_page
from gpu_executor.core.runner.faults import KernelFailure, KernelFault
from gpu_executor.core.runner.graphs import Capture, Graphs, GraphShapes
from gpu_executor.core.runner.image_inputs import image_inputs, image_runs
from gpu_executor.core.runner.inputs import Layout, PersistentBuffers, sampled_chunks, tile_table
from gpu_executor.core.runner.kernels import Kernels, WatchedOps
from gpu_executor.core.runner.meter import MemoryMeter
from gpu_executor.core.runner.pool import AdapterPool
from gpu_executor.core.runner.readouts import (
    Pending,
    as_candidates,
    needs_all_hidden_states,
    scored_runs,
    start_last_token_readouts,
    start_readouts,
)
from gpu_executor.core.runner.sampler import Sampled, Sampler
from gpu_executor.core.runner.shapes import Launch, ScoredRun, StepShape, Variant
from gpu_executor.core.runner.step import Chunk, EngineLimits, ImageEncoder, Masks, Result, Step, pages_for
from gpu_executor.core.runner.task_heads import TaskHeads
from gpu_executor.core.runner.transfer import pinned, upload
from loradock.model.description import AttentionKind, Model
from loradock.settings import KIB
from loradock_kernels.compiling import compile_only
from loradock_kernels.contexts import Prefix
from loradock_kernels.ops import Ops
from loradock_kernels.prefixes import prefix_sizes
from loradock_kernels.rope import LayerCache
from loradock_kernels.sampling import SamplingInputs
from loradock_kernels.sequences import LayerState
from loradock_kernels.tiles import Tiles
from loradock_kernels.tuning import CUDNN_QUERIES

_MOST_GRAPH_BYTES = 40 * 64 * KIB  # for each layer: at most 40 launches, of which an old driver takes 64 KB each

_readout = attrgetter("readout")


class ForwardedStep(NamedTuple):
    """A step whose logits are on their way into the runner's buffer."""

    step: Step
    layout: Layout
    replayed: bool
    readouts: dict[int, Pending]


@dataclass(frozen=True)
class LaunchedStep:
    """A step whose outputs are on their way to the host. The device is still filling these tensors."""

    replayed: bool
    finished: Any  # an event
    chunks: list[Chunk]  # one for each row of `sampled`
    sampled: Sampled | None
    readouts: dict[int, Pending]

    def done(self) -> bool:
        return self.finished.query()

    def result(self) -> Result:
        self.finished.synchronize()
        result = Result({}, {}, {row: read() for row, read in self.readouts.items()})
        if self.sampled is None:
            return result
        tokens, top_counts, top = self.sampled
        for chunk, (token, logprob) in zip(self.chunks, tokens.tolist(), strict=True):
            result.tokens.setdefault(chunk.row, []).append((int(token), logprob))
        for (index, count), candidates in zip(top_counts.items(), as_candidates(*top) if top else (), strict=True):
            result.top.setdefault(self.chunks[index].row, []).append(candidates[:count])
        return result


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
        tower: ImageEncoder | None = None,
    ) -> None:
        self.tower = tower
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
        self._buffers = PersistentBuffers(caches, pool.views, sampler.last_token_ids, max_rank)
        self._device = pool.memory.device
        self._streams = torch.get_device_module(self._device)
        self._graph_shapes = GraphShapes(limits, bool(model.expert_layers), self._vectors)
        self._graphs = Graphs({})
        self._padded = self._graph_shapes.padded
        self._on_torch: set[StepShape] = set()  # these call a torch fallback, and so can have no graph
        self._largest = self._graph_shapes.variants(limits.max_step_tokens, decode=False)

        # Most steps have the shape and the rows of the step before, so these two keep their last result.
        kinds = list(dict.fromkeys(mixer.kind for mixer in model.attentions))
        layout = partial(Layout, limits=limits, choices=self._choices, kinds=kinds)
        self._layout: Callable[[StepShape], Layout] = lru_cache(maxsize=1)(layout)
        self._sampler_views = lru_cache(maxsize=1)(self._make_sampler_views)

        # Every step reads and writes these two buffers, whatever its shape.
        longest = max(self._layout(shape).page_tables_start for shape in (*self._largest, *self._graph_shapes.all()))
        pages = limits.max_batch * pages_for(limits.max_model_len) * (2 if limits.window else 1)
        self._inputs = torch.zeros(longest + pages, dtype=torch.int32, device=self._device)
        # Each row has headroom for added tokens, so that adapters of any vocabulary share the graphs.
        self.logits = pool.views[0].wide.new_full((limits.max_samples, sampler.max_vocab_size), -math.inf)
        self._is_headroom_written = False
        # A graph's own tensors are gone after its replay, so a prefill leaves its outputs' hidden states here.
        self._output_states = self.logits.new_zeros((limits.max_samples, model.hidden_size))
        self._task_heads = TaskHeads(pool)

    # Running a step

    @torch.inference_mode()
    def forward(self, step: Step) -> ForwardedStep:
        """Starts the step's forward pass, from the smallest graph that holds it if there is one."""
        shape = StepShape.of(step, self._vectors)
        padded = self._padded(shape)
        has_readouts = not shape.decode and any(map(_readout, step.chunks))
        all_hidden_states = has_readouts and needs_all_hidden_states(step)  # a graph computes only the outputs'
        graph_layout = None if all_hidden_states or step.images or padded is None else self._graphs.layouts.get(padded)
        layout = graph_layout or self._layout(shape)
        scored = scored_runs(step) if all_hidden_states else []
        inputs = layout.pack(step.chunks)
        runs = image_runs(step.chunks) if step.images else ()
        launch = Launch(layout.shape, graph_layout is not None, all_hidden_states, scored, inputs, runs)
        if self.announce is not None:
            self.announce(launch)
        hidden = self._launch(launch, layout, step.chunks)
        readouts = start_last_token_readouts(step, self._output_states, self._task_heads) if has_readouts else {}
        if all_hidden_states and hidden is not None:
            readouts |= start_readouts(step, hidden, self._scored_logits(launch, hidden), self._task_heads)
        return ForwardedStep(step, layout, launch.replayed, readouts)

    @torch.inference_mode()
    def sample(self, forwarded: ForwardedStep, masks: Masks | None = None) -> LaunchedStep:
        """Starts sampling the step's tokens, and copying them to the host."""
        step, layout, replayed, readouts = forwarded
        chunks = sampled_chunks(step.chunks)
        sampled = None
        if chunks:
            logits, inputs, filters = self._sampler_views(layout, len(chunks))
            sampled = self.sampler.sample(logits, chunks, inputs, filters, masks)
        return LaunchedStep(replayed, self.mark(), chunks, sampled, readouts)

    @torch.inference_mode()
    def follow(self, launch: Launch) -> None:
        """Runs this rank's shard of the forward pass that rank 0 has announced."""
        layout = self._graphs.layouts[launch.shape] if launch.replayed else self._layout(launch.shape)
        if (hidden := self._launch(launch, layout)) is not None:
            for _ in self._scored_logits(launch, hidden):
                pass

    def copy_page(self, source: int, target: int) -> None:
        copy_page(self.caches, source, target)

    def mark(self) -> Any:
        """Returns an event that follows all that has been launched."""
        event = self._streams.Event()
        event.record()
        return event

    def _launch(self, launch: Launch, layout: Layout, chunks: Sequence[Chunk] = ()) -> Tensor | None:
        """Copies the inputs and runs the model. Returns the hidden states, unless a graph ran."""
        # Only steps with extras write the logits of added tokens, so all others are spared a launch.
        if self._is_headroom_written:
            self.logits[:, self._model.vocab_size :].fill_(-math.inf)
        self._is_headroom_written = launch.shape.variant.extras
        self._copy_in(launch.inputs)
        if launch.replayed:
            self._graphs.get(layout, self._run_model)()
            return None
        images = None
        if runs := launch.image_runs:
            positions = layout.positions.view(self._inputs)
            images = image_inputs(runs, chunks, positions, self._model, self.logits.dtype, self._decoder.ranks)
        return self._run_model(layout, launch.all_hidden_states, layout.prefixes(launch.inputs), images)

    def _copy_in(self, packed: bytearray) -> None:
        source = pinned(torch.frombuffer(packed, dtype=torch.int32), self._device)
        self._inputs[: len(packed) // 4].copy_(source, non_blocking=True)

    def _run_model(
        self,
        layout: Layout,
        all_hidden_states: bool = False,
        prefixes: Mapping[AttentionKind, Sequence[Prefix]] | None = None,
        images: ImageInputs | None = None,
    ) -> Tensor:
        """Leaves the logits in their buffer, and returns the hidden states. This is what a graph holds."""
        batch = layout.batch(self._inputs, self._buffers, all_hidden_states, prefixes)
        if images is not None:
            batch = replace(batch, images=images)
        embeddings = self._decoder.embed(batch)
        hidden = self._decoder.forward(embeddings, batch)
        outputs = hidden.index_select(0, batch.output_indices) if all_hidden_states else hidden
        if not layout.shape.decode:
            self._output_states[: layout.shape.samples].copy_(outputs)
        head_tiles = batch.outputs.tiles if batch.extras else None
        self._decoder.logits(outputs, batch.pools, head_tiles, self._choices, self.logits[: layout.shape.samples])
        return hidden

    def _scored_logits(self, launch: Launch, hidden: Tensor) -> Iterator[Tensor]:
        """Makes each scored run's logits when they are asked for, so that only one run's exist at once."""
        return (self._logits_of(run, hidden, launch.shape.variant.extras) for run in launch.scored)

    def _logits_of(self, run: ScoredRun, hidden: Tensor, extras: bool) -> Tensor:
        slots = [run.slot] * run.tokens
        tuning = self._choices.lora(tokens=1)
        tiles = None
        if extras and (table := tile_table(slots, tuning.tile)):
            on_device = partial(upload, dtype=torch.int32, device=self._device)
            tiles = Tiles(on_device(table).view(-1, 4), on_device(slots), self.max_rank, tuning)
        rows = hidden[run.first : run.first + run.tokens].clone()  # for its alignment
        logits = hidden.new_full((run.tokens, self.sampler.max_vocab_size), -math.inf)
        self._decoder.logits(rows, self._buffers.pools, tiles, self._choices, logits)
        return logits[:, : self._model.vocab_size] if tiles is None else logits

    def _make_sampler_views(self, layout: Layout, count: int) -> tuple[Tensor, SamplingInputs, Tensor]:
        return self.logits[:count], *layout.sampling_inputs(self._inputs, count)

    # Compiling and capturing, before the first step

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
    def prepare_on_cpu(self) -> None:
        """Does what `prepare` does. A CPU's kernels compile for types, not for sizes, so one token meets them all."""
        faults: dict[str, KernelFault] = {}
        watched = self._watched(self._kernels.ops, faults)
        layout = self._layout(StepShape(1, 1, False, Variant(1, experts=bool(self._model.expert_layers))))
        self._copy_in(layout.pack([]))
        watched._run_model(layout)
        watched.sampler.prepare(*self._sampler_views(layout, 1))
        if faults:
            raise KernelFailure.of([*faults.values()])

    def record_on_first_use(self, capture: Capture) -> None:
        """Replays a CPU's short steps from recordings, which take the place of graphs."""
        shapes = GraphShapes(self.limits, bool(self._model.expert_layers), self._vectors, on_cpu=True)
        recordable = [shape for shape in shapes.all() if not shape.variant.extras]  # those call torch fallbacks
        self._graphs = Graphs({shape: self._layout(shape) for shape in recordable}, capture)
        self._padded = shapes.padded

    @torch.inference_mode()
    def capture_graphs(self, capture: Capture) -> None:
        """Captures the usual graphs, after `prepare`. A rare variant waits for its first use, except at the sizes
        that take the most memory."""
        self.capture_on_first_use(capture)
        largest = self._graph_shapes.largest()
        for shape, layout in self._graphs.layouts.items():
            if shape in largest or not shape.variant.rare:
                self._copy_in(layout.pack([]))
                self._graphs.get(layout, self._run_model)

    def capture_on_first_use(self, capture: Capture) -> None:
        """Pads and replays all later steps. Their kernels must have been launched once."""
        shapes = [shape for shape in self._graph_shapes.all() if shape not in self._on_torch]
        self._graphs = Graphs({shape: self._layout(shape) for shape in shapes}, capture)
        self._padded = self._graph_shapes.padded

    @torch.inference_mode()
    def measure_graphs(self, capture: Capture, meter: MemoryMeter) -> int:
        """Returns the device memory that all graphs will take, the rare ones included. Call it after `prepare`.

        The largest are captured three times. The first fills the buffers that all graphs share. The others show what
        one more graph costs in the driver, which depends on its number of launches and not on its size.
        """
        layouts = [self._layout(shape) for shape in self._graph_shapes.largest() if shape not in self._on_torch]
        graphs = Graphs({}, capture)
        kept = []
        taken = []
        for _ in range(3):
            for layout in layouts:
                self._copy_in(layout.pack([]))
                kept.append(graphs.capture(layout, self._run_model))
            taken.append(meter.growth(len(layouts) * len(self._model.layers) * _MOST_GRAPH_BYTES))
        further = len(set(self._graph_shapes.all()) - self._on_torch) - len(layouts)
        return taken[0] + further * min(taken[1:]) // max(len(layouts), 1)

    def drop_graphs(self) -> None:
        self._graphs = Graphs({})

    def _watched(self, ops: Ops, faults: dict[str, KernelFault]) -> "Runner":
        return self.eager(WatchedOps(ops, self._device, faults), range(len(self._model.layers)))

    def _warm_up(self) -> set[StepShape]:
        """Runs a step of each shape, and returns the shapes whose steps call a torch fallback."""
        for shape in reversed(self._largest):
            layout = self._layout(shape)
            self._copy_in(layout.pack([]))
            self._run_model(layout, all_hidden_states=True)  # which takes the most memory
        if layout.cudnn_kinds:
            sizes = prefix_sizes(self.limits.max_model_len)
            prefixes = [Prefix(0, 0, CUDNN_QUERIES, keys) for keys in sizes]
            self._copy_in(layout.pack([]) + bytes(4 * pages_for(sizes[0])))
            self._run_model(layout, prefixes=dict.fromkeys(layout.cudnn_kinds, prefixes))
        on_torch = set()
        for shape in self._graph_shapes.all():
            layout = self._layout(shape)
            self._copy_in(layout.pack([]))
            before = self._kernels.torch_calls
            self._run_model(layout)
            if self._kernels.torch_calls > before:
                on_torch.add(shape)
        self.sampler.prepare(*self._sampler_views(layout, 1))
        return on_torch

    # For the self-check and the tuner

    @property
    def has_graphs(self) -> bool:
        return bool(self._graphs.layouts)

    @property
    def uses_cudnn(self) -> bool:
        return bool(self._layout(self._largest[0]).cudnn_kinds)

    def with_settings_of(self, kernels: Kernels) -> "Runner":
        """Returns a runner on the same model and memory, with other launch settings and no graphs."""
        memory = (self.pool, self.caches, self.states)
        return Runner(self._decoder, self.sampler, *memory, self._model, self.limits, self.max_rank, kernels)

    def eager(self, ops: Ops, layers: Container[int]) -> "Runner":
        """Returns a runner on the same memory that pads steps alike, but launches each kernel itself.

        It takes `ops` in these layers, at both ends of the model, and in the sampler.
        """
        other = copy(self)
        other._decoder = self._decoder.using(ops, layers)
        other.sampler = self.sampler.using(ops)
        other._graphs = Graphs(self._graphs.layouts)
        return other
