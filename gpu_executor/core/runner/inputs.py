"""Packs a step's inputs as one array of int32, which reaches the device in one copy, where a graph expects it.

`Layout` has a typed section for each input. `pack` writes the sections on the host, and `batch` reads the same ones on
the device.
"""

import struct
from array import array
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate, compress
from operator import add
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpu_executor.core.model.batch import AttentionInputs, Batch, TokenRows
from gpu_executor.core.runner.kv_splits import split_contexts
from gpu_executor.core.runner.shapes import StepShape
from gpu_executor.core.runner.step import Chunk, EngineLimits
from loradock.model.description import AttentionKind
from loradock_kernels.choices import Choices
from loradock_kernels.contexts import Contexts, Prefix
from loradock_kernels.pool import Pool
from loradock_kernels.prefixes import find_prefixes
from loradock_kernels.rope import LayerCache
from loradock_kernels.sampling import SamplingInputs
from loradock_kernels.sequences import SEQUENCE_COLUMNS, LayerState, Sequences, Store, sequence_tables
from loradock_kernels.table import NO_SLOT
from loradock_kernels.tiles import Tiles
from loradock_kernels.tuning import CUDNN_QUERIES, PAGE_TOKENS, SEQUENCE_TILE, STATE_STORES, AttentionTuning

NO_KV_INDEX = -1
_CUDNN_CONTEXT = 4 * CUDNN_QUERIES  # in a shorter one, cuDNN would get too little of the work
# 2^64 over the golden ratio: it changes both halves of a random key, which the kernel then mixes.
_KEY_STEP = np.uint64(0x9E3779B97F4A7C15)


class InputSection(NamedTuple):
    """Where one input lies in the array. It is a vector, or a table of `width` columns."""

    start: int
    length: int
    width: int = 1
    code: str = "i"  # for `struct`: int32, or "f" for fp32

    def write(self, packed: bytearray, values: Sequence[float]) -> None:
        if values:
            assert len(values) <= self.length
            struct.pack_into(f"{len(values)}{self.code}", packed, 4 * self.start, *values)

    def view(self, inputs: Tensor, rows: int | None = None) -> Tensor:
        """Returns the section, or its first rows, as a view of the packed array."""
        own = inputs[self.start : self.start + (self.length if rows is None else rows * self.width)]
        if self.code == "f":
            own = own.view(torch.float32)
        return own if self.width == 1 else own.view(-1, self.width)


class AttentionSections(NamedTuple):
    """The inputs of all layers of one kind. The three sections are the tables of `Contexts`."""

    window: int
    tuning: AttentionTuning
    slides: bool  # whether they use the window's pages
    tiles: InputSection
    kv_splits: InputSection
    token_splits: InputSection


class PersistentBuffers(NamedTuple):
    """What every batch takes beside its own inputs. It stays on the device from step to step."""

    caches: list[LayerCache | LayerState]
    pools: list[Pool]
    last_token_ids: Tensor
    max_rank: int


class _Decoding(NamedTuple):
    """What stays the same for as long as the same requests decode."""

    requests: object
    packed: bytearray
    tiles: list[int]
    seeds: np.ndarray | None


class Layout:
    """Writes and reads the inputs of steps of one shape, each in a section of its own.

    The page tables come after the sections, since only they vary in length. Those of the window's pages follow the
    others, in the same order and with the same lengths.
    """

    def __init__(
        self,
        shape: StepShape,
        limits: EngineLimits,
        choices: Choices,
        kinds: Sequence[AttentionKind],
    ) -> None:
        tokens, samples, decode, variant = self.shape = shape
        self._limits = limits
        self._choices = choices
        self._lora = choices.lora(tokens)
        self._output_lora = choices.lora(tokens=1)
        self._is_tiled = variant.adapters > 0 and not variant.vectors
        # The sampled tokens meet adapters at the head, and in the last layer of a prefill step.
        self._outputs_are_tiled = variant.extras or (variant.adapters > 0 and not decode)
        self._decoding: _Decoding | None = None
        blank = array("i")

        def section(rows: int, width: int = 1, padding: int = 0, code: str = "i") -> InputSection:
            start = len(blank)
            length = rows * width
            # Triton compiles a kernel again for each alignment of its pointers, so all sections have the same.
            blank.extend(array("i", [padding]) * (length + -length % 4))
            return InputSection(start, length, width, code)

        self.ids = section(tokens)
        self.positions = section(tokens)
        self.kv_indices = section(tokens, padding=NO_KV_INDEX)  # the slot mapping: page * PAGE_TOKENS + offset
        self.window_kv_indices = section(tokens if limits.window else 0, padding=NO_KV_INDEX)
        self.slots = section(tokens, padding=NO_SLOT)  # of each token's adapter
        self.tiles = section(_most_tiles(tokens, variant.adapters, self._lora.tile), 4)

        # An output is a token after which the step samples, or the one that a task head reads. The sampled come first.
        self.output_indices = section(samples)
        self.output_kv_indices = section(samples, padding=NO_KV_INDEX)
        self.output_slots = section(samples, padding=NO_SLOT)
        self.output_tiles = section(_most_tiles(samples, variant.adapters, self._output_lora.tile), 4)
        self.output_rows = section(samples)
        self.temperatures = section(samples, code="f")
        self.random_keys = section(samples, 2)
        self.filters = section(samples, 3, code="f")

        self.attention = {}
        for kind in kinds:
            tuning = choices.attention(decode, kind.heads, kind.kv_heads, kind.head_dim, kind.window)
            self.attention[kind] = AttentionSections(
                kind.window,
                tuning,
                limits.slides(kind.window),
                tiles=section(_most_tiles(tokens, limits.max_batch, tuning.tile), 4),
                kv_splits=section(tuning.kv_splits, 2),
                token_splits=section(tokens, 2),
            )
        sequences = min(tokens, limits.max_batch) if limits.states else 0
        self.sequences = section(sequences, SEQUENCE_COLUMNS)
        self.sequence_tiles = section(_most_tiles(tokens, sequences * STATE_STORES, SEQUENCE_TILE), 4)
        self.page_tables_start = len(blank)
        self._blank = blank.tobytes()

        # Such a step has no graph, so its launches may depend on its requests.
        is_long = tokens > CUDNN_QUERIES and limits.max_model_len >= _CUDNN_CONTEXT
        self.cudnn_kinds = [kind for kind, own in self.attention.items() if is_long and own.tuning.library]

    # Reading, on the device

    def batch(
        self,
        inputs: Tensor,
        buffers: PersistentBuffers,
        all_hidden_states: bool,
        prefixes: Mapping[AttentionKind, Sequence[Prefix]] | None,
    ) -> Batch:
        """Returns the model's batch, whose tensors are views of `inputs`."""
        _, _, decode, variant = self.shape
        slots = self.slots.view(inputs)
        tiles = None
        if variant.adapters:
            tiles = Tiles(self.tiles.view(inputs) if self._is_tiled else None, slots, buffers.max_rank, self._lora)
        output_slots = self.output_slots.view(inputs)
        output_tiles = None
        if self._outputs_are_tiled:
            output_tiles = Tiles(self.output_tiles.view(inputs), output_slots, buffers.max_rank, self._output_lora)
        kv_indices = self.kv_indices.view(inputs)
        attention = {}
        for kind, own in self.attention.items():
            contexts = Contexts(
                tiles=own.tiles.view(inputs),
                kv_splits=own.kv_splits.view(inputs),
                token_splits=own.token_splits.view(inputs),
                pages=inputs[self.page_tables_start :],
                tuning=own.tuning,
                window=kind.window,
                prefixes=prefixes.get(kind, ()) if prefixes else (),
            )
            own_indices = self.window_kv_indices.view(inputs) if own.slides else kv_indices
            attention[kind] = AttentionInputs(own_indices, contexts, own.slides)
        sequences = None
        if self._limits.states:
            tables = (self.sequences.view(inputs), self.sequence_tiles.view(inputs))
            sequences = Sequences(*tables, prefill=not decode, warps=self._choices.delta_warps())
        return Batch(
            ids=self.ids.view(inputs),
            positions=self.positions.view(inputs),
            tokens=TokenRows(kv_indices, slots, tiles, prefill=not decode),
            outputs=TokenRows(self.output_kv_indices.view(inputs), output_slots, output_tiles, prefill=False),
            output_indices=self.output_indices.view(inputs),
            all_hidden_states=all_hidden_states,
            last_token_ids=buffers.last_token_ids,
            attention=attention,
            sequences=sequences,
            caches=buffers.caches,
            pools=buffers.pools,
            adapters=variant.adapters,
            extras=variant.extras,
            experts=variant.experts,
            choices=self._choices,
        )

    def sampling_inputs(self, inputs: Tensor, count: int) -> tuple[SamplingInputs, Tensor]:
        """Returns the sampler's inputs and filters for the first `count` rows of logits."""
        sections = (self.temperatures, self.random_keys, self.output_rows)
        return SamplingInputs(*(one.view(inputs, count) for one in sections)), self.filters.view(inputs, count)

    def prefixes(self, packed: bytearray) -> dict[AttentionKind, list[Prefix]]:
        """Returns what cuDNN is to attend to. It is read from the packed step, which every rank has."""
        found = {}
        for kind in self.cudnn_kinds:
            own = self.attention[kind]
            tiles = own.tiles.view(torch.frombuffer(packed, dtype=torch.int32))
            found[kind] = find_prefixes(tiles.tolist(), own.tuning.tile, self._limits.max_model_len)
        return found

    # Writing, on the host

    def pack(self, chunks: Sequence[Chunk]) -> bytearray:
        """Returns the array for these chunks. The rest of each section is padding."""
        if not chunks:
            return bytearray(self._blank)
        return self._pack_decode(chunks) if self.shape.decode else self._pack_prefill(chunks)

    def _pack_prefill(self, chunks: Sequence[Chunk]) -> bytearray:
        ids: list[int] = []
        positions: list[int] = []
        kv_indices: list[int] = []
        slots: list[int] = []
        output_indices: list[int] = []
        pooled_indices: list[int] = []
        for chunk in chunks:
            count = len(chunk.ids)
            first_rope_row = chunk.position + chunk.rope_offset
            ids += chunk.ids
            positions += range(first_rope_row, first_rope_row + count)
            kv_indices += _kv_indices(chunk, chunk.page_table)
            slots += [chunk.slot] * count
            if chunk.sampling:
                output_indices += range(len(ids) - chunk.num_sampled, len(ids))
            elif chunk.pools_last_token:
                pooled_indices.append(len(ids) - 1)
        output_indices += pooled_indices
        sampled = [chunk for chunk in chunks if chunk.sampling for _ in range(chunk.num_sampled)]
        packed = bytearray().join([self._blank, *[chunk.page_table for chunk in chunks]])
        self.ids.write(packed, ids)
        self.positions.write(packed, positions)
        self.kv_indices.write(packed, kv_indices)
        self.output_kv_indices.write(packed, [kv_indices[index] for index in output_indices])
        self._write_requests(packed, chunks, slots, sampled, output_indices)
        for own in self.attention.values():
            _write_contexts(packed, own, _prefill_tiles(chunks, own.tuning.tile), chunks)
        if self._limits.window:
            self._add_window_pages(packed, chunks)
        if (seeds := _seeds(sampled)) is not None:
            outputs = zip(output_indices, sampled, strict=False)
            self._write_random_keys(packed, seeds, [positions[index] - chunk.rope_offset for index, chunk in outputs])
        return packed

    def _pack_decode(self, chunks: Sequence[Chunk]) -> bytearray:
        """Writes only what moves, since most decode steps have the same requests as the step before."""
        slots, rows, positions, ids, page_tables, samplings, *_, rope_offsets, _, states, _, _ = zip(
            *chunks, strict=True
        )
        requests = (slots, rows, ids, samplings, states)
        if self._decoding is None or self._decoding.requests != requests:
            self._decoding = self._start_decoding(requests, chunks)
        _, unchanged, tiles, seeds = self._decoding
        packed = bytearray().join([unchanged, *page_tables])
        tiles[0::4] = accumulate(map(len, page_tables[:-1]), initial=0)
        tiles[3::4] = positions
        pages_and_positions = zip(page_tables, positions, strict=True)
        kv_indices = [table[at // PAGE_TOKENS] * PAGE_TOKENS + at % PAGE_TOKENS for table, at in pages_and_positions]
        self.kv_indices.write(packed, kv_indices)
        rope_rows = list(map(add, positions, rope_offsets)) if any(rope_offsets) else positions
        self.positions.write(packed, rope_rows)
        for own in self.attention.values():
            _write_contexts(packed, own, tiles, chunks)
        if self._limits.window:
            self._add_window_pages(packed, chunks)
        if seeds is not None:
            self._write_random_keys(packed, seeds, list(compress(positions, samplings)))
        return packed

    def _start_decoding(self, requests: object, chunks: Sequence[Chunk]) -> _Decoding:
        output_indices = [index for index, chunk in enumerate(chunks) if chunk.sampling]
        sampled = [chunks[index] for index in output_indices]
        packed = bytearray(self._blank)
        self.ids.write(packed, [chunk.ids[0] for chunk in chunks])
        self._write_requests(packed, chunks, [chunk.slot for chunk in chunks], sampled, output_indices)
        tiles = [1] * (4 * len(chunks))
        tiles[1::4] = range(len(chunks))
        return _Decoding(requests, packed, tiles, _seeds(sampled))

    def _write_requests(
        self,
        packed: bytearray,
        chunks: Sequence[Chunk],
        slots: Sequence[int],
        sampled: Sequence[Chunk],
        output_indices: Sequence[int],
    ) -> None:
        """Writes the sections that depend on neither a token nor a position."""
        self.slots.write(packed, slots)
        if self._is_tiled:
            self.tiles.write(packed, tile_table(slots, self._lora.tile))
        self.output_indices.write(packed, output_indices)
        self.output_rows.write(packed, [chunk.row for chunk in sampled])
        if self._outputs_are_tiled:
            output_slots = [slots[index] for index in output_indices]
            self.output_slots.write(packed, output_slots)
            self.output_tiles.write(packed, tile_table(output_slots, self._output_lora.tile))
        settings = [chunk.sampling for chunk in sampled if chunk.sampling]
        self.temperatures.write(packed, [sampling.safe_temperature for sampling in settings])
        if any(sampling.filters for sampling in settings):
            self.filters.write(packed, [value for sampling in settings for value in sampling.filter_values])
        if self._limits.states:
            self._write_sequences(packed, chunks)

    def _write_sequences(self, packed: bytearray, chunks: Sequence[Chunk]) -> None:
        table, tiles = sequence_tables(map(_as_sequence, chunks))
        self.sequences.write(packed, table)
        self.sequence_tiles.write(packed, tiles)

    def _add_window_pages(self, packed: bytearray, chunks: Sequence[Chunk]) -> None:
        kv_indices = []
        for chunk in chunks:
            assert chunk.window_page_table is not None
            packed += chunk.window_page_table
            kv_indices += _kv_indices(chunk, chunk.window_page_table)
        self.window_kv_indices.write(packed, kv_indices)

    def _write_random_keys(self, packed: bytearray, seeds: np.ndarray, positions: Sequence[int]) -> None:
        """Writes keys that depend on seed and position alone, so that batching and preemption change no sample."""
        keys = (seeds + np.array(positions, np.uint64) * _KEY_STEP).tobytes()
        start = 4 * self.random_keys.start
        packed[start : start + len(keys)] = keys


def sampled_chunks(chunks: Iterable[Chunk]) -> list[Chunk]:
    """Returns one chunk for each row of logits, which ends with the token that the row comes after."""
    sampled = []
    for chunk in chunks:
        if chunk.sampling:
            for end in range(1 - chunk.num_sampled, 0):
                sampled.append(chunk.with_ids(chunk.ids[:end], chunk.num_sampled + end))
            sampled.append(chunk)
    return sampled


def tile_table(slots: Iterable[int], tile: int) -> list[int]:
    """Returns the flat table of (slot, first, count, 0) for rows of which those of one slot are neighbours."""
    table: list[int] = []
    first = 0
    for slot, count in Counter(slots).items():
        if slot != NO_SLOT:
            while count > tile:
                table += (slot, first, tile, 0)
                first += tile
                count -= tile
            table += (slot, first, count, 0)
        first += count
    return table


def _write_contexts(packed: bytearray, sections: AttentionSections, tiles: list[int], chunks: Sequence[Chunk]) -> None:
    if sections.slides:
        other_pages = sum(len(chunk.page_table) for chunk in chunks)
        tiles = tiles.copy()
        tiles[0::4] = [start + other_pages for start in tiles[0::4]]
    kv_splits, token_splits = split_contexts(tiles, sections.tuning, sections.window)
    sections.tiles.write(packed, tiles)
    sections.kv_splits.write(packed, kv_splits)
    sections.token_splits.write(packed, token_splits)


def _as_sequence(chunk: Chunk) -> tuple[int, int, list[Store]]:
    assert chunk.states is not None
    source, live, saves = chunk.states
    return source, len(chunk.ids), [*saves, (len(chunk.ids) + 1 - chunk.num_sampled, live)]


def _kv_indices(chunk: Chunk, page_table: Sequence[int]) -> list[int]:
    positions = range(chunk.position, chunk.position + len(chunk.ids))
    return [page_table[at // PAGE_TOKENS] * PAGE_TOKENS + at % PAGE_TOKENS for at in positions]


def _prefill_tiles(chunks: Sequence[Chunk], tile: int) -> list[int]:
    """Returns the flat table `Contexts.tiles`."""
    tiles: list[int] = []
    first = 0
    table_start = 0
    for chunk in chunks:
        count = len(chunk.ids)
        for done in range(0, count, tile):
            tiles += (table_start, first + done, min(tile, count - done), chunk.position + done)
        first += count
        table_start += len(chunk.page_table)
    return tiles


def _seeds(sampled: Sequence[Chunk]) -> np.ndarray | None:
    """Returns the random keys of samples after position 0, or None if all samples are greedy."""
    settings = [chunk.sampling for chunk in sampled if chunk.sampling]
    if not any(sampling.temperature for sampling in settings):
        return None
    return np.array([sampling.key for sampling in settings], np.uint64) + _KEY_STEP


def _most_tiles(rows: int, runs: int, tile: int) -> int:
    """Returns how many tiles the rows can take if each of `runs` neighbouring runs starts a new tile."""
    runs = min(runs, rows)
    return runs + (rows - runs) // tile if runs else 0
