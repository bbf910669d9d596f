"""Phi-3, 3.5 and 4, and Phi-4-mini: Llama with fused projections, a sliding window, partial rotary and longrope."""

from loradock.model import blocks
from loradock.model.description import Layer, Model
from loradock.model.family import Config, Family
from loradock.model.rotary import rotary, written_parameters

_DEFAULTS = {
    "vocab_size": 32064,
    "hidden_size": 3072,
    "intermediate_size": 8192,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": None,
    "hidden_act": "silu",
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10_000.0,
    "tie_word_embeddings": False,
    "original_max_position_embeddings": 4096,
    "sliding_window": None,
}
_OLD_NAMES_OF_LONGROPE = ("su", "yarn")


def _model(config: Config) -> Model:
    return blocks.model(config, _layer)


def _layer(config: Config, index: int) -> Layer:
    parameters = written_parameters(config)
    if parameters.get("rope_type", parameters.get("type")) in _OLD_NAMES_OF_LONGROPE:
        parameters = parameters | {"rope_type": "longrope"}
    attention = blocks.attention(
        config,
        index,
        window=blocks.shared_window(config),
        fused_as="qkv_proj",
        rotary=rotary(config, parameters),
        partial_rotary=True,
    )
    return blocks.layer(config, index, attention, blocks.dense(config, index, fused_as="gate_up_proj"))


FAMILY = Family("phi3", "Phi3ForCausalLM", _DEFAULTS, _model)
