"""Writes a step as one array of int32, so that it reaches the device in one copy and at the addresses a graph knows."""

import struct
from array import array
from collections import Counter
from collections.abc import Iterable, Sequence
from enum import IntEnum
from typing import NamedTuple

from gpu_executor.runtime.step import Chunk, Limits, Step
from loradock_kernels import tuning
from loradock_kernels.table import NO_SLOT
from loradock_kernels.tuning import PAGE_TOKENS, AttentionTuning

_KEY_STEP = 0x9E3779B97F4A7C15  # 2^64 over the golden ratio: changes both halves of a key; the kernel mixes them
_FORMATS = {"temperatures": "f", "keys": "Q"}  # for `struct`; all others are int32


class Variant(IntEnum):
    """Which adapter kernels a step launches. A batch pays only for what its adapters have."""

    BASE = 0
    LORA = 1
    EXTRAS = 2


class StepShape(NamedTuple):
    """All that a step's launches depend on."""

    tokens: int
    draws: int  # rows of logits
    decode: bool  # every request has one token
    variant: Variant

    @classmethod
    def of(cls, step: Step) -> "StepShape":
        chunks = step.chunks
        tokens = sum([len(chunk.ids) for chunk in chunks])
        draws = sum([chunk.sampling is not None for chunk in chunks])
        variant = Variant.EXTRAS if step.extras else Variant.BASE if chunks[-1].slot == NO_SLOT else Variant.LORA
        return cls(tokens, max(draws, 1), tokens == len(chunks), variant)


class Layout:
    """Where each input lies for steps of one shape. The page lists come last: only they vary in length."""

    def __init__(self, shape: StepShape, limits: Limits, attention: AttentionTuning, group: int) -> None:
        tokens, draws = shape.tokens, shape.draws
        self.shape, self.attention, self.lora = shape, attention, tuning.lora(tokens)
        self._attention_tile = attention.block_m // group
        requests = min(tokens, limits.max_batch)
        adapters = min(requests, limits.max_slots)
        # Each section's length, and what fills it where a step is smaller than its shape.
        sections = {
            "ids": (tokens, 0),
            "positions": (tokens, 0),
            "places": (tokens, -1),
            "slots": (tokens, NO_SLOT),
            "tiles": (4 * min(tokens, tokens // self.lora.tile + adapters), 0),
            "contexts": (4 * min(tokens, tokens // self._attention_tile + requests), 0),
            "last_tokens": (draws, 0),
            "head_slots": (draws, NO_SLOT),
            "head_tiles": (4 * min(draws, draws // tuning.LORA_SMALL.tile + adapters), 0),
            "temperatures": (draws, 0),
            "keys": (2 * draws, 0),
            "rows": (draws, 0),
        }
        self.sections: dict[str, slice] = {}
        self.pages_start = 0
        for name, (length, _) in sections.items():
            self.sections[name] = slice(self.pages_start, self.pages_start + length)
            # Triton compiles a kernel again for each alignment of its pointers, so all have the same.
            self.pages_start += length + -length % 4
        blank = array("i", [0]) * self.pages_start
        for name, (length, filler) in sections.items():
            blank[self.sections[name]] = array("i", [filler]) * length
        self._blank = blank.tobytes()

    def pack(self, chunks: Sequence[Chunk]) -> bytearray:
        packed = bytearray().join([self._blank, *[chunk.pages for chunk in chunks]])
        view = memoryview(packed)
        for name, values in (self._describe_tokens(chunks) | self._describe_draws(chunks)).items():
            section = self.sections[name]
            target = view[4 * section.start : 4 * section.stop]
            struct.pack_into(f"{len(values)}{_FORMATS.get(name, 'i')}", target, 0, *values)
        return packed

    def _describe_tokens(self, chunks: Sequence[Chunk]) -> dict[str, Sequence[float]]:
        ids: list[int] = []
        positions: list[int] = []
        places: list[int] = []
        slots: list[int] = []
        contexts: list[int] = []
        pages_start, tile = 0, self._attention_tile
        for slot, _, position, new, pages, _, _, _ in chunks:
            first, count = len(ids), len(new)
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
        tiles = tile_rows(slots, self.lora.tile)
        return {
            "ids": ids,
            "positions": positions,
            "places": places,
            "slots": slots,
            "tiles": tiles,
            "contexts": contexts,
        }

    def _describe_draws(self, chunks: Sequence[Chunk]) -> dict[str, Sequence[float]]:
        last_tokens, slots, rows, temperatures, keys = [], [], [], [], []
        end = 0
        for slot, row, position, new, _, sampling, _, _ in chunks:
            end += len(new)
            if sampling is not None:
                last_tokens.append(end - 1)
                slots.append(slot)
                rows.append(row)
                temperatures.append(sampling.safe_temperature)
                # From seed and position alone, so that batching and preemption change no draw.
                keys.append((sampling.key + (position + len(new)) * _KEY_STEP) & 0xFFFFFFFFFFFFFFFF)
        values: dict[str, Sequence[float]] = {"last_tokens": last_tokens, "rows": rows}
        if any(temperatures):
            values |= {"temperatures": temperatures, "keys": keys}
        if self.shape.variant == Variant.EXTRAS:
            values |= {"head_slots": slots, "head_tiles": tile_rows(slots, tuning.LORA_SMALL.tile)}
        return values


def tile_rows(slots: Iterable[int], tile: int) -> list[int]:
    """The flat table of (slot, first, count, 0) for rows that are sorted by slot."""
    table: list[int] = []
    first = 0
    for slot, count in Counter(slots).items():
        if slot != NO_SLOT:
            while count > tile:
                table += (slot, first, tile, 0)
                first, count = first + tile, count - tile
            table += (slot, first, count, 0)
        first += count
    return table
