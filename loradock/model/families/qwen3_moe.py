"""Qwen3-MoE: Qwen3 with experts in some or all layers, and one window for all layers."""

from loradock.model import blocks
from loradock.model.description import Layer, Model
from loradock.model.experts import ExpertNames, experts
from loradock.model.family import Config, Family

_DEFAULTS = {
    "vocab_size": 151936,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 24,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "hidden_act": "silu",
    "max_position_embeddings": 32768,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10_000.0,
    "tie_word_embeddings": False,
    "attention_bias": False,
    "use_sliding_window": False,
    "sliding_window": 4096,
    "decoder_sparse_step": 1,
    "moe_intermediate_size": 768,
    "num_local_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": False,
}


def _model(config: Config) -> Model:
    return blocks.model(config, _layer)


def _layer(config: Config, index: int) -> Layer:
    window = blocks.shared_window(config, config.flag("use_sliding_window"))
    bias = config.flag("attention_bias")
    attention = blocks.attention(config, index, qkv_bias=bias, output_bias=bias, head_norms=True, window=window)
    step = config.size("decoder_sparse_step", if_null=1)
    if index in config.items("mlp_only_layers") or (index + 1) % step:
        return blocks.layer(config, index, attention, blocks.dense(config, index))
    width = config.size("moe_intermediate_size")
    renormalize = config.flag("norm_topk_prob")
    routed = experts(config, index, ExpertNames(), width=width, renormalize=renormalize)
    return blocks.layer(config, index, attention, routed)


FAMILY = Family("qwen3_moe", "Qwen3MoeForCausalLM", _DEFAULTS, _model)
