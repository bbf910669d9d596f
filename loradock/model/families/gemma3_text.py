"""Gemma 3: norms before and after each block, a scaled embedding, and local layers with a RoPE of their own."""

from dataclasses import replace

from loradock.model import blocks
from loradock.model.description import Layer, Model, Rotary
from loradock.model.family import Config, Family
from loradock.model.packaging import beside_towers
from loradock.model.rotary import parameters_of, rotary

_NORM_OFFSET = 1.0
_DEFAULTS = {
    "vocab_size": 262208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1_000_000.0,
    "tie_word_embeddings": True,
    "attention_bias": False,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
}
_LOCAL_THETA = 10_000.0
_FULL_INTERVAL = 6
# No published Gemma 3 sets these, and transformers' classes do not agree on what the first two do.
_UNSUPPORTED = ("attn_logit_softcapping", "final_logit_softcapping", "use_bidirectional_attention")


def _model(config: Config) -> Model:
    for key in filter(config.flag, _UNSUPPORTED):
        config.note(f"{key} is not supported for Gemma 3.")
    model = blocks.model(config, _layer, norm_offset=_NORM_OFFSET)
    return replace(model, embedding_multiplier=model.hidden_size**0.5, embedding_scales_itself=True)


def _layer(config: Config, index: int) -> Layer:
    interval = config.size("sliding_window_pattern", if_null=_FULL_INTERVAL)
    sliding = blocks.is_sliding(config, index, otherwise=(index + 1) % interval != 0)
    bias = config.flag("attention_bias")
    attention = blocks.attention(
        config,
        index,
        qkv_bias=bias,
        output_bias=bias,
        head_norms=True,
        norm_offset=_NORM_OFFSET,
        window=blocks.window_if(config, sliding),
        scale=config.as_count("query_pre_attn_scalar", config.get("query_pre_attn_scalar")) ** -0.5,
        rotary=_rotary(config, sliding),
    )
    dense = blocks.dense(config, index)
    return blocks.layer_with_output_norms(config, index, attention, dense, norm_offset=_NORM_OFFSET)


def _rotary(config: Config, sliding: bool) -> Rotary:
    """Describes a layer's RoPE. transformers 4 wrote the local base apart, and `rope_scaling` for global layers."""
    parameters = parameters_of(config, sliding)
    local_theta = config.get("rope_local_base_freq") or _LOCAL_THETA
    scaling = config.table("rope_scaling")
    return rotary(config, {"rope_theta": local_theta} | parameters if sliding else parameters | scaling)


FAMILY = Family(
    "gemma3_text", "Gemma3ForCausalLM", _DEFAULTS, _model, beside_towers("vision_tower", "multi_modal_projector")
)
