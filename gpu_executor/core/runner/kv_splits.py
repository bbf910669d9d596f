"""Splits a step's long contexts, so that one of them does not keep the whole step waiting.

Attention's grid has a fixed number of spare programs. The host gives them parts of whichever contexts are longer than
the others, in decode and prefill steps alike, so the grid never depends on a length.
"""

from collections.abc import Sequence
from operator import add
from typing import NamedTuple

from loradock_kernels.tuning import AttentionTuning


class KvSplits(NamedTuple):
    """The flat tables of these names in `Contexts`, as far as they are not zero."""

    kv_splits: list[int]
    token_splits: list[int]


def split_contexts(tiles: Sequence[int], tuning: AttentionTuning, window: int = 0) -> KvSplits:
    """Returns the splits for `tiles`, the flat table of `Contexts` in the order of its tokens.

    No split is longer than all contexts together over `tuning.kv_splits`, so that many spare programs are enough.
    """
    counts = tiles[2::4]
    earlier = tiles[3::4]
    if window:
        earlier = [min(position, window - 1) for position in earlier]
    lengths = list(map(add, counts, earlier))
    blocks = -(-sum(lengths) // (tuning.kv_splits * tuning.block_n))
    longest_split = blocks * tuning.block_n
    found = KvSplits([], [])
    if max(lengths, default=0) <= longest_split:
        return found
    partials = 0
    for tile, length in enumerate(lengths):
        if length <= longest_split:
            found.token_splits.extend([0, 0] * counts[tile])
            continue
        num_splits = -(-length // longest_split)
        for split in range(1, num_splits):
            found.kv_splits.extend((tile, split))
        for _ in range(counts[tile]):
            found.token_splits.extend((partials, num_splits))
            partials += num_splits
    return found
