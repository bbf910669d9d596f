"""Decodes an image and runs transformers' processor on it. This runs in a sandbox, and without torch."""

import inspect
import os
from functools import cache
from typing import Any

from gpu_executor.front.torchless import torch_hidden
from loradock.image_settings import is_for_the_prompt

_FORMATS = ("PNG", "JPEG", "WEBP")
_TOWER_INPUTS = ("pixel_values", "pixel_attention_mask", "image_grid_thw", "image_position_ids")
_OTHER_PARTS = ("video_processor", "feature_extractor")  # of a processor, for video and sound
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "RAYON_NUM_THREADS")


def process_image(
    path: str, model_folder: str, family: str, pixels: str, settings: dict[str, Any], max_pixels: int
) -> dict[str, Any]:
    """Replaces the image in the file by the tower's inputs, as safetensors.

    Returns the `text` that stands for it in a prompt and the `columns` of its tokens, or else a `refusal` and `reason`.
    """
    os.environ.update(dict.fromkeys(_THREAD_VARIABLES, "1"))  # each thread would take address space, which is limited
    with torch_hidden(), open(path, "r+b") as file:
        from PIL import Image, UnidentifiedImageError
        from safetensors.numpy import save
        from transformers.image_utils import load_image

        Image.MAX_IMAGE_PIXELS = None
        try:
            image = Image.open(file, formats=_FORMATS)  # this reads only its header
            if image.width * image.height > max_pixels:
                limit = f"over the limit of {max_pixels:,} (--max-image-pixels). Make it smaller"
                return {"refusal": f"has {image.width} by {image.height} pixels, {limit}", "reason": "IMAGE_TOO_LARGE"}
            upright = load_image(image)
        except UnidentifiedImageError:
            return {"refusal": "is no PNG, JPEG or WebP file, or its header is damaged", "reason": "BAD_IMAGE"}
        except MemoryError:
            raise
        except Exception as error:  # Pillow's decoders raise many kinds
            return {"refusal": f"is damaged: {error}", "reason": "BAD_IMAGE"}
        processor = _processor(model_folder, family, pixels, settings)
        output = processor(
            images=[[upright]],
            text=[processor.image_token],
            return_tensors="np",
            padding=False,
            return_text_replacement_offsets=True,
        )
        inputs = {name: output[name].copy(order="C") for name in _TOWER_INPUTS if name in output}
        if "pixel_attention_mask" in inputs:
            inputs["pixel_attention_mask"] = inputs["pixel_attention_mask"].astype(bool)
        file.seek(0)
        file.write(save(inputs))
        file.truncate()
    columns = int(inputs["image_grid_thw"][0, 2]) // settings["merge_size"] if "image_grid_thw" in inputs else 0
    return {"text": output["text_replacement_offsets"][0][0]["replacement"], "columns": columns}


def _processor(model_folder: str, family: str, pixels: str, settings: dict[str, Any]) -> Any:
    import transformers

    for_prompt = {key: value for key, value in settings.items() if is_for_the_prompt(key)}
    for_pixels = {key: value for key, value in settings.items() if key not in for_prompt}
    if pixels == "Gemma4Unified":  # its own class needs torchvision, and only joins Gemma 4's patches into larger ones
        pixels = "Gemma4"
        for_pixels |= {"patch_size": settings["patch_size"] * settings["pooling_kernel_size"], "pooling_kernel_size": 1}
    image_processor = getattr(transformers, f"{pixels}ImageProcessorPil")(**for_pixels)
    kind = _for_images_alone(family)
    absent = {name: None for name in _OTHER_PARTS if name in inspect.signature(kind.__init__).parameters}
    return kind(image_processor=image_processor, tokenizer=_tokenizer(model_folder), **absent, **for_prompt)


@cache
def _for_images_alone(family: str) -> Any:
    """Returns the family's processor class, made to do without its parts for video and sound."""
    import transformers

    whole = getattr(transformers, f"{family}Processor")
    return type(whole.__name__, (whole,), {"check_argument_for_proper_class": lambda self, name, argument: None})


@cache
def _tokenizer(model_folder: str) -> Any:
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(model_folder, trust_remote_code=False)
