import pytest
import torch

from loradock_kernels import tuning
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
    assert routes.tiles[3:6].tolist() == [[2, 3 + n, 1, int(experts[1, n])] for n in range(3)]
    assert not routes.tiles[:3, 2].any()
    # A broken request must stay broken without sending any kernel out of bounds.
    assert routes.weights[3].isnan().all() and set(routes.experts[9:].tolist()) <= set(range(6))


def test_group_sorts_every_pair_into_one_tile_of_its_expert(ops, target):
    experts = torch.tensor([-1, 0, 2, 3, 3])[torch.randint(5, (1100,))].tolist()
    order, tiles = (part.tolist() for part in ops.group(target.ints(experts), 5, 64))
    found = [(expert, pair) for _, first, count, expert in tiles for pair in order[first : first + count]]
    assert found == sorted((expert, pair) for pair, expert in enumerate(experts) if expert >= 0)
    assert max(count for _, _, count, _ in tiles) == 64


def matrices(target, count, rows, columns, span):
    if span is None:
        weight = target.random(count, rows, columns)
        return Matrices(weight, None, columns), weight.double()
    target.require_fp8()
    weight = (target.random(count, rows, columns) * 100).clamp(-448, 448).to(torch.float8_e4m3fn)
    scales = target.random(count, -(-columns // span), rows, dtype=torch.float32) / 100
    return Matrices(weight, scales, span), weight.double() * scales.mT[:, :, torch.arange(columns) // span]


@pytest.mark.parametrize(("span", "rows_per_matrix"), [(None, 1), (144, 1), (32, 1), (128, 1000)])
def test_grouped_matmul_uses_each_pairs_expert(ops, target, span, rows_per_matrix):
    stored, weight = matrices(target, 4, 48, 144, span)
    x, experts = target.random(20, 144), [3, 0] * 18 + [1, 3, -1, -1]
    settings = tuning.matmul(rows_per_matrix, x.itemsize)
    actual = ops.grouped_matmul(x, stored, ops.group(target.ints(experts), 4, settings.block_m), settings)
    expected = [x[pair // 2].double() @ weight[expert].T for pair, expert in enumerate(experts[:38])]
    target.assert_close(actual[:38], torch.stack(expected))


def test_dense_product_with_block_scales(ops, target):
    stored, weight = matrices(target, 1, 48, 256, 128)
    x = target.random(150, 256)  # ten tiles: a band of eight, and a short one
    target.assert_close(ops.grouped_matmul(x, stored, None, tuning.matmul(1, x.itemsize)), x.double() @ weight[0].T)


def test_combine_weighs_each_choice(ops, target):
    y, weights = target.random(6, 1030), target.random(2, 3, dtype=torch.float32)
    expected = torch.einsum("tc,tch->th", weights.double(), y.double().view(2, 3, -1))
    target.assert_close(ops.combine(Projection(y), weights), expected)
