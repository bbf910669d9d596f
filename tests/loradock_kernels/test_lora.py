from dataclasses import replace

import pytest
import torch

from loradock_kernels import programs, tuning
from loradock_kernels.projection import Projection, read_torch
from loradock_kernels.tiles import Tiles
from tests.support.kernels import HandPool

MIXES = {
    "identical": [2] * 19,
    "distinct": [-1, 0, 1, 2, 3],
    "zipf": [-1, -1] + [0] * 17 + [1] * 3 + [2] * 2 + [3],
}
# Small blocks, so that small inputs take every loop more than once and end in a ragged block.
FINE = replace(tuning.LORA_SMALL, span=128, block_k=64, block_n=64)
VECTORS = None


def delta_of(ops, x, pool, widths, tiles):
    delta = ops.expand(ops.shrink(x, pool, len(widths), tiles), pool, widths, tiles)
    return read_torch(Projection(torch.zeros_like(delta), delta=delta, slots=tiles.slots, pool=pool), widths)


def fill(pool, width_in, widths):
    """Four adapters: of mixed ranks and types, one with biases, and one that lacks the middle part."""
    weights = {}
    for slot, (rank, fp8) in enumerate([(16, False), (48, True), (32, False), (16, True)]):
        for part, width in enumerate(widths):
            if (slot, part) != (1, 1):
                fp8 &= pool.target.fp8
                weights[slot, part] = pool.put_lora(slot, part, rank, width_in, width, fp8, bias=slot in (2, 3))
    return weights


def expected_delta(x, slots, widths, weights):
    rows = []
    for row, slot in zip(x.double().cpu(), slots, strict=True):
        parts = [weights.get((slot, part)) for part in range(len(widths))]
        rows.append(torch.cat([row @ p[0] + p[1] if p else torch.zeros(n) for p, n in zip(parts, widths, strict=True)]))
    return torch.stack(rows)


@pytest.mark.parametrize(
    ("mix", "settings"),
    [
        ("identical", tuning.LORA_SMALL),
        ("distinct", FINE),
        ("distinct", VECTORS),
        ("zipf", FINE),
        ("zipf", tuning.LORA_LARGE),
    ],
)
def test_any_mix_of_ranks_types_and_base_rows_gets_its_own_delta(ops, target, mix, settings, monkeypatch):
    monkeypatch.setattr(programs, "ROW_BLOCK", 64)
    pool, widths, slots = HandPool(target), (72, 24, 40), MIXES[mix]
    weights = fill(pool, 300, widths)
    x = target.random(len(slots), 300)
    actual = delta_of(ops, x, pool.views[0], widths, pool.tiles(slots, settings))
    target.assert_close(actual, expected_delta(x, slots, widths, weights))


@pytest.mark.gpu
@pytest.mark.parametrize("settings", [VECTORS, tuning.LORA_SMALL, tuning.LORA_LARGE])
@pytest.mark.parametrize(("width_in", "widths"), [(4096, (4096, 1024, 1024)), (4096, (14336, 14336)), (14336, (4096,))])
def test_full_size_sites_are_right_and_repeat_exactly(ops, target, settings, width_in, widths):
    pool, slots = HandPool(target, size=64 << 20), MIXES["zipf"]
    weights = fill(pool, width_in, widths)
    x = target.random(len(slots), width_in)
    first, second = (delta_of(ops, x, pool.views[0], widths, pool.tiles(slots, settings)) for _ in range(2))
    target.assert_close(first, expected_delta(x, slots, widths, weights))
    assert torch.equal(first, second)


@pytest.mark.parametrize(("gain", "activations"), [(1e-3, 1), (1000, 1), (1, 2000)])
@pytest.mark.parametrize("settings", [VECTORS, tuning.LORA_SMALL])
def test_fp8_scales_and_activations_far_outside_e4m3_stay_accurate(ops, target, gain, activations, settings):
    target.require_fp8()
    pool, slots = HandPool(target), [0, 0, 0, 1]
    weights = {(slot, 0): pool.put_lora(slot, 0, 16, 64, 32, fp8=True, gain=gain) for slot in (0, 1)}
    x = target.random(4, 64) * activations
    actual = delta_of(ops, x, pool.views[0], (32,), pool.tiles(slots, settings))
    target.assert_close(actual, expected_delta(x, slots, (32,), weights))


def test_fp8_by_fp8_shrink_scales_each_token(ops, target):
    target.require_fp8()
    pool, slots = HandPool(target), [0] * 3 + [1] * 2
    weights = {(slot, 0): pool.put_lora(slot, 0, 32, 160, 32, fp8=slot == 0) for slot in (0, 1)}
    # Values that E4M3 holds exactly, each row times a power of two, so quantising them loses nothing.
    x = (torch.randn(5, 160) * 50).to(torch.float8_e4m3fn).float()
    x[:, 0] = 448
    x = (x * torch.tensor([[2**-8], [1], [8], [1], [1]])).to(target.device, target.dtype)
    tiles = pool.tiles(slots, replace(tuning.LORA_LARGE, fp8_inputs=True))
    actual, expected = delta_of(ops, x, pool.views[0], (32,), tiles), expected_delta(x, slots, (32,), weights)
    # FP8 tensor cores keep about 14 bits while they sum, whatever the model's type.
    coarse = target._replace(dtype=torch.float16) if target == ("cuda", torch.float32) else target
    for row in range(5):
        coarse.assert_close(actual[row], expected[row])


@pytest.mark.parametrize("vectors", [False, True])
def test_each_pair_gets_its_own_adapters_factors_for_its_expert(ops, target, vectors):
    pool = HandPool(target)
    weights = {slot: pool.put_lora(slot, 0, 16 * slot, 48, 40, bias=True, experts=(3,)) for slot in (1, 2)}
    # The tiles of slot 1 are full and ragged, and the last token is padding.
    token_slots = [-1, 2, -1] if vectors else [-1] * 2 + [1] * 30 + [2] * 3 + [-1]
    slots = target.ints(token_slots).repeat_interleave(2)
    experts = torch.cat([torch.randperm(3)[:2] for _ in token_slots]).to(slots)
    experts[-2:] = -1
    tiles = Tiles(None, slots, 32, tuning.expert_lora(16), experts=experts)
    if not vectors:
        groups = ops.group(experts, 3, 16)
        tiles = replace(tiles, table=ops.split_by_slot(groups, slots, 3, 2, 16), order=groups.order, experts=None)
    x = target.random(len(token_slots), 48)
    expected = torch.zeros(len(slots), 40, dtype=torch.float64)
    for pair, (slot, expert) in enumerate(zip(slots.tolist(), experts.tolist(), strict=True)):
        if slot >= 0:
            weight, bias = weights[slot]
            expected[pair] = x[pair // 2].double().cpu() @ weight[expert] + bias[expert]
    target.assert_close(delta_of(ops, x, pool.views[0], (40,), tiles), expected)
