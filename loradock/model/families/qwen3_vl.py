"""Qwen3-VL: Qwen3 without a window, inside a vision checkpoint."""

from loradock.model import blocks, vision
from loradock.model.description import Layer, Model
from loradock.model.family import Config, Family
from loradock.model.packaging import Packaging

_DEFAULTS = {
    "vocab_size": 151936,
    "hidden_size": 4096,
    "intermediate_size": 22016,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 32,
    "hidden_act": "silu",
    "max_position_embeddings": 128000,
    "rms_norm_eps": 1e-6,
    "rope_theta": 500_000.0,
    "head_dim": 128,
    "attention_bias": False,
}
_PACKAGING = Packaging(nested=True, roots=("model.language_model.",), towers=("visual",), left_out=("model.visual.",))


def _model(config: Config) -> Model:
    return blocks.model(config, _layer)


def _layer(config: Config, index: int) -> Layer:
    bias = config.flag("attention_bias")
    attention = blocks.attention(config, index, qkv_bias=bias, output_bias=bias, head_norms=True)
    return blocks.layer(config, index, attention, blocks.dense(config, index))


FAMILY = Family(
    "qwen3_vl", "Qwen3VLForConditionalGeneration", _DEFAULTS, _model, _PACKAGING, describe_vision=vision.qwen3_vl
)
