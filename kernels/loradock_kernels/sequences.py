"""A step's requests as the recurrent kernels see them, and the states that those carry from step to step.

A sequence reads one state and stores what it has become at up to STATE_STORES of its tokens. So saving a state in the
middle of a prompt, restoring one, and leaving drafted tokens out of one all take no launch of their own.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from loradock_kernels.tuning import SEQUENCE_TILE, STATE_STORES

NO_STATE = -1
SEQUENCE_COLUMNS = 2 + 2 * STATE_STORES
STORES = tl.constexpr(STATE_STORES)
_COLUMNS = tl.constexpr(SEQUENCE_COLUMNS)

Store = tuple[int, int]  # after how many of the sequence's tokens, and into which state


class LayerState(NamedTuple):
    """One DeltaNet's part of each state. A request starts from zeros, or from a saved state."""

    inputs: Tensor  # fp32 [states, taps - 1, channels]: the convolution's latest inputs, oldest first
    memory: Tensor  # fp32 [states, value_heads, key_dim, value_dim]


class LiveSequence(NamedTuple):
    source: int
    first: int
    stores: list[Store]  # the last comes after all of its tokens


@dataclass(frozen=True)
class Sequences:
    """A sequence is one request's tokens in this step. In both tables an entry of zeros is padding."""

    # int32 [sequences, SEQUENCE_COLUMNS]: the state that it reads, its first token, and its stores in order. The last
    # store comes after all of its tokens. One into NO_STATE stores nothing. Only the last real one may be the source.
    table: Tensor
    tiles: Tensor  # int32 [tiles, 4]: a sequence, and the start and stop of some of its tokens. None spans a store
    prefill: bool  # whether a sequence may have several tokens
    warps: int  # of the prefill scan, from `Choices.delta_warps`

    @cached_property
    def live(self) -> list[LiveSequence]:
        """Lists the sequences, for the torch fallbacks and once for all layers."""
        return [
            LiveSequence(source, first, list(zip(stores[::2], stores[1::2], strict=True)))
            for source, first, *stores in self.table.tolist()
            if stores[-2]
        ]


def sequence_tables(sequences: Iterable[tuple[int, int, Sequence[Store]]]) -> tuple[list[int], list[int]]:
    """Returns the two flat tables of `Sequences`, from each sequence's source, number of tokens and stores."""
    table: list[int] = []
    tiles: list[int] = []
    first = 0
    for index, (source, count, stores) in enumerate(sequences):
        table += (source, first)
        begin = 0
        for stop, target in (*stores, *[(count, NO_STATE)] * (STATE_STORES - len(stores))):
            table += (stop, target)
            for start in range(begin, stop, SEQUENCE_TILE):
                tiles += (index, start, min(start + SEQUENCE_TILE, stop), 0)
            begin = stop
        first += count
    return table, tiles


@triton.jit
def read_sequence(table: tl.tensor, sequence: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns the state that a sequence reads, its first token, and its number of tokens."""
    entry = table + sequence * _COLUMNS
    return tl.load(entry).to(tl.int64), tl.load(entry + 1).to(tl.int64), tl.load(entry + _COLUMNS - 2)


@triton.jit
def read_store(table: tl.tensor, sequence: tl.tensor, index: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Returns after how many tokens a sequence stores its state, and where. That is negative for nowhere."""
    entry = table + sequence * _COLUMNS + 2 + 2 * index
    return tl.load(entry), tl.load(entry + 1).to(tl.int64)
