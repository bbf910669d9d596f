"""Cuts a step's long contexts into kv_splits, so that one of them does not keep the whole step waiting."""

from collections.abc import Sequence
from operator import add
from typing import NamedTuple

from loradock_kernels.tuning import AttentionTuning


class Cuts(NamedTuple):
    """The flat tables `kv_splits` and `token_splits` of `Contexts`, as far as they are not zero."""

    kv_splits: list[int]
    token_splits: list[int]


def cut_contexts(tiles: Sequence[int], tuning: AttentionTuning, window: int = 0) -> Cuts:
    """`tiles` is the flat table of `Contexts`, in the order of its tokens.

    No split is longer than all contexts together over `tuning.kv_splits`, so there are fewer further splits than that.
    """
    counts = tiles[2::4]
    earlier = tiles[3::4]
    if window:
        earlier = [min(position, window - 1) for position in earlier]
    lengths = list(map(add, counts, earlier))
    blocks = -(-sum(lengths) // (tuning.kv_splits * tuning.block_n))
    longest_span = blocks * tuning.block_n
    found = Cuts([], [])
    if max(lengths, default=0) <= longest_span:
        return found
    partials = 0
    for tile, length in enumerate(lengths):
        if length <= longest_span:
            found.token_splits.extend([0, 0] * counts[tile])
            continue
        kv_splits = -(-length // longest_span)
        for span in range(1, kv_splits):
            found.kv_splits.extend((tile, span))
        for _ in range(counts[tile]):
            found.token_splits.extend((partials, kv_splits))
            partials += kv_splits
    return found
