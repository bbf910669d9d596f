from dataclasses import replace

import pytest
import torch

from loradock_kernels import names, tuning
from loradock_kernels.backends import TritonOps
from loradock_kernels.fp8 import Activations, quantize_torch
from loradock_kernels.matmul import Matrices
from loradock_kernels.projection import Projection


@pytest.mark.parametrize("renormalize", [False, True])
def test_route_picks_the_likeliest_and_gives_padding_none(ops, target, renormalize):
    logits = torch.stack([torch.randperm(6) / 2 for _ in range(4)]).to(target.device, target.dtype)
    weights, experts = logits.double().softmax(1).topk(3)
    logits[3] = float("nan")
    routes = ops.route(Projection(logits), target.ints([5, 0, -1, 1]), target.ints([-1, 2, -1, 2]), 3, renormalize)
    assert routes.experts[:9].tolist() == [*experts[:2].flatten().tolist(), -1, -1, -1]
    target.assert_close(routes.weights[:2], (weights / weights.sum(1, keepdim=True) if renormalize else weights)[:2])
    assert routes.slots.tolist() == [-1] * 3 + [2] * 3 + [-1] * 3 + [2] * 3
    # A broken request must stay broken without sending any kernel out of bounds.
    assert routes.weights[3].isnan().all() and set(routes.experts[9:].tolist()) <= set(range(6))


def test_route_scales_each_experts_weight_after_choosing(ops, target):
    logits = torch.stack([torch.randperm(6) / 2 for _ in range(2)]).to(target.device, target.dtype)
    scales = target.random(6, dtype=torch.float32)
    top, experts = logits.double().topk(3)
    routes = ops.route(Projection(logits), target.ints([0, 1]), target.ints([-1, -1]), 3, True, scales)
    assert routes.experts.tolist() == experts.flatten().tolist()
    target.assert_close(routes.weights, top.softmax(1) * scales[experts])


def test_group_sorts_every_pair_into_one_tile_of_its_expert(ops, target):
    experts = torch.tensor([-1, 0, 2, 3, 3])[torch.randint(5, (1100,))].tolist()
    order, tiles = (part.tolist() for part in ops.group(target.ints(experts), 5, 64))
    found = [(expert, pair) for _, first, count, expert in tiles for pair in order[first : first + count]]
    assert found == sorted((expert, pair) for pair, expert in enumerate(experts) if expert >= 0)
    assert max(count for _, _, count, _ in tiles) == 64


def test_split_by_slot_puts_each_adapted_pair_into_one_tile_of_its_slot_and_expert(ops, target):
    slots = [-1] * 40 + [0] * 130 + [3] + [4] * 2 + [7] * 60
    experts = torch.randint(3, (len(slots),)).tolist()
    groups = ops.group(target.ints(experts), 3, 16)
    tiles = ops.split_by_slot(groups, target.ints(slots), 3, 4, 16).tolist()
    order = groups.order.tolist()
    found = [(pair, slot, expert) for slot, first, count, expert in tiles for pair in order[first : first + count]]
    assert sorted(found) == [(pair, slots[pair], experts[pair]) for pair in range(40, len(slots))]
    # The factors are read once for a tile, and not once for each row.
    assert sum(count > 0 for _, _, count, _ in tiles) <= len(slots) // 16 + 3 * 5


def activations(target, rows, columns, quantized):
    x = target.random(rows, columns)
    if not quantized:
        return Activations(x), x.double()
    narrow = quantize_torch(x * torch.rand_like(x[:, :1]))
    return Activations(x * float("nan"), narrow), narrow.data.double() * narrow.scales[:, None]


def assert_gemm(target, actual, expected, quantized):
    # FP8 tensor cores keep about 14 bits while they sum, whatever the model's type.
    coarse = quantized and target == ("cuda", torch.float32)
    (target._replace(dtype=torch.float16) if coarse else target).assert_close(actual, expected)


def matrices(target, count, rows, columns, span):
    if span is None:
        weight = target.random(count, rows, columns)
        return Matrices(weight, None, columns), weight.double()
    target.require_fp8()
    weight = (target.random(count, rows, columns) * 100).clamp(-448, 448).to(torch.float8_e4m3fn)
    scales = target.random(count, -(-columns // span), rows, dtype=torch.float32) / 100
    return Matrices(weight, scales, span), weight.double() * scales.mT[:, :, torch.arange(columns) // span]


@pytest.mark.parametrize(("span", "rows_per_matrix"), [(None, 1), (144, 1), (144, 1000), (32, 1), (128, 1000)])
def test_grouped_matmul_uses_each_pairs_expert(ops, target, span, rows_per_matrix):
    stored, weight = matrices(target, 4, 48, 144, span)
    x, exact = activations(target, 20, 144, span is not None)
    experts = [3, 0] * 18 + [1, 3, -1, -1]
    settings = tuning.matmul(rows_per_matrix, stored.weight.itemsize)
    actual = ops.grouped_matmul(x, stored, ops.group(target.ints(experts), 4, settings.block_m), settings)
    expected = [exact[pair // 2] @ weight[expert].T for pair, expert in enumerate(experts[:38])]
    assert_gemm(target, actual[:38], torch.stack(expected), span is not None)


def test_dense_gemm_with_block_scales(ops, target):
    stored, weight = matrices(target, 1, 48, 256, 128)
    x, exact = activations(target, 150, 256, True)  # ten tiles: a band of eight, and a short one
    assert_gemm(target, ops.grouped_matmul(x, stored, None, tuning.matmul(1, 1)), exact @ weight[0].T, True)


@pytest.mark.parametrize("rows", [150, 68])
def test_block_scales_through_scaled_mm(target, libraries, rows):
    libraries(names.SCALED_MM, torch.float16, torch.bfloat16)
    stored, weight = matrices(target, 1, 48, 256, 128)
    x, exact = activations(target, rows, 256, True)
    settings = replace(tuning.block_scaled(rows), library=True)
    assert_gemm(target, TritonOps.grouped_matmul(x, stored, None, settings), exact @ weight[0].T, True)


@pytest.mark.parametrize(("fanout", "padding"), [(2, 2), (1, 0), (2, 40)])
def test_experts_through_grouped_mm(target, libraries, fanout, padding):
    libraries(names.GROUPED_MM, torch.bfloat16)
    stored, weight = matrices(target, 5, 48, 144, None)
    x, exact = activations(target, 40 // fanout, 144, False)
    experts = ([3, 0] * 19 + [1, 3])[: 40 - padding]
    groups = TritonOps.group(target.ints(experts + [-1] * padding), 5, 64)
    actual = TritonOps.grouped_matmul(x, stored, groups, replace(tuning.matmul(1000, 2), library=True))
    assert actual.shape == (40, 48)
    for pair, expert in enumerate(experts):
        target.assert_close(actual[pair], exact[pair // fanout] @ weight[expert].T)


def test_combine_weighs_each_choice(ops, target):
    y, weights = target.random(6, 1030), target.random(2, 3, dtype=torch.float32)
    expected = torch.einsum("tc,tch->th", weights.double(), y.double().view(2, 3, -1))
    target.assert_close(ops.combine(Projection(y), weights), expected)
