"""Tiny vision towers, around the text models that are published inside one."""

import copy

_QWEN = {
    "depth": 1,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_heads": 2,
    "out_hidden_size": 64,
    "patch_size": 2,
    "num_position_embeddings": 4,
    "deepstack_visual_indexes": [0],
}
_VIT = {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "patch_size": 2}
_OUTER_KEYS = {
    **{name: {"vision_config": _QWEN} for name in ("qwen3_5", "qwen3_5_moe", "qwen3_vl")},
    "gemma3": {"vision_config": _VIT | {"image_size": 4, "vision_use_head": False}, "mm_tokens_per_image": 4},
    "gemma4": {"vision_config": _VIT | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 4}},
    "gemma4_unified": {},
    **{name: {"vision_config": _VIT | {"image_size": 8}, "scale_factor": 2} for name in ("idefics3", "smolvlm")},
    "mistral3": {"vision_config": _VIT | {"model_type": "pixtral", "image_size": 4}, "image_token_index": 271},
}
VISION_TYPES = tuple(_OUTER_KEYS)
TOWERS = (".visual.", ".vision_tower.", ".multi_modal_projector.", ".embed_vision.", ".vision_model.", ".connector.")


def written_config(model_type, keys):
    """A config.json's contents, with the text model's keys where this type has them. `outer` has the others."""
    if model_type not in VISION_TYPES:
        return keys | {"model_type": model_type}
    text = {key: value for key, value in keys.items() if key != "model_type"}
    if "text_model_type" in text:
        text["model_type"] = text.pop("text_model_type")
    outer = {"model_type": model_type, "tie_word_embeddings": keys.get("tie_word_embeddings", False)}
    outer |= copy.deepcopy(_OUTER_KEYS[model_type]) | text.pop("outer", {})
    return outer | {"text_config": text}


def in_tower(name):
    return any(tower in f".{name}" for tower in TOWERS)


def untrained_tower(tensors, config):
    """As training on text alone leaves `all-linear`."""
    for key, tensor in tensors.items():
        if in_tower(key) and "lora_B" in key:
            tensor.zero_()
