"""Ministral 3: Mistral with YaRN, whose queries grow with their position."""

from dataclasses import replace

from loradock.model import blocks
from loradock.model.description import Layer, Model, QueryScaling
from loradock.model.family import Config, Family
from loradock.model.packaging import beside_towers
from loradock.model.rotary import ORIGINAL_LENGTH, rotary, written_parameters

_DEFAULTS = {
    "vocab_size": 131072,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 34,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "hidden_act": "silu",
    "max_position_embeddings": 262144,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10_000.0,
    "tie_word_embeddings": False,
    "sliding_window": None,
}
_BETA = "llama_4_scaling_beta"
_DEFAULT_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1_000_000.0,
    "factor": 16.0,
    ORIGINAL_LENGTH: 16384,
    "beta_fast": 32.0,
    "beta_slow": 1.0,
    "mscale_all_dim": 1.0,
    "mscale": 1.0,
    _BETA: 0.1,
}
_NOT_FOR_YARN = (_BETA, "max_position_embeddings")


def _model(config: Config) -> Model:
    return blocks.model(config, _layer)


def _layer(config: Config, index: int) -> Layer:
    parameters = written_parameters(config) or _DEFAULT_ROPE
    rope = rotary(config, {key: value for key, value in parameters.items() if key not in _NOT_FOR_YARN})
    scaling = QueryScaling(
        beta=config.as_number(_BETA, parameters.get(_BETA)),
        period=config.as_count(ORIGINAL_LENGTH, rope.scaling.get(ORIGINAL_LENGTH)),
    )
    attention = blocks.attention(config, index, window=blocks.shared_window(config), rotary=rope)
    return blocks.layer(config, index, replace(attention, query_scaling=scaling), blocks.dense(config, index))


FAMILY = Family(
    "ministral3", "Ministral3ForCausalLM", _DEFAULTS, _model, beside_towers("vision_tower", "multi_modal_projector")
)
