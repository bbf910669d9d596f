"""Cuts a step's long contexts into spans, so that one of them does not keep the whole step waiting."""

from collections.abc import Sequence
from operator import add
from typing import NamedTuple

from loradock_kernels.tuning import AttentionTuning


class Cuts(NamedTuple):
    """The flat tables `spans` and `cuts` of `Contexts`, as far as they are not zero."""

    spans: list[int]
    cuts: list[int]


def cut_contexts(tiles: Sequence[int], tuning: AttentionTuning, window: int = 0) -> Cuts:
    """`tiles` is the flat table of `Contexts`, in the order of its tokens.

    No span is longer than all contexts together over `tuning.spans`, so there are fewer further spans than that.
    """
    counts = tiles[2::4]
    earlier = tiles[3::4]
    if window:
        earlier = [min(position, window - 1) for position in earlier]
    lengths = list(map(add, counts, earlier))
    blocks = -(-sum(lengths) // (tuning.spans * tuning.block_n))
    longest_span = blocks * tuning.block_n
    found = Cuts([], [])
    if max(lengths, default=0) <= longest_span:
        return found
    partials = 0
    for tile, length in enumerate(lengths):
        if length <= longest_span:
            found.cuts.extend([0, 0] * counts[tile])
            continue
        spans = -(-length // longest_span)
        for span in range(1, spans):
            found.spans.extend((tile, span))
        for _ in range(counts[tile]):
            found.cuts.extend((partials, spans))
            partials += spans
    return found
