"""Qwen3.5-MoE and 3.6-MoE: Qwen3.5 with experts in every layer, and a shared one beside them."""

from dataclasses import replace

from loradock.model import blocks
from loradock.model.description import Layer, Model
from loradock.model.experts import ExpertNames, experts, shared_expert
from loradock.model.families.qwen3_5_text import NORM_OFFSET, PACKAGING, SHARED_DEFAULTS, mixer
from loradock.model.family import Config, Family

_DEFAULTS = SHARED_DEFAULTS | {
    "hidden_size": 2048,
    "num_hidden_layers": 40,
    "num_key_value_heads": 2,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "num_experts": 256,
    "num_experts_per_tok": 8,
}


def _model(config: Config) -> Model:
    return blocks.model(config, _layer, norm_offset=NORM_OFFSET)


def _layer(config: Config, index: int) -> Layer:
    routed = experts(config, index, ExpertNames(), width=config.size("moe_intermediate_size"))
    with_shared = replace(routed, shared=shared_expert(config, index))
    return blocks.layer(config, index, mixer(config, index), with_shared, norm_offset=NORM_OFFSET)


FAMILY = Family("qwen3_5_moe_text", "Qwen3_5MoeForCausalLM", _DEFAULTS, _model, PACKAGING)
