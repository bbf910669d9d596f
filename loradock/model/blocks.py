"""Describes blocks under the config keys and tensor names that Llama and its relatives share.

A family's file puts these together, and passes what sets it apart.
"""

from collections.abc import Callable
from dataclasses import replace

from loradock.model.description import Activation, Attention, DeltaNet, Dense, FeedForward, Layer, Mixer, Model, Rotary
from loradock.model.family import Config
from loradock.model.naming import BlockNames, norm
from loradock.model.packaging import head_weight
from loradock.model.parts import Module, RmsNorm, vocabulary_matrix
from loradock.model.rotary import shared_rotary

FULL_LAYERS = {"full_attention", "attention"}  # the second is the older name
_SLIDING_LAYER = "sliding_attention"


def model(config: Config, describe_layer: Callable[[Config, int], Layer], *, norm_offset: float = 0.0) -> Model:
    if config.get("is_causal") is False:
        config.note("is_causal is false, and attention in both directions is not supported.")
    hidden = config.size("hidden_size")
    layers = tuple(describe_layer(config, index) for index in range(config.size("num_hidden_layers")))
    if "per_layer_config" not in config.read and config.get("per_layer_config"):
        config.note("per_layer_config is not supported.")
    vocabulary = config.size("vocab_size")
    embedding = Module("embed_tokens", "embedding", vocabulary, hidden)
    head = Module("lm_head", "head", hidden, vocabulary)
    return Model(
        model_type=config.get("model_type"),
        embedding=vocabulary_matrix(embedding, f"{config.root}embed_tokens.weight"),
        layers=layers,
        norm=norm(config, "norm", "norm", hidden, norm_offset),
        head=vocabulary_matrix(head, head_weight(config.root)),
        declares_tied=config.flag("tie_word_embeddings"),
    )


def layer(config: Config, index: int, mixer: Mixer, feed_forward: FeedForward, *, norm_offset: float = 0.0) -> Layer:
    mixer_norm = layer_norm(config, index, "input_layernorm", norm_offset)
    return Layer(mixer_norm, mixer, layer_norm(config, index, "post_attention_layernorm", norm_offset), feed_forward)


def layer_with_output_norms(
    config: Config, index: int, mixer: Mixer, feed_forward: FeedForward, *, norm_offset: float = 0.0
) -> Layer:
    """Describes a layer with a norm after each block, in which `post_attention_layernorm` is what its name says."""
    return Layer(
        mixer_norm=layer_norm(config, index, "input_layernorm", norm_offset),
        mixer=mixer,
        mixer_output_norm=layer_norm(config, index, "post_attention_layernorm", norm_offset),
        feed_forward_norm=layer_norm(config, index, "pre_feedforward_layernorm", norm_offset),
        feed_forward=feed_forward,
        feed_forward_output_norm=layer_norm(config, index, "post_feedforward_layernorm", norm_offset),
    )


def layer_norm(config: Config, index: int, name: str, offset: float = 0.0) -> RmsNorm:
    path = f"layers.{index}.{name}"
    return norm(config, path, path, config.size("hidden_size"), offset)


def attention(
    config: Config,
    index: int,
    *,
    qkv_bias: bool = False,
    output_bias: bool = False,
    head_norms: bool = False,
    norm_offset: float = 0.0,
    gated: bool = False,
    partial_rotary: bool = False,
    window: int = 0,
    scale: float | None = None,
    fused_as: str | None = None,
    rotary: Rotary | None = None,
    projections: tuple[str, ...] = ("q_proj", "k_proj", "v_proj"),
) -> Attention:
    """Describes a layer's attention.

    `fused_as` names the module of a family that holds queries, keys and values in one.
    `partial_rotary` is for the families in which transformers applies `partial_rotary_factor`.
    """
    hidden = config.size("hidden_size")
    heads = config.size("num_attention_heads")
    kv_heads = config.size("num_key_value_heads", if_null=heads)
    head_dim = config.size("head_dim", if_null=config.defaults.get("head_dim") or hidden // heads)
    rotary = rotary or shared_rotary(config)
    if rotary.fraction != 1 and not partial_rotary:
        config.note("a partial_rotary_factor other than 1 is not supported.")
    block = BlockNames(config.root, index, "self_attn")
    queries = 2 * heads * head_dim if gated else heads * head_dim
    widths = {name: queries if name == "q_proj" else kv_heads * head_dim for name in projections}

    def head_norm(name: str) -> RmsNorm | None:
        return norm(config, block.name(name), block.path(name), head_dim, norm_offset) if head_norms else None

    return Attention(
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        scale=head_dim**-0.5 if scale is None else scale,
        window=window,
        rotary=rotary,
        qkv=block.matrix(hidden, widths, "rows", qkv_bias, fused_as),
        output=block.matrix(heads * head_dim, {"o_proj": hidden}, "columns", output_bias),
        q_norm=head_norm("q_norm"),
        k_norm=head_norm("k_norm") if "k_proj" in projections else None,
        gated=gated,
    )


def delta_net(config: Config, index: int) -> DeltaNet:
    hidden = config.size("hidden_size")
    key_heads = config.size("linear_num_key_heads")
    value_heads = config.size("linear_num_value_heads")
    key_dim = config.size("linear_key_head_dim")
    value_dim = config.size("linear_value_head_dim")
    keys = key_heads * key_dim
    values = value_heads * value_dim
    block = BlockNames(config.root, index, "linear_attn")
    widths = {"in_proj_q": keys, "in_proj_k": keys, "in_proj_v": values}
    fused = block.matrix(hidden, widths, "rows", bias=False, fused_as="in_proj_qkv")
    apart = block.matrix(hidden, widths, "rows", bias=False)  # as Tinker adapts them
    return DeltaNet(
        key_heads=key_heads,
        value_heads=value_heads,
        key_dim=key_dim,
        value_dim=value_dim,
        qkv=replace(fused, targets=fused.targets + apart.targets),
        gate=block.matrix(hidden, {"in_proj_z": values}, "rows", bias=False),
        rates=block.matrix(hidden, {"in_proj_b": value_heads, "in_proj_a": value_heads}, "rows", bias=False),
        output=block.matrix(values, {"out_proj": hidden}, "columns", bias=False),
        norm=norm(config, block.name("gated_norm"), block.path("norm"), value_dim),
        convolution=block.parameter("conv1d.weight", 2 * keys + values, 1, config.size("linear_conv_kernel_dim")),
        log_decay=block.parameter("A_log", value_heads),
        decay_bias=block.parameter("dt_bias", value_heads),
    )


def activation(config: Config) -> Activation:
    return Activation(str(config.get("hidden_activation" if "hidden_activation" in config.defaults else "hidden_act")))


def dense(
    config: Config,
    index: int,
    *,
    bias: bool = False,
    fused_as: str | None = None,
    width: int | None = None,
    names: BlockNames | None = None,
) -> Dense:
    """Describes a layer's MLP. `fused_as` names the module of a family that holds gate and up in one."""
    hidden = config.size("hidden_size")
    width = width or config.size("intermediate_size")
    names = names or BlockNames(config.root, index, "mlp")
    return Dense(
        activation=activation(config),
        gate_up=names.matrix(hidden, {"gate_proj": width, "up_proj": width}, "rows", bias, fused_as),
        down=names.matrix(width, {"down_proj": hidden}, "columns", bias),
    )


def shared_window(config: Config, enabled: bool = True) -> int:
    """Returns the sliding window of a family in which all layers have the same."""
    window = window_if(config, enabled)
    if window and FULL_LAYERS.intersection(_layer_types(config)):
        config.note(f"layer_types is not supported for {config.get('model_type')}.")
    return window


def layer_window(config: Config, index: int, enabled: bool, first_sliding: int) -> int:
    """Returns a layer's sliding window by `layer_types`. Without that key, layers slide from `first_sliding` on."""
    slides = is_sliding(config, index, otherwise=index >= first_sliding)
    return window_if(config, enabled and slides)


def is_sliding(config: Config, index: int, otherwise: bool) -> bool:
    """Returns whether `layer_types` makes the layer slide, or `otherwise` if the config has no such key."""
    types = _layer_types(config)
    if unknown := set(types) - {*FULL_LAYERS, _SLIDING_LAYER}:
        config.note(f"the layer_types {sorted(unknown)} are not supported.")
    return types[index] == _SLIDING_LAYER if index < len(types) else otherwise


def _layer_types(config: Config) -> list[str]:
    return [str(kind) for kind in config.items("layer_types")]


def window_if(config: Config, enabled: bool) -> int:
    return config.integer("sliding_window") if enabled and config.flag("sliding_window") else 0
