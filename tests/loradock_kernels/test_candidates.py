"""The options that `loradock tune` tries for GEMMs give the right result, so that none can crash a tuning run."""

import pytest
import torch

from loradock_kernels import candidates, reference, tuning
from loradock_kernels.backends import TritonOps
from loradock_kernels.code_tables import NF4
from loradock_kernels.four_bit import FourBitMatrices, Section
from loradock_kernels.fp8 import Activations, quantize_torch
from loradock_kernels.matmul import Matrices
from tests.support.kernels import HandPool, Target

pytestmark = pytest.mark.gpu

CARD = Target("cuda", torch.bfloat16)
WIDTH, DEPTH = 272, 1152  # these fill no block


@pytest.fixture(autouse=True)
def seed(poisoned_memory):
    torch.manual_seed(0)


def groups_of(pairs, tile):
    return TritonOps.group(CARD.ints([pair % 3 for pair in range(pairs)]), 3, tile)


FOUR_BIT = [(rows, one, True) for rows in (3, 70, 300) for one in candidates.four_bit(tuning.four_bit(rows, 2), True)]
FOUR_BIT += [(70, one, False) for n in (16, 64) for one in candidates.four_bit(tuning.four_bit_experts(n, 2), False)]


@pytest.mark.parametrize(("rows", "settings", "dense"), FOUR_BIT, ids=str)
def test_four_bit(rows, settings, dense):
    count = 1 if dense else 3
    codes = torch.randint(256, (count, WIDTH, DEPTH // 2), dtype=torch.uint8).to(CARD.device)
    matrices = FourBitMatrices(codes, NF4, CARD.random(count, DEPTH // 64, WIDTH), None, 64, (Section(0, WIDTH, None),))
    arguments = (CARD.random(rows, DEPTH), matrices, None if dense else groups_of(rows, settings.block_m), settings)
    CARD.assert_close(TritonOps.four_bit_matmul(*arguments), reference.four_bit_matmul(*arguments))


MATMULS = [(one, True) for rows in (1, 100, 300) for one in candidates.matmul(tuning.block_scaled(rows), True)]
MATMULS += [(one, False) for rows in (1, 100) for one in candidates.matmul(tuning.matmul(rows, 2), False)]


@pytest.mark.parametrize(("settings", "dense"), MATMULS, ids=str)
def test_block_scales_and_experts(settings, dense):
    x = Activations(CARD.random(70, DEPTH))
    matrices = Matrices(CARD.random(3, WIDTH, DEPTH), None, DEPTH)
    if dense:
        CARD.require_fp8()
        x = x._replace(narrow=quantize_torch(x.wide))
        scales = CARD.random(1, DEPTH // 128, WIDTH, dtype=torch.float32)
        matrices = Matrices(matrices.weight[:1].to(torch.float8_e4m3fn), scales, 128)
    arguments = (x, matrices, None if dense else groups_of(70, settings.block_m), settings)
    CARD.assert_close(TritonOps.grouped_matmul(*arguments), reference.grouped_matmul(*arguments))


@pytest.mark.parametrize(
    "settings", [*candidates.lora(tuning.LORA_SMALL, False), *candidates.lora(tuning.LORA_LARGE, False)], ids=str
)
def test_adapters(settings):
    pool = HandPool(CARD)
    weights = [pool.put_lora(slot, 0, 16 + 16 * slot, DEPTH, WIDTH, fp8=slot and CARD.fp8)[0] for slot in range(2)]
    slots = [0] * 140 + [1] * 3
    x = CARD.random(len(slots), DEPTH)
    tiles = pool.tiles(slots, settings)
    delta = TritonOps.expand(TritonOps.shrink(x, pool.views[0], 1, tiles), pool.views[0], (WIDTH,), tiles)
    CARD.assert_close(
        delta, torch.stack([row @ weights[slot] for row, slot in zip(x.double().cpu(), slots, strict=True)])
    )
