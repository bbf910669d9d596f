"""A step's requests as the recurrent kernels see them, and the state that those carry from step to step."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from torch import Tensor


class LayerState(NamedTuple):
    """One DeltaNet's state, for each request row. A request starts from zeros."""

    inputs: Tensor  # fp32 [rows, taps - 1, channels]: the convolution's latest inputs, oldest first
    memory: Tensor  # fp32 [rows, value_heads, key_dim, value_dim]


@dataclass(frozen=True)
class Sequences:
    """A sequence is one request's tokens in this step. In both tables an entry of zeros is padding."""

    table: Tensor  # int32 [sequences, 4]: request row, first token, tokens, 0
    # Each sequence again, once for every SEQUENCE_TILE of its tokens. The last column is where the tile starts.
    tiles: Tensor
    prefill: bool  # whether a sequence may have several tokens
    warps: int  # of the prefill scan, from `Choices.delta_warps`

    @cached_property
    def live(self) -> list[tuple[int, slice]]:
        """Lists each sequence's row and tokens, for the torch fallbacks and once for all layers."""
        return [(row, slice(first, first + count)) for row, first, count, _ in self.table.tolist() if count]
