"""Operations that run the engine's own, and hold each result against the reference's for the same inputs.

They compare kernels and not answers. Deep models amplify rounding, so a bound on whole answers would have to be so
loose that real faults pass. This way a fault is also found in the kernel that has it. Where a result is undefined it is
overwritten with NaN, which shows up in any kernel that reads it by mistake.
"""

import math

import torch
from torch import Tensor

from gpu_executor.core.self_check.errors import E4M3_LIMIT, LIMITS, describe, is_usable, relative_error
from gpu_executor.core.self_check.report import Report
from loradock_kernels import reference
from loradock_kernels.activation import Gating
from loradock_kernels.contexts import Contexts
from loradock_kernels.delta_rule import Decay
from loradock_kernels.four_bit import FourBitMatrices
from loradock_kernels.fp8 import Activations, Quantized
from loradock_kernels.matmul import Matrices
from loradock_kernels.norm import Norm, Update
from loradock_kernels.ops import Ops
from loradock_kernels.panels import Panels
from loradock_kernels.pool import Pool
from loradock_kernels.projection import Projection
from loradock_kernels.rope import HeadForm, LayerCache
from loradock_kernels.routing import Groups, Routes
from loradock_kernels.sampling import SamplingInputs
from loradock_kernels.sequences import NO_STATE, Sequences
from loradock_kernels.table import IS_FP8, NO_SLOT, B
from loradock_kernels.tiles import Tiles
from loradock_kernels.tuning import PAGE_TOKENS, FourBitTuning, MatmulTuning, PanelTuning
from loradock_kernels.vocabulary import Embedding

_FP32_LIMIT = LIMITS[torch.float32]
_FP8_GEMM_LIMIT = LIMITS[torch.bfloat16]  # FP8 tensor cores sum in about 14 bits, whatever the model's type
_SCORE_ROUNDING = 2**-21  # a few steps of fp32
_FILTER_SLACK = 1e-4  # of top-p and min-p, for probabilities that are summed in another order


class CheckedOps:
    def __init__(self, ops: Ops, dtype: torch.dtype, report: Report) -> None:
        self._ops = ops
        self._limit = LIMITS[dtype]
        self._report = report

    def embed(
        self, ids: Tensor, last_token_ids: Tensor, embedding: Embedding, pool: Pool | None, slots: Tensor
    ) -> Tensor:
        arguments = (ids, last_token_ids, embedding, pool, slots)
        return self._compare_by_type(
            "embed", self._ops.embed(*arguments), reference.embed(*arguments), pool, slots, ids
        )

    def add_norm(
        self, residual: Tensor, update: Update | None, norm: Norm | None, quantized: bool = False
    ) -> Activations:
        expected = residual.to(torch.float32, copy=True)
        reference.add_norm(expected, update, None)
        actual = self._ops.add_norm(residual, update, norm, quantized)
        self._compare("add_norm", residual, expected, residual)
        return self._compare_both("add_norm", actual, reference.add_norm(residual, None, norm).wide, residual)

    def add_up(self, y: Projection, out: Tensor) -> None:
        expected = torch.empty_like(out, dtype=torch.float32)
        reference.add_up(y, expected)
        self._ops.add_up(y, out)
        self._compare("add_up", out, expected, y.gemm)

    def activate(
        self, y: Projection, gating: Gating, dtype: torch.dtype, quantized: bool = False, up: Tensor | None = None
    ) -> Activations:
        actual = self._ops.activate(y, gating, dtype, quantized, up)
        return self._compare_both("activate", actual, reference.activate(y, gating, dtype, up=up).wide, y.gemm)

    def cap_logits(self, logits: Tensor, cap: float) -> None:
        expected = logits.to(torch.float32, copy=True)
        reference.cap_logits(expected, cap)
        self._ops.cap_logits(logits, cap)
        self._report.record("cap_logits", describe(logits), relative_error(logits, expected, True), self._limit)

    def quantize(self, x: Tensor) -> Quantized:
        actual = self._ops.quantize(x)
        self._compare_narrow("quantize", actual, x)
        return actual

    def shrink(self, x: Tensor, pool: Pool, parts: int, tiles: Tiles) -> Tensor:
        actual = self._ops.shrink(x, pool, parts, tiles)
        # Two ways to quantise can round a tie apart, so the reference takes the one that the kernel took.
        narrow = self.quantize(x) if tiles.tuning.fp8_inputs and pool.fp8 is not None else None
        expected = reference.shrink(x, pool, parts, tiles, narrow)
        total = actual.sum(2, keepdim=True)
        self._compare_by_type(_lora_name("shrink", tiles), total, expected, pool, tiles.slots, x, actual)
        return actual.masked_fill_(expected.isnan(), math.nan)

    def expand(self, sums: Tensor, pool: Pool, widths: tuple[int, ...], tiles: Tiles) -> Tensor:
        actual = self._ops.expand(sums, pool, widths, tiles)
        expected = reference.expand(sums, pool, widths, tiles)
        name = _lora_name("expand", tiles)
        if widths != (1,) or tiles.order is not None or tiles.experts is not None:
            return self._compare_by_type(name, actual, expected, pool, tiles.slots, sums, actual)
        # A row of one value is a sum that can cancel, so it is measured beside its terms.
        size = _size_of_terms(sums, pool, tiles)
        both = (torch.cat((actual, size), 1), torch.cat((expected, size), 1))
        self._compare_by_type(name, *both, pool, tiles.slots, sums, actual)
        return actual.masked_fill_(expected.isnan(), math.nan)

    def replace_logits(self, x: Tensor, pool: Pool, tiles: Tiles, logits: Tensor) -> None:
        expected = logits.to(torch.float32, copy=True)
        reference.replace_logits(x, pool, tiles, expected)
        self._ops.replace_logits(x, pool, tiles, logits)
        self._report.record("replace_logits", describe(x, logits), relative_error(logits, expected, True), self._limit)

    def rope(
        self,
        qkv: Projection,
        positions: Tensor,
        kv_indices: Tensor,
        form: HeadForm,
        q_norm: Norm | None,
        k_norm: Norm | None,
        cache: LayerCache,
        dtype: torch.dtype,
    ) -> Tensor:
        neighbours = _neighbours(kv_indices)
        if not form.kv_parts:
            neighbours = torch.cat((neighbours, kv_indices[kv_indices >= 0].long()))
        before = _cache_bytes(cache, neighbours)
        actual = self._ops.rope(qkv, positions, kv_indices, form, q_norm, k_norm, cache, dtype)
        untouched = torch.equal(_cache_bytes(cache, neighbours), before)
        self._report.require("rope", describe(qkv.gemm, cache.k), untouched, "writes to another token's place")
        # The reference writes each token's key and value to the token's own row of a cache in fp32.
        rows = torch.arange(len(kv_indices), device=kv_indices.device)
        written = LayerCache(*form.angles.new_empty((2, len(kv_indices), *cache.k.shape[1:])))
        expected = reference.rope(qkv, positions, rows, form, q_norm, k_norm, written, dtype)
        if not form.kv_parts:
            return self._compare("rope", actual, expected, qkv.gemm)
        live = kv_indices >= 0
        limit = self._limit if cache.k_scales is None else E4M3_LIMIT
        for stored, scales, heads in ((cache.k, cache.k_scales, written.k), (cache.v, cache.v_scales, written.v)):
            found = reference.read_cache(stored, scales, kv_indices[live].long()).to(
                dtype if scales is None else heads.dtype
            )
            self._compare("rope, into the KV cache", found, heads[live], qkv.gemm, stored, limit=limit)
        return self._compare("rope", actual, expected, qkv.gemm)

    def attention(
        self,
        q: Tensor,
        cache: LayerCache,
        contexts: Contexts,
        scale: float,
        sinks: Tensor | None = None,
        quantized: bool = False,
    ) -> Activations:
        actual = self._ops.attention(q, cache, contexts, scale, sinks, quantized)
        expected = reference.attention(q, cache, contexts, scale, sinks).wide
        # Some models have scores in the tens of thousands. The last bits of those move the softmax, on either side.
        limit = self._limit + _SCORE_ROUNDING * scale * _largest_score(q, cache, contexts)
        return self._compare_both("attention", actual, expected, q, cache.k, limit=limit)

    def gate_attention(self, x: Tensor, qkv: Projection, quantized: bool = False) -> Activations:
        actual = self._ops.gate_attention(x, qkv, quantized)
        return self._compare_both("gate_attention", actual, reference.gate_attention(x, qkv).wide, x)

    def convolve(
        self,
        qkv: Projection,
        widths: tuple[int, ...],
        weight: Tensor,
        inputs: Tensor,
        sequences: Sequences,
        dtype: torch.dtype,
    ) -> Tensor:
        expected_inputs = _states_near(inputs, sequences).clone()
        expected = reference.convolve(qkv, widths, weight, expected_inputs, sequences, dtype)
        actual = self._ops.convolve(qkv, widths, weight, inputs, sequences, dtype)
        self._compare_state("convolve", inputs, expected_inputs, sequences)
        return self._compare("convolve", actual, expected, qkv.gemm, weight)

    def delta_rule(self, qkv: Tensor, rates: Projection, decay: Decay, memory: Tensor, sequences: Sequences) -> Tensor:
        expected_memory = _states_near(memory, sequences).clone()
        expected = reference.delta_rule(qkv, rates, decay, expected_memory, sequences)
        actual = self._ops.delta_rule(qkv, rates, decay, memory, sequences)
        self._compare_state("delta_rule", memory, expected_memory, sequences)
        # A head's output is a sum that can cancel, so it is measured beside the token's other heads.
        self._compare("delta_rule", actual.flatten(1), expected.flatten(1), qkv, memory)
        return actual

    def gated_norm(self, x: Tensor, gate: Projection, norm: Norm, quantized: bool = False) -> Activations:
        actual = self._ops.gated_norm(x, gate, norm, quantized)
        return self._compare_both("gated_norm", actual, reference.gated_norm(x, gate, norm).wide, x)

    def add_gated(self, total: Tensor, y: Projection, gate: Projection) -> Tensor:
        expected = reference.add_gated(total, y, gate)
        return self._compare("add_gated", self._ops.add_gated(total, y, gate), expected, total)

    def fp8_matmul(self, x: Tensor, weight: Tensor, one: Tensor) -> Tensor:
        actual = self._ops.fp8_matmul(x, weight, one)
        expected = reference.fp8_matmul(x, weight, one)
        return self._compare("fp8_matmul", actual, expected, x, weight, limit=_FP8_GEMM_LIMIT)

    def grouped_matmul(self, x: Activations, matrices: Matrices, groups: Groups | None, tuning: MatmulTuning) -> Tensor:
        actual = self._ops.grouped_matmul(x, matrices, groups, tuning)
        expected = reference.grouped_matmul(x, matrices, groups, tuning)
        limit = _FP8_GEMM_LIMIT if x.narrow else self._limit
        return self._compare("grouped_matmul", actual, expected, x.wide, matrices.weight, limit=limit)

    def four_bit_matmul(
        self, x: Tensor, matrices: FourBitMatrices, groups: Groups | None, tuning: FourBitTuning
    ) -> Tensor:
        actual = self._ops.four_bit_matmul(x, matrices, groups, tuning)
        expected = reference.four_bit_matmul(x, matrices, groups, tuning)
        return self._compare("four_bit_matmul", actual, expected, x, matrices.codes)

    def panel_matmul(
        self, x: Tensor, panels: Panels, groups: Groups | None, tuning: PanelTuning, out: Tensor | None = None
    ) -> Tensor:
        actual = self._ops.panel_matmul(x, panels, groups, tuning, out)
        expected = reference.panel_matmul(x, panels, groups, tuning)
        self._compare("panel_matmul", actual[:, : panels.rows], expected, x, panels.values)
        return actual

    def adapted_matmul(
        self,
        x: Tensor,
        panels: Panels,
        groups: Groups | None,
        pool: Pool,
        widths: tuple[int, ...],
        tiles: Tiles,
        tuning: PanelTuning,
    ) -> Tensor:
        # The delta is also compared by itself, since the base GEMM could hide an error in a small one.
        self.expand(self.shrink(x, pool, len(widths), tiles), pool, widths, tiles)
        arguments = (x, panels, groups, pool, widths, tiles, tuning)
        actual = self._ops.adapted_matmul(*arguments)
        return self._compare("adapted_matmul", actual, reference.adapted_matmul(*arguments), x, panels.values)

    def route(
        self,
        logits: Projection,
        kv_indices: Tensor,
        slots: Tensor,
        fanout: int,
        renormalize: bool,
        scales: Tensor | None = None,
    ) -> Routes:
        actual = self._ops.route(logits, kv_indices, slots, fanout, renormalize, scales)
        expected = reference.route(logits, kv_indices, slots, fanout, renormalize, scales)
        shapes = describe(logits.gemm)
        same_pairs = torch.equal(actual.experts < 0, expected.experts < 0) and torch.equal(actual.slots, expected.slots)
        self._report.require("route", shapes, same_pairs, "routes other tokens or slots")
        live = kv_indices >= 0
        chosen = actual.experts.view(-1, fanout)[live].long()
        probs = reference.expert_probs(logits)[live]
        valid = all(len(set(row)) == fanout and max(row) < probs.shape[1] for row in chosen.tolist())
        self._report.require("route", shapes, valid, "chooses an expert twice, or one that does not exist")
        # Of two experts that tie, either may be chosen. So their probabilities are compared, and not their numbers.
        self._compare("route", probs.gather(1, chosen), probs.topk(fanout).values, logits.gemm, limit=_FP32_LIMIT)
        weights = reference.route(logits, kv_indices, slots, fanout, renormalize).weights[live]
        if scales is not None:
            weights *= scales[chosen]
        self._compare("route", actual.weights[live], weights, logits.gemm, limit=_FP32_LIMIT)
        return actual

    def group(self, experts: Tensor, num_experts: int, tile: int) -> Groups:
        actual = self._ops.group(experts, num_experts, tile)
        expected = reference.group(experts, num_experts, tile)
        pairs = int((experts >= 0).sum())
        same_order = torch.equal(actual.order[:pairs], expected.order[:pairs])
        same_tiles = _live_tiles(actual.tiles) == _live_tiles(expected.tiles)
        self._report.require("group", describe(experts), same_order and same_tiles, "sorts the pairs wrongly")
        return actual

    def split_by_slot(self, groups: Groups, slots: Tensor, num_experts: int, adapters: int, tile: int) -> Tensor:
        arguments = (groups, slots, num_experts, adapters, tile)
        actual = self._ops.split_by_slot(*arguments)
        same = _live_tiles(actual) == _live_tiles(reference.split_by_slot(*arguments))
        self._report.require("split_by_slot", describe(slots, groups.tiles), same, "splits the tiles wrongly")
        return actual

    def combine(self, y: Projection, weights: Tensor) -> Tensor:
        return self._compare("combine", self._ops.combine(y, weights), reference.combine(y, weights), y.gemm)

    def mask_scores(self, scores: Tensor, rows: Tensor, masks: Tensor) -> None:
        expected = scores.clone()
        reference.mask_scores(expected, rows, masks)
        self._ops.mask_scores(scores, rows, masks)
        self._report.record("mask_scores", describe(scores, masks), relative_error(scores, expected, True), _FP32_LIMIT)

    def find_thresholds(self, scores: Tensor, temperatures: Tensor, filters: Tensor) -> Tensor:
        actual = self._ops.find_thresholds(scores, temperatures, filters)

        def kept(thresholds: Tensor) -> Tensor:
            return (scores.float() >= thresholds[:, None]).sum(1)

        def kept_by_reference(slack: float) -> Tensor:
            top_k, top_p, min_p = filters.unbind(1)
            moved = torch.stack((top_k, torch.where(top_p < 1, top_p + slack, 1), min_p * (1 - slack)), 1)
            return kept(reference.find_thresholds(scores, temperatures, moved))

        within = (kept_by_reference(-_FILTER_SLACK) <= kept(actual)) & (
            kept(actual) <= kept_by_reference(_FILTER_SLACK)
        )
        right = bool((within | ~is_usable(scores)).all())
        self._report.require("find_thresholds", describe(scores), right, "keeps too many or too few tokens")
        return actual

    def sample(
        self, logits: Tensor, scores: Tensor, thresholds: Tensor | None, inputs: SamplingInputs, last_token_ids: Tensor
    ) -> Tensor:
        actual = self._ops.sample(logits, scores, thresholds, inputs, last_token_ids)
        tokens = actual[:, :1].long()
        valid = bool(((tokens >= 0) & (tokens < logits.shape[1])).all())
        is_alone = (inputs.targets[:, None] == inputs.targets).sum(1) == 1  # after drafts, the host names the token
        stored = torch.equal(last_token_ids[inputs.targets.long()].long()[is_alone], tokens[is_alone, 0])
        self._report.require("sample", describe(logits), valid and stored, "leaves no valid token for the next step")
        # Like experts, tokens can tie. Errors are those of a softmax, so they are measured beside the largest logit.
        noisy = reference.noisy_scores(scores, thresholds, inputs)
        size = logits.float().nan_to_num(math.nan, math.inf, 0).abs().amax(1, keepdim=True).clamp(min=1)
        logprobs = logits.float().log_softmax(1).gather(1, tokens)
        found = torch.cat((noisy.gather(1, tokens), actual[:, 1:], size), 1)
        expected = torch.cat((noisy.amax(1, keepdim=True), logprobs, size), 1)
        self._compare("sample", found, expected, logits, scores, limit=_FP32_LIMIT)
        return actual

    def _compare(
        self, name: str, actual: Tensor, expected: Tensor, *inputs: Tensor, limit: float | None = None
    ) -> Tensor:
        self._report.record(name, describe(*inputs), relative_error(actual, expected), limit or self._limit)
        return actual.masked_fill_(expected.isnan(), math.nan)

    def _compare_by_type(
        self, name: str, actual: Tensor, expected: Tensor, pool: Pool | None, slots: Tensor, *inputs: Tensor
    ) -> Tensor:
        """Compares as `_compare` does, and says if only FP8 adapters' rows are wrong, which widening would mend."""
        if pool is None:
            return self._compare(name, actual, expected, *inputs)
        error = relative_error(actual, expected)
        only_fp8 = False
        if not error <= self._limit:
            others = ~pool.entries[slots, 0, IS_FP8].bool() | (slots < 0)
            only_fp8 = relative_error(actual[others], expected[others]) <= self._limit
        self._report.record(name, describe(*inputs), error, self._limit, fp8_adapters=only_fp8)
        return actual.masked_fill_(expected.isnan(), math.nan)

    def _compare_state(self, name: str, state: Tensor, expected: Tensor, sequences: Sequences) -> None:
        live = [target for one in sequences.live for _, target in one.stores if target != NO_STATE]
        others = [index for index in range(len(expected)) if index not in live]
        untouched = torch.equal(state[others].view(torch.int32), expected[others].view(torch.int32))
        self._report.require(name, describe(state), untouched, "writes to another request's state")
        self._compare(f"{name}, into the state", state[live].flatten(2), expected[live].flatten(2), state)

    def _compare_both(
        self, name: str, actual: Activations, expected: Tensor, *inputs: Tensor, limit: float | None = None
    ) -> Activations:
        self._compare(name, actual.wide, expected, *inputs, limit=limit)
        if actual.narrow is not None:
            self._compare_narrow(f"{name}, to FP8", actual.narrow, actual.wide)
        return actual

    def _compare_narrow(self, name: str, narrow: Quantized, wide: Tensor) -> None:
        finite = wide.isfinite().all(1)
        expected = torch.where(finite[:, None], wide.float(), math.nan)
        self._compare(name, narrow.data.float() * narrow.scales[:, None], expected, wide, limit=E4M3_LIMIT)
        narrow.scales.masked_fill_(~finite, math.nan)


def _lora_name(name: str, tiles: Tiles) -> str:
    kind = "vectors" if tiles.table is None else f"tiles of {tiles.tuning.tile}"
    has_experts = tiles.order is not None or tiles.experts is not None
    return f"{name}, {kind}, for experts" if has_experts else f"{name}, {kind}"


def _size_of_terms(sums: Tensor, pool: Pool, tiles: Tiles) -> Tensor:
    """Returns [rows, 1]: for an expand to one column, the root of the sum of the squares of each row's terms."""
    sizes = sums.new_zeros((len(sums), 1))
    for slot in set(tiles.slots.tolist()) - {NO_SLOT}:
        entry = reference.SlotEntry.of(pool, slot)
        rows = tiles.slots == slot
        terms = sums[rows, 0, :, : entry.rank].sum(1) * entry.scale() * entry.factor(B, 1).T
        sizes[rows] = terms.norm(dim=1, keepdim=True)
    return sizes


def _neighbours(kv_indices: Tensor) -> Tensor:
    """Returns the KV indices where a stray write would most likely fall: the rest of these pages, and of page 0."""
    pages = {0, *(index // PAGE_TOKENS for index in kv_indices.tolist() if index >= 0)}
    others = {page * PAGE_TOKENS + at for page in pages for at in range(PAGE_TOKENS)} - set(kv_indices.tolist())
    return kv_indices.new_tensor(sorted(others), dtype=torch.int64)


def _states_near(state: Tensor, sequences: Sequences) -> Tensor:
    """Returns the step's own states, and where a stray write would most likely fall: those before, and the next."""
    return state[: max(max(one.source, target) for one in sequences.live for _, target in one.stores) + 2]


def _cache_bytes(cache: LayerCache, kv_indices: Tensor) -> Tensor:
    return torch.cat([tensor.view(torch.uint8)[kv_indices].flatten() for tensor in cache if tensor is not None])


def _live_tiles(table: Tensor) -> list[list[int]]:
    return sorted(table[table[:, 2] > 0].tolist())


def _largest_score(q: Tensor, cache: LayerCache, contexts: Contexts) -> float:
    """Returns a bound on any query times a key of its context."""
    tiles = [(start, position, count) for start, _, count, position in contexts.tiles.tolist() if count]
    kv_indices = torch.cat([reference.context_kv_indices(contexts, *tile) for tile in tiles]).unique()
    keys = reference.read_cache(cache.k, cache.k_scales, kv_indices)
    return math.prod(float(x.norm(dim=-1).nan_to_num(0, 0).max()) for x in (q.float(), keys))
