"""Writes a step as one array of int32, so that it reaches the device in one copy and at the addresses a graph knows."""

import struct
from array import array
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import accumulate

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
        view = memoryview(packed)
        tokens = self._describe_tokens(chunks)
        for name, values in (tokens | self._describe_draws(chunks, tokens["places"])).items():
            section = self.sections[name]
            target = view[4 * section.start : 4 * section.stop]
            struct.pack_into(f"{len(values)}{_FORMATS.get(name, 'i')}", target, 0, *values)
        return packed

    def _describe_tokens(self, chunks: Sequence[Chunk]) -> _Sections:
        ids: list[int] = []
        positions: list[int] = []
        places: list[int] = []
        slots: list[int] = []
        contexts: list[int] = []
        pages_start = 0
        tile = self.attention.tile
        for slot, _, position, new, pages, _, _, _ in chunks:
            first = len(ids)
            count = len(new)
            ids += new
            if count == 1:  # the same as below, at a third of the cost for each decoding request
                positions.append(position)
                places.append(pages[position // PAGE_TOKENS] * PAGE_TOKENS + position % PAGE_TOKENS)
                slots.append(slot)
                contexts += (pages_start, first, 1, position)
            else:
                span = range(position, position + count)
                positions += span
                places += [pages[at // PAGE_TOKENS] * PAGE_TOKENS + at % PAGE_TOKENS for at in span]
                slots += [slot] * count
                for done in range(0, count, tile):
                    contexts += (pages_start, first + done, min(tile, count - done), position + done)
            pages_start += len(pages)
        spans, cuts = cut_contexts(contexts, self.attention)
        return {
            "ids": ids,
            "positions": positions,
            "places": places,
            "slots": slots,
            "tiles": tile_table(slots, self.lora.tile) if self.tiled else (),
            "contexts": contexts,
            "spans": spans,
            "cuts": cuts,
        }

    def _describe_draws(self, chunks: Sequence[Chunk], places: Sequence[float]) -> _Sections:
        drawing = [chunk for chunk in chunks if chunk.sampling is not None]
        indices: Sequence[int] = range(len(chunks))
        if len(drawing) < len(places):
            ends = accumulate(len(chunk.ids) for chunk in chunks)
            indices = [end - 1 for end, chunk in zip(ends, chunks, strict=True) if chunk.sampling is not None]
        values: _Sections = {"drawn_indices": indices, "rows": [chunk.row for chunk in drawing]}
        if not self.shape.decode:
            values["drawn_places"] = [places[index] for index in indices]
        if self.draws_tiled:
            slots = [chunk.slot for chunk in drawing]
            values["drawn_slots"] = slots
            values["drawn_tiles"] = tile_table(slots, tuning.LORA_SMALL.tile)
        return values | _describe_sampling(drawing)


def _describe_sampling(chunks: Sequence[Chunk]) -> _Sections:
    settings = [chunk.sampling for chunk in chunks if chunk.sampling]
    temperatures = [sampling.safe_temperature for sampling in settings]
    if not any(temperatures):
        return {}
    # From seed and position alone, so that batching and preemption change no draw.
    keys = [
        (sampling.key + (chunk.position + len(chunk.ids)) * _KEY_STEP) & 0xFFFFFFFFFFFFFFFF
        for sampling, chunk in zip(settings, chunks, strict=True)
    ]
    values: _Sections = {"temperatures": temperatures, "keys": keys}
    if any([sampling.filters for sampling in settings]):  # noqa: C419 (a list is quicker)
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
