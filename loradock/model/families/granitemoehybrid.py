"""Granite 4 without Mamba layers and experts, such as granite-4.0-micro: Granite with gate and up in one module."""

from loradock.model import blocks
from loradock.model.description import Dense, Layer, Model
from loradock.model.families import granite
from loradock.model.family import Config, Family
from loradock.model.naming import BlockNames

_DEFAULTS = {
    **{key: value for key, value in granite.FAMILY.defaults.items() if key not in ("intermediate_size", "mlp_bias")},
    "shared_intermediate_size": 1024,
    "num_local_experts": 8,
    "position_embedding_type": None,
    "layer_types": None,
}
# A dense config has these too. They shape only the parts that it lacks, or its training.
_UNUSED_KEYS = (
    *("intermediate_size", "num_experts_per_tok", "time_step_limit", "init_method", "normalization_function"),
    *("mamba_n_heads", "mamba_n_groups", "mamba_d_state", "mamba_d_head", "mamba_d_conv", "mamba_expand"),
    *("mamba_chunk_size", "mamba_conv_bias", "mamba_proj_bias"),
)


def _model(config: Config) -> Model:
    config.read.update(_UNUSED_KEYS)
    types = [str(kind) for kind in config.items("layer_types")]
    has_only_attention = len(types) >= config.size("num_hidden_layers") and blocks.FULL_LAYERS.issuperset(types)
    has_experts = config.optional_size("num_local_experts")
    if has_experts or not has_only_attention or config.get("position_embedding_type") != "rope":
        config.note(
            "Granite 4 is supported only without Mamba layers and experts: all layer_types must be 'attention', "
            "num_local_experts 0 and position_embedding_type 'rope'. Use a model without -h- in its name."
        )
    return granite.with_multipliers(config, blocks.model(config, _layer))


def _layer(config: Config, index: int) -> Layer:
    attention = granite.scaled_attention(config, index)
    hidden = config.size("hidden_size")
    width = config.size("shared_intermediate_size")
    names = BlockNames(config.root, index, "shared_mlp")
    dense = Dense(
        activation=blocks.activation(config),
        gate_up=names.matrix(hidden, {"gate_proj": width, "up_proj": width}, "rows", fused_as="input_linear"),
        down=names.matrix(width, {"down_proj": hidden}, "columns", fused_as="output_linear"),
    )
    return blocks.layer(config, index, attention, dense)


FAMILY = Family("granitemoehybrid", "GraniteMoeHybridForCausalLM", _DEFAULTS, _model)
