"""Describes how each family of vision checkpoints reads images. The defaults are those of transformers."""

from dataclasses import replace

from loradock.model.description import ImageProcessor, Vision
from loradock.model.family import Config
from loradock.model.rotary import written_parameters

_LANCZOS, _BILINEAR, _BICUBIC = 1, 2, 3
_PIXELS = {
    "do_convert_rgb": True,
    "do_resize": True,
    "do_rescale": True,
    "rescale_factor": 1 / 255,
    "do_normalize": True,
    "image_mean": [0.5, 0.5, 0.5],
    "image_std": [0.5, 0.5, 0.5],
}
_IDEFICS3 = _PIXELS | {
    "resample": _LANCZOS,
    "size": {"longest_edge": 1456},
    "max_image_size": {"longest_edge": 364},
    "do_image_splitting": True,
    "image_seq_len": 169,
}
_QWEN = _PIXELS | {
    "resample": _BICUBIC,
    "size": {"shortest_edge": 3136, "longest_edge": 1003520},
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
    "patch_size": 14,
    "temporal_patch_size": 2,
    "merge_size": 2,
}
# Its processor turns pan and scan off, whatever a folder says.
_GEMMA3 = _PIXELS | {"resample": _BILINEAR, "size": {"height": 224, "width": 224}, "image_seq_length": 256}
_GEMMA4 = _PIXELS | {
    "resample": _BICUBIC,
    "do_normalize": False,
    "image_mean": [0.0, 0.0, 0.0],
    "image_std": [1.0, 1.0, 1.0],
    "patch_size": 16,
    "pooling_kernel_size": 3,
    "max_soft_tokens": 280,
}


def idefics3(outer: Config, text: Config) -> Vision:
    token_id = _token_id(outer, "image_token_id", 128257)
    processor = ImageProcessor("Idefics3", "Idefics3", _IDEFICS3, ("max_image_size", "image_seq_len"))
    return Vision(("vision_model", "connector"), processor, token_id, token_id)


def qwen3_vl(outer: Config, text: Config) -> Vision:
    layers = outer.table("vision_config").get("deepstack_visual_indexes", [8, 16, 24])
    return replace(_qwen(outer, text, 151655, [24, 20, 20]), deepstack=len(layers) if isinstance(layers, list) else 0)


def qwen3_5(outer: Config, text: Config) -> Vision:
    return _qwen(outer, text, 248056, [11, 11, 10])


def gemma3(outer: Config, text: Config) -> Vision:
    return Vision(
        ("vision_tower", "multi_modal_projector"),
        ImageProcessor("Gemma3", "Gemma3", _GEMMA3, ("do_resize", "size", "image_seq_length")),
        token_id=_token_id(outer, "image_token_index", 262144),
        placeholder_id=_token_id(outer, "boi_token_index", 255999),
        two_way="all",
    )


def gemma4(outer: Config, text: Config) -> Vision | None:
    if outer.get("vision_config") is None:
        return None
    token_id = _token_id(outer, "image_token_id", 258880)
    return Vision(
        ("vision_tower", "embed_vision"),
        ImageProcessor("Gemma4", "Gemma4", _GEMMA4, ("do_resize", "patch_size", "pooling_kernel_size")),
        token_id,
        token_id,
        stand_in_id=text.get("pad_token_id") or 0,
        two_way="sliding" if text.get("use_bidirectional_attention") == "vision" else "none",
    )


def gemma4_unified(outer: Config, text: Config) -> Vision | None:
    if (vision := gemma4(outer, text)) is None:
        return None
    return replace(
        vision,
        towers=("embed_vision",),
        processor=replace(vision.processor, pixels="Gemma4Unified"),
        two_way="none" if vision.two_way == "none" else "all",
        window_bounds_two_way=False,
    )


def _qwen(outer: Config, text: Config, default_token_id: int, default_sections: list[int]) -> Vision:
    token_id = _token_id(outer, "image_token_id", default_token_id)
    written = written_parameters(text).get("mrope_section", default_sections)
    sections = tuple(written) if isinstance(written, list) else ()
    if len(sections) != 3 or not all(type(count) is int for count in sections):
        outer.note("mrope_section must list three counts.")
    processor = ImageProcessor("Qwen3VL", "Qwen2VL", _QWEN, ("patch_size", "temporal_patch_size", "merge_size"))
    return Vision(("visual",), processor, token_id, token_id, rope_sections=sections)


def _token_id(outer: Config, key: str, default: int) -> int:
    return default if outer.get(key) is None else outer.integer(key)
