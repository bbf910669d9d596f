"""Reads the settings of a folder's image processor, as transformers does."""

import math
from collections.abc import Mapping
from typing import Any

from loradock.adapter_files import IMAGE_FILES
from loradock.errors import FailedPrecondition
from loradock.model.description import ImageProcessor
from loradock.model_files import ModelFiles

QWEN_SIZES = {"min_pixels": "shortest_edge", "max_pixels": "longest_edge"}  # the older names
_MOST_NUMBERS = 4  # in a size, or in a list with one for each channel


def base_image_settings(files: ModelFiles, processor: ImageProcessor) -> dict[str, Any]:
    """Returns every setting of the base's image processor."""
    try:
        return read_image_settings(processor, processor.defaults, *map(files.read_json, IMAGE_FILES))
    except ValueError as error:
        raise FailedPrecondition(f"The image processor of {files} has a bad setting: {error}.") from error


def read_image_settings(
    processor: ImageProcessor,
    defaults: Mapping[str, Any],
    preprocessor_config: Mapping[str, Any],
    processor_config: Mapping[str, Any],
) -> dict[str, Any]:
    """Returns `defaults` with what these two files' contents set. Raises ValueError for a value of the wrong kind."""
    nested = processor_config.get("image_processor")  # as transformers 5 saves it
    written = nested if isinstance(nested, dict) else preprocessor_config
    settings = {
        key: _value(processor_config if is_for_the_prompt(key) else written, key, default)
        for key, default in defaults.items()
    }
    if processor.pixels == "Qwen2VL":
        size = {QWEN_SIZES.get(key, key): value for key, value in settings["size"].items()}
        older = {edge: _value(written, key, 0) for key, edge in QWEN_SIZES.items() if written.get(key) is not None}
        settings["size"] = defaults["size"] | size | older
    return settings


def is_for_the_prompt(key: str) -> bool:
    """Returns whether a setting belongs to the processor that writes an image's tokens, and not to that of pixels."""
    return key in ("image_seq_len", "image_seq_length")


def _value(written: Mapping[str, Any], key: str, default: Any) -> Any:
    value = default if written.get(key) is None else written[key]
    if isinstance(value, dict):
        value = {name: number for name, number in value.items() if number is not None}
    numbers = [*value.values()] if isinstance(value, dict) else value if isinstance(value, list) else [value]
    are_numbers = all(isinstance(number, int | float) and abs(number) < math.inf for number in numbers)
    is_alike = isinstance(value, dict) == isinstance(default, dict) and (
        isinstance(default, list) or not isinstance(value, list)
    )
    if not (are_numbers and is_alike and len(numbers) <= _MOST_NUMBERS):
        raise ValueError(f"{key} must be a value like {default!r}")
    return value
