"""`Ops` once more, written to be obviously right. It shares no code with the kernels or their torch fallbacks.

Each function takes the arguments of the operation that it is named for, and computes in fp32 without rounding to the
model's type. Where the operation's result is undefined, this one is NaN. It is never tuned.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from loradock_kernels import table
from loradock_kernels.activation import Gating
from loradock_kernels.contexts import Contexts
from loradock_kernels.delta_rule import Decay
from loradock_kernels.four_bit import FourBitMatrices
from loradock_kernels.fp8 import Activations, Quantized
from loradock_kernels.matmul import Matrices
from loradock_kernels.norm import Norm, Update
from loradock_kernels.panels import Panels
from loradock_kernels.pool import Pool
from loradock_kernels.projection import Projection
from loradock_kernels.rope import HeadForm, LayerCache
from loradock_kernels.routing import Groups, Routes
from loradock_kernels.sampling import SamplingInputs
from loradock_kernels.sequences import Sequences
from loradock_kernels.tiles import Tiles
from loradock_kernels.tuning import PAGE_TOKENS, FourBitTuning, MatmulTuning, PanelTuning
from loradock_kernels.vocabulary import Embedding

_PIECE = 4096  # rows of a weight that are widened at once
_CODED_PIECE = 512  # of a 4-bit one, which takes more copies and may leave less memory


class SlotEntry(NamedTuple):
    """One module of the adapter in one slot."""

    pool: Pool
    fields: list[int]

    @classmethod
    def of(cls, pool: Pool, slot: int, part: int = 0) -> "SlotEntry":
        return cls(pool, pool.entries[slot, part].tolist())

    @property
    def rank(self) -> int:
        return self.fields[table.RANK]

    def factor(self, field: int, width: int, expert: int = 0) -> Tensor:
        """Returns A or B: [rank, width]."""
        view = self.pool.fp8 if self.fields[table.IS_FP8] else self.pool.wide
        assert view is not None
        return self._tensor(view, field, (self.rank, width), expert).float()

    def scale(self, expert: int = 0) -> Tensor:
        return self._tensor(self.pool.f32, table.SCALE, (self.rank,), expert)

    def bias(self, width: int, expert: int = 0) -> Tensor:
        if not self.fields[table.HAS_BIAS]:
            return self.pool.f32.new_zeros(width)
        return self._tensor(self.pool.f32, table.BIAS, (width,), expert)

    def ids(self) -> Tensor:
        return self._tensor(self.pool.i32, table.IDS, (self.fields[table.COUNT],)).long()

    def rows(self, width: int) -> Tensor:
        return self._tensor(self.pool.wide, table.ROWS, (self.fields[table.COUNT], width)).float()

    def _tensor(self, view: Tensor, field: int, shape: tuple[int, ...], expert: int = 0) -> Tensor:
        size = math.prod(shape)
        start = self.fields[field] * table.UNIT // view.itemsize + expert * size
        return view[start : start + size].view(shape)


def _undefined(like: Tensor, *shape: int) -> Tensor:
    return like.new_full(shape, math.nan, dtype=torch.float32)


def _rows_by_slot(slots: Tensor) -> dict[int, list[int]]:
    found: dict[int, list[int]] = {}
    for row, slot in enumerate(slots.tolist()):
        if slot != table.NO_SLOT:
            found.setdefault(slot, []).append(row)
    return found


def _rows_by_slot_and_expert(tiles: Tiles) -> dict[tuple[int, int], list[int]]:
    """Groups the rows by their own slots and not by the table's, so that a row that the table leaves out shows."""
    experts = [0] * len(tiles.slots) if tiles.experts is None else tiles.experts.tolist()
    if tiles.table is not None:
        order = list(range(len(experts))) if tiles.order is None else tiles.order.tolist()
        for _, first, count, expert in tiles.table.tolist():
            for row in order[first : first + count]:
                experts[row] = expert
    found: dict[tuple[int, int], list[int]] = {}
    for slot, rows in _rows_by_slot(tiles.slots).items():
        for row in rows:
            found.setdefault((slot, experts[row]), []).append(row)
    return found


def _read(y: Projection, widths: tuple[int, ...] | None = None) -> Tensor:
    value = y.gemm.to(torch.float32, copy=True)
    if y.row_scale is not None and y.column_scale is not None:
        value *= y.row_scale[:, None] * y.column_scale[None, :]
    if y.bias is not None:
        value += y.bias.float() if y.experts is None else y.bias.float()[y.experts.clamp(min=0)]
    if y.delta is not None and y.slots is not None and y.pool is not None:
        for slot, rows in _rows_by_slot(y.slots).items():
            start = 0
            for part, width in enumerate(widths or (value.shape[1],)):
                if SlotEntry.of(y.pool, slot, part).rank:
                    value[rows, start : start + width] += y.delta[rows, start : start + width].float()
                start += width
    return value


def _normalize(x: Tensor, norm: Norm | None) -> Tensor:
    """Returns norm(x). x: [rows, heads, width]."""
    if norm is None:
        return x
    weight = norm.weight.float().repeat(len(x), 1)
    if norm.pool is not None and norm.slots is not None:
        for slot, rows in _rows_by_slot(norm.slots).items():
            replaced = SlotEntry.of(norm.pool, slot).rows(x.shape[2])
            if len(replaced):
                weight[rows] = replaced
    weight += norm.offset or 0.0
    return x / (x.square().mean(2, keepdim=True) + norm.eps).sqrt() * weight[:, None]


def _activations(x: Tensor, quantized: bool) -> Activations:
    return Activations(x, quantize(x) if quantized else None)


def quantize(x: Tensor) -> Quantized:
    scales = x.float().abs().amax(-1).clamp(min=1e-12) / 448
    return Quantized((x.float() / scales[..., None]).clamp(-448, 448).to(torch.float8_e4m3fn), scales)


def embed(ids: Tensor, last_token_ids: Tensor, embedding: Embedding, pool: Pool | None, slots: Tensor) -> Tensor:
    weight, multiplier, vocabulary = embedding
    hidden = weight.shape[1]
    tokens = [token if token >= 0 else int(last_token_ids[~token]) for token in ids.tolist()]
    nothing = torch.zeros_like(weight[0])
    x = torch.stack([weight[token] if token < len(weight) else nothing for token in tokens]).float()
    if pool is not None:
        for slot, rows in _rows_by_slot(slots).items():
            entry = SlotEntry.of(pool, slot)
            replaced = dict(zip(entry.ids().tolist(), entry.rows(hidden), strict=True))
            for row in rows:
                x[row] = replaced.get(tokens[row], x[row])
            a = entry.factor(table.A, vocabulary)[:, [tokens[row] for row in rows]]
            x[rows] += (a.T * entry.scale()) @ entry.factor(table.B, hidden)
    return x * multiplier


def add_norm(residual: Tensor, update: Update | None, norm: Norm | None, quantized: bool = False) -> Activations:
    if update is not None:
        added = _normalize(_read(update.y)[:, None], update.norm)[:, 0] * update.multiplier
        residual.copy_((residual.float() + added) * (1.0 if update.scale is None else update.scale))
    return _activations(_normalize(residual.to(torch.float32, copy=True)[:, None], norm)[:, 0], quantized)


def add_up(y: Projection, out: Tensor) -> None:
    out.copy_(_read(y))


def activate(
    y: Projection, gating: Gating, dtype: torch.dtype, quantized: bool = False, up: Tensor | None = None
) -> Activations:
    if up is None:
        width = y.gemm.shape[1] // 2
        gate, up = _read(y, (width, width)).chunk(2, 1)
    else:
        gate = _read(y)
    if gating.limit is not None:
        gate = gate.clamp(max=gating.limit)
        up = up.clamp(-gating.limit, gating.limit) + 1
    if gating.function == "gelu":
        opening = (1 + (math.sqrt(2 / math.pi) * (gate + 0.044715 * gate**3)).tanh()) / 2
    else:
        opening = (gate * gating.slope).sigmoid()
    return _activations(gate * opening * up.float(), quantized)


def cap_logits(logits: Tensor, cap: float) -> None:
    allowed = logits != -math.inf
    logits[allowed] = ((logits[allowed].float() / cap).tanh() * cap).to(logits.dtype)


def shrink(x: Tensor, pool: Pool, parts: int, tiles: Tiles, narrow: Quantized | None = None) -> Tensor:
    """Shrinks `narrow` in place of x if it is given: that is x quantised, for a tuning with FP8 inputs."""
    fanout = len(tiles.slots) // len(x)
    fp8_inputs = x
    if tiles.tuning.fp8_inputs and tiles.table is not None:
        narrow = narrow or quantize(x)
        fp8_inputs = narrow.data.float() * narrow.scales[:, None]
    sums = _undefined(x, len(tiles.slots), parts, 1, tiles.max_rank)
    for (slot, expert), rows in _rows_by_slot_and_expert(tiles).items():
        for part in range(parts):
            entry = SlotEntry.of(pool, slot, part)
            source = fp8_inputs if entry.fields[table.IS_FP8] else x
            inputs = source[[row // fanout for row in rows]].float()
            sums[rows, part, 0, : entry.rank] = inputs @ entry.factor(table.A, x.shape[1], expert).T
    return sums


def expand(sums: Tensor, pool: Pool, widths: tuple[int, ...], tiles: Tiles) -> Tensor:
    deltas = [_undefined(sums, len(sums), width) for width in widths]
    for (slot, expert), rows in _rows_by_slot_and_expert(tiles).items():
        for part, width in enumerate(widths):
            entry = SlotEntry.of(pool, slot, part)
            if entry.rank:
                hidden = sums[rows, part, :, : entry.rank].sum(1) * entry.scale(expert)
                deltas[part][rows] = hidden @ entry.factor(table.B, width, expert) + entry.bias(width, expert)
    return torch.cat(deltas, 1)


def replace_logits(x: Tensor, pool: Pool, tiles: Tiles, logits: Tensor) -> None:
    for slot, rows in _rows_by_slot(tiles.slots).items():
        entry = SlotEntry.of(pool, slot)
        for row in rows:
            logits[row, entry.ids()] = (entry.rows(x.shape[1]) @ x[row].float()).to(logits.dtype)
            if size := entry.fields[table.SHRUNK_TO]:
                logits[row, size:] = -math.inf


def rope(
    qkv: Projection,
    positions: Tensor,
    kv_indices: Tensor,
    form: HeadForm,
    q_norm: Norm | None,
    k_norm: Norm | None,
    cache: LayerCache,
    dtype: torch.dtype,
) -> Tensor:
    tokens, width = qkv.gemm.shape
    _, kv_heads, dim = cache.k.shape
    widths = (width - form.kv_parts * kv_heads * dim, *[kv_heads * dim] * form.kv_parts)
    q, *kv = (part.view(tokens, -1, dim) for part in _read(qkv, widths).split(widths, 1))
    if form.gated:
        q = q[:, ::2]
    cos, sin = form.angles[positions.long(), None].chunk(2, 2)
    low = torch.arange(cos.shape[2], device=cos.device)
    high = low + (dim // 2 if form.spread else len(low))

    def rotate(x: Tensor) -> Tensor:
        rotated = x.clone()
        rotated[:, :, low] = x[:, :, low] * cos - x[:, :, high] * sin
        rotated[:, :, high] = x[:, :, high] * cos + x[:, :, low] * sin
        return rotated

    if kv:
        value_norm = None if form.value_eps is None else Norm(q.new_ones(dim), form.value_eps)
        _write_cache(cache.k, cache.k_scales, kv_indices, rotate(_normalize(kv[0], k_norm)))
        _write_cache(cache.v, cache.v_scales, kv_indices, _normalize(kv[-1], value_norm))
    q = rotate(_normalize(q, q_norm))
    return q if form.query_scales is None else q * form.query_scales[positions.long(), None, None]


def _write_cache(stored: Tensor, scales: Tensor | None, kv_indices: Tensor, heads: Tensor) -> None:
    live = kv_indices >= 0
    targets = kv_indices[live].long()
    if scales is None:
        stored[targets] = heads[live].to(stored.dtype)
    else:
        narrow = quantize(heads[live])
        stored.view(torch.uint8)[targets] = narrow.data.view(torch.uint8)
        scales[targets] = narrow.scales


def read_cache(stored: Tensor, scales: Tensor | None, kv_indices: Tensor) -> Tensor:
    """Returns keys or values: [len(kv_indices), kv_heads, head_dim]."""
    if scales is None:
        return stored[kv_indices].float()
    return stored.view(torch.uint8)[kv_indices].view(stored.dtype).float() * scales[kv_indices][:, :, None]


def read_head(cache: LayerCache, kv_head: int, kv_indices: Tensor) -> list[Tensor]:
    """Returns the keys and values of one head: [len(kv_indices), head_dim] each."""
    own = slice(kv_head, kv_head + 1)
    sides = ((cache.k, cache.k_scales), (cache.v, cache.v_scales))
    return [
        read_cache(data[:, own], None if scales is None else scales[:, own], kv_indices)[:, 0] for data, scales in sides
    ]


def context_kv_indices(contexts: Contexts, start: int, position: int, count: int) -> Tensor:
    """Returns the KV indices of all keys that these tokens see."""
    oldest = max(position + 1 - contexts.window, 0) if contexts.window else 0
    at = torch.arange(oldest, position + count, device=contexts.pages.device)
    return contexts.pages[start + at // PAGE_TOKENS].long() * PAGE_TOKENS + at % PAGE_TOKENS


def attention(
    q: Tensor, cache: LayerCache, contexts: Contexts, scale: float, sinks: Tensor | None = None, quantized: bool = False
) -> Activations:
    tokens, heads, dim = q.shape
    group = heads // cache.k.shape[1]
    out = _undefined(q, tokens, heads, dim)
    for start, first, count, position in contexts.tiles.tolist():
        if count == 0:
            continue
        kv_indices = context_kv_indices(contexts, start, position, count)
        at = torch.arange(len(kv_indices), device=q.device)
        distance = at[-count:, None] - at[None, :]
        hidden = (distance < 0) | (distance >= (contexts.window or len(at)))
        for kv_head in range(heads // group):  # one at a time, since a full context of all takes gigabytes
            own = slice(kv_head * group, (kv_head + 1) * group)
            keys, values = read_head(cache, kv_head, kv_indices)
            scores = q[first : first + count, own].float().transpose(0, 1) @ keys.T * scale
            scores = scores.masked_fill(hidden, -math.inf)
            if sinks is not None:
                scores = torch.cat((scores, sinks[own, None, None].expand(group, count, 1)), 2)
            probs = scores.softmax(2)[:, :, : len(at)]
            out[first : first + count, own] = (probs @ values).transpose(0, 1)
    return _activations(out.flatten(1), quantized)


def gate_attention(x: Tensor, qkv: Projection, quantized: bool = False) -> Activations:
    tokens, heads, dim = x.shape
    width = 2 * heads * dim
    queries = _read(qkv, (width,))[:, :width].reshape(tokens, heads, 2 * dim)
    return _activations((x.float() * queries[:, :, dim:].sigmoid()).flatten(1), quantized)


def convolve(
    qkv: Projection, widths: tuple[int, ...], weight: Tensor, inputs: Tensor, sequences: Sequences, dtype: torch.dtype
) -> Tensor:
    x = _read(qkv, widths)
    out = _undefined(x, *x.shape)
    for source, first, stores in sequences.live:
        kept = inputs[source]
        for token in range(first, first + stores[-1][0]):
            window = torch.cat((kept, x[token, None]))
            total = (window * weight).sum(0)
            out[token] = total * total.sigmoid()
            kept = window[1:]
            _store_state(inputs, kept, stores, token + 1 - first)
    return out


def delta_rule(qkv: Tensor, rates: Projection, decay: Decay, memory: Tensor, sequences: Sequences) -> Tensor:
    _, heads, key_dim, value_dim = memory.shape
    keys = (qkv.shape[1] - heads * value_dim) // 2
    queries, written_keys, values = qkv.float().split((keys, keys, heads * value_dim), 1)

    def unit_heads(x: Tensor) -> Tensor:
        x = x.unflatten(1, (-1, key_dim))
        x = x / (x.square().sum(2, keepdim=True) + 1e-6).sqrt()
        return x.repeat_interleave(heads // x.shape[1], 1)

    q = unit_heads(queries) / math.sqrt(key_dim)
    k = unit_heads(written_keys)
    v = values.unflatten(1, (heads, value_dim))
    b, a = _read(rates, (heads, heads)).chunk(2, 1)
    # In fp64, since a factor just under 1 would bring the same rounding with every token.
    kept = (-decay.log_rate.exp() * torch.nn.functional.softplus(a + decay.bias)).double().exp()
    out = _undefined(qkv, len(qkv), heads, value_dim)
    for source, first, stores in sequences.live:
        state = memory[source]
        for token in range(first, first + stores[-1][0]):
            state = state * kept[token, :, None, None]
            error = v[token] - (k[token, :, :, None] * state).sum(1)
            state = (state + k[token, :, :, None] * (b[token, :, None].sigmoid() * error)[:, None]).float()
            out[token] = (q[token, :, :, None] * state).sum(1)
            _store_state(memory, state, stores, token + 1 - first)
    return out


def _store_state(states: Tensor, state: Tensor, stores: list[tuple[int, int]], num_tokens: int) -> None:
    for stop, target in stores:
        if stop == num_tokens and target >= 0:
            states[target] = state


def gated_norm(x: Tensor, gate: Projection, norm: Norm, quantized: bool = False) -> Activations:
    z = _read(gate)
    return _activations(_normalize(x.float(), norm).flatten(1) * z * z.sigmoid(), quantized)


def add_gated(total: Tensor, y: Projection, gate: Projection) -> Tensor:
    return total.float() + _read(gate).sigmoid() * _read(y)


def fp8_matmul(x: Tensor, weight: Tensor, one: Tensor) -> Tensor:
    return torch.cat([x.float() @ piece.float().T for piece in weight.split(_PIECE)], 1)


def _multiply(x: Tensor, matrices: Matrices, index: int) -> Tensor:
    spans = torch.arange(x.shape[1], device=x.device) // matrices.span
    pieces = []
    for start in range(0, matrices.weight.shape[1], _PIECE):
        weight = matrices.weight[index, start : start + _PIECE].float()
        if matrices.scales is not None:
            weight = weight * matrices.scales[index, :, start : start + _PIECE][spans].T
        pieces.append(x @ weight.T)
    return torch.cat(pieces, 1)


def grouped_matmul(x: Activations, matrices: Matrices, groups: Groups | None, tuning: MatmulTuning) -> Tensor:
    inputs = x.narrow.data.float() * x.narrow.scales[:, None] if x.narrow else x.wide.float()
    if groups is None:
        return _multiply(inputs, matrices, 0)
    return _by_expert(inputs, groups, matrices.weight.shape[1], lambda rows, expert: _multiply(rows, matrices, expert))


def _by_expert(inputs: Tensor, groups: Groups, width: int, multiply: Callable[[Tensor, int], Tensor]) -> Tensor:
    order = groups.order.tolist()
    fanout = len(order) // len(inputs)
    pairs_by_expert: dict[int, list[int]] = {}
    for _, first, count, expert in groups.tiles.tolist():
        if count:
            pairs_by_expert.setdefault(expert, []).extend(order[first : first + count])
    out = _undefined(inputs, len(order), width)
    for expert, pairs in pairs_by_expert.items():
        out[pairs] = multiply(inputs[[pair // fanout for pair in pairs]], expert)
    return out


def four_bit_matmul(x: Tensor, matrices: FourBitMatrices, groups: Groups | None, tuning: FourBitTuning) -> Tensor:
    if groups is None:
        return _multiply_codes(x, matrices, 0)
    width = matrices.codes.shape[1]
    return _by_expert(x.float(), groups, width, lambda rows, expert: _multiply_codes(rows, matrices, expert))


def _multiply_codes(x: Tensor, matrices: FourBitMatrices, index: int) -> Tensor:
    k = torch.arange(x.shape[1], device=x.device)
    byte_indices = k // 32 * 16 + k % 16
    spans = k // matrices.span
    values = torch.tensor(matrices.table, device=x.device)
    pieces = []
    for section in matrices.sections:
        inputs = x if section.columns is None else x[:, section.columns[index]]
        end = section.first + section.rows
        for start in range(section.first, end, _CODED_PIECE):
            rows = slice(start, min(start + _CODED_PIECE, end))
            stored = matrices.codes[index, rows][:, byte_indices]
            weight = values[torch.where(k % 32 < 16, stored % 16, stored // 16).int()]
            if matrices.zeros is not None:
                weight = weight - matrices.zeros[index, :, rows][spans].T
            weight = weight * matrices.scales[index, :, rows][spans].T
            pieces.append(inputs.float() @ weight.T)
    return torch.cat(pieces, 1)


def _rounded(x: Tensor, group: int | None) -> Tensor:
    if group is None:
        return x
    groups = x.reshape(len(x), -1, group)
    absmax = groups.abs().amax(2, keepdim=True).clamp(min=1e-30)
    return ((groups * (torch.full_like(absmax, 127) / absmax)).round() * (absmax / 127)).flatten(1)


def _panel_rows(panels: Panels, index: int, piece: slice) -> Tensor:
    """Returns the rows of some of a matrix's panels: [rows, in]."""

    def rows_of(stored: Tensor) -> Tensor:
        return stored[index, piece].mT.flatten(0, 1)

    coding, values = panels.coding, rows_of(panels.values)
    if coding is None:
        return values.float()
    k = torch.arange(panels.shape[1])
    if coding.table is not None:
        values = coding.table[(values[:, k // 8] >> (k % 4 * 8 + k % 8 // 4 * 4)) & 15]
    elif values.dtype == torch.int32:
        values = ((values[:, k // 4] >> (k % 4 * 8)) + 128) % 256 - 128
    zeros = 0 if coding.zeros is None else rows_of(coding.zeros)[:, k // coding.span]
    return (values.float() - zeros) * rows_of(coding.scales)[:, k // coding.span]


def panel_matmul(
    x: Tensor, panels: Panels, groups: Groups | None, tuning: PanelTuning, out: Tensor | None = None
) -> Tensor:
    def multiply(rows: Tensor, index: int) -> Tensor:
        results = []
        for first, count, columns in panels.sections:
            inputs = _rounded(rows if columns is None else rows[:, columns[index]], panels.input_group)
            step = (_CODED_PIECE if panels.coding else _PIECE) // panels.values.shape[3]
            pieces = (slice(start, start + step) for start in range(0, panels.values.shape[1], step))
            whole = torch.cat([inputs @ _panel_rows(panels, index, piece).T for piece in pieces], 1)
            results.append(whole[:, first : first + count])
        return torch.cat(results, 1)

    result = multiply(x, 0) if groups is None else _by_expert(x, groups, panels.rows, multiply)
    if out is None:
        return result
    out[:, : panels.rows] = result
    return out


def adapted_matmul(
    x: Tensor,
    panels: Panels,
    groups: Groups | None,
    pool: Pool,
    widths: tuple[int, ...],
    tiles: Tiles,
    tuning: PanelTuning,
) -> Tensor:
    delta = expand(shrink(x, pool, len(widths), tiles), pool, widths, tiles)
    return _read(Projection(panel_matmul(x, panels, groups, tuning), delta=delta, slots=tiles.slots, pool=pool), widths)


def expert_probs(logits: Projection) -> Tensor:
    return _read(logits).softmax(1)


def route(
    logits: Projection, kv_indices: Tensor, slots: Tensor, fanout: int, renormalize: bool, scales: Tensor | None = None
) -> Routes:
    weights, experts = expert_probs(logits).topk(fanout)
    if renormalize:
        weights /= weights.sum(1, keepdim=True)
    if scales is not None:
        weights *= scales[experts]
    experts[kv_indices < 0] = -1
    return Routes(experts.flatten().int(), weights, slots.repeat_interleave(fanout))


def group(experts: Tensor, num_experts: int, tile: int) -> Groups:
    order: list[int] = []
    tiles = []
    for expert in range(num_experts):
        pairs = (experts == expert).nonzero()[:, 0].tolist()
        for done in range(0, len(pairs), tile):
            tiles.append((0, len(order) + done, min(tile, len(pairs) - done), expert))
        order += pairs
    order += [0] * (len(experts) - len(order))
    return Groups(experts.new_tensor(order), experts.new_tensor(tiles).view(-1, 4))


def split_by_slot(groups: Groups, slots: Tensor, num_experts: int, adapters: int, tile: int) -> Tensor:
    order = groups.order.tolist()
    pair_slots = slots.tolist()
    tiles = []
    for _, first, count, expert in groups.tiles.tolist():
        found = [pair_slots[pair] for pair in order[first : first + count]]
        for slot in sorted(set(found) - {table.NO_SLOT}):
            tiles.append((slot, first + found.index(slot), found.count(slot), expert))
    return slots.new_tensor(tiles).view(-1, 4)


def combine(y: Projection, weights: Tensor) -> Tensor:
    return (_read(y).view(*weights.shape, -1) * weights[:, :, None]).sum(1)


def mask_scores(scores: Tensor, rows: Tensor, masks: Tensor) -> None:
    tokens = torch.arange(scores.shape[1], device=scores.device)
    for row, words in zip(rows.tolist(), masks, strict=True):
        allowed = (words[tokens // 32] >> (tokens % 32)) & 1
        scores[row, allowed == 0] = -math.inf


def find_thresholds(scores: Tensor, temperatures: Tensor, filters: Tensor) -> Tensor:
    out = torch.full_like(temperatures, -math.inf)
    for row, (top_k, top_p, min_p) in enumerate(filters.tolist()):
        ranked = scores[row].double().sort(descending=True).values
        if 0 < top_k < len(ranked):
            ranked = ranked[~(ranked < ranked[int(top_k) - 1])]
        probs = ((ranked - ranked[0]) / temperatures[row].double()).softmax(0)
        goes = probs < min_p * probs[0]
        if top_p < 1:
            goes |= probs.cumsum(0) - probs >= top_p
        goes[0] = False
        out[row] = ranked[~goes][-1]
    return out


def _mix(bits: Tensor) -> Tensor:
    """Applies MurmurHash3's 32-bit finaliser, in the low half of an int64."""
    bits = ((bits ^ (bits >> 16)) * 0x85EBCA6B) & 0xFFFFFFFF
    bits = ((bits ^ (bits >> 13)) * 0xC2B2AE35) & 0xFFFFFFFF
    return bits ^ (bits >> 16)


def noisy_scores(scores: Tensor, thresholds: Tensor | None, inputs: SamplingInputs) -> Tensor:
    """Returns the scores with Gumbel noise. A row's token is the one with the highest of these."""
    keys = inputs.keys.long() & 0xFFFFFFFF
    ids = torch.arange(scores.shape[1], device=scores.device)
    bits = _mix(_mix(ids ^ keys[:, :1]) ^ keys[:, 1:])
    uniform = ((bits.float() + 0.5) / 2**32).clamp(max=1 - 2**-24)
    gumbel = -(-(-uniform).log1p()).log()
    noisy = scores.float() + inputs.temperatures[:, None] * gumbel
    if thresholds is not None:
        noisy[scores.float() < thresholds[:, None]] = -math.inf
    return noisy


def sample(
    logits: Tensor, scores: Tensor, thresholds: Tensor | None, inputs: SamplingInputs, last_token_ids: Tensor
) -> Tensor:
    tokens = noisy_scores(scores, thresholds, inputs).argmax(1, keepdim=True)
    last_token_ids[inputs.targets.long()] = tokens[:, 0].int()
    return torch.cat((tokens.float(), logits.float().log_softmax(1).gather(1, tokens)), 1)
