"""Samples a step's tokens, after whatever biases, penalties, masks and filters its requests ask for.

Each of those runs only for the rows that want it, so a step without any pays nothing. Nothing here reads the device.
"""

import math
from array import array
from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from itertools import count
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpu_executor.core.runner.step import Chunk, History, Masks, mask_words
from gpu_executor.core.runner.transfer import download, pinned, upload
from gpu_executor.protocol import Sampling
from loradock_kernels.ops import Ops
from loradock_kernels.sampling import SamplingInputs
from loradock_kernels.table import NO_SLOT

_LARGEST = 1e37  # extreme penalties saturate here, leaving room for the noise


class _Features(NamedTuple):
    """What the rows of logits in one step ask for."""

    settings: list[Sampling]
    penalized: list[int]  # indices of rows
    biased: bool
    filtered: bool
    processed: list[int]  # the rows whose log-probabilities are those after temperature, penalties and filters
    top_counts: dict[int, int]  # by a row's index


class Sampled(NamedTuple):
    """A step's samples, on their way to the host."""

    tokens: Tensor  # [rows, 2]: the token and its log-probability
    top_counts: dict[int, int]  # how many of the likeliest tokens each row wants, by its index
    top: tuple[Tensor, Tensor] | None  # their ids and log-probabilities, [len(top_counts), most wanted]


class Sampler:
    def __init__(self, ops: Ops, max_batch: int, vocabulary: int, device: torch.device) -> None:
        self._ops = ops
        self._device = device
        self.max_vocab_size = vocabulary
        self._last_features = _Features([], [], False, False, [], {})
        self.last_token_ids = torch.zeros(max_batch, dtype=torch.int32, device=device)
        # For each request row with penalties: twice a token's count in the answer, plus one if it is in the prompt.
        self._seen = torch.empty((max_batch, vocabulary), dtype=torch.int32, device=device)

    def using(self, ops: Ops) -> "Sampler":
        """Returns the same sampler with other operations."""
        other = copy(self)
        other._ops = ops
        return other

    def prepare(self, logits: Tensor, inputs: SamplingInputs, filters: Tensor) -> None:
        """Takes each path once, on one row, so that no request waits for a kernel to be compiled or loaded."""
        for plain in (Sampling(1), Sampling(1, temperature=1, top_p=0.5)):
            for sampling in (plain, replace(plain, repetition_penalty=2)):
                chunk = Chunk(NO_SLOT, 0, 0, [0], array("i"), sampling, History([0], [0]))
                self.sample(logits[:1], [chunk], inputs, filters)
        self.sample(logits[:1], [chunk._replace(ids=[0, 0], num_sampled=2)], inputs, filters)
        everything = Masks([0], np.full((1, mask_words(self.max_vocab_size)), -1, np.int32))
        biased = chunk._replace(sampling=Sampling(1, logit_bias=((0, 1.0),), top_logprobs=1, processed_logprobs=True))
        self.sample(logits[:1], [biased], inputs, filters, everything)

    def _features(self, chunks: Sequence[Chunk]) -> _Features:
        """Returns what the chunks ask for, which mostly is what those of the step before did."""
        settings = [chunk.sampling for chunk in chunks if chunk.sampling]
        if settings != self._last_features.settings:
            self._last_features = _Features(
                settings,
                penalized=[n for n, sampling in enumerate(settings) if sampling.penalizes],
                biased=any(sampling.biases for sampling in settings),
                filtered=any(sampling.filters for sampling in settings),
                processed=[n for n, sampling in enumerate(settings) if sampling.processed_logprobs],
                top_counts={n: sampling.top_logprobs for n, sampling in enumerate(settings) if sampling.top_logprobs},
            )
        return self._last_features

    def sample(
        self,
        logits: Tensor,
        chunks: Sequence[Chunk],
        inputs: SamplingInputs,
        filters: Tensor,
        masks: Masks | None = None,
    ) -> Sampled:
        """Samples a token for each chunk, which has one row of `logits`."""
        settings, penalized, biased, filtered, processed, top_counts = self._features(chunks)
        scores = logits.to(torch.float32, copy=True) if penalized or biased or masks else logits
        if biased:
            self._bias(scores, chunks)
        if penalized:
            for chunk in chunks:
                if chunk.history:
                    self._remember(chunk.row, chunk.history)
            index = self._indices(penalized)
            rows = inputs.targets[index]
            seen = self._seen[rows]
            drafts = self._drafts_before([chunks[n] for n in penalized])
            if drafts is not None:
                seen.scatter_add_(1, drafts.clamp(min=0), 2 * (drafts >= 0).int())
            scores[index] = self._penalize(scores[index], seen, [settings[n] for n in penalized])
        if masks:
            self._mask(scores, chunks, masks)
        thresholds = None
        if filtered:
            thresholds = self._ops.find_thresholds(scores, inputs.temperatures, filters)
        sampled = self._ops.sample(logits, scores, thresholds, inputs, self.last_token_ids)
        if penalized:
            self._count(rows, sampled[index, 0].long().clamp(0, self.max_vocab_size - 1), drafts)
        if processed:
            index = self._indices(processed)
            logprobs = _processed_logprobs(scores, inputs.temperatures, thresholds, index)
            tokens, own = sampled[index].split(1, 1)
            # While kernels are only being compiled, the tokens are uninitialised memory.
            tokens = tokens.long().clamp(0, logprobs.shape[1] - 1)
            # A log-probability that is not finite tells the scheduler that the logits were not, so it stays.
            sampled[index, 1:] = torch.where(own.isfinite(), logprobs.gather(1, tokens), own)
        top = None
        if top_counts:
            index = self._indices(list(top_counts))
            logprobs = logits[index].float().log_softmax(-1)
            if processed:
                is_processed = upload([[settings[n].processed_logprobs] for n in top_counts], torch.bool, self._device)
                after = _processed_logprobs(scores, inputs.temperatures, thresholds, index)
                logprobs = torch.where(is_processed, after, logprobs)
            top_logprobs, top_ids = logprobs.topk(min(max(top_counts.values()), logits.shape[1]))
            top = download(top_ids), download(top_logprobs)
        return Sampled(download(sampled), top_counts, top)

    def _indices(self, values: Sequence[int]) -> Tensor:
        return upload(values, torch.int64, self._device)

    def _bias(self, scores: Tensor, chunks: Sequence[Chunk]) -> None:
        tables = []
        for index, chunk in enumerate(chunks):
            sampling = chunk.sampling
            if sampling is None or not sampling.biases:
                continue
            start = index * scores.shape[1]
            tables.append(sampling.bias_table + np.array([[start], [0]]))
            if chunk.position + len(chunk.ids) < sampling.min_length:
                stops = [start + token for token in sampling.stop_token_ids]
                tables.append(np.array([stops, [-math.inf] * len(stops)]))
        indices, values = np.concatenate(tables, 1)
        if len(indices):
            on_device = upload(values, torch.float32, self._device)
            scores.view(-1).index_add_(0, upload(indices, torch.int64, self._device), on_device)

    def _mask(self, scores: Tensor, chunks: Sequence[Chunk], masks: Masks) -> None:
        indices = {chunk.row: count(index + 1 - chunk.num_sampled) for index, chunk in enumerate(chunks)}
        rows = upload([next(indices[row]) for row in masks.rows], torch.int32, self._device)
        bits = pinned(torch.from_numpy(masks.bits), self._device).to(self._device, non_blocking=True)
        self._ops.mask_scores(scores, rows, bits)

    def _drafts_before(self, chunks: Sequence[Chunk]) -> Tensor | None:
        """Returns [chunks, most drafts]: the drafts that each sample comes after, the latest first and then -1."""
        most = max(chunk.num_sampled for chunk in chunks) - 1
        if not most:
            return None
        table = [[*reversed(chunk.drafts), *[-1] * (most + 1 - chunk.num_sampled)] for chunk in chunks]
        return upload(table, torch.int64, self._device)

    def _count(self, rows: Tensor, tokens: Tensor, drafts: Tensor | None) -> None:
        """Counts the sampled tokens for their rows' penalties, except those that come after a wrong draft."""
        counts = torch.full_like(rows, 2)
        if drafts is not None:
            earlier = torch.stack([tokens.roll(back + 1) for back in range(drafts.shape[1])], 1)
            counts *= ((drafts == earlier) | (drafts < 0)).all(1)
        self._seen.view(-1).index_add_(0, rows.long() * self.max_vocab_size + tokens, counts)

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


def _processed_logprobs(scores: Tensor, temperatures: Tensor, thresholds: Tensor | None, index: Tensor) -> Tensor:
    """Returns the log of the distributions that these rows are sampled from. A greedy row's temperature counts as 1."""
    scores = scores[index].float()
    if thresholds is not None:
        scores = scores.masked_fill(scores < thresholds[index, None], -math.inf)
    temperatures = temperatures[index, None]
    centred = scores - scores.amax(1, keepdim=True)  # so that a tiny temperature overflows nothing
    return (centred / torch.where(temperatures > 0, temperatures, 1)).log_softmax(-1)
