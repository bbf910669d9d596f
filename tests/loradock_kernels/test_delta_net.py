"""A DeltaNet's kernels, the gates and partial rotary, against transformers' own functions or a formula in fp64."""

from itertools import accumulate

import pytest
import torch
from transformers.models.qwen3_5.modeling_qwen3_5 import torch_recurrent_gated_delta_rule

from loradock_kernels import programs, table, tuning
from loradock_kernels.delta_rule import Decay
from loradock_kernels.norm import Norm
from loradock_kernels.projection import Projection
from loradock_kernels.rope import HeadForm, LayerCache
from loradock_kernels.sequences import SEQUENCE_COLUMNS, Sequences, sequence_tables
from tests.support.kernels import TARGETS, HandPool

# Each is a source, a number of tokens, and stores. State 0, which padding names, is in none. Two padding tokens follow.
SEQUENCES = [
    (3, 1, [(1, 3)]),
    (1, 35, [(1, 4), (19, 5), (35, 1)]),  # it saves two states
    (2, 2, [(2, 2)]),
    (6, 1, [(1, 7), (1, 8)]),  # these two start from one saved state
    (6, 3, [(3, 9)]),
    (10, 5, [(2, 10)]),  # its last tokens are drafts
]
STATES = 11
UNWRITTEN = [0, 6]
TOKENS = sum(count for _, count, _ in SEQUENCES) + 2


def _slow_unless_bfloat16(param):
    (target,) = param.values
    is_quick = target.device == "cuda" or target.dtype == torch.bfloat16
    return param if is_quick else pytest.param(target, marks=[*param.marks, pytest.mark.slow], id=param.id)


@pytest.fixture(params=[_slow_unless_bfloat16(param) for param in TARGETS])
def target(request, poisoned_memory):
    """The interpreter takes seconds for each of these, and states are held to fp32 under any type."""
    torch.manual_seed(0)
    return request.param


def sequences_of(target):
    """The tables, and for each store its source, its tokens and its target. A last one of None covers all tokens."""
    entries, tiles = sequence_tables(SEQUENCES)
    entries = target.ints(entries + [0] * SEQUENCE_COLUMNS).view(-1, SEQUENCE_COLUMNS)
    sequences = Sequences(entries, target.ints(tiles + [0] * 4).view(-1, 4), prefill=True, warps=tuning.DELTA_WARPS)
    firsts = accumulate((count for _, count, _ in SEQUENCES), initial=0)
    return sequences, [
        (source, slice(first, first + stop), state)
        for (source, count, stores), first in zip(SEQUENCES, firsts, strict=False)
        for stop, state in [*stores, (count, None)]
    ]


def projection(target, pool, rows, widths):
    """With scales and a delta, and its value. Rows take turns at no adapter, one on all parts and one on the last."""
    width = sum(widths)
    gemm = target.random(rows, width)
    delta = target.random(rows, width)
    scales = [target.random(n, dtype=torch.float32) for n in (rows, width)]
    pool.table[0, : len(widths), table.RANK] = 16
    pool.table[1, len(widths) - 1, table.RANK] = 16
    delta[0::3] = torch.nan
    delta[2::3, : width - widths[-1]] = torch.nan
    value = gemm.double() * scales[0][:, None] * scales[1] + delta.nan_to_num(0)
    slots = target.ints([row % 3 - 1 for row in range(rows)])
    return Projection(gemm, *scales, None, delta, slots, pool.views[0]), value


def test_convolution_goes_on_from_its_source_and_stores_only_where_told(ops, target, monkeypatch):
    monkeypatch.setattr(programs, "ROW_BLOCK", 32)
    widths = (24, 24, 40)
    qkv, value = projection(target, HandPool(target), TOKENS, widths)
    weight = target.random(4, 88, dtype=torch.float32)
    inputs = target.random(STATES, 3, 88, dtype=torch.float32)
    before = inputs.clone()
    sequences, stores = sequences_of(target)
    actual = ops.convolve(qkv, widths, weight, inputs, sequences, target.dtype)
    for source, tokens, stored in stores:
        joined = torch.cat((before[source].double(), value[tokens]))
        expected = torch.nn.functional.conv1d(joined.T, weight.T[:, None].double(), groups=88).T
        target.assert_close(actual[tokens], torch.nn.functional.silu(expected))
        if stored:
            torch.testing.assert_close(inputs[stored], joined[-3:].float())
    assert torch.equal(inputs[UNWRITTEN], before[UNWRITTEN])


@pytest.mark.parametrize("repeating", [False, True], ids=["random", "repeating"])
def test_delta_rule_goes_on_from_its_source_and_stores_only_where_told(ops, target, repeating):
    """Keys that repeat, at full strength and without decay, are the worst case for solving a block at once."""
    key_heads = 1 if repeating else 2
    heads = 2 * key_heads
    keys = key_heads * 24
    qkv = target.random(TOKENS, 2 * keys + heads * 40)
    rates, value = projection(target, HandPool(target), TOKENS, (heads, heads))
    log_rate = torch.tensor([-12.0, 5.0, -3.0, 0.0][:heads], device=target.device)
    decay = Decay(log_rate, target.random(heads, dtype=torch.float32))
    if repeating:
        qkv[:, keys : 2 * keys] = qkv[0, keys : 2 * keys].clone()
        rates = rates._replace(bias=torch.full_like(rates.gemm[0], 8))
        value += 8
    memory = target.random(STATES, heads, 24, 40, dtype=torch.float32)
    before = memory.clone()
    sequences, stores = sequences_of(target)
    actual = ops.delta_rule(qkv, rates, decay, memory, sequences)
    for source, tokens, stored in stores:
        q, k, v = qkv[None, tokens].float().split((keys, keys, heads * 40), 2)
        b, a = value[None, tokens].chunk(2, 2)
        expected, state = torch_recurrent_gated_delta_rule(
            q.unflatten(2, (key_heads, 24)),
            k.unflatten(2, (key_heads, 24)),
            v.unflatten(2, (heads, 40)),
            g=-log_rate.exp() * torch.nn.functional.softplus(a + decay.bias),
            beta=b.sigmoid(),
            initial_state=before[None, source],
            output_final_state=True,
            use_qk_l2norm_in_kernel=True,
        )
        target.assert_close(actual[tokens], expected[0])
        if stored:
            torch.testing.assert_close(memory[stored], state[0], atol=5e-5, rtol=0)
    assert torch.equal(memory[UNWRITTEN], before[UNWRITTEN])


@pytest.mark.parametrize("quantized", [False, True])
def test_gates_scale_each_head(ops, target, quantized, monkeypatch):
    monkeypatch.setattr(programs, "ROW_BLOCK", 64)
    quantized = quantized and target.fp8
    x = target.random(3, 3, 24)
    qkv, value = projection(target, HandPool(target), 3, (144, 24, 24))
    attended = ops.gate_attention(x, qkv, quantized)
    target.assert_close(attended.wide, (x * value[:, :144].view(3, 3, 48)[:, :, 24:].sigmoid()).flatten(1))

    pool = HandPool(target)
    gate, z = projection(target, pool, 3, (72,))
    weight = target.random(24)
    replaced = target.random(1, 24)
    pool.put_rows(1, 2, replaced)
    normed = ops.gated_norm(x, gate, Norm(weight, 1e-5, pool.views[2], gate.slots), quantized)
    unit = torch.nn.functional.rms_norm(x.double(), (24,), eps=1e-5)
    weights = torch.stack((weight, weight, replaced[0]))[:, None]
    target.assert_close(normed.wide, (unit * weights).flatten(1) * z * z.sigmoid())
    for result in (attended, normed) if quantized else ():
        target.assert_quantized(result.narrow, result.wide)


def test_shared_expert_is_added_under_its_gate(ops, target):
    y, value = projection(target, HandPool(target), 3, (1100,))
    gate, logit = projection(target, HandPool(target), 3, (1,))
    total = target.random(3, 1100)
    target.assert_close(ops.add_gated(total, y, gate), total + logit.sigmoid() * value)


def test_rope_turns_part_of_each_head_skips_gates_and_adds_the_norms_offset(ops, target):
    qkv, value = projection(target, HandPool(target), 3, (6 * 48, 48, 48))
    q = value[:, :288].view(3, 6, 48)[:, :, :24]
    k, v = value[:, 288:].view(3, 4, 24).chunk(2, 1)
    weight = target.random(24)
    norm = Norm(weight, 1e-5, offset=1.0)
    angles = target.random(3, 3, dtype=torch.float32)
    turn = torch.polar(torch.ones_like(angles), angles)[:, None]

    def expected(x):
        x = torch.nn.functional.rms_norm(x, (24,), 1 + weight.double(), 1e-5)
        turned = torch.complex(x[..., :3], x[..., 3:6]) * turn
        return torch.cat((turned.real, turned.imag, x[..., 6:]), 2)

    cache = LayerCache(target.random(3, 2, 24), target.random(3, 2, 24))
    rows = target.ints([0, 1, 2])
    form = HeadForm(torch.cat((angles.cos(), angles.sin()), 1), gated=True)
    actual = ops.rope(qkv, rows, rows, form, norm, norm, cache, target.dtype)
    target.assert_close(actual, expected(q))
    target.assert_close(cache.k, expected(k))
    target.assert_close(cache.v, v)
