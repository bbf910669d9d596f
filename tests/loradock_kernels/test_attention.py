from dataclasses import replace

import pytest
import torch

from gpu_executor.core.runner.hardware import find_hardware
from gpu_executor.core.runner.kv_splits import split_contexts
from loradock_kernels import attention, names, prefixes, tuning
from loradock_kernels.backends import TorchOps, TritonOps
from loradock_kernels.contexts import Contexts
from loradock_kernels.fp8 import Quantized, quantize_torch
from loradock_kernels.rope import LayerCache
from loradock_kernels.tuning import PAGE_TOKENS

# Each request is (tokens cached before, new tokens).
DECODE = [(0, 1), (63, 1), (64, 1), (150, 1)]
MIXED = [(0, 33), (70, 1), (100, 29)]


def check(
    ops,
    target,
    requests,
    heads,
    kv_heads,
    dim,
    window,
    kv_splits=None,
    fp8=False,
    async_mma=True,
    sinks=None,
    cudnn=False,
):
    tokens, group = sum(new for _, new in requests), heads // kv_heads
    settings = tuning.attention(tokens == len(requests), heads, kv_heads, dim * target.dtype.itemsize, async_mma)
    settings = replace(settings, kv_splits=kv_splits or settings.kv_splits)
    free = torch.randperm(sum(sum(request) // PAGE_TOKENS + 2 for request in requests)).tolist()
    # What no request has written is NaN, like the remains of one that failed.
    stored = target.random(2, len(free) * PAGE_TOKENS, kv_heads, dim) * float("nan")
    narrow = Quantized(stored.to(torch.float8_e4m3fn), stored[..., 0].float().contiguous())
    cache = LayerCache(*narrow.data, *narrow.scales) if fp8 else LayerCache(*stored)
    q, tiles, pages, expected, first = target.random(tokens, heads, dim), [], [], [], 0
    for old, new in requests:
        own = [free.pop() for _ in range((old + new) // PAGE_TOKENS + 1)]
        kv_indices = [own[at // PAGE_TOKENS] * PAGE_TOKENS + at % PAGE_TOKENS for at in range(old + new)]
        written = target.random(2, old + new, kv_heads, dim)
        if fp8:
            data, scales = quantize_torch(written * torch.rand_like(written[..., :1]))
            narrow.data.view(torch.uint8)[:, kv_indices] = data.view(torch.uint8)
            narrow.scales[:, kv_indices] = scales
            written = data.double() * scales[..., None]
        else:
            stored[:, kv_indices] = written
        keys, values = written.double().repeat_interleave(group, 2)
        for n in range(new):
            seen = slice(max(0, old + n + 1 - window) if window else 0, old + n + 1)
            probs = (torch.einsum("hd,khd->hk", q[first + n].double(), keys[seen]) * 0.2).exp()
            probs /= probs.sum(1, keepdim=True) + (0 if sinks is None else sinks[:, None].exp())
            expected.append(torch.einsum("hk,khd->hd", probs, values[seen]).flatten())
        if window:  # what has fallen behind it may be anyone's by now
            gone = max(old + 1 - window, 0)
            stored[:, kv_indices[:gone]] = float("nan")
            own[: gone // PAGE_TOKENS] = [-1] * (gone // PAGE_TOKENS)
        step = settings.tile
        tiles += [[len(pages), first + n, min(step, new - n), old + n] for n in range(0, new, step)]
        pages += own
        first += new
    splits = split_contexts([field for tile in tiles for field in tile], settings, window)
    contexts = Contexts(
        tiles=target.ints([*tiles, [0, 0, 0, 0]]),
        kv_splits=target.ints(splits.kv_splits + [0] * (2 * settings.kv_splits - len(splits.kv_splits))).view(-1, 2),
        token_splits=target.ints(splits.token_splits or [0, 0] * tokens).view(-1, 2),
        pages=target.ints(pages),
        tuning=settings,
        window=window,
        prefixes=prefixes.find_prefixes(tiles, settings.tile, 1 << 20) if cudnn else (),
    )
    assert bool(contexts.prefixes) == cudnn
    actual = ops.attention(q, cache, contexts, 0.2, sinks, quantized=fp8)
    target.assert_close(actual.wide, torch.stack(expected))
    if fp8:
        target.assert_quantized(actual.narrow, actual.wide)
    return splits


@pytest.mark.parametrize(("window", "kv_splits"), [(0, 1), (0, 3), (70, 5)])
def test_decode_over_scattered_pages(ops, target, window, kv_splits):
    splits = check(ops, target, DECODE, 6, 1, 24, window, kv_splits)
    assert bool(splits.kv_splits) == (kv_splits > 1)


def test_a_head_of_several_vectors_and_a_part_of_one(ops, target):
    check(ops, target, [(37, 1), (0, 1), (5, 9)], 4, 2, 88, 0, kv_splits=1)


@pytest.mark.parametrize(("window", "kv_splits"), [(0, 1), (0, 6), (20, 6)])
def test_prefill_chunks_and_decoding_in_one_launch(ops, target, window, kv_splits):
    splits = check(ops, target, MIXED, 6, 2, 16, window, kv_splits, async_mma=window == 0)
    assert bool(splits.kv_splits) == (kv_splits > 1)


@pytest.mark.parametrize(("requests", "window"), [(DECODE, 0), (MIXED, 50)])
def test_a_sink_takes_its_share_once_however_the_context_is_cut(ops, target, requests, window):
    sinks = target.random(4, dtype=torch.float32) + 2
    assert check(ops, target, requests, 4, 2, 16, window, kv_splits=6, sinks=sinks).kv_splits


@pytest.mark.parametrize("requests", [DECODE, MIXED])
def test_fp8_cache_and_quantized_output(ops, target, requests):
    target.require_fp8()
    check(ops, target, requests, 3, 1, 24, 0, kv_splits=5, fp8=True)


@pytest.mark.parametrize(("kv_splits", "fp8", "sinks"), [(1, False, False), (9, False, True), (1, True, False)])
def test_cudnn_takes_the_early_keys_and_the_kernel_goes_on_from_them(
    target, libraries, monkeypatch, kv_splits, fp8, sinks
):
    libraries(names.CUDNN_ATTENTION, torch.float16, torch.bfloat16)
    monkeypatch.setattr(prefixes, "CUDNN_QUERIES", 64)
    monkeypatch.setattr(prefixes, "CUDNN_KEYS", (128, 64))
    sinks = target.random(6, dtype=torch.float32) + 2 if sinks else None
    # Tiles have 42 tokens. The first request's last tile is too short for cuDNN, and its others are padded.
    check(
        TritonOps(), target, [(200, 90), (70, 1)], 6, 2, 16, 0, kv_splits, fp8 and target.fp8, sinks=sinks, cudnn=True
    )


def test_the_fallback_gives_the_same_in_pieces(target, monkeypatch):
    monkeypatch.setattr(attention, "_FALLBACK_SCORES", 2000)
    monkeypatch.setattr("loradock_kernels.contexts._BLOCK_KEYS", 128)
    check(TorchOps(), target, [*MIXED, (71, 1), (72, 1)], 4, 2, 16, 0)


@pytest.mark.gpu
def test_a_long_prompt_with_cudnn_at_its_real_sizes(target, libraries):
    libraries(names.CUDNN_ATTENTION, torch.float16, torch.bfloat16)
    check(TritonOps(), target, [(6200, 1100)], 4, 1, 128, 0, cudnn=True)


@pytest.mark.gpu
@pytest.mark.parametrize("requests", [[(4000, 1)], [(500 + n, 1) for n in range(64)], [(0, 600), (2000, 1), (900, 70)]])
@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim"), [(32, 8, 128), (32, 32, 96), (28, 4, 128), (9, 3, 64), (16, 2, 512)]
)
@pytest.mark.parametrize("fp8", [False, True])
def test_real_head_shapes(target, requests, heads, kv_heads, dim, fp8):
    async_mma = find_hardware("cuda").chip.async_mma
    check(TritonOps(), target, requests, heads, kv_heads, dim, 0, fp8=fp8 and target.fp8, async_mma=async_mma)
