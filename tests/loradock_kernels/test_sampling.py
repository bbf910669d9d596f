import torch

from loradock_kernels.backends import TorchOps
from loradock_kernels.sampling import SamplingInputs


def sample(ops, logits, temperature, scores=None, thresholds=None):
    rows, device = len(logits), logits.device
    keys = torch.randint(-(2**31), 2**31, (rows, 2), generator=torch.Generator().manual_seed(1)).int().to(device)
    targets = torch.arange(rows, dtype=torch.int32, device=device).flip(0)
    sampled = torch.zeros_like(targets)
    inputs = SamplingInputs(torch.full((rows,), temperature, device=device), keys, targets)
    tokens, logprobs = ops.sample(logits, logits if scores is None else scores, thresholds, inputs, sampled).T
    assert sampled.flip(0).tolist() == tokens.tolist()
    return tokens.long(), logprobs


def test_greedy_takes_the_first_of_the_best_with_its_log_probability(ops, target):
    logits = target.random(3, 9000)
    logits[0, 8999] = logits[1, 5000] = logits[1, 4097] = logits[1, 8500] = logits[2, 0] = 9
    tokens, logprobs = sample(ops, logits, 0.0)
    assert tokens.tolist() == [8999, 4097, 0]
    torch.testing.assert_close(logprobs, logits.float().log_softmax(1).amax(1))


def test_all_implementations_sample_the_same_tokens_from_the_scores(ops, target):
    logits = target.random(8, 5000)
    scores = logits.float().masked_fill(logits < 0, float("-inf"))
    tokens, logprobs = sample(ops, logits, 0.8, scores)
    fallbacks, _ = sample(TorchOps(), logits, 0.8, scores)
    assert tokens.tolist() == fallbacks.tolist() != logits.argmax(1).tolist()
    assert sample(ops, logits, 0.8, thresholds=scores.new_zeros(8))[0].tolist() == tokens.tolist()
    assert (logits.gather(1, tokens[:, None]) >= 0).all()
    torch.testing.assert_close(logprobs, logits.float().log_softmax(1).gather(1, tokens[:, None])[:, 0])


def test_samples_follow_the_softmax():
    logits, count = torch.tensor([2.0, 1.0, 0.0, -1.0, 1.5, -3.0]), 200_000
    tokens, _ = sample(TorchOps(), logits.repeat(count, 1), 1.3)
    expected = (logits / 1.3).softmax(0) * count
    assert ((tokens.bincount() - expected).square() / expected).sum() < 25.7  # chi-squared, 5 degrees, p = 1e-4


def test_broken_logits_give_a_valid_token_and_no_finite_log_probability(ops, target):
    logits = target.random(4, 5000)
    logits[0], logits[1, 4500], logits[2, 7] = float("nan"), float("nan"), float("inf")
    tokens, logprobs = sample(ops, logits, 1.0)
    assert ((tokens >= 0) & (tokens < 5000)).all()
    assert logprobs.isfinite().tolist() == [False, False, False, True]
