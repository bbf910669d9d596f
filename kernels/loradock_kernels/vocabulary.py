"""The two ends of the model, where an adapter can replace single rows: the embedding and the head."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from loradock_kernels import programs, table
from loradock_kernels.panels import Panels
from loradock_kernels.pool import (
    COUNT,
    IDS,
    IS_FP8,
    RANK,
    RANK_BLOCK,
    ROWS,
    SCALE,
    SHRUNK_TO,
    A,
    B,
    Pool,
    gather,
    locate,
    read_tile,
)
from loradock_kernels.tiles import Tiles

_REPLACE_PROGRAMS = 128  # programs that share one tile's replaced head rows: about one for each multiprocessor
_REPLACE_BLOCK_N = 64  # of those rows at once
_REPLACE_BLOCK_BYTES = 256  # of each at once


class Embedding(NamedTuple):
    weight: Tensor | Panels  # [the base's vocabulary, hidden]
    multiplier: float
    max_vocab_size: int  # with the headroom for added tokens; the width of every adapter's A


def embed(ids: Tensor, last_token_ids: Tensor, embedding: Embedding, pool: Pool | None, slots: Tensor) -> Tensor:
    """Returns (row(id) + (A[:, id] * scale) @ B) * multiplier, as [tokens, hidden].

    row(id) is the adapter's if it has one, and else the base's, which is zero for an added token.
    ids, slots: int32 [tokens]. A negative id stands for last_token_ids[~id], a token that the host has not seen yet.
    """
    weight = embedding.weight
    assert isinstance(weight, Tensor)
    vocabulary, hidden = weight.shape
    out = weight.new_empty((len(ids), hidden))
    grid = len(ids), triton.cdiv(hidden, programs.ROW_BLOCK)
    _embed[grid](
        ids,
        last_token_ids,
        weight,
        embedding.multiplier,
        pool,
        slots if pool else None,
        out,
        BASE_VOCABULARY=vocabulary,
        VOCABULARY=embedding.max_vocab_size,
        HIDDEN=hidden,
        BLOCK=programs.ROW_BLOCK,
        maxnreg=programs.MAX_REGISTERS,
    )
    return out


@triton.jit
def _embed(
    ids: tl.tensor,
    last_token_ids: tl.tensor,
    weight: tl.tensor,
    multiplier: float,
    pool: Pool,
    slots: tl.tensor,
    out: tl.tensor,
    BASE_VOCABULARY: tl.constexpr,
    VOCABULARY: tl.constexpr,
    HIDDEN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask = columns < HIDDEN
    token = tl.load(ids + row)
    if token < 0:
        token = tl.load(last_token_ids + (-1 - token))
    x = tl.zeros((BLOCK,), tl.float32)
    if token < BASE_VOCABULARY:
        x = tl.load(weight + token.to(tl.int64) * HIDDEN + columns, mask=mask, other=0.0).to(tl.float32)
    if slots is not None:
        slot = tl.load(slots + row)
        if slot >= 0:
            entry = pool.entries + slot * pool.stride
            index = _find(locate(pool.i32, entry, IDS), tl.load(entry + COUNT), token)
            if index >= 0:
                own = locate(pool.wide, entry, ROWS) + index.to(tl.int64) * HIDDEN
                x = tl.load(own + columns, mask=mask, other=0.0).to(tl.float32)
            if tl.load(entry + IS_FP8) == 0:
                x += _embedding_delta(pool.wide, pool.f32, entry, token, columns, VOCABULARY, HIDDEN)
            elif pool.fp8 is not None:
                x += _embedding_delta(pool.fp8, pool.f32, entry, token, columns, VOCABULARY, HIDDEN)
    tl.store(out + row * HIDDEN + columns, x * multiplier, mask=mask)


@triton.jit
def _find(ids: tl.tensor, count: tl.tensor, token: tl.tensor) -> tl.tensor:
    """Returns where `token` stands among the ascending ids, or -1."""
    low = tl.zeros((), tl.int32)
    high = count
    while low < high:
        middle = (low + high) // 2
        before = tl.load(ids + middle) < token
        low = tl.where(before, middle + 1, low)
        high = tl.where(before, high, middle)
    return tl.where(tl.load(ids + low, mask=low < count, other=-1) == token, low, -1)


@triton.jit
def _embedding_delta(
    factors: tl.tensor,
    f32: tl.tensor,
    entry: tl.tensor,
    token: tl.tensor,
    columns: tl.tensor,
    VOCABULARY: tl.constexpr,
    HIDDEN: tl.constexpr,
) -> tl.tensor:
    a = locate(factors, entry, A)
    b = locate(factors, entry, B)
    scale = locate(f32, entry, SCALE)
    total = tl.zeros(columns.shape, tl.float32)
    for block in range(0, tl.load(entry + RANK), RANK_BLOCK):
        ranks = block + tl.arange(0, RANK_BLOCK)[:, None]
        hidden = tl.load(a + ranks * VOCABULARY + token).to(tl.float32) * tl.load(scale + ranks)
        weights = tl.load(b + ranks * HIDDEN + columns[None, :], mask=columns[None, :] < HIDDEN, other=0.0)
        total += tl.sum(hidden * weights.to(tl.float32), 0)
    return total


def _replaced_rows(pool: Pool, entry: list[int], hidden: int) -> tuple[Tensor, Tensor]:
    count = entry[table.COUNT]
    ids = entry[table.IDS] * (table.UNIT // 4)
    rows = entry[table.ROWS] * (table.UNIT // pool.wide.itemsize)
    return pool.i32[ids : ids + count], pool.wide[rows : rows + count * hidden].view(count, hidden)


def embed_torch(ids: Tensor, last_token_ids: Tensor, embedding: Embedding, pool: Pool | None, slots: Tensor) -> Tensor:
    weight, multiplier, vocabulary = embedding
    hidden = weight.shape[1]
    ids = torch.where(ids < 0, last_token_ids[(~ids).clamp(min=0)], ids)
    x = weight[ids.clamp(max=len(weight) - 1)].float().masked_fill_(ids[:, None] >= len(weight), 0)
    if pool is None:
        return (x * multiplier).to(weight.dtype)
    for slot in slots[slots >= 0].unique().tolist():
        entry = pool.entries[slot, 0].tolist()
        rows = (slots == slot).nonzero()[:, 0]
        if entry[table.COUNT]:
            own_ids, own_rows = _replaced_rows(pool, entry, hidden)
            index = torch.searchsorted(own_ids, ids[rows]).clamp(max=len(own_ids) - 1)
            x[rows] = torch.where((own_ids[index] == ids[rows])[:, None], own_rows[index].float(), x[rows])
        if rank := entry[table.RANK]:
            factors = pool.fp8 if entry[table.IS_FP8] and pool.fp8 is not None else pool.wide
            a = gather(factors, [entry[table.A]], rank * vocabulary).view(rank, vocabulary)
            b = gather(factors, [entry[table.B]], rank * hidden).view(rank, hidden)
            x[rows] += (a[:, ids[rows]].T * gather(pool.f32, [entry[table.SCALE]], rank)) @ b
    return (x * multiplier).to(weight.dtype)


def replace_logits(x: Tensor, pool: Pool, tiles: Tiles, logits: Tensor) -> None:
    """Sets logits[t, ids] = x[t] @ rows.T, for the head rows that t's adapter replaces or adds. x: [rows, hidden].

    Where the adapter has shrunk the vocabulary, the logits beyond its end become -inf.
    """
    assert tiles.table is not None
    _replace_logits[len(tiles.table), _REPLACE_PROGRAMS](
        x,
        pool,
        tiles.table,
        logits,
        VOCABULARY=logits.shape[1],
        HIDDEN=x.shape[1],
        TILE=tiles.tuning.tile,
        BLOCK_N=_REPLACE_BLOCK_N,
        BLOCK_K=_REPLACE_BLOCK_BYTES // x.itemsize,
    )


@triton.jit
def _replace_logits(
    x: tl.tensor,
    pool: Pool,
    tiles: tl.tensor,
    logits: tl.tensor,
    VOCABULARY: tl.constexpr,
    HIDDEN: tl.constexpr,
    TILE: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    slot, first, count, _expert = read_tile(tiles, tl.program_id(0))
    if count == 0:
        return
    entry = pool.entries + slot * pool.stride
    replaced = tl.load(entry + COUNT)
    ids = locate(pool.i32, entry, IDS)
    weight = locate(pool.wide, entry, ROWS)
    live = tl.arange(0, TILE)[:, None] < count
    rows = (first + tl.arange(0, TILE)[:, None]).to(tl.int64)
    for block in range(tl.program_id(1) * BLOCK_N, replaced, tl.num_programs(1) * BLOCK_N):
        index = block + tl.arange(0, BLOCK_N)[None, :]
        total = tl.zeros((TILE, BLOCK_N), tl.float32)
        for start in range(0, HIDDEN, BLOCK_K):
            k = start + tl.arange(0, BLOCK_K)
            inputs = tl.load(x + rows * HIDDEN + k[None, :], mask=live & (k[None, :] < HIDDEN), other=0.0)
            mask = (index < replaced) & (k[:, None] < HIDDEN)
            weights = tl.load(weight + index.to(tl.int64) * HIDDEN + k[:, None], mask=mask, other=0.0)
            total = tl.dot(inputs, weights, total, input_precision="ieee")
        columns = tl.load(ids + index, mask=index < replaced, other=0)
        tl.store(logits + rows * VOCABULARY + columns, total, mask=live & (index < replaced))
    size = tl.load(entry + SHRUNK_TO)
    if size > 0:
        for block in range(size + tl.program_id(1) * BLOCK_N, VOCABULARY, tl.num_programs(1) * BLOCK_N):
            gone = block + tl.arange(0, BLOCK_N)[None, :]
            tl.store(logits + rows * VOCABULARY + gone, float("-inf"), mask=live & (gone < VOCABULARY))


def replace_logits_torch(x: Tensor, pool: Pool, tiles: Tiles, logits: Tensor) -> None:
    for tile in tiles.live[0]:
        entry = pool.entries[tile.slot, 0].tolist()
        ids, weight = _replaced_rows(pool, entry, x.shape[1])
        rows = slice(tile.rows[0], tile.rows[-1] + 1)
        logits[rows, ids] = (x[rows].float() @ weight.float().T).to(logits.dtype)
        if size := entry[table.SHRUNK_TO]:
            logits[rows, size:] = float("-inf")
