"""Granite: Llama with multipliers on the embedding, attention, each block's output and the logits."""

from dataclasses import replace

from loradock.model import blocks
from loradock.model.description import Attention, Layer, Model
from loradock.model.family import Config, Family

_DEFAULTS = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": None,
    "hidden_act": "silu",
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10_000.0,
    "tie_word_embeddings": False,
    "attention_bias": False,
    "mlp_bias": False,
    "embedding_multiplier": 1.0,
    "attention_multiplier": 1.0,
    "residual_multiplier": 1.0,
    "logits_scaling": 1.0,
}


def with_multipliers(config: Config, model: Model) -> Model:
    """Sets the factors that every Granite family applies to the embedding, each block's output and the logits."""
    return replace(
        model,
        embedding_multiplier=config.number("embedding_multiplier"),
        residual_multiplier=config.number("residual_multiplier"),
        logits_divisor=config.number("logits_scaling"),
    )


def scaled_attention(config: Config, index: int) -> Attention:
    """Describes a layer's attention, whose scores are scaled by `attention_multiplier`."""
    bias = config.flag("attention_bias")
    scale = config.number("attention_multiplier")
    return blocks.attention(config, index, qkv_bias=bias, output_bias=bias, scale=scale)


def _model(config: Config) -> Model:
    return with_multipliers(config, blocks.model(config, _layer))


def _layer(config: Config, index: int) -> Layer:
    attention = scaled_attention(config, index)
    dense = blocks.dense(config, index, bias=config.flag("mlp_bias"))
    return blocks.layer(config, index, attention, dense)


FAMILY = Family("granite", "GraniteForCausalLM", _DEFAULTS, _model)
