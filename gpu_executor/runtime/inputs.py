"""Writes a step as one array of int32, so that it reaches the device in one copy and at the addresses a graph knows."""

import struct
from array import array
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import accumulate, compress
from typing import NamedTuple

import numpy as np

from gpu_executor.runtime.shapes import StepShape
from gpu_executor.runtime.spans import cut_contexts
from gpu_executor.runtime.step import Chunk, EngineLimits
from loradock_kernels import tuning
from loradock_kernels.table import NO_SLOT
from loradock_kernels.tuning import PAGE_TOKENS, AttentionTuning

NO_PLACE = -1
# 2^64 over the golden ratio: it changes both halves of a key, which the kernel then mixes.
_KEY_STEP = np.uint64(0x9E3779B97F4A7C15)
_FORMATS = {"temperatures": "f", "filters": "f"}  # for `struct`; all others are int32

_Sections = dict[str, Sequence[float]]


class _Tokens(NamedTuple):
    """The sections of these names."""

    ids: Sequence[int]
    positions: Sequence[int]
    places: Sequence[int]
    slots: Sequence[int]
    contexts: Sequence[int]


class _Decoding(NamedTuple):
    """What stays the same for as long as the same requests decode."""

    requests: object
    packed: bytearray
    contexts: list[int]
    seeds: np.ndarray | None


class Layout:
    """Where each input lies for steps of one shape. The page lists come last: only they vary in length."""

    def __init__(self, shape: StepShape, limits: EngineLimits, attention: AttentionTuning) -> None:
        self.shape = shape
        self.attention = attention
        self.lora = tuning.lora(shape.tokens)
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
            "places": (tokens, NO_PLACE),
            "slots": (tokens, NO_SLOT),
            "tiles": (4 * _most_tiles(tokens, variant.adapters, self.lora.tile), 0),
            "contexts": (4 * _most_tiles(tokens, limits.max_batch, attention.tile), 0),
            "spans": (2 * attention.spans, 0),
            "cuts": (2 * tokens, 0),
            "drawn_indices": (draws, 0),
            "drawn_places": (draws, NO_PLACE),
            "drawn_slots": (draws, NO_SLOT),
            "drawn_tiles": (4 * _most_tiles(draws, variant.adapters, tuning.LORA_SMALL.tile), 0),
            "temperatures": (draws, 0),
            "keys": (2 * draws, 0),
            "filters": (3 * draws, 0),
            "rows": (draws, 0),
        }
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

    def _pack_prompts(self, chunks: Sequence[Chunk]) -> bytearray:
        tokens = _describe_prompts(chunks, self.attention.tile)
        drawing = [chunk for chunk in chunks if chunk.sampling is not None]
        ends = accumulate(len(chunk.ids) for chunk in chunks)
        indices = [end - 1 for end, chunk in zip(ends, chunks, strict=True) if chunk.sampling is not None]
        packed = bytearray().join([self._blank, *[chunk.pages for chunk in chunks]])
        self._write(packed, tokens._asdict())
        self._write(packed, cut_contexts(tokens.contexts, self.attention)._asdict())
        self._write(packed, self._describe_requests(tokens.slots, drawing, indices))
        self._write(packed, {"drawn_places": [tokens.places[index] for index in indices]})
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
        places = [
            own[at // PAGE_TOKENS] * PAGE_TOKENS + at % PAGE_TOKENS for own, at in zip(pages, positions, strict=True)
        ]
        spans, cuts = cut_contexts(contexts, self.attention)
        moving = {"positions": positions, "places": places, "contexts": contexts, "spans": spans, "cuts": cuts}
        self._write(packed, moving)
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
        contexts = [1] * (4 * len(chunks))
        contexts[1::4] = range(len(chunks))
        return _Decoding(requests, packed, contexts, _seeds(drawing))

    def _describe_requests(self, slots: Sequence[int], drawing: Sequence[Chunk], indices: Sequence[int]) -> _Sections:
        """The sections that depend on neither a token nor a position."""
        values: _Sections = {"drawn_indices": indices, "rows": [chunk.row for chunk in drawing]}
        if self.tiled:
            values["tiles"] = tile_table(slots, self.lora.tile)
        if self.draws_tiled:
            drawn_slots = [chunk.slot for chunk in drawing]
            values["drawn_slots"] = drawn_slots
            values["drawn_tiles"] = tile_table(drawn_slots, tuning.LORA_SMALL.tile)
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


def _describe_prompts(chunks: Sequence[Chunk], tile: int) -> _Tokens:
    ids: list[int] = []
    positions: list[int] = []
    places: list[int] = []
    slots: list[int] = []
    contexts: list[int] = []
    pages_start = 0
    for chunk in chunks:
        first = len(ids)
        count = len(chunk.ids)
        span = range(chunk.position, chunk.position + count)
        pages = chunk.pages
        ids += chunk.ids
        positions += span
        places += [pages[at // PAGE_TOKENS] * PAGE_TOKENS + at % PAGE_TOKENS for at in span]
        slots += [chunk.slot] * count
        for done in range(0, count, tile):
            contexts += (pages_start, first + done, min(tile, count - done), span[done])
        pages_start += len(pages)
    return _Tokens(ids, positions, places, slots, contexts)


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
