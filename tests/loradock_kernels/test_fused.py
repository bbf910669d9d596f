import pytest
import torch

from loradock_kernels import programs, table, tuning
from loradock_kernels.activation import Gating
from loradock_kernels.fp8 import Quantized
from loradock_kernels.norm import Norm, Update
from loradock_kernels.projection import Projection
from loradock_kernels.rope import HeadForm, LayerCache
from loradock_kernels.vocabulary import Embedding
from tests.support.kernels import HandPool

SLOTS = [-1, 0, 1]


def projection(target, pool, widths):
    """With everything a projection can carry, and its value. Slot 0 has every part, and slot 1 only the last."""
    width = sum(widths)
    gemm, delta, bias = target.random(3, width), target.random(3, width), target.random(width)
    row_scale, column_scale = (target.random(n, dtype=torch.float32) for n in (3, width))
    pool.table[0, : len(widths), table.RANK] = 16
    pool.table[1, len(widths) - 1, table.RANK] = 16
    delta[0] = delta[2, : width - widths[-1]] = float("nan")  # stale memory
    value = gemm.double() * row_scale[:, None] * column_scale + bias + delta.nan_to_num(0)
    return Projection(gemm, row_scale, column_scale, bias, delta, target.ints(SLOTS), pool.views[0]), value


def rms_norm(x, weight):
    return x / (x.square().mean(-1, keepdim=True) + 1e-5).sqrt() * weight


def test_add_up_applies_scales_bias_and_only_real_deltas(ops, target):
    y, expected = projection(target, HandPool(target), (1100,))
    ops.add_up(y, y.gemm)
    target.assert_close(y.gemm, expected)


def test_add_norm_updates_the_residual_and_uses_each_rows_weight(ops, target):
    pool = HandPool(target)
    y, update = projection(target, pool, (72,))
    residual, weight, replaced = target.random(3, 72), target.random(72), target.random(1, 72)
    pool.put_rows(1, 2, replaced)
    total = residual + update * 0.5
    normed = ops.add_norm(residual, Update(y, 0.5), Norm(weight, 1e-5, pool.views[2], y.slots), target.fp8)
    target.assert_close(residual, total)
    target.assert_close(normed.wide, rms_norm(total, torch.stack((weight, weight, replaced[0]))))
    if target.fp8:
        target.assert_quantized(normed.narrow, normed.wide)
    target.assert_close(ops.add_norm(residual, None, Norm(weight, 1e-5)).wide, rms_norm(total, weight))


def test_add_norm_norms_the_update_scales_the_sum_and_needs_no_norm_after_it(ops, target):
    pool = HandPool(target)
    y, update = projection(target, pool, (72,))
    residual, weight, replaced = target.random(3, 72), target.random(72), target.random(1, 72)
    pool.put_rows(1, 2, replaced)
    scale = target.random(1, dtype=torch.float32)
    total = (residual + rms_norm(update, 1 + torch.stack((weight, weight, replaced[0])).double())) * scale
    norm = Norm(weight, 1e-5, pool.views[2], y.slots, offset=1.0)
    copy = ops.add_norm(residual, Update(y, norm=norm, scale=scale), None).wide
    target.assert_close(residual, total)
    target.assert_close(copy, total)


def test_each_row_takes_its_own_experts_bias(ops, target):
    gemm, bias = target.random(4, 40), target.random(3, 40)
    out = torch.empty_like(gemm)
    ops.add_up(Projection(gemm, bias=bias, experts=target.ints([2, 0, 2, -1])), out)
    target.assert_close(out[:3], gemm[:3].double() + bias[[2, 0, 2]])


def test_gelu_takes_up_from_a_slice_of_another_tensor(ops, target):
    y, gate = projection(target, HandPool(target), (40,))
    up = target.random(3, 4, 40)[:, 2]
    actual = ops.activate(y, Gating("gelu"), target.dtype, up=up).wide
    target.assert_close(actual, torch.nn.functional.gelu(gate, approximate="tanh") * up)


def test_clamped_swiglu_limits_both_sides_and_keeps_a_nan(ops, target):
    y, value = projection(target, HandPool(target), (40, 40))
    gate, up = value[:, :40].clamp(max=0.75), value[:, 40:].clamp(-0.75, 0.75)
    gating = Gating(limit=0.75, slope=1.702)
    target.assert_close(ops.activate(y, gating, target.dtype).wide, gate * (1.702 * gate).sigmoid() * (up + 1))
    y.gemm[0, 3] = y.gemm[1, 45] = float("nan")
    assert ops.activate(y, gating, target.dtype).wide.isnan().nonzero().tolist() == [[0, 3], [1, 5]]


def test_capped_logits_keep_what_rules_a_token_out_or_shows_a_fault(ops, target):
    logits = target.random(2, 200) * 20
    expected = (logits.double() / 30).tanh() * 30
    logits[1, :2] = torch.tensor([float("-inf"), float("nan")])
    ops.cap_logits(logits, 30.0)
    assert logits[1, 0].isneginf() and logits[1, 1].isnan()
    target.assert_close(logits[:, 2:], expected[:, 2:])


@pytest.mark.parametrize("kv_parts", [0, 1])
def test_rope_spreads_its_pairs_scales_queries_and_takes_keys_as_values_or_none(ops, target, kv_parts):
    y, value = projection(target, HandPool(target), (4 * 24, 2 * 24)[: 1 + kv_parts])
    heads = value.view(3, -1, 24)
    weight = target.random(24)
    angles, scales = target.random(3, 3, dtype=torch.float32), target.random(3, dtype=torch.float32)
    every_pair = torch.nn.functional.pad(angles, (0, 9))
    turned = torch.complex(*rms_norm(heads, weight).chunk(2, 2)) * torch.exp(1j * every_pair.double())[:, None]
    rotated = torch.cat((turned.real, turned.imag), 2)

    table = torch.cat((angles.cos(), angles.sin()), 1)
    form = HeadForm(table, spread=True, kv_parts=kv_parts, value_eps=1e-5, query_scales=scales)
    stored = target.random(2, 3, 2, 24)
    expected = torch.stack((rotated[:, 4:], rms_norm(heads[:, 4:], 1))) if kv_parts else stored.clone()
    rows = target.ints([0, 1, 2])
    norm = Norm(weight, 1e-5)
    q = ops.rope(y, rows, rows, form, norm, norm if kv_parts else None, LayerCache(*stored), target.dtype)
    target.assert_close(q, rotated[:, :4] * scales[:, None, None])
    target.assert_close(stored, expected)


@pytest.mark.parametrize(("quantized", "fused_row"), [(False, 2048), (True, 2048), (True, 1024)])
def test_activation_masks_gate_and_up_apart(ops, target, quantized, fused_row, monkeypatch):
    monkeypatch.setattr("loradock_kernels.activation.MAX_FUSED_ROW", fused_row)
    y, value = projection(target, HandPool(target), (1030, 1030))
    gate, up = value.chunk(2, 1)
    actual = ops.activate(y, Gating(), target.dtype, quantized and target.fp8)
    target.assert_close(actual.wide, gate * gate.sigmoid() * up)
    if quantized and target.fp8:
        target.assert_quantized(actual.narrow, actual.wide)


@pytest.mark.parametrize("normed", [False, True])
def test_rope_rotates_and_padding_writes_nothing(ops, target, normed):
    pool, dim = HandPool(target, modules=4), 24
    y, value = projection(target, pool, (6 * dim, 2 * dim, 2 * dim))
    q, k, v = value.view(3, 10, dim).split((6, 2, 2), 1)
    norms = [None, None]
    if normed:
        q_weight, k_weight, own = target.random(dim), target.random(dim), target.random(1, dim)
        pool.put_rows(1, 3, own)
        norms = [Norm(q_weight, 1e-5), Norm(k_weight, 1e-5, pool.views[3], y.slots)]
        q, k = rms_norm(q, q_weight), rms_norm(k, torch.stack((k_weight, k_weight, own[0]))[:, None])
    angles, positions = target.random(9, dim // 2, dtype=torch.float32), target.ints([8, 0, 3])
    turn = torch.polar(torch.ones_like(angles), angles)[positions, None]

    def rotated(x):
        turned = torch.complex(*x.chunk(2, -1)) * turn
        return torch.cat((turned.real, turned.imag), -1)

    stored = torch.zeros((2, 7, 2, dim), dtype=target.dtype, device=target.device)
    cache, expected = LayerCache(stored[0, 1:], stored[1, 1:]), stored.double()
    expected[0, [6, 1]], expected[1, [6, 1]] = rotated(k)[[0, 2]], v[[0, 2]]
    arguments = (y, positions, target.ints([5, -1, 0]), HeadForm(torch.cat((angles.cos(), angles.sin()), 1)), *norms)
    target.assert_close(ops.rope(*arguments, cache, target.dtype), rotated(q))
    target.assert_close(stored, expected)

    if target.fp8:
        narrow = Quantized(torch.zeros_like(stored).to(torch.float8_e4m3fn), stored.float().new_zeros((2, 7, 2)))
        cache = LayerCache(*narrow.data[:, 1:], *narrow.scales[:, 1:])
        target.assert_close(ops.rope(*arguments, cache, target.dtype), rotated(q))
        target.assert_quantized(narrow, expected)


def test_quantize_scales_each_row_and_keeps_a_nan_visible(ops, target):
    target.require_fp8()
    exact = (torch.randn(4, 72) * 60).to(torch.float8_e4m3fn).float()
    exact[:, 3] = -448
    x = (exact * torch.tensor([[16], [2**-6], [0], [1]])).to(target.device, target.dtype)
    x[3, 9] = float("nan")
    data, scales = ops.quantize(x)
    assert torch.equal(data[:2].float().cpu(), exact[:2])
    torch.testing.assert_close(data[:3].float() * scales[:3, None], x[:3].float())
    assert scales[3].isnan()


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 33])
def test_fp8_gemm_on_tensor_cores(ops, target, rows):
    target.require_fp8()
    x, weight = ((target.random(n, 4096) * 100).clamp(-448, 448).to(torch.float8_e4m3fn) for n in (rows, 1024))
    actual = ops.fp8_matmul(x, weight, torch.ones((), device=target.device))
    target._replace(dtype=torch.bfloat16).assert_close(actual, x.double() @ weight.double().T)


def test_embedding_takes_replaced_rows_lora_and_tokens_still_on_the_device(ops, target):
    pool, weight, own = HandPool(target), target.random(45, 40), target.random(3, 40)
    pool.put_rows(0, 0, own, [4, 7, 49])  # ids from 45 on are added tokens
    wide, _ = pool.put_lora(0, 0, 16, 50, 40)
    narrow, _ = pool.put_lora(1, 0, 32, 50, 40, fp8=target.fp8)
    ids, slots = [7, 4, ~1, 8, 0, 46, 7, 7], [-1, 0, 0, 0, 0, 0, 1, 2]
    base, own = weight.double().cpu(), own.double().cpu()
    expected = [base[7], own[0] + wide[4], own[2] + wide[49], base[8] + wide[8], base[0] + wide[0]]
    expected += [wide[46], base[7] + narrow[7], base[7]]
    actual = ops.embed(
        target.ints(ids), target.ints([0, 49]), Embedding(weight, 3.0, 50), pool.views[0], target.ints(slots)
    )
    target.assert_close(actual, torch.stack(expected) * 3)


def test_replaced_head_rows_change_only_their_adapters_logits(ops, target, monkeypatch):
    monkeypatch.setattr("loradock_kernels.vocabulary._REPLACE_PROGRAMS", 2)
    pool, x, logits = HandPool(target), target.random(5, 136), target.random(5, 200)
    few, whole = target.random(2, 136), target.random(200, 136)
    pool.put_rows(0, 0, few, [3, 199])
    pool.put_rows(2, 0, whole, list(range(200)))
    pool.table[1, 0, table.SHRUNK_TO] = 31
    expected = logits.double().clone()
    expected[1:3, [3, 199]], expected[4] = x[1:3].double() @ few.double().T, x[4].double() @ whole.double().T
    ops.replace_logits(x, pool.views[0], pool.tiles([-1, 0, 0, 1, 2], tuning.LORA_SMALL), logits)
    gone = torch.zeros_like(logits, dtype=torch.bool)
    gone[3, 31:] = True
    assert torch.equal(logits.isneginf(), gone)
    target.assert_close(logits.masked_fill(gone, 0), expected.masked_fill(gone, 0))


def test_a_mask_rules_out_tokens_in_its_own_row_alone(ops, target, monkeypatch):
    monkeypatch.setattr(programs, "VOCABULARY_BLOCK", 64)
    scores = target.random(3, 192).float()
    allowed = {2: [0, 31, 32, 191], 0: list(range(1, 192, 3))}
    expected = scores.clone()
    masks = []
    for row, tokens in allowed.items():
        expected[row, sorted(set(range(192)) - set(tokens))] = float("-inf")
        bits = sum(1 << token for token in [*tokens, 192])
        masks.append(torch.frombuffer(bytearray(bits.to_bytes(28, "little")), dtype=torch.int32))
    ops.mask_scores(scores, target.ints(list(allowed)), torch.stack(masks).to(target.device))
    assert torch.equal(scores, expected)
