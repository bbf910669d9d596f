"""However a prompt is cut into chunks, each image token gets its own feature and each token its own position."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from gpu_executor.core.scheduler.prompt_images import PromptImages
from gpu_executor.protocol import Image, PixelFile
from loradock.model.families import describe
from tests.support.fuzzing import fuzz

QWEN = describe({"model_type": "qwen3_vl"}).vision
_SMALL = st.integers(1, 5)
_CUTS = st.sets(st.integers(1, 150))


def chunks(prompt, length, cuts):
    """Yields each chunk's bounds and images. A feature is the position that it is for."""
    for start, end in pairwise(sorted({0, length, *(cut for cut in cuts if cut < length)})):
        for image in prompt.within(start, end):
            prompt.held.setdefault(image, np.concatenate(image.runs))
        yield start, end, prompt.for_chunk(start, end)
    assert not prompt.held


@fuzz
@given(layout=st.lists(st.lists(st.tuples(_SMALL, _SMALL), min_size=1, max_size=3), min_size=1, max_size=4), cuts=_CUTS)
def test_each_image_token_gets_its_feature_once(layout, cuts):
    images, length = [], 0
    for own in layout:
        runs = []
        for gap, tokens in own:
            runs.append(range(length + gap, length + gap + tokens))
            length = runs[-1].stop
        images.append(Image(b"same", PixelFile("", 0), tuple(runs)))
    prompt = PromptImages(images, length + 1, replace(QWEN, rope_sections=()))
    found = []
    for start, _, chunk in chunks(prompt, length + 1, cuts):
        for index, features in chunk.runs if chunk else ():
            assert features.tolist() == list(range(start + index, start + index + len(features)))
            found += features.tolist()
    assert found == [position for image in images for run in image.runs for position in run]


@fuzz
@given(layout=st.lists(st.tuples(_SMALL, _SMALL, _SMALL), min_size=1, max_size=4), answered=_SMALL, cuts=_CUTS)
def test_positions_on_three_axes_do_not_depend_on_the_chunks(layout, answered, cuts):
    images, expected, at = [], [], 0
    for gap, rows, columns in layout:
        expected += [(at + n,) * 3 for n in range(gap)]
        at += gap
        images.append(Image(b"", PixelFile("", 0), (range(len(expected), len(expected) + rows * columns),), columns))
        expected += [(at, at + row, at + column) for row in range(rows) for column in range(columns)]
        at += max(rows, columns)
    prompt = PromptImages(images, len(expected) + 1, QWEN)
    expected += [(at + n,) * 3 for n in range(1 + answered)]
    found = []
    for start, end, chunk in chunks(prompt, len(expected), cuts):
        plain = [(position + prompt.rope_shift(end - 1),) * 3 for position in range(start, end)]
        found += map(tuple, chunk.rope_positions.T.tolist()) if chunk else plain
    assert found == expected
