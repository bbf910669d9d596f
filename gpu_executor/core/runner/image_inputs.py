"""Brings the features of a step's images from rank 0's host to every rank's device."""

from collections.abc import Sequence

import torch
from torch import Tensor

from gpu_executor.core.model.batch import ImageInputs, ImageRun
from gpu_executor.core.model.collectives import Ranks
from gpu_executor.core.runner.step import Chunk
from loradock.model.description import Model


def image_runs(chunks: Sequence[Chunk]) -> list[ImageRun]:
    runs = []
    first = 0
    table_start = 0
    all_pages = sum(len(chunk.page_table) for chunk in chunks)
    for chunk in chunks:
        for index, features in chunk.images.runs if chunk.images else ():
            position = chunk.position + index
            runs.append(ImageRun(first + index, len(features), position, table_start, all_pages + table_start))
        first += len(chunk.ids)
        table_start += len(chunk.page_table)
    return runs


def image_inputs(
    runs: Sequence[ImageRun], chunks: Sequence[Chunk], positions: Tensor, model: Model, dtype: torch.dtype, ranks: Ranks
) -> ImageInputs:
    """Returns the step's inputs for these runs. Only rank 0 has `chunks`. `positions` are the step's own."""
    assert model.vision is not None
    device = positions.device
    rows = torch.cat([torch.arange(run.first, run.first + run.tokens) for run in runs]).to(device)
    features = torch.empty((len(rows), 1 + model.vision.deepstack, model.hidden_size), dtype=dtype, device=device)
    rope_positions = positions.repeat(3, 1) if model.vision.rope_sections else None
    first = 0
    filled = 0
    for chunk in chunks:
        if chunk.images:
            for _, own in chunk.images.runs:
                features[filled : filled + len(own)] = own
                filled += len(own)
            if rope_positions is not None:
                rope_positions[:, first : first + len(chunk.ids)] = torch.from_numpy(chunk.images.rope_positions)
        first += len(chunk.ids)
    ranks.broadcast(features)
    if rope_positions is not None:
        ranks.broadcast(rope_positions)
    return ImageInputs(runs, rows, features, rope_positions)
