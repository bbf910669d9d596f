"""The two ends of the model: the embedding, and the cap on the logits."""

from typing import Any

import numpy as np
from torch import Tensor

from loradock_kernels.cpu.calls import Kernel, empty, own_rows, row_tasks
from loradock_kernels.cpu.compiling import Floats, Ints, allocating, to_int
from loradock_kernels.cpu.products import column, weights_of
from loradock_kernels.cpu.recording import require_eager
from loradock_kernels.cpu.scalars import ONE, ZERO, exp
from loradock_kernels.cpu.vectors import store
from loradock_kernels.panels import LANES, Panels
from loradock_kernels.pool import Pool
from loradock_kernels.vocabulary import Embedding, embed_torch

_SERIES_BELOW = np.float32(0.1)  # where 1 - exp loses digits, and three terms of tanh's series lose none


def embed(ids: Tensor, last_token_ids: Tensor, embedding: Embedding, pool: Pool | None, slots: Tensor) -> Tensor:
    """Computes `loradock_kernels.vocabulary.embed` on a CPU."""
    panels = embedding.weight
    if pool is not None or not isinstance(panels, Panels):
        require_eager()
        return embed_torch(ids, last_token_ids, embedding, pool, slots)
    out = empty(ids.shape[0], panels.shape[1])
    _embed(
        *row_tasks(*out.shape), ids, last_token_ids, weights_of(panels), panels.rows, float(embedding.multiplier), out
    )
    return out


def cap_logits(logits: Tensor, cap: float) -> None:
    """Computes `loradock_kernels.capping.cap_logits` on a CPU."""
    _cap_logits(*row_tasks(*logits.shape), logits, float(cap))


@Kernel
@allocating
def _embed(
    task: int, height: int, ids: Ints, last_token_ids: Ints, weights: Any, rows: int, multiplier: float, out: Floats
) -> None:
    lanes = np.empty(LANES, np.float32)
    for index in own_rows(task, height, len(ids)):
        token = to_int(ids[index] if ids[index] >= 0 else last_token_ids[~ids[index]])
        out[index] = ZERO
        for k in range(out.shape[1] if token < rows else 0):
            store(column(weights, token // LANES, k), lanes, 0, 0)
            out[index, k] = lanes[token % LANES] * np.float32(multiplier)


@Kernel
def _cap_logits(task: int, height: int, logits: Floats, bound: float) -> None:
    cap = np.float32(bound)
    for row in own_rows(task, height, len(logits)):
        own = logits[row]
        for n in range(len(own)):
            x = abs(own[n]) / cap
            falling = exp(-x - x)
            series = x + x * x * x * (np.float32(2 / 15) * x * x - np.float32(1 / 3))
            capped = cap * (series if x < _SERIES_BELOW else (ONE - falling) / (ONE + falling))
            own[n] = own[n] if own[n] == -np.inf else -capped if own[n] < 0 else capped
