"""Gemma 4: Gemma 3 with plain norms, capped logits, and global layers whose heads are wider.

The small ones have an input for each layer, and upper layers that share keys and values. The large ones use keys as
values in their global layers, and one has experts beside each dense block.
"""

from dataclasses import replace
from typing import Any

from loradock.model import blocks
from loradock.model.description import Attention, Dense, DenseAndExperts, Layer, LayerEmbedding, LayerInput, Model
from loradock.model.experts import ExpertNames, experts
from loradock.model.family import Config, Family
from loradock.model.naming import BlockNames, norm
from loradock.model.packaging import beside_towers
from loradock.model.rotary import parameters_of, rotary

PACKAGING = beside_towers("vision_tower", "audio_tower", "embed_vision", "embed_audio", "vision_embedder")
SHARED_DEFAULTS = {
    "vocab_size": 262144,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 30,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": True,
    "attention_bias": False,
    "final_logit_softcapping": None,
}
_DEFAULTS = SHARED_DEFAULTS | {
    "max_position_embeddings": 131072,
    "sliding_window": 512,
    "vocab_size_per_layer_input": 262144,
    "hidden_size_per_layer_input": 256,
    "num_experts": None,
    "moe_intermediate_size": None,
}
_LOCAL_ROPE = {"rope_theta": 10_000.0}
_GLOBAL_ROPE = {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1_000_000.0}
_GLOBAL_HEAD_DIM = 512
_FULL_INTERVAL = 6
_LAYER_KEYS = {"head_dim", "num_key_value_heads"}  # those of `per_layer_config` that transformers applies
_EXPERT_NAMES = ExpertNames(blocks=("",), routers=("router.proj",), per_token_key="top_k_experts")
_KV_MODULES = ("k_proj", "v_proj", "k_norm")


def describe(config: Config) -> Model:
    if config.get("use_bidirectional_attention") not in (None, "vision"):
        config.note("use_bidirectional_attention is supported only as 'vision', which leaves text alone.")
    model = blocks.model(config, _layer)
    sharing = range(_first_sharing(config), len(model.layers))
    return replace(
        model,
        embedding_multiplier=model.hidden_size**0.5,
        embedding_scales_itself=True,
        logits_cap=config.number("final_logit_softcapping") if config.flag("final_logit_softcapping") else None,
        layer_embedding=_layer_embedding(config),
        unused=tuple(f"layers.{index}.self_attn.{name}" for index in sharing for name in _KV_MODULES),
    )


def _layer(config: Config, index: int) -> Layer:
    with config.overridden(_own_settings(config, index)):
        attention = _attention(config, index)
    is_wide = config.flag("use_double_wide_mlp") and index >= _first_sharing(config)
    dense = blocks.dense(config, index, width=config.size("intermediate_size") * (2 if is_wide else 1))
    feed_forward = _with_experts(config, index, dense) if config.flag("enable_moe_block") else dense
    return replace(
        blocks.layer_with_output_norms(config, index, attention, feed_forward),
        layer_input=_layer_input(config, index),
        scale=BlockNames(config.root, index).parameter("layer_scalar", 1),
    )


def _is_sliding(config: Config, index: int) -> bool:
    """Returns whether the layer slides. transformers makes the last layer global, whatever the config says."""
    sliding = blocks.is_sliding(config, index, otherwise=(index + 1) % _FULL_INTERVAL != 0)
    return sliding and index < config.size("num_hidden_layers") - 1


def _first_sharing(config: Config) -> int:
    return config.size("num_hidden_layers") - config.optional_size("num_kv_shared_layers")


def _own_settings(config: Config, index: int) -> dict[str, Any]:
    """Returns the settings in which a layer differs from the others.

    Published configs have two keys for the global layers. transformers saves them again as `per_layer_config`.
    """
    by_layer = config.table("per_layer_config")
    head_dim = config.size("global_head_dim", if_null=_GLOBAL_HEAD_DIM)
    kv_heads = config.optional_size("num_global_key_value_heads")
    if "per_layer_config" in config.written:
        written = next((own for key, own in by_layer.items() if key.lstrip("0") == str(index).lstrip("0")), None)
        own = config.as_table("per_layer_config", written)
        if others := own.keys() - _LAYER_KEYS:
            config.note(f"per_layer_config is not supported with {sorted(others)}.")
        return {key: own[key] for key in own.keys() & _LAYER_KEYS}
    if _is_sliding(config, index):
        return {}
    if kv_heads and config.flag("attention_k_eq_v"):
        return {"head_dim": head_dim, "num_key_value_heads": kv_heads}
    return {"head_dim": head_dim}


def _attention(config: Config, index: int) -> Attention:
    sliding = _is_sliding(config, index)
    kv_layer = _kv_layer(config, index)
    keys_as_values = config.flag("attention_k_eq_v") and not sliding
    projections: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")
    if kv_layer is not None:
        projections = ("q_proj",)
    elif keys_as_values:
        projections = ("q_proj", "k_proj")
    rope = rotary(config, parameters_of(config, sliding) or (_LOCAL_ROPE if sliding else _GLOBAL_ROPE))
    bias = config.flag("attention_bias")
    attention = blocks.attention(
        config,
        index,
        qkv_bias=bias,
        output_bias=bias,
        head_norms=True,
        window=blocks.window_if(config, sliding),
        scale=1.0,
        rotary=rope,
        partial_rotary=rope.kind == "proportional",
        projections=projections,
    )
    eps = config.number("rms_norm_eps")
    return replace(attention, value_eps=eps, keys_as_values=keys_as_values, kv_layer=kv_layer)


def _kv_layer(config: Config, index: int) -> int | None:
    """Returns the layer whose keys and values an upper layer takes: the last lower one of its type."""
    first = _first_sharing(config)
    if index < first:
        return None
    alike = [lower for lower in range(first) if _is_sliding(config, lower) == _is_sliding(config, index)]
    if not alike or _own_settings(config, alike[-1]) != _own_settings(config, index):
        config.note(f"num_kv_shared_layers leaves no layer whose keys and values layer {index} could take.")
    return max(alike, default=0)


def _with_experts(config: Config, index: int, dense: Dense) -> DenseAndExperts:
    routed = experts(config, index, _EXPERT_NAMES, width=config.size("moe_intermediate_size"))
    router = BlockNames(config.root, index, "router", "router.")
    return DenseAndExperts(
        dense=dense,
        dense_output_norm=blocks.layer_norm(config, index, "post_feedforward_layernorm_1"),
        experts_norm=blocks.layer_norm(config, index, "pre_feedforward_layernorm_2"),
        experts=replace(routed, router=replace(routed.router, linear_router=True)),
        experts_output_norm=blocks.layer_norm(config, index, "post_feedforward_layernorm_2"),
        router_scale=router.parameter("scale", config.size("hidden_size")),
        expert_scales=router.parameter("per_expert_scale", routed.count),
    )


def _layer_embedding(config: Config) -> LayerEmbedding | None:
    width = config.optional_size("hidden_size_per_layer_input")
    if not width:
        return None
    vocabulary = config.size("vocab_size_per_layer_input")
    if vocabulary < config.size("vocab_size"):
        config.note("vocab_size_per_layer_input must be at least vocab_size.")
    widths = config.size("num_hidden_layers") * width
    names = BlockNames(config.root, None)
    return LayerEmbedding(
        table=names.parameter("embed_tokens_per_layer.weight", vocabulary, widths),
        projection=names.matrix(config.size("hidden_size"), {"per_layer_model_projection": widths}, None),
        norm=norm(config, "per_layer_projection_norm", "per_layer_projection_norm", width),
    )


def _layer_input(config: Config, index: int) -> LayerInput | None:
    width = config.optional_size("hidden_size_per_layer_input")
    if not width:
        return None
    hidden = config.size("hidden_size")
    names = BlockNames(config.root, index)
    return LayerInput(
        activation=blocks.activation(config),
        gate=names.matrix(hidden, {"per_layer_input_gate": width}, None),
        output=names.matrix(width, {"per_layer_projection": hidden}, None),
        norm=blocks.layer_norm(config, index, "post_per_layer_input_norm"),
    )


FAMILY = Family("gemma4_text", "Gemma4ForCausalLM", _DEFAULTS, describe, PACKAGING)
