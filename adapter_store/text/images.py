"""Finds the settings in which an upload's image processor differs from the base's."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from adapter_store.reading.base_model import BaseModel
from adapter_store.reading.findings import Refusal
from adapter_store.text.files import read_object, reading
from loradock.adapter_files import IMAGE_FILES
from loradock.image_settings import base_image_settings, read_image_settings


def own_image_settings(files: Mapping[str, Path], base: BaseModel) -> dict[str, Any]:
    present = [name for name in IMAGE_FILES if name in files]
    if base.model.vision is None or not present:
        return {}
    processor = base.model.vision.processor
    of_base = base_image_settings(base.files, processor)
    with reading(" or ".join(present)):
        own = read_image_settings(processor, of_base, *(read_object(files, name) for name in IMAGE_FILES))
    changed = {key: value for key, value in own.items() if value != of_base[key]}
    if key := next(filter(changed.__contains__, processor.fixed), None):
        cause = f"{key} is {changed[key]}, and the base model's tower needs {of_base[key]}."
        raise Refusal(" or ".join(present), "BAD_TEXT_FILE", f"{cause} Correct it, or leave the file out.")
    return changed
