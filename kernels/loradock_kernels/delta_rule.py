"""The gated delta rule: a token at a time for decoding, and for prefill in tiles of tokens, as GEMMs."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from loradock_kernels import programs
from loradock_kernels.pool import read_tile
from loradock_kernels.projection import Projection, read, read_torch
from loradock_kernels.sequences import NO_STATE, STORES, Sequences, read_sequence, read_store
from loradock_kernels.tuning import SEQUENCE_TILE

LENGTH_EPS = tl.constexpr(1e-6)  # under the root of a query's or key's length, whatever the norms' is
_DECODE_COLUMNS = 32  # of one head's state, for each program that decodes: a cache line of each row
_PREFILL_COLUMNS = 16  # and for each program of the prefill scan; 32 spill on sm_120
_TORCH_BLOCK = 64


class Decay(NamedTuple):
    """A token multiplies the state by exp(-exp(log_rate) * softplus(a + bias))."""

    log_rate: Tensor  # fp32 [value_heads]
    bias: Tensor


class _Solved(NamedTuple):
    """The factors of each token and value head, in fp32. With a tile's q, k and v, and the state S before it:

    written = writes @ (v - key_factors * (k @ S))
    out = query_factors * (q @ S) + reads @ written
    S = kept * S + k.T @ (until_end * written)
    """

    writes: Tensor  # [tokens, value_heads, tile]
    reads: Tensor
    key_factors: Tensor  # [tokens, value_heads]
    query_factors: Tensor
    until_end: Tensor
    kept: Tensor  # only at each tile's first token


def delta_rule(qkv: Tensor, rates: Projection, decay: Decay, memory: Tensor, sequences: Sequences) -> Tensor:
    """Advances each value head's state S = memory[source, head] by each token of a sequence, and stores it as told:

        S *= the decay;  S += outer(k, sigmoid(b) * (v - k @ S));  out = q @ S / sqrt(key_dim)

    qkv: [tokens, 2 * key_heads * key_dim + value_heads * value_dim]. Queries and keys are scaled to a length of 1,
    and each serves neighbouring value heads. rates: [tokens, 2 * value_heads], b and then a. memory: see LayerState.
    Returns [tokens, value_heads, value_dim], with padding tokens undefined.
    """
    _, heads, key_dim, value_dim = memory.shape
    out = qkv.new_empty((len(qkv), heads, value_dim))
    sizes = {
        "KEY_HEADS": _key_heads(qkv, memory),
        "HEADS": heads,
        "KEY_DIM": key_dim,
        "VALUE_DIM": value_dim,
        "BLOCK_K": max(16, triton.next_power_of_2(key_dim)),
    }

    def grid(columns: int) -> tuple[int, int]:
        return heads * triton.cdiv(value_dim, columns), len(sequences.table)

    columns = _DECODE_COLUMNS
    _delta_token[grid(columns)](qkv, rates, decay, memory, sequences.table, out, **sizes, BLOCK_V=columns)
    if not sequences.prefill:
        return out
    tile = SEQUENCE_TILE
    matrices = [memory.new_empty((len(qkv), heads, tile)) for _ in range(2)]
    factors = [memory.new_empty((len(qkv), heads)) for _ in range(4)]
    solved = _Solved(*matrices, *factors)
    levels = tile.bit_length() - 1
    tables = (sequences.table, sequences.tiles)
    _delta_solve[len(sequences.tiles), heads](qkv, rates, decay, *tables, solved, **sizes, LEVELS=levels)
    columns = _PREFILL_COLUMNS
    sizes |= {"BLOCK_V": columns, "TILE": tile, "num_stages": 2, "maxnreg": programs.MAX_REGISTERS}
    _delta_tiles[grid(columns)](qkv, solved, memory, sequences.table, out, **sizes, num_warps=sequences.warps)
    return out


def _key_heads(qkv: Tensor, memory: Tensor) -> int:
    _, heads, key_dim, value_dim = memory.shape
    return (qkv.shape[1] - heads * value_dim) // (2 * key_dim)


@triton.jit
def _delta_token(
    qkv: tl.tensor,
    rates: Projection,
    decay: Decay,
    memory: tl.tensor,
    sequences: tl.tensor,
    out: tl.tensor,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
) -> None:
    """Advances some value columns of one head by one token. It is bound by reading and writing the state."""
    source, token, count = read_sequence(sequences, tl.program_id(1))
    if count != 1:
        return
    head, columns = _head_and_columns(VALUE_DIM, BLOCK_V)
    keys = tl.arange(0, BLOCK_K)[:, None]
    SIZE: tl.constexpr = HEADS * KEY_DIM * VALUE_DIM
    stored = memory + (head * KEY_DIM + keys) * VALUE_DIM + columns
    inside = (keys < KEY_DIM) & (columns < VALUE_DIM)
    state = tl.load(stored + source * SIZE, mask=inside, other=0.0)

    KEYS: tl.constexpr = KEY_HEADS * KEY_DIM
    own = qkv + token * (2 * KEYS + HEADS * VALUE_DIM)
    query = own + head // (HEADS // KEY_HEADS) * KEY_DIM + keys
    q = tl.load(query, mask=keys < KEY_DIM, other=0.0).to(tl.float32)
    k = tl.load(query + KEYS, mask=keys < KEY_DIM, other=0.0).to(tl.float32)
    q *= _inverse_length(q, 0)
    k *= _inverse_length(k, 0)
    v = tl.load(own + 2 * KEYS + head * VALUE_DIM + columns, mask=columns < VALUE_DIM, other=0.0).to(tl.float32)
    strength, log_decay = _rates(rates, decay, token + tl.zeros((1, 1), tl.int64), head, HEADS)

    state *= tl.exp(log_decay)
    state += k * (strength * (v - tl.sum(k * state, 0, keep_dims=True)))
    for store in tl.static_range(STORES):
        _stop, target = read_store(sequences, tl.program_id(1), store)
        if target >= 0:
            tl.store(stored + target * SIZE, state, mask=inside)
    result = tl.sum(q * state, 0, keep_dims=True) * KEY_DIM**-0.5
    tl.store(out + (token * HEADS + head) * VALUE_DIM + columns, result, mask=columns < VALUE_DIM)


@triton.jit
def _delta_solve(
    qkv: tl.tensor,
    rates: Projection,
    decay: Decay,
    sequences: tl.tensor,
    tiles: tl.tensor,
    out: _Solved,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    BLOCK_K: tl.constexpr,
    LEVELS: tl.constexpr,
) -> None:
    """Works out all that one head needs for a tile of 2 ** LEVELS tokens and that does not depend on the state.

    What a token writes depends on what the tile's earlier tokens wrote, which makes a triangular system.
    """
    sequence, start, stop, _ = read_tile(tiles, tl.program_id(0))
    _source, first, count = read_sequence(sequences, sequence)
    if (stop == 0) | (count < 2):
        return
    KEYS: tl.constexpr = KEY_HEADS * KEY_DIM
    TILE: tl.constexpr = 1 << LEVELS
    head = tl.program_id(1)
    later = tl.arange(0, TILE)[:, None]
    earlier = tl.arange(0, TILE)[None, :]
    # Past the end the last token repeats, and neither writes nor decays.
    live = start + later < stop
    tokens = first + tl.minimum(start + later, stop - 1)
    strength, log_decay = _rates(rates, decay, tokens, head, HEADS)
    strength = tl.where(live, strength, 0.0)
    log_decay = tl.where(live, log_decay, 0.0)
    # Each span is summed by itself. A difference of running sums would lose a slow decay after a fast one.
    steps = tl.where(later > earlier, log_decay, 0.0)
    between = tl.where(later >= earlier, tl.exp(tl.cumsum(steps, 0)), 0.0)
    since_start = tl.exp(tl.sum(tl.where(later >= earlier, tl.trans(log_decay), 0.0), 1, keep_dims=True))
    until_end = tl.exp(tl.sum(steps, 0))[:, None]

    # Queries and keys enter all products as they are stored, and their lengths are divided out afterwards.
    keys = tl.arange(0, BLOCK_K)[None, :]
    query = qkv + tokens * (2 * KEYS + HEADS * VALUE_DIM) + head // (HEADS // KEY_HEADS) * KEY_DIM + keys
    q = tl.load(query, mask=keys < KEY_DIM, other=0.0)
    k = tl.load(query + KEYS, mask=keys < KEY_DIM, other=0.0)
    q_scale = _inverse_length(q, 1) * KEY_DIM**-0.5
    k_scale = _inverse_length(k, 1)
    overlaps = strength * k_scale * between * tl.trans(k_scale) * _dot(k, tl.trans(k))
    writes = k_scale * _invert(overlaps, later, earlier, LEVELS) * tl.trans(strength)

    own = tokens * HEADS + head
    tl.store(out.writes + own * TILE + earlier, writes, mask=live)
    tl.store(out.reads + own * TILE + earlier, q_scale * between * _dot(q, tl.trans(k)), mask=live)
    tl.store(out.key_factors + own, since_start * k_scale, mask=live)
    tl.store(out.query_factors + own, since_start * q_scale, mask=live)
    tl.store(out.until_end + own, until_end, mask=live)
    tl.store(out.kept + (first + start) * HEADS + head, tl.exp(tl.sum(log_decay)))


@triton.jit
def _delta_tiles(
    qkv: tl.tensor,
    solved: _Solved,
    memory: tl.tensor,
    sequences: tl.tensor,
    out: tl.tensor,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Advances some value columns of one head by several tokens. The state stays in registers from tile to tile."""
    source, first, count = read_sequence(sequences, tl.program_id(1))
    if count < 2:
        return
    head, columns = _head_and_columns(VALUE_DIM, BLOCK_V)
    keys = tl.arange(0, BLOCK_K)
    SIZE: tl.constexpr = HEADS * KEY_DIM * VALUE_DIM
    stored = memory + (head * KEY_DIM + keys[:, None]) * VALUE_DIM + columns
    inside = (keys[:, None] < KEY_DIM) & (columns < VALUE_DIM)
    state = tl.load(stored + source * SIZE, mask=inside, other=0.0)

    KEYS: tl.constexpr = KEY_HEADS * KEY_DIM
    index = tl.arange(0, TILE)
    begin = 0
    for store in range(STORES):
        stop, target = read_store(sequences, tl.program_id(1), store)
        for start in range(begin, stop, TILE):
            live = start + index[:, None] < stop
            tile_first = first + start
            tokens = tile_first + index[:, None]
            own = tokens * HEADS + head
            inputs = qkv + tokens * (2 * KEYS + HEADS * VALUE_DIM)
            query = inputs + head // (HEADS // KEY_HEADS) * KEY_DIM + keys[None, :]
            k = tl.load(query + KEYS, mask=live & (keys[None, :] < KEY_DIM), other=0.0)
            v = tl.load(inputs + 2 * KEYS + head * VALUE_DIM + columns, mask=live & (columns < VALUE_DIM), other=0.0)
            errors = v.to(tl.float32) - tl.load(solved.key_factors + own, mask=live, other=0.0) * _dot(k, state)
            written = _dot(tl.load(solved.writes + own * TILE + index[None, :], mask=live, other=0.0), errors)

            q = tl.load(query, mask=live & (keys[None, :] < KEY_DIM), other=0.0)
            result = tl.load(solved.query_factors + own, mask=live, other=0.0) * _dot(q, state)
            result += _dot(tl.load(solved.reads + own * TILE + index[None, :], mask=live, other=0.0), written)
            tl.store(out + own * VALUE_DIM + columns, result, mask=live & (columns < VALUE_DIM))

            written *= tl.load(solved.until_end + own, mask=live, other=0.0)
            state = state * tl.load(solved.kept + tile_first * HEADS + head) + _dot(tl.trans(k), written)
        if target >= 0:
            tl.store(stored + target * SIZE, state, mask=inside)
        begin = stop


@triton.jit
def _head_and_columns(VALUE_DIM: tl.constexpr, BLOCK_V: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    BLOCKS: tl.constexpr = (VALUE_DIM + BLOCK_V - 1) // BLOCK_V
    return tl.program_id(0) // BLOCKS, tl.program_id(0) % BLOCKS * BLOCK_V + tl.arange(0, BLOCK_V)[None, :]


@triton.jit
def _inverse_length(x: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    x = x.to(tl.float32)
    return tl.rsqrt(tl.sum(x * x, AXIS, keep_dims=True) + LENGTH_EPS)


@triton.jit
def _rates(
    rates: Projection, decay: Decay, tokens: tl.tensor, head: tl.tensor, HEADS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Returns how strongly each of a column of tokens writes, and the logarithm of its decay."""
    column = head + tl.zeros(tokens.shape, tl.int32)
    b = read(rates, tokens, 0, column, column < HEADS, 2 * HEADS)
    a = read(rates, tokens, 1, column + HEADS, column < HEADS, 2 * HEADS) + tl.load(decay.bias + head)
    small = tl.exp(-tl.abs(a))
    log1p = tl.where(small < 1e-3, small * (1 - small / 2), tl.log(1 + small))  # 1 + small would round it away
    return tl.sigmoid(b), -tl.exp(tl.load(decay.log_rate + head)) * (tl.maximum(a, 0.0) + log1p)


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Returns a @ b. A state sums over a whole context, so an fp32 operand is taken in two parts and not rounded."""
    if a.dtype == b.dtype:
        product = tl.dot(a, b, input_precision="tf32x3")
    elif a.dtype == tl.bfloat16:
        coarse = b.to(tl.bfloat16)
        fine = (b - coarse.to(tl.float32)).to(tl.bfloat16)
        product = tl.dot(a, coarse, tl.dot(a, fine))
    else:  # fp16 has too little range for that
        product = tl.dot(a.to(tl.float32), b, input_precision="tf32x3")
    return product


@triton.jit
def _invert(matrix: tl.tensor, rows: tl.tensor, columns: tl.tensor, LEVELS: tl.constexpr) -> tl.tensor:
    """Returns the inverse of 1 + the part of `matrix` below its diagonal.

    Each level joins pairs of inverted diagonal blocks. A power series takes as many dots, but its terms grow huge where
    keys repeat.
    """
    inverse = tl.where(rows == columns, 1.0, 0.0) - _corners(matrix, rows, columns, 0)
    for level in tl.static_range(1, LEVELS):
        inverse -= _dot(_dot(inverse, _corners(matrix, rows, columns, level)), inverse)
    return inverse


@triton.jit
def _corners(matrix: tl.tensor, rows: tl.tensor, columns: tl.tensor, LEVEL: tl.constexpr) -> tl.tensor:
    """Returns the lower left quarter of each diagonal block of 2 ** (LEVEL + 1) rows."""
    return tl.where((rows > columns) & ((rows ^ columns) >> LEVEL == 1), matrix, 0.0)


def delta_rule_torch(qkv: Tensor, rates: Projection, decay: Decay, memory: Tensor, sequences: Sequences) -> Tensor:
    _, heads, key_dim, value_dim = memory.shape
    key_heads = _key_heads(qkv, memory)
    queries_and_keys, values = qkv.float().split((2 * key_heads * key_dim, heads * value_dim), 1)
    both = queries_and_keys.unflatten(1, (2 * key_heads, key_dim)).transpose(0, 1)
    both = both * torch.rsqrt(both.square().sum(2, keepdim=True) + LENGTH_EPS.value)
    # From here on all is [heads, tokens, columns].
    q, k = both.repeat_interleave(heads // key_heads, 0).chunk(2)
    v = values.unflatten(1, (heads, value_dim)).transpose(0, 1)
    b, a = read_torch(rates, (heads, heads)).chunk(2, 1)
    strength = b.sigmoid().T[:, :, None]
    log_decay = (-decay.log_rate.exp() * torch.nn.functional.softplus(a + decay.bias)).T[:, :, None]
    out = torch.zeros_like(v)
    for source, first, stores in sequences.live:
        state = memory[source].clone()
        begin = 0
        for stop, target in stores:
            for start in range(first + begin, first + stop, _TORCH_BLOCK):
                block = slice(start, min(start + _TORCH_BLOCK, first + stop))
                advance = _token_torch if block.stop == start + 1 else _block_torch
                out[:, block] = advance(state, *(x[:, block] for x in (q, k, v, strength, log_decay)))
            if target != NO_STATE:
                memory[target] = state
            begin = stop
    return (out * key_dim**-0.5).transpose(0, 1).to(qkv.dtype).contiguous()


def _token_torch(state: Tensor, q: Tensor, k: Tensor, v: Tensor, strength: Tensor, log_decay: Tensor) -> Tensor:
    state *= log_decay.exp()
    state.addcmul_(k.mT, strength * (v - k @ state))
    return q @ state


def _block_torch(state: Tensor, q: Tensor, k: Tensor, v: Tensor, strength: Tensor, log_decay: Tensor) -> Tensor:
    between = _kept(log_decay.expand(-1, -1, k.shape[1]).tril(-1).cumsum(1)).tril()
    since_start = _kept(log_decay.cumsum(1))
    overlaps = strength * between * (k @ k.mT)
    errors = strength * (v - since_start * (k @ state))
    written = torch.linalg.solve_triangular(overlaps, errors, upper=False, unitriangular=True)
    result = since_start * (q @ state) + (between * (q @ k.mT)) @ written
    state *= since_start[:, -1:]
    state.baddbmm_(k.mT, between[:, -1, :, None] * written)
    return result


def _kept(log_decay: Tensor) -> Tensor:
    """Returns exp, with zero for what is far below rounding: subnormal numbers slow a CPU down many times."""
    return log_decay.masked_fill(log_decay < -40, -torch.inf).exp()
