"""The GEMM with 4-bit weights, dense or one matrix for each expert. Activations stay in the model's type."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from loradock_kernels.code_tables import CodeTable, lookup_ptx
from loradock_kernels.pool import read_tile
from loradock_kernels.programs import FALLBACK_ROWS, MAX_REGISTERS
from loradock_kernels.routing import Groups, pairs_by_expert
from loradock_kernels.tuning import WIDENED_VALUES, FourBitTuning

# A run of this many columns lies in 16 bytes: its first half in their low bits, and its second half in their high
# bits. Each half then goes to the tensor cores as it is looked up, with no interleaving.
RUN = 32
SPANS = (128, 64, 32, 16)  # the numbers of columns that may share a scale
_HALF_RUN = tl.constexpr(RUN // 2)
_CUBLAS_TILE = 256  # a piece of a widened matrix is a multiple of this many rows
_WIDEN_ROWS = 16  # that one program widens
_WIDEN_COLUMNS = 256
_REORDER_BLOCK = 64  # columns that one program puts in the order of an act-order matrix


class Section(NamedTuple):
    """Rows of a fused matrix whose columns are stored in one order."""

    first: int
    rows: int
    columns: Tensor | None  # int32 [matrices, in]: the input that each stored column multiplies; None for in order


class FourBitMatrices(NamedTuple):
    """4-bit weights that stand for (table[code[e, n, k]] - zeros[e, k // span, n]) * scales[e, k // span, n]."""

    codes: Tensor  # uint8 [matrices, out, in / 2], from `pack`
    table: CodeTable
    scales: Tensor  # [matrices, spans, out], the model's type
    zeros: Tensor | None  # likewise
    span: int  # one of SPANS
    sections: tuple[Section, ...]


def pack(codes: Tensor) -> Tensor:
    """Packs uint8 [..., in], with one code in each byte, as `FourBitMatrices` holds them."""
    low, high = codes.unflatten(-1, (-1, 2, RUN // 2)).unbind(-2)
    return (low | high << 4).flatten(-2)


def four_bit_matmul(x: Tensor, matrices: FourBitMatrices, groups: Groups | None, tuning: FourBitTuning) -> Tensor:
    """Returns out[p] = x[p // fanout] @ matrices[expert(p)].T for each pair p; without groups, x @ matrices[0].T.

    x: [tokens, in] or [pairs, in], with `in` a multiple of RUN and `out` even. `groups` has tiles of tuning.block_m
    pairs. Returns [pairs, out] in the model's type, with padding undefined.
    """
    width = matrices.codes.shape[1]
    depth = x.shape[1]
    lookup = lookup_ptx(matrices.table, x.dtype) if x.itemsize == 2 else None
    decoding = {"TABLE": matrices.table, "LOOKUP": lookup, "N": width, "K": depth, "SPAN": matrices.span}
    if tuning.library:
        return _widen_and_multiply(x, matrices, decoding)
    rows = len(groups.order) if groups else len(x)
    out = x.new_empty((rows, width))
    tiles = len(groups.tiles) if groups else triton.cdiv(rows, tuning.block_m)
    for section in matrices.sections:
        inputs = x
        if section.columns is not None:
            inputs = x.new_empty((rows, depth))
            _reorder[tiles, triton.cdiv(depth, _REORDER_BLOCK)](
                x, section.columns, groups, inputs, rows, depth, rows // len(x), tuning.block_m, _REORDER_BLOCK
            )
        _four_bit_matmul[tiles, triton.cdiv(section.rows, tuning.block_n)](
            inputs,
            matrices.codes,
            matrices.scales,
            matrices.zeros,
            groups,
            out,
            rows,
            FIRST=section.first,
            END=section.first + section.rows,
            FANOUT=rows // len(inputs),
            BLOCK_M=tuning.block_m,
            BLOCK_N=tuning.block_n,
            BLOCK_K=tuning.block_k,
            SLICES=tuning.slices,
            STAGES=tuning.stages,
            num_warps=tuning.warps,
            maxnreg=MAX_REGISTERS,
            **decoding,
        )
    return out


def _widen_and_multiply(x: Tensor, matrices: FourBitMatrices, decoding: dict[str, Any]) -> Tensor:
    """Looks each code up once for all tokens of a long prefill, and leaves the GEMM to cuBLAS."""
    _, width, _ = matrices.codes.shape
    rows, depth = x.shape
    out = x.new_empty((rows, width))
    height = max(WIDENED_VALUES // depth // _CUBLAS_TILE, 1) * _CUBLAS_TILE
    scratch = x.new_empty((min(height, width), depth))
    for section in matrices.sections:
        inputs = x if section.columns is None else x.index_select(1, section.columns[0])
        for first in range(section.first, section.first + section.rows, height):
            end = min(first + height, section.first + section.rows)
            _widen[triton.cdiv(depth, _WIDEN_COLUMNS), triton.cdiv(end - first, _WIDEN_ROWS)](
                matrices.codes,
                matrices.scales,
                matrices.zeros,
                scratch,
                first,
                end,
                BLOCK_N=_WIDEN_ROWS,
                BLOCK_K=_WIDEN_COLUMNS,
                **decoding,
            )
            torch.mm(inputs, scratch[: end - first].T, out=out[:, first:end])
    return out


@triton.jit(do_not_specialize=["first", "end"])
def _widen(
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    out: tl.tensor,
    first: int,
    end: int,
    TABLE: tl.constexpr,
    LOOKUP: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    SPAN: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Writes out = weight[first:end], in the type of `out`. Tensors are [row, run, byte]."""
    n = (first + tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N))[:, None, None]
    start = (tl.program_id(0) * BLOCK_K + tl.arange(0, BLOCK_K // (2 * _HALF_RUN)) * (2 * _HALF_RUN))[None, :, None]
    byte = tl.arange(0, _HALF_RUN)[None, None, :]
    inside = (n < end) & (start < K)
    packed = tl.load(codes + n.to(tl.int64) * (K // 2) + start // 2 + byte, mask=inside, other=0)
    halves = _look_up(packed, TABLE, LOOKUP, out)
    for half in tl.static_range(2):
        k = start + half * _HALF_RUN
        weights = halves[half]
        if zeros is not None:
            weights -= tl.load(zeros + k // SPAN * N + n, mask=inside, other=0.0)
        weights *= tl.load(scales + k // SPAN * N + n, mask=inside, other=0.0)
        tl.store(out + (n - first) * K + k + byte, weights, mask=inside)


@triton.jit
def _find_tile(
    groups: Groups, tile: tl.tensor, total_rows: int, BLOCK_M: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns where a tile's rows begin, how many there are, and their expert."""
    if groups is not None:
        _slot, first, count, expert = read_tile(groups.tiles, tile)
    else:
        first = tile * BLOCK_M
        count = total_rows - first
        expert = tl.zeros((), tl.int32)
    return first, count, expert.to(tl.int64)


@triton.jit
def _find_rows(
    groups: Groups, first: tl.tensor, count: tl.tensor, BLOCK_M: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    index = tl.arange(0, BLOCK_M)
    live = index < count
    rows = first + index
    if groups is not None:
        rows = tl.load(groups.order + rows, mask=live, other=0)
    return rows.to(tl.int64), live


@triton.jit(do_not_specialize=["total_rows"])
def _reorder(
    x: tl.tensor,
    columns: tl.tensor,
    groups: Groups,
    out: tl.tensor,
    total_rows: int,
    K: tl.constexpr,
    FANOUT: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Writes out[p, k] = x[p // fanout, columns[expert(p), k]]. Done once here, it leaves the GEMM its wide loads."""
    first, count, expert = _find_tile(groups, tl.program_id(0), total_rows, BLOCK_M)
    if count == 0:
        return
    rows, live = _find_rows(groups, first, count, BLOCK_M)
    k = tl.program_id(1) * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]
    sources = tl.load(columns + expert * K + k, mask=k < K, other=0)
    mask = live[:, None] & (k < K)
    tl.store(out + rows[:, None] * K + k, tl.load(x + rows[:, None] // FANOUT * K + sources, mask=mask), mask=mask)


@triton.jit(do_not_specialize=["total_rows"])
def _four_bit_matmul(
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    groups: Groups,
    out: tl.tensor,
    total_rows: int,
    TABLE: tl.constexpr,
    LOOKUP: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    FIRST: tl.constexpr,
    END: tl.constexpr,
    SPAN: tl.constexpr,
    FANOUT: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SLICES: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Computes weights @ x.T, since tensor cores take their left side from registers and as few as 8 right columns.

    Tensors are [slice, weight row, column] or [slice, column, token]. Each slice is BLOCK_K columns for warps of its
    own, so that a program of few weight rows keeps them all busy, and no second launch has to add up a split.
    """
    # Programs run in bands of eight tiles, so that both the rows and the weights that they share stay in L2.
    tiles = tl.num_programs(0)
    blocks = tl.num_programs(1)
    serial = tl.program_id(1) * tiles + tl.program_id(0)
    tile, block = tl.swizzle2d(serial // blocks, serial % blocks, tiles, blocks, 8)
    first, count, expert = _find_tile(groups, tile, total_rows, BLOCK_M)
    if count == 0:
        return
    rows, live = _find_rows(groups, first, count, BLOCK_M)
    outputs = FIRST + block * BLOCK_N + tl.arange(0, BLOCK_N)
    n = outputs[:, None]
    inputs = x + (rows // FANOUT * K)[None, :]
    codes += (expert * N + n) * (K // 2)
    SPANS: tl.constexpr = (K + SPAN - 1) // SPAN
    # Where row n's scale lies in a pair. This load reads nothing: Triton keeps the weights in registers only if all
    # that they are made from comes from loads, and otherwise sends them through shared memory.
    shifts = tl.load(scales.to(tl.pointer_type(tl.uint32)) + n, mask=n < 0, other=n % 2 * 16)
    byte = tl.arange(0, BLOCK_K // 2)
    low_columns = byte // _HALF_RUN * (2 * _HALF_RUN) + byte % _HALF_RUN
    if SLICES == 1:  # only plain matrices run on the larger tensor-core instructions
        slices = 0
        total = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    else:
        slices = tl.arange(0, SLICES)[:, None, None]
        total = tl.zeros((SLICES, BLOCK_N, BLOCK_M), tl.float32)
    for turn in tl.range(0, (K + SLICES * BLOCK_K - 1) // (SLICES * BLOCK_K), num_stages=STAGES):
        start = (turn * SLICES + slices) * BLOCK_K
        at = (turn * SLICES + slices) * (BLOCK_K // 2) + byte[None, :]
        packed = tl.load(codes + at, mask=(n < END) & (at < K // 2), other=0)
        halves = _look_up(packed, TABLE, LOOKUP, x)
        for half in tl.static_range(2):
            weights = halves[half]
            # Both halves of a run share their scale, unless a span is only half a run.
            scaled = start + half * _HALF_RUN if SPAN == _HALF_RUN else start
            if zeros is not None:
                weights -= _spread(zeros + expert * SPANS * N, n, shifts, scaled, packed, N, K, SPAN, BLOCK_K)
            weights *= _spread(scales + expert * SPANS * N, n, shifts, scaled, packed, N, K, SPAN, BLOCK_K)
            k = start + half * _HALF_RUN + low_columns[:, None]
            right = tl.load(inputs + k, mask=live[None, :] & (k < K), other=0.0)
            total = tl.dot(weights, right, total, input_precision="ieee")
        if SLICES == 1 and LOOKUP is not None:
            # On Hopper the dots would run on into the next turn, whose weights the assembler writes over theirs: see
            # hazards.py. Using the sum makes Triton wait for them here.
            (total,) = tl.inline_asm_elementwise("mov.u32 $0, $1;", "=r,r", [total], (tl.float32,), False, 1)
    if SLICES > 1:
        total = tl.sum(total, 0)
    tl.store(out + rows[None, :] * N + outputs[:, None], total, mask=live[None, :] & (outputs < END)[:, None])


@triton.jit
def _look_up(packed: tl.tensor, TABLE: tl.constexpr, LOOKUP: tl.constexpr, x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Returns the values of the bytes' low halves, and of their high halves, in the type of x."""
    if LOOKUP is not None:
        low, high = tl.inline_asm_elementwise(
            LOOKUP, "=r,=r,=r,=r,r", [packed], (x.dtype.element_ty, x.dtype.element_ty), is_pure=True, pack=4
        )
    else:
        low = tl.zeros(packed.shape, tl.float32)
        high = tl.zeros(packed.shape, tl.float32)
        for code in tl.static_range(16):
            low = tl.where((packed & 15) == code, TABLE[code], low)
            high = tl.where((packed >> 4) == code, TABLE[code], high)
    return low, high


@triton.jit
def _spread(
    by_span: tl.tensor,
    n: tl.tensor,
    shifts: tl.tensor,
    start: tl.tensor,
    packed: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    SPAN: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """Returns the scale or zero point for each byte of `packed`, which holds the rows n from column `start` on."""
    SHARING: tl.constexpr = min(max(SPAN, 2 * _HALF_RUN), BLOCK_K)  # columns
    k = start + tl.arange(0, BLOCK_K // SHARING)[None, :] * SHARING
    inside = (n < N) & (k < K)
    if by_span.dtype.element_ty == tl.float32:
        found = tl.load(by_span + k // SPAN * N + n, mask=inside, other=0.0)
    else:
        # A load of under four bytes is not fetched ahead, and would stall each turn. So take a neighbour's too.
        pairs = tl.load(by_span.to(tl.pointer_type(tl.uint32)) + k // SPAN * (N // 2) + n // 2, mask=inside, other=0)
        found = (pairs >> shifts).to(tl.uint16).to(by_span.dtype.element_ty, bitcast=True)
    if SHARING < BLOCK_K:  # reshaping a single one would send all weights through shared memory
        spread, _ = tl.broadcast(tl.expand_dims(found, -1), tl.arange(0, SHARING // 2))
        found = spread.reshape(packed.shape)
    return found


def four_bit_matmul_torch(x: Tensor, matrices: FourBitMatrices, groups: Groups | None, tuning: FourBitTuning) -> Tensor:
    if groups is None:
        return _multiply_torch(x, matrices, 0)
    out = x.new_zeros((len(groups.order), matrices.codes.shape[1]))
    fanout = len(out) // len(x)
    for expert, pairs in pairs_by_expert(groups).items():
        out[pairs] = _multiply_torch(x[pairs // fanout], matrices, expert)
    return out


def _multiply_torch(x: Tensor, matrices: FourBitMatrices, index: int) -> Tensor:
    pieces = []
    for first, rows, columns in matrices.sections:
        inputs = (x if columns is None else x[:, columns[index]]).float()
        for start in range(first, first + rows, FALLBACK_ROWS):
            piece = slice(start, min(start + FALLBACK_ROWS, first + rows))
            runs = matrices.codes[index, piece].unflatten(1, (-1, RUN // 2))
            codes = torch.stack((runs & 15, runs >> 4), 2).flatten(1)
            zeros = None if matrices.zeros is None else matrices.zeros[index].T[piece]
            weight = decode(codes, matrices.table, matrices.scales[index].T[piece], zeros, matrices.span)
            pieces.append((inputs @ weight.T).to(x.dtype))
    return torch.cat(pieces, 1)


def decode(codes: Tensor, table: CodeTable, scales: Tensor, zeros: Tensor | None, span: int) -> Tensor:
    """Returns fp32 [out, in], from one code in each byte of [out, in], and scales and zero points [out, spans]."""
    depth = codes.shape[1]
    values = torch.tensor(table, device=codes.device).index_select(0, codes.flatten().int()).view(-1, depth)
    if zeros is not None:
        values -= zeros.repeat_interleave(span, 1)[:, :depth]
    return values.mul_(scales.repeat_interleave(span, 1)[:, :depth])
