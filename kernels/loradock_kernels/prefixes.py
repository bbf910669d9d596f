"""Attention over the early keys of a long prompt, with cuDNN. The Triton kernel goes on from where this ends.

These keys need no mask, and make up most of the work. cuDNN builds a plan for each new shape, which would stall a step.
So it gets only fixed shapes: blocks of CUDNN_QUERIES queries, and keys gathered from their pages in a few sizes.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple

import torch
from torch import Tensor

from loradock_kernels.contexts import Contexts, Prefix
from loradock_kernels.rope import LayerCache
from loradock_kernels.tuning import CUDNN_KEYS, CUDNN_QUERIES, PAGE_TOKENS

_NO_WEIGHT = -1e30  # as the kernel's running maximum starts


class Earlier(NamedTuple):
    """What each token has attended to already."""

    keys: Tensor  # int32 [tokens]: how many of its first keys
    means: Tensor  # fp32 [tokens, heads, head_dim]: the result over those
    weights: Tensor  # fp32 [tokens, heads]: log2 of their sum of exponentials


def prefix_sizes(max_model_len: int) -> list[int]:
    """Returns the sizes of the pieces of keys that cuDNN is given: those that a whole block of queries can follow."""
    return [keys for keys in CUDNN_KEYS if keys + CUDNN_QUERIES + 2 <= max_model_len]


def find_prefixes(tiles: Sequence[Sequence[int]], tile: int, max_model_len: int) -> list[Prefix]:
    """Picks what is worth giving to cuDNN. `tiles` are the rows of that table of `Contexts`, of `tile` tokens each."""
    prefixes = []
    at_once = CUDNN_QUERIES // tile
    sizes = prefix_sizes(max_model_len)
    for pages_start, of_request in groupby((row for row in tiles if row[2]), itemgetter(0)):
        rows = list(of_request)
        for start in range(0, len(rows), at_once):
            _, first, _, position = rows[start]
            tokens = sum(row[2] for row in rows[start : start + at_once])
            keys = position - position % CUDNN_KEYS[-1]
            if sizes[0] < CUDNN_KEYS[0]:  # more would make a piece of a size that the start has not checked
                keys = min(keys, sum(sizes))
            if keys and tokens >= CUDNN_QUERIES // 2:  # fewer would be mostly padding
                prefixes.append(Prefix(pages_start, first, tokens, keys))
    return prefixes


def attend_to_prefixes(q: Tensor, cache: LayerCache, contexts: Contexts, scale: float, sinks: Tensor | None) -> Earlier:
    """Returns each token's attention over its prefix and the sinks. The arguments are those of `attention`."""
    tokens, heads, _ = q.shape
    done = contexts.pages.new_zeros(tokens)
    means = torch.zeros_like(q, dtype=torch.float32)
    weights = means.new_full((tokens, heads), _NO_WEIGHT) if sinks is None else sinks.repeat(tokens, 1)
    for prefix in contexts.prefixes:
        rows = slice(prefix.first, prefix.first + prefix.tokens)
        done[rows].fill_(prefix.keys)
        queries = torch.nn.functional.pad(q[rows], (0, 0, 0, 0, 0, CUDNN_QUERIES - prefix.tokens))
        for pages in _pieces(contexts.pages[prefix.pages_start :], prefix.keys):
            keys = _gather(cache.k, cache.k_scales, pages, q.dtype)
            values = _gather(cache.v, cache.v_scales, pages, q.dtype)
            mean, weight = (result[: prefix.tokens] for result in _attend(queries, keys, values, scale))
            means[rows].lerp_(mean.float(), (weight - weights[rows]).sigmoid()[:, :, None])
            torch.logaddexp(weights[rows], weight, out=weights[rows])
    return Earlier(done, means, weights.mul_(math.log2(math.e)).clamp_(min=_NO_WEIGHT))


def _pieces(pages: Tensor, keys: int) -> Iterator[Tensor]:
    start = 0
    for size in CUDNN_KEYS:
        while start + size <= keys:
            yield pages[start // PAGE_TOKENS : (start + size) // PAGE_TOKENS]
            start += size


def _gather(stored: Tensor, scales: Tensor | None, pages: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns [keys, kv_heads, head_dim]."""

    def take(tensor: Tensor) -> Tensor:
        # As wide integers, so that torch copies 8 bytes at a time whatever the type.
        by_page = tensor.view(len(tensor) // PAGE_TOKENS, -1).view(torch.int64)
        return by_page.index_select(0, pages).view(tensor.dtype).view(-1, *tensor.shape[1:])

    return take(stored) if scales is None else (take(stored).to(dtype) * take(scales)[:, :, None]).to(dtype)


def _attend(queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """Returns the result, and the natural logarithm of the sum of exponentials, which the public function drops."""
    q, k, v = (tensor[None].transpose(1, 2) for tensor in (queries, keys, values))
    mean, weight, *_ = torch.ops.aten._scaled_dot_product_cudnn_attention(q, k, v, None, True, scale=scale)
    return mean[0].transpose(0, 1), weight.reshape(q.shape[1:3]).T
