"""What some requests ask for around the draw: penalties, filters and the likeliest tokens.

These are plain torch on just the rows that want them, so a step without any pays nothing. None reads the device.
"""

from array import array
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from gpu_executor.runtime.step import Chunk, History, Sampling
from gpu_executor.runtime.transfer import download, upload
from loradock_kernels.ops import Ops
from loradock_kernels.sampling import Draws
from loradock_kernels.table import NO_SLOT

_LARGEST = 1e37  # extreme penalties saturate here, leaving room for the noise


class Sampler:
    def __init__(self, ops: Ops, max_batch: int, vocabulary: int, device: torch.device) -> None:
        self._ops, self._device = ops, device
        self.sampled = torch.zeros(max_batch, dtype=torch.int32, device=device)
        # For each request row with penalties: twice a token's count in the answer, plus one if it is in the prompt.
        self._seen = torch.empty((max_batch, vocabulary), dtype=torch.int32, device=device)

    def prepare(self, logits: Tensor, draws: Draws) -> None:
        """Takes each path once, on one row, so that no request waits for a kernel to be compiled or loaded."""
        everything = Sampling(1, temperature=1, top_p=0.5, repetition_penalty=2)
        for sampling in (Sampling(1), everything, replace(everything, top_k=2)):
            self.draw(logits[:1], [Chunk(NO_SLOT, 0, 0, [0], array("i"), sampling, History([0], [0]))], draws)
        self.likeliest(logits, [0], 1)

    def draw(self, logits: Tensor, chunks: Sequence[Chunk], draws: Draws) -> Tensor:
        """One row of logits for each chunk. Returns [rows, 2]: token and log-probability."""
        settings = [chunk.sampling for chunk in chunks if chunk.sampling]
        penalized = [n for n, sampling in enumerate(settings) if sampling.penalizes]
        filtered = [n for n, sampling in enumerate(settings) if sampling.filters]
        scores = logits.to(torch.float32, copy=True) if penalized or filtered else logits
        if penalized:
            for chunk in chunks:
                if chunk.history:
                    self._remember(chunk.row, chunk.history)
            index = self._indices(penalized)
            rows = draws.targets[index]
            scores[index] = self._penalize(scores[index], self._seen[rows], [settings[n] for n in penalized])
        if filtered:
            index = self._indices(filtered)
            scores[index] = self._filter(scores[index], [settings[n] for n in filtered])
        drawn = self._ops.sample(logits, scores, draws, self.sampled)
        if penalized:
            self._seen[rows, self.sampled[rows]] += 2
        return drawn

    def likeliest(self, logits: Tensor, rows: list[int], count: int) -> tuple[Tensor, Tensor]:
        """Ids and log-probabilities, [rows, count], on their way to the host."""
        logprobs, ids = logits[self._indices(rows)].float().log_softmax(-1).topk(min(count, logits.shape[1]))
        return download(ids), download(logprobs)

    def _indices(self, values: Sequence[int]) -> Tensor:
        return upload(values, torch.int64, self._device)

    def _remember(self, row: int, history: History) -> None:
        seen = self._seen[row].zero_().index_fill_(0, self._indices(history.prompt), 1)
        if history.answer:
            seen.index_add_(0, self._indices(history.answer), seen.new_full((len(history.answer),), 2))

    def _penalize(self, scores: Tensor, seen: Tensor, settings: list[Sampling]) -> Tensor:
        values = [(s.repetition_penalty, s.presence_penalty, s.frequency_penalty) for s in settings]
        repetition, presence, frequency = upload(values, torch.float32, self._device).split(1, 1)
        repeated = torch.where(scores > 0, scores / repetition, scores * repetition).nan_to_num(0, _LARGEST, -_LARGEST)
        counts = seen >> 1
        return torch.where(seen > 0, repeated, scores) - presence * (counts > 0) - frequency * counts

    def _filter(self, scores: Tensor, settings: list[Sampling]) -> Tensor:
        """Top-k, then top-p, then min-p, as transformers does. Each comes down to the lowest score that stays."""
        vocabulary = scores.shape[1]
        limits = [min(s.top_k or vocabulary, vocabulary) for s in settings]
        values = [(k, s.safe_temperature, s.top_p, s.min_p) for k, s in zip(limits, settings, strict=True)]
        top_k, temperature, top_p, min_p = upload(values, torch.float32, self._device).split(1, 1)
        ranked = scores.topk(max(limits)).values
        within_k = torch.arange(ranked.shape[1], device=self._device) < top_k
        shares = ((ranked - ranked[:, :1]) / temperature).exp() * within_k  # relative to the likeliest
        before = shares.cumsum(1) - shares
        stays = within_k & (shares >= min_p) & ((before < top_p * shares.sum(1, keepdim=True)) | (top_p >= 1))
        lowest = ranked.gather(1, (stays.sum(1, keepdim=True) - 1).clamp(min=0))
        return scores.masked_fill(scores < lowest, float("-inf"))
