from dataclasses import replace

import pytest
import torch

from loradock_kernels import tuning
from loradock_kernels.attention import Contexts
from loradock_kernels.rope import LayerCache
from loradock_kernels.tuning import PAGE_TOKENS

# Each request is (tokens cached before, new tokens).
DECODE = [(0, 1), (63, 1), (64, 1), (150, 1)]
MIXED = [(0, 33), (70, 1), (100, 29)]


def check(ops, target, requests, heads, kv_heads, dim, window, splits=None):
    tokens, group = sum(new for _, new in requests), heads // kv_heads
    settings = tuning.attention(tokens == len(requests), tokens, heads, kv_heads, dim * target.dtype.itemsize)
    settings = replace(settings, splits=splits or settings.splits)
    free = torch.randperm(sum(sum(request) // PAGE_TOKENS + 2 for request in requests)).tolist()
    # What no request has written is NaN, like the remains of one that failed.
    cache = LayerCache(*(target.random(len(free) * PAGE_TOKENS, kv_heads, dim) * float("nan") for _ in range(2)))
    q, tiles, pages, expected, first = target.random(tokens, heads, dim), [], [], [], 0
    for old, new in requests:
        own = [free.pop() for _ in range((old + new) // PAGE_TOKENS + 1)]
        places = [own[at // PAGE_TOKENS] * PAGE_TOKENS + at % PAGE_TOKENS for at in range(old + new)]
        cache.k[places], cache.v[places] = target.random(2, old + new, kv_heads, dim)
        keys, values = (stored[places].double().repeat_interleave(group, 1) for stored in cache)
        for n in range(new):
            seen = slice(max(0, old + n + 1 - window) if window else 0, old + n + 1)
            shares = (torch.einsum("hd,khd->hk", q[first + n].double(), keys[seen]) * 0.2).softmax(1)
            expected.append(torch.einsum("hk,khd->hd", shares, values[seen]).flatten())
        step = settings.block_m // group
        tiles += [[len(pages), first + n, min(step, new - n), old + n] for n in range(0, new, step)]
        pages += own
        first += new
    contexts = Contexts(target.ints([*tiles, [0, 0, 0, 0]]), target.ints(pages), settings)
    target.assert_close(ops.attention(q, cache, contexts, 0.2, window), torch.stack(expected))


@pytest.mark.parametrize(("window", "splits"), [(0, 1), (0, 2), (70, 3)])
def test_decode_over_scattered_pages(ops, target, window, splits):
    check(ops, target, DECODE, 3, 1, 24, window, splits)


@pytest.mark.parametrize("window", [0, 20])
def test_prompts_chunks_and_decoding_in_one_launch(ops, target, window):
    check(ops, target, MIXED, 6, 2, 16, window)


@pytest.mark.gpu
@pytest.mark.parametrize("requests", [[(4000, 1)], [(500 + n, 1) for n in range(64)], [(0, 600), (2000, 1), (900, 70)]])
@pytest.mark.parametrize(("heads", "kv_heads", "dim"), [(32, 8, 128), (32, 32, 96), (28, 4, 128), (9, 3, 64)])
def test_real_head_shapes(ops, target, requests, heads, kv_heads, dim):
    check(ops, target, requests, heads, kv_heads, dim, 0)
