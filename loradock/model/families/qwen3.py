"""Qwen3: Llama with a norm on each query and key head, and a window that the upper layers may have."""

from loradock.model import blocks
from loradock.model.description import Layer, Model
from loradock.model.family import Config, Family

_DEFAULTS = {
    "vocab_size": 151936,
    "hidden_size": 4096,
    "intermediate_size": 22016,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 32,
    "hidden_act": "silu",
    "max_position_embeddings": 32768,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10_000.0,
    "tie_word_embeddings": False,
    "head_dim": 128,
    "attention_bias": False,
    "use_sliding_window": False,
    "sliding_window": 4096,
    "max_window_layers": 28,
}


def _model(config: Config) -> Model:
    return blocks.model(config, _layer)


def _layer(config: Config, index: int) -> Layer:
    window = blocks.layer_window(config, index, config.flag("use_sliding_window"), config.integer("max_window_layers"))
    bias = config.flag("attention_bias")
    attention = blocks.attention(config, index, qkv_bias=bias, output_bias=bias, head_norms=True, window=window)
    return blocks.layer(config, index, attention, blocks.dense(config, index))


FAMILY = Family("qwen3", "Qwen3ForCausalLM", _DEFAULTS, _model)
