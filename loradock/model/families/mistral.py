"""Mistral: Llama with a sliding window and no biases."""

from loradock.model import blocks
from loradock.model.description import Layer, Model
from loradock.model.family import Config, Family

_DEFAULTS = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "hidden_act": "silu",
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10_000.0,
    "tie_word_embeddings": False,
    "sliding_window": 4096,
}


def _model(config: Config) -> Model:
    return blocks.model(config, _layer)


def _layer(config: Config, index: int) -> Layer:
    attention = blocks.attention(config, index, window=blocks.shared_window(config))
    return blocks.layer(config, index, attention, blocks.dense(config, index))


FAMILY = Family("mistral", "MistralForCausalLM", _DEFAULTS, _model)
