"""A DeltaNet's short convolution along each request's tokens, which goes on where the request's last step ended."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from loradock_kernels import programs
from loradock_kernels.pool import read_tile
from loradock_kernels.projection import Projection, read, read_torch
from loradock_kernels.sequences import NO_STATE, STORES, Sequences, read_sequence, read_store


def convolve(
    qkv: Projection, widths: tuple[int, ...], weight: Tensor, inputs: Tensor, sequences: Sequences, dtype: torch.dtype
) -> Tensor:
    """Returns out[t] = silu(sum over j of weight[j] * qkv[t - (taps - 1) + j]), with `inputs` before the first token.

    qkv: [tokens, channels], in three parts of these widths, of which the first two are equal. weight: fp32 [taps,
    channels]. inputs: see LayerState; each sequence stores its latest there. Returns [tokens, channels], with padding
    tokens undefined.
    """
    keys, _, values = widths
    out = torch.empty_like(qkv.gemm, dtype=dtype)
    block = min(programs.ROW_BLOCK, triton.next_power_of_2(max(widths)))
    blocks = 2 * triton.cdiv(keys, block) + triton.cdiv(values, block)
    sizes = {"KEYS": keys, "VALUES": values, "TAPS": len(weight), "BLOCK": block}
    _convolve[len(sequences.tiles), blocks](qkv, weight, inputs, sequences.table, sequences.tiles, out, **sizes)
    return out


@triton.jit
def _convolve(
    qkv: Projection,
    weight: tl.tensor,
    inputs: tl.tensor,
    sequences: tl.tensor,
    tiles: tl.tensor,
    out: tl.tensor,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    TAPS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    sequence, start, stop, _ = read_tile(tiles, tl.program_id(0))
    if stop == 0:
        return
    source, first, count = read_sequence(sequences, sequence)
    WIDTH: tl.constexpr = 2 * KEYS + VALUES
    KEY_BLOCKS: tl.constexpr = (KEYS + BLOCK - 1) // BLOCK
    part = tl.minimum(tl.program_id(1) // KEY_BLOCKS, 2)
    within = (tl.program_id(1) - part * KEY_BLOCKS) * BLOCK + tl.arange(0, BLOCK)
    mask = within < KEYS + (part // 2) * (VALUES - KEYS)
    columns = part * KEYS + within
    kept = inputs + source * ((TAPS - 1) * WIDTH) + columns

    # The first tile takes every token that reaches back to the kept inputs, so that it can then replace them.
    reach = tl.minimum(count, TAPS - 1)
    for at in range(tl.where(start == 0, 0, tl.maximum(start, reach)), tl.maximum(stop, reach)):
        total = tl.zeros((BLOCK,), tl.float32)
        for tap in tl.static_range(TAPS):
            value = _input(qkv, kept, first, at - (TAPS - 1) + tap, part, columns, mask, TAPS, WIDTH)
            total += value * tl.load(weight + tap * WIDTH + columns, mask=mask, other=0.0)
        tl.store(out + (first + at) * WIDTH + columns, total * tl.sigmoid(total), mask=mask)

    if start == 0:
        for store in range(STORES):
            end, target = read_store(sequences, sequence, store)
            if target >= 0:
                for index in tl.static_range(TAPS - 1):
                    latest = _input(qkv, kept, first, end - (TAPS - 1) + index, part, columns, mask, TAPS, WIDTH)
                    tl.debug_barrier()
                    tl.store(inputs + (target * (TAPS - 1) + index) * WIDTH + columns, latest, mask=mask)


@triton.jit
def _input(
    qkv: Projection,
    kept: tl.tensor,
    first: tl.tensor,
    at: tl.tensor,
    part: tl.tensor,
    columns: tl.tensor,
    mask: tl.tensor,
    TAPS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Returns the input of a sequence's token `at`, which is negative for the tokens of earlier steps."""
    if at < 0:
        value = tl.load(kept + (at + TAPS - 1) * WIDTH, mask=mask, other=0.0)
    else:
        value = read(qkv, first + at, part, columns, mask, WIDTH)
    return value


def convolve_torch(
    qkv: Projection, widths: tuple[int, ...], weight: Tensor, inputs: Tensor, sequences: Sequences, dtype: torch.dtype
) -> Tensor:
    x = read_torch(qkv, widths)
    out = torch.zeros_like(x)
    for source, first, stores in sequences.live:
        count = stores[-1][0]
        joined = torch.cat((inputs[source], x[first : first + count]))
        total = out[first : first + count]
        for tap, factors in enumerate(weight):
            total.addcmul_(joined[tap : tap + count], factors)
        for stop, target in stores:
            if target != NO_STATE:
                inputs[target] = joined[stop : stop + len(weight) - 1]
    return torch.nn.functional.silu(out, inplace=True).to(dtype)
