"""GraniteMoE: Granite with experts, which its checkpoints stack in two tensors."""

from loradock.model import blocks
from loradock.model.description import Layer, Model
from loradock.model.experts import ExpertNames, experts
from loradock.model.families import granite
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
    "embedding_multiplier": 1.0,
    "attention_multiplier": 1.0,
    "residual_multiplier": 1.0,
    "logits_scaling": 1.0,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
}
_NAMES = ExpertNames(
    blocks=("block_sparse_moe",),
    routers=("router", "router.layer"),
    whole_gate_up=("input_linear",),
    whole_down=("output_linear",),
)


def _model(config: Config) -> Model:
    return granite.with_multipliers(config, blocks.model(config, _layer))


def _layer(config: Config, index: int) -> Layer:
    attention = granite.scaled_attention(config, index)
    routed = experts(config, index, _NAMES, width=config.size("intermediate_size"))
    return blocks.layer(config, index, attention, routed)


FAMILY = Family("granitemoe", "GraniteMoeForCausalLM", _DEFAULTS, _model)
