"""The thresholds leave the tokens that transformers' own filters leave."""

import pytest
import torch
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

FILTERS = [
    (0, 1, 0),
    (1, 1, 0),
    (40, 1, 0),
    (2**24, 1, 0),
    (0, 0.9, 0),
    (0, 0.999, 0),
    (0, 1e-60, 0),
    (0, 1, 0.05),
    (0, 1, 1),
    (50, 0.6, 0),
    (200, 0.95, 0.1),
]


def kept_by_transformers(scores, temperature, top_k, top_p, min_p):
    """Equal scores stay or go together."""
    left = scores.double()[None] / temperature
    left = TopKLogitsWarper(top_k)(None, left) if top_k else left
    left = TopPLogitsWarper(top_p)(None, left) if top_p < 1 else left
    left = MinPLogitsWarper(min_p)(None, left) if min_p else left
    return scores >= scores[left[0].isfinite()].min()


def kept(ops, scores, temperature, filters):
    temperatures = torch.full((len(scores),), temperature, device=scores.device)
    thresholds = ops.find_thresholds(scores, temperatures, temperatures.new_tensor(filters))
    return scores.float() >= thresholds[:, None]


@pytest.mark.parametrize(("offset", "temperature"), [(-4, 0.7), (-60, 1.5)])
def test_each_row_keeps_what_its_filters_keep(ops, target, offset, temperature, monkeypatch):
    monkeypatch.setattr("loradock_kernels.filters._THRESHOLD_BLOCK", 512)
    scores = target.random(len(FILTERS), 700) * 2 + offset
    expected = [kept_by_transformers(row, temperature, *one) for row, one in zip(scores, FILTERS, strict=True)]
    assert torch.equal(kept(ops, scores, temperature, FILTERS), torch.stack(expected))


def test_bfloat16_scores_need_only_their_own_bits(ops, target):
    scores = target.random(4, 300, dtype=torch.bfloat16) * 3
    filters = [(7, 1, 0), (250, 1, 0), (0, 0.8, 0), (0, 0.9999, 0)]
    expected = [kept_by_transformers(row, 1.0, *one) for row, one in zip(scores, filters, strict=True)]
    assert torch.equal(kept(ops, scores, 1.0, filters), torch.stack(expected))


def test_zeros_of_either_sign_are_equal_and_forbidden_tokens_count_for_nothing(ops, target):
    scores = target.random(2, 5)
    scores[:] = torch.tensor([1.0, -0.0, 0.0, -1.0, float("-inf")])
    found = kept(ops, scores, 1.0, [(2, 1, 0), (4, 0.999, 0)])
    assert found.int().tolist() == [[1, 1, 1, 0, 0], [1, 1, 1, 1, 0]]


@pytest.mark.parametrize(("temperature", "count"), [(1e-30, 1), (1e30, 4)])
def test_extreme_temperatures(ops, target, temperature, count):
    scores = target.random(1, 8)
    found = kept(ops, scores, temperature, [(0, 0.45, 0.5)])
    assert torch.equal(found, scores >= scores.topk(count).values[0, -1])


@pytest.mark.gpu
def test_real_vocabulary(ops, target):
    scores = target.random(len(FILTERS), 128256) * 4
    found = kept(ops, scores, 0.7, FILTERS)
    for row, stays, one in zip(scores, found, FILTERS, strict=True):
        # fp32 sums of so many probs can move the edge by a few tokens, but not by any mass to speak of.
        probs = (row.double() / 0.7).softmax(0)
        assert probs[stays != kept_by_transformers(row, 0.7, *one)].sum() < 1e-5
