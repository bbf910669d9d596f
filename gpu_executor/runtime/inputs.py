"""Writes a step as one array of int32, so that it reaches the device in one copy and at the addresses a graph knows."""

from collections import Counter
from collections.abc import Iterable, Sequence
from enum import IntEnum
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from gpu_executor.runtime.step import Chunk, Limits, Step
from loradock_kernels import tuning
from loradock_kernels.table import NO_SLOT
from loradock_kernels.tuning import PAGE_TOKENS, AttentionTuning

# Below the first, noise cannot change the winner; beyond the second, it would overflow.
_COLDEST, _HOTTEST = 1e-30, 1e30

_Values = list[int] | np.ndarray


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
        self._blank = np.zeros(self.pages_start, np.int32)
        for name, (_, filler) in sections.items():
            self._blank[self.sections[name]] = filler

    def pack(self, chunks: Sequence[Chunk]) -> np.ndarray:
        values = self._describe_tokens(chunks) | self._describe_draws(chunks)
        packed = np.concatenate((self._blank, np.frombuffer(b"".join([chunk.pages for chunk in chunks]), np.int32)))
        for name, content in values.items():
            packed[self.sections[name]][: len(content)] = content
        return packed

    def _describe_tokens(self, chunks: Sequence[Chunk]) -> dict[str, _Values]:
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

    def _describe_draws(self, chunks: Sequence[Chunk]) -> dict[str, _Values]:
        ends = accumulate([len(chunk.ids) for chunk in chunks])
        drawing = [(chunk, chunk.sampling, end) for chunk, end in zip(chunks, ends, strict=True) if chunk.sampling]
        values: dict[str, _Values] = {
            "last_tokens": [end - 1 for _, _, end in drawing],
            "rows": [chunk.row for chunk, _, _ in drawing],
        }
        temperatures = [sampling.temperature for _, sampling, _ in drawing]
        if any(temperatures):
            seeds = [sampling.seed % 2**64 for _, sampling, _ in drawing]
            values["keys"] = _random_keys(seeds, [chunk.position + len(chunk.ids) for chunk, _, _ in drawing])
            values["temperatures"] = clamp_temperatures(temperatures).view(np.int32)
        if self.shape.variant == Variant.EXTRAS:
            slots = [chunk.slot for chunk, _, _ in drawing]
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


def clamp_temperatures(temperatures: Sequence[float]) -> np.ndarray:
    values = np.array(temperatures, np.float64)
    return (values.clip(_COLDEST, _HOTTEST) * (values > 0)).astype(np.float32)


def _random_keys(seeds: list[int], positions: list[int]) -> np.ndarray:
    """Two int32 for each draw. They depend on seed and position alone, so batching and preemption change no draw."""
    return _mix(_mix(np.array(seeds, np.uint64)) + np.array(positions, np.uint64)).view(np.int32)


def _mix(bits: np.ndarray) -> np.ndarray:
    """SplitMix64's output function."""
    bits = bits + 0x9E3779B97F4A7C15
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB
    return bits ^ (bits >> 31)
