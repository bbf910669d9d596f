"""Says where a request's images lie in its prompt, and what each of its chunks needs of them."""

from collections.abc import Iterator, Sequence

import numpy as np

from gpu_executor.core.runner.step import ChunkImages, Features
from gpu_executor.protocol import Image
from loradock.model.description import Vision


class PromptImages:
    def __init__(self, images: Sequence[Image], prompt_length: int, vision: Vision) -> None:
        self.images = images
        self.held: dict[Image, Features] = {}  # of those that are being prefilled, whatever the cache evicts
        self._two_way_runs = [run for image in images for run in image.runs] if vision.two_way != "none" else []
        self._rope_positions = _positions_on_three_axes(images, prompt_length) if vision.rope_sections else None

    @property
    def longest_two_way_run(self) -> int:
        return max(map(len, self._two_way_runs), default=0)

    def within(self, start: int, end: int) -> Iterator[Image]:
        """Yields the images that have a token from position `start` up to `end`."""
        return (image for image in self.images if image.start < end and image.stop > start)

    def run_cut_at(self, position: int) -> range | None:
        """Returns the run that a chunk or a prefix cannot end in at this position, since its tokens see all of it."""
        return next((run for run in self._two_way_runs if run.start < position < run.stop), None)

    def rope_shift(self, position: int) -> int:
        """Returns how far RoPE's position lies from that of a token of text. An image counts as its longer side."""
        if self._rope_positions is None:
            return 0
        position = min(position, self._rope_positions.shape[1] - 1)
        return int(self._rope_positions[0, position]) - position

    def for_chunk(self, start: int, end: int) -> ChunkImages | None:
        """Takes the features of these positions from `held`, which keeps those that a later chunk needs."""
        runs = []
        for image in self.within(start, end):
            features = self.held[image] if image.stop > end else self.held.pop(image)
            for run in image.runs:
                first, stop = max(run.start, start), min(run.stop, end)
                if first < stop:
                    runs.append((first - start, features[first - run.start : stop - run.start]))
                features = features[len(run) :]
        if not runs:
            return None
        if self._rope_positions is None:
            return ChunkImages(runs, None)
        known = self._rope_positions[:, start:end]
        later = np.arange(start + known.shape[1], end, dtype=np.int32) + self.rope_shift(end)  # after a preemption
        return ChunkImages(runs, np.concatenate([known, np.tile(later, (3, 1))], axis=1))


def _positions_on_three_axes(images: Sequence[Image], prompt_length: int) -> np.ndarray:
    """Returns the positions in time, height and width of the prompt's tokens, and of the one after them."""
    positions = np.tile(np.arange(prompt_length + 1, dtype=np.int32), (3, 1))
    for image in images:
        count = image.stop - image.start
        row, column = np.divmod(np.arange(count), image.columns)
        positions[:, image.start : image.stop] = positions[0, image.start] + np.stack([0 * row, row, column])
        positions[:, image.stop :] -= count - max(count // image.columns, image.columns)
    return positions
