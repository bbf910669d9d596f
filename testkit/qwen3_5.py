"""Tiny Qwen3.5 and Qwen3-VL configs, and the forms in which trainers save adapters for them."""

import torch

# With the published 27B's odd ratios: six query heads for a KV head, and three value heads for a key head.
_HYBRID = {
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 24,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1000.0,
        "partial_rotary_factor": 0.25,
        "mrope_section": [2, 1, 1],
        "mrope_interleaved": True,
    },
}
_HYBRID_MOE = _HYBRID | {
    "layer_types": ["linear_attention", "full_attention"],
    "num_hidden_layers": 2,
    "num_experts": 3,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 48,
    "shared_expert_intermediate_size": 80,
}
_VL_ROPE = {"rope_type": "default", "rope_theta": 1000.0, "mrope_section": [6, 5, 5], "mrope_interleaved": True}
TEXT_CONFIGS = {
    "qwen3_5": _HYBRID,
    "qwen3_5_text": _HYBRID,
    "qwen3_5_moe": _HYBRID_MOE,
    "qwen3_5_moe_text": _HYBRID_MOE,
    "qwen3_vl": {"head_dim": 32, "rope_parameters": _VL_ROPE},
}
# What Unsloth makes of its switches for language layers, attention and MLP modules.
UNSLOTH_TARGETS = r".*?(?:language|text).*?(?:self_attn|linear_attn|mlp).*?(?:_proj(?:_qkv|_z|_a|_b)?)"
_QKV_ROWS = {"q": slice(0, 32), "k": slice(32, 64), "v": slice(64, None)}


def separate_qkv(tensors, config):
    """Makes each of q, k and v use two rank rows of its own, so that `as_tinker` can take them apart exactly."""
    for key in [key for key in tensors if "in_proj_qkv.lora_B" in key]:
        own = torch.zeros_like(tensors[key])
        for n, rows in enumerate(_QKV_ROWS.values()):
            own[rows, 2 * n : 2 * n + 2] = 1
        tensors[key] *= own


def as_tinker(tensors, config):
    """No `language_model` in its keys, and three pairs of factors for `in_proj_qkv`, each with another A."""
    for key in list(tensors):
        tensors[key.replace("language_model.", "")] = tensors.pop(key)
    for key in [key for key in tensors if "in_proj_qkv" in key]:
        fused = tensors.pop(key)
        for n, (name, rows) in enumerate(_QKV_ROWS.items()):
            factor = fused.roll(n, 0) if "lora_A" in key else fused[rows].roll(n, 1)
            tensors[key.replace("in_proj_qkv", f"in_proj_{name}")] = factor
    config["target_modules"] = "all-linear"
