"""Mixtral: Mistral with experts."""

from loradock.model import blocks
from loradock.model.description import Layer, Model
from loradock.model.experts import ExpertNames, experts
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
    "rms_norm_eps": 1e-5,
    "rope_theta": 1_000_000.0,
    "tie_word_embeddings": False,
    "sliding_window": None,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
}
_NAMES = ExpertNames(blocks=("mlp", "block_sparse_moe"), gate_up=("w1", "w3"), down=("w2",))


def _model(config: Config) -> Model:
    return blocks.model(config, _layer)


def _layer(config: Config, index: int) -> Layer:
    attention = blocks.attention(config, index, window=blocks.shared_window(config))
    routed = experts(config, index, _NAMES, width=config.size("intermediate_size"))
    return blocks.layer(config, index, attention, routed)


FAMILY = Family("mixtral", "MixtralForCausalLM", _DEFAULTS, _model)
