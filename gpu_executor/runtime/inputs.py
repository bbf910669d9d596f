"""Writes a step as one array of int32, so that it reaches the device in one copy and at the addresses a graph knows."""

import struct
from array import array
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import accumulate, chain
from typing import NamedTuple

from gpu_executor.runtime.shapes import StepShape
from gpu_executor.runtime.spans import cut_contexts
from gpu_executor.runtime.step import Chunk, EngineLimits
from loradock_kernels import tuning
from loradock_kernels.table import NO_SLOT
from loradock_kernels.tuning import PAGE_TOKENS, AttentionTuning

NO_PLACE = -1
_KEY_STEP = 0x9E3779B97F4A7C15  # 2^64 over the golden ratio: changes both halves of a key; the kernel mixes them
_FORMATS = {"temperatures": "f", "filters": "f", "keys": "Q"}  # for `struct`; all others are int32

_Sections = dict[str, Sequence[float]]


class _Tokens(NamedTuple):
    """The sections of these names."""

    ids: Sequence[int]
    positions: Sequence[int]
    places: Sequence[int]
    slots: Sequence[int]
    contexts: Sequence[int]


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

    def pack(self, chunks: Sequence[Chunk]) -> bytearray:
        packed = bytearray().join([self._blank, *[chunk.pages for chunk in chunks]])
        if not chunks:
            return packed
        tokens = _describe_decoding(chunks) if self.shape.decode else _describe_prompts(chunks, self.attention.tile)
        sections = {
            **tokens._asdict(),
            **cut_contexts(tokens.contexts, self.attention)._asdict(),
            **self._describe_draws(chunks, tokens),
        }
        if self.tiled:
            sections["tiles"] = tile_table(tokens.slots, self.lora.tile)
        view = memoryview(packed)
        for name, values in sections.items():
            section = self.sections[name]
            target = view[4 * section.start : 4 * section.stop]
            struct.pack_into(f"{len(values)}{_FORMATS.get(name, 'i')}", target, 0, *values)
        return packed

    def _describe_draws(self, chunks: Sequence[Chunk], tokens: _Tokens) -> _Sections:
        drawing = [chunk for chunk in chunks if chunk.sampling is not None]
        indices: Sequence[int] = range(len(chunks))
        if len(drawing) < len(tokens.ids):
            ends = accumulate(len(chunk.ids) for chunk in chunks)
            indices = [end - 1 for end, chunk in zip(ends, chunks, strict=True) if chunk.sampling is not None]
        values: _Sections = {"drawn_indices": indices, "rows": [chunk.row for chunk in drawing]}
        if not self.shape.decode:
            values["drawn_places"] = [tokens.places[index] for index in indices]
        if self.draws_tiled:
            slots = [chunk.slot for chunk in drawing]
            values["drawn_slots"] = slots
            values["drawn_tiles"] = tile_table(slots, tuning.LORA_SMALL.tile)
        return values | _describe_sampling(drawing)


def _describe_decoding(chunks: Sequence[Chunk]) -> _Tokens:
    """What `_describe_prompts` gives for chunks of one token, a column at a time. Nearly every step is such."""
    slots, _, positions, ids, pages, *_ = zip(*chunks, strict=True)
    places = [own[at // PAGE_TOKENS] * PAGE_TOKENS + at % PAGE_TOKENS for own, at in zip(pages, positions, strict=True)]
    contexts = [1] * (4 * len(chunks))
    contexts[0::4] = accumulate(map(len, pages[:-1]), initial=0)
    contexts[1::4] = range(len(chunks))
    contexts[3::4] = positions
    return _Tokens(list(chain.from_iterable(ids)), positions, places, slots, contexts)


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


def _describe_sampling(chunks: Sequence[Chunk]) -> _Sections:
    if not [chunk for chunk in chunks if chunk.sampling and chunk.sampling.temperature]:
        return {}
    settings = [chunk.sampling for chunk in chunks if chunk.sampling]
    temperatures = [sampling.safe_temperature for sampling in settings]
    # From seed and position alone, so that batching and preemption change no draw.
    keys = [
        (sampling.key + (chunk.position + len(chunk.ids)) * _KEY_STEP) & 0xFFFFFFFFFFFFFFFF
        for sampling, chunk in zip(settings, chunks, strict=True)
    ]
    values: _Sections = {"temperatures": temperatures, "keys": keys}
    if any(sampling.filters for sampling in settings):
        values["filters"] = [value for sampling in settings for value in sampling.filter_values]
    return values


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
