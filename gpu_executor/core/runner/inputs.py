"""Writes a step as one array of int32, so that it reaches the device in one copy and at the addresses a graph knows."""

import struct
from array import array
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import accumulate, compress
from typing import NamedTuple

import numpy as np

from gpu_executor.core.runner.shapes import StepShape
from gpu_executor.core.runner.spans import cut_contexts
from gpu_executor.core.runner.step import Chunk, EngineLimits
from loradock.model.description import AttentionKind
from loradock_kernels import tuning
from loradock_kernels.choices import Choices
from loradock_kernels.contexts import Prefix
from loradock_kernels.prefixes import find_prefixes
from loradock_kernels.table import NO_SLOT
from loradock_kernels.tuning import CUDNN_QUERIES, PAGE_TOKENS, AttentionTuning

NO_KV_INDEX = -1
_CUDNN_CONTEXT = 4 * CUDNN_QUERIES  # in a shorter one, cuDNN would get too little of the work
# 2^64 over the golden ratio: it changes both halves of a key, which the kernel then mixes.
_KEY_STEP = np.uint64(0x9E3779B97F4A7C15)
_FORMATS = {"temperatures": "f", "filters": "f"}  # for `struct`; all others are int32

_Sections = dict[str, Sequence[float]]


class _Tokens(NamedTuple):
    """The sections of these names."""

    ids: Sequence[int]
    positions: Sequence[int]
    kv_indices: Sequence[int]
    slots: Sequence[int]


class AttentionTables(NamedTuple):
    """Of one kind of layer: its tuning, whether it has the window's pages, and the names of its sections."""

    window: int
    tuning: AttentionTuning
    slides: bool
    contexts: str
    kv_splits: str
    token_splits: str


class _Decoding(NamedTuple):
    """What stays the same for as long as the same requests decode."""

    requests: object
    packed: bytearray
    contexts: list[int]
    seeds: np.ndarray | None


class Layout:
    """Where each input lies for steps of one shape. The page lists come last: only they vary in length.

    Those of the window's pages follow the others, in the same order and with the same lengths.
    """

    def __init__(
        self,
        shape: StepShape,
        limits: EngineLimits,
        choices: Choices,
        kinds: Sequence[AttentionKind],
        recurrent: bool = False,
    ) -> None:
        self.recurrent = recurrent
        self.shape = shape
        self.attention = {}
        for n, kind in enumerate(kinds):
            settings = choices.attention(shape.decode, kind.heads, kind.kv_heads, kind.head_dim, kind.window)
            names = (f"contexts {n}", f"kv_splits {n}", f"token_splits {n}")
            self.attention[kind] = AttentionTables(kind.window, settings, limits.slides(kind.window), *names)
        self._limits = limits
        self.lora = choices.lora(shape.tokens)
        # Such a step has no graph, so its launches may depend on its requests.
        is_long = shape.tokens > CUDNN_QUERIES and limits.max_model_len >= _CUDNN_CONTEXT
        self.cudnn_kinds = [kind for kind, tables in self.attention.items() if is_long and tables.tuning.library]
        variant = shape.variant
        self.tiled = variant.adapters > 0 and not variant.vectors
        # The drawn tokens meet adapters at the head, and in the last layer of a step with prompts.
        self.draws_tiled = variant.extras or (variant.adapters > 0 and not shape.decode)
        tokens = shape.tokens
        draws = shape.draws
        # Each section's length, and what fills it where a step is smaller than its shape.
        sections = {
            "ids": (tokens, 0),
            "positions": (tokens, 0),
            "kv_indices": (tokens, NO_KV_INDEX),
            "slots": (tokens, NO_SLOT),
            "tiles": (4 * _most_tiles(tokens, variant.adapters, self.lora.tile), 0),
            "output_indices": (draws, 0),
            "output_kv_indices": (draws, NO_KV_INDEX),
            "output_slots": (draws, NO_SLOT),
            "output_tiles": (4 * _most_tiles(draws, variant.adapters, tuning.LORA_SMALL.tile), 0),
            "temperatures": (draws, 0),
            "keys": (2 * draws, 0),
            "filters": (3 * draws, 0),
            "rows": (draws, 0),
        }
        for tables in self.attention.values():
            sections[tables.contexts] = (4 * _most_tiles(tokens, limits.max_batch, tables.tuning.tile), 0)
            sections[tables.kv_splits] = (2 * tables.tuning.kv_splits, 0)
            sections[tables.token_splits] = (2 * tokens, 0)
        if limits.window:
            sections["window_kv_indices"] = (tokens, NO_KV_INDEX)
        if recurrent:
            sections["sequences"] = (4 * min(tokens, limits.max_batch), 0)
            sections["sequence_tiles"] = (4 * _most_tiles(tokens, limits.max_batch, tuning.SEQUENCE_TILE), 0)
        self.sections: dict[str, slice] = {}
        blank = array("i")
        for name, (length, filler) in sections.items():
            self.sections[name] = slice(len(blank), len(blank) + length)
            # Triton compiles a kernel again for each alignment of its pointers, so all have the same.
            blank += array("i", [filler]) * (length + -length % 4)
        self.pages_start = len(blank)
        self._blank = blank.tobytes()
        self._decoding: _Decoding | None = None

    def pack(self, chunks: Sequence[Chunk]) -> bytearray:
        if not chunks:
            return bytearray(self._blank)
        return self._pack_decoding(chunks) if self.shape.decode else self._pack_prompts(chunks)

    def prefixes(self, packed: bytearray) -> dict[AttentionKind, list[Prefix]]:
        """Returns what cuDNN is to attend to. It is read from the packed step, which every rank has."""
        found = {}
        for kind in self.cudnn_kinds:
            tables = self.attention[kind]
            tiles = np.frombuffer(packed, np.int32)[self.sections[tables.contexts]].reshape(-1, 4)
            found[kind] = find_prefixes(tiles.tolist(), tables.tuning.tile, self._limits.max_model_len)
        return found

    def _pack_prompts(self, chunks: Sequence[Chunk]) -> bytearray:
        tokens = _describe_prompts(chunks)
        drawing = [chunk for chunk in chunks if chunk.sampling is not None]
        ends = accumulate(len(chunk.ids) for chunk in chunks)
        indices = [end - 1 for end, chunk in zip(ends, chunks, strict=True) if chunk.sampling is not None]
        packed = bytearray().join([self._blank, *[chunk.pages for chunk in chunks]])
        self._write(packed, tokens._asdict())
        for tables in self.attention.values():
            self._write_contexts(packed, tables, _prompt_contexts(chunks, tables.tuning.tile), chunks)
        if self._limits.window:
            self._add_window_pages(packed, chunks)
        self._write(packed, self._describe_requests(tokens.slots, drawing, indices))
        self._write(packed, {"output_kv_indices": [tokens.kv_indices[index] for index in indices]})
        if self.recurrent:
            self._write(packed, _describe_sequences(chunks))
        if (seeds := _seeds(drawing)) is not None:
            self._write_keys(packed, seeds, [chunk.position + len(chunk.ids) - 1 for chunk in drawing])
        return packed

    def _pack_decoding(self, chunks: Sequence[Chunk]) -> bytearray:
        """Nearly every step is such, and most have the requests of the one before. So only what moves is written."""
        slots, rows, positions, ids, pages, samplings, *_ = zip(*chunks, strict=True)
        requests = (slots, rows, ids, samplings)
        if self._decoding is None or self._decoding.requests != requests:
            self._decoding = self._start_decoding(requests, chunks)
        decoding = self._decoding
        packed = bytearray().join([decoding.packed, *pages])
        contexts = decoding.contexts
        contexts[0::4] = accumulate(map(len, pages[:-1]), initial=0)
        contexts[3::4] = positions
        kv_indices = [
            own[at // PAGE_TOKENS] * PAGE_TOKENS + at % PAGE_TOKENS for own, at in zip(pages, positions, strict=True)
        ]
        self._write(packed, {"positions": positions, "kv_indices": kv_indices})
        if self._limits.rope_switch:
            self._write(packed, {"positions": [chunk.position + chunk.rope_offset for chunk in chunks]})
        for tables in self.attention.values():
            self._write_contexts(packed, tables, contexts, chunks)
        if self._limits.window:
            self._add_window_pages(packed, chunks)
        if decoding.seeds is not None:
            self._write_keys(packed, decoding.seeds, list(compress(positions, samplings)))
        return packed

    def _start_decoding(self, requests: object, chunks: Sequence[Chunk]) -> _Decoding:
        slots = [chunk.slot for chunk in chunks]
        indices = [index for index, chunk in enumerate(chunks) if chunk.sampling is not None]
        drawing = [chunks[index] for index in indices]
        packed = bytearray(self._blank)
        self._write(packed, {"ids": [chunk.ids[0] for chunk in chunks], "slots": slots})
        self._write(packed, self._describe_requests(slots, drawing, indices))
        if self.recurrent:
            self._write(packed, _describe_sequences(chunks))
        contexts = [1] * (4 * len(chunks))
        contexts[1::4] = range(len(chunks))
        return _Decoding(requests, packed, contexts, _seeds(drawing))

    def _write_contexts(
        self, packed: bytearray, tables: AttentionTables, contexts: list[int], chunks: Sequence[Chunk]
    ) -> None:
        if tables.slides:
            other_pages = sum(len(chunk.pages) for chunk in chunks)
            contexts = contexts.copy()
            contexts[0::4] = [start + other_pages for start in contexts[0::4]]
        kv_splits, token_splits = cut_contexts(contexts, tables.tuning, tables.window)
        self._write(packed, {tables.contexts: contexts, tables.kv_splits: kv_splits, tables.token_splits: token_splits})

    def _add_window_pages(self, packed: bytearray, chunks: Sequence[Chunk]) -> None:
        kv_indices = []
        for chunk in chunks:
            assert chunk.window_pages is not None
            packed += chunk.window_pages
            kv_indices += _kv_indices(chunk, chunk.window_pages)
        self._write(packed, {"window_kv_indices": kv_indices})

    def _describe_requests(self, slots: Sequence[int], drawing: Sequence[Chunk], indices: Sequence[int]) -> _Sections:
        """The sections that depend on neither a token nor a position."""
        values: _Sections = {"output_indices": indices, "rows": [chunk.row for chunk in drawing]}
        if self.tiled:
            values["tiles"] = tile_table(slots, self.lora.tile)
        if self.draws_tiled:
            output_slots = [chunk.slot for chunk in drawing]
            values["output_slots"] = output_slots
            values["output_tiles"] = tile_table(output_slots, tuning.LORA_SMALL.tile)
        settings = [chunk.sampling for chunk in drawing if chunk.sampling]
        values["temperatures"] = [sampling.safe_temperature for sampling in settings]
        if any(sampling.filters for sampling in settings):
            values["filters"] = [value for sampling in settings for value in sampling.filter_values]
        return values

    def _write(self, packed: bytearray, sections: _Sections) -> None:
        for name, values in sections.items():
            if values:
                section = self.sections[name]
                assert len(values) <= section.stop - section.start, name
                struct.pack_into(f"{len(values)}{_FORMATS.get(name, 'i')}", packed, 4 * section.start, *values)

    def _write_keys(self, packed: bytearray, seeds: np.ndarray, positions: Sequence[int]) -> None:
        """From seed and position alone, so that batching and preemption change no draw."""
        keys = (seeds + np.array(positions, np.uint64) * _KEY_STEP).tobytes()
        start = 4 * self.sections["keys"].start
        packed[start : start + len(keys)] = keys


def _describe_prompts(chunks: Sequence[Chunk]) -> _Tokens:
    ids: list[int] = []
    positions: list[int] = []
    kv_indices: list[int] = []
    slots: list[int] = []
    for chunk in chunks:
        count = len(chunk.ids)
        first_row = chunk.position + chunk.rope_offset
        ids += chunk.ids
        positions += range(first_row, first_row + count)
        kv_indices += _kv_indices(chunk, chunk.pages)
        slots += [chunk.slot] * count
    return _Tokens(ids, positions, kv_indices, slots)


def _kv_indices(chunk: Chunk, pages: Sequence[int]) -> list[int]:
    positions = range(chunk.position, chunk.position + len(chunk.ids))
    return [pages[at // PAGE_TOKENS] * PAGE_TOKENS + at % PAGE_TOKENS for at in positions]


def _prompt_contexts(chunks: Sequence[Chunk], tile: int) -> list[int]:
    """The flat table of the tiles of `Contexts`."""
    contexts: list[int] = []
    first = 0
    pages_start = 0
    for chunk in chunks:
        count = len(chunk.ids)
        for done in range(0, count, tile):
            contexts += (pages_start, first + done, min(tile, count - done), chunk.position + done)
        first += count
        pages_start += len(chunk.pages)
    return contexts


def _describe_sequences(chunks: Sequence[Chunk]) -> _Sections:
    """The flat tables of `Sequences`."""
    table: list[int] = []
    tiles: list[int] = []
    first = 0
    for chunk in chunks:
        count = len(chunk.ids)
        table += (chunk.row, first, count, 0)
        for start in range(0, count, tuning.SEQUENCE_TILE):
            tiles += (chunk.row, first, count, start)
        first += count
    return {"sequences": table, "sequence_tiles": tiles}


def _seeds(drawing: Sequence[Chunk]) -> np.ndarray | None:
    """The keys of draws after position 0. None if all draws are greedy."""
    settings = [chunk.sampling for chunk in drawing if chunk.sampling]
    if not any(sampling.temperature for sampling in settings):
        return None
    return np.array([sampling.key for sampling in settings], np.uint64) + _KEY_STEP


def _most_tiles(rows: int, runs: int, tile: int) -> int:
    """Each of `runs` neighbouring runs of rows starts a tile."""
    runs = min(runs, rows)
    return runs + (rows - runs) // tile if runs else 0


def tile_table(slots: Iterable[int], tile: int) -> list[int]:
    """The flat table of (slot, first, count, 0) for rows that are sorted by slot."""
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
