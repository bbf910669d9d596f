"""gpt-oss: attention with sinks, a window in every other layer, and experts with biases and a clamped SwiGLU."""

from dataclasses import replace

from loradock.model import blocks
from loradock.model.description import Activation, Attention, Experts, Layer, Model
from loradock.model.experts import ExpertNames, experts
from loradock.model.family import Config, Family
from loradock.model.naming import BlockNames
from loradock.model.parts import EXPERT, Matrix
from loradock.model.rotary import ORIGINAL_LENGTH, rotary, written_parameters

_DEFAULTS = {
    "vocab_size": 201088,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_hidden_layers": 36,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "hidden_act": "silu",
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 150_000.0,
    "tie_word_embeddings": False,
    "attention_bias": True,
    "sliding_window": 128,
    "num_local_experts": 128,
    "num_experts_per_tok": 4,
    "swiglu_alpha": 1.702,
    "swiglu_limit": 7.0,
}
_DEFAULT_ROPE = {
    "rope_type": "yarn",
    "factor": 32.0,
    "beta_fast": 32.0,
    "beta_slow": 1.0,
    "truncate": False,
    ORIGINAL_LENGTH: 4096,
}
# For bitsandbytes' sake, Unsloth makes a linear layer of the router and of each expert's two matrices.
_NAMES = ExpertNames(
    routers=("router", "router.linear"),
    whole_gate_up=(f"experts.gate_up_projs.{EXPERT}",),
    whole_down=(f"experts.down_projs.{EXPERT}",),
)


def _model(config: Config) -> Model:
    return blocks.model(config, _layer)


def _layer(config: Config, index: int) -> Layer:
    return blocks.layer(config, index, _attention(config, index), _experts(config, index))


def _attention(config: Config, index: int) -> Attention:
    bias = config.flag("attention_bias")
    attention = blocks.attention(
        config,
        index,
        qkv_bias=bias,
        output_bias=bias,
        window=blocks.window_if(config, blocks.is_sliding(config, index, otherwise=index % 2 == 0)),
        rotary=rotary(config, written_parameters(config) or _DEFAULT_ROPE),
    )
    return replace(
        attention,
        qkv=_with_tinkers_names(attention.qkv),
        output=_with_tinkers_names(attention.output),
        sinks=BlockNames(config.root, index, "self_attn").parameter("sinks", attention.heads),
    )


def _with_tinkers_names(matrix: Matrix) -> Matrix:
    renamed = (replace(target, path=target.path.replace("self_attn", "attn")) for target in matrix.targets)
    return replace(matrix, targets=(*matrix.targets, *renamed))


def _experts(config: Config, index: int) -> Experts:
    routed = experts(config, index, _NAMES, width=config.size("intermediate_size"), bias=True)
    return replace(
        routed,
        activation=Activation("silu", limit=config.number("swiglu_limit"), slope=config.number("swiglu_alpha")),
        gate_up=replace(routed.gate_up, interleaved=True, transposed=True),
        down=replace(routed.down, transposed=True),
    )


FAMILY = Family("gpt_oss", "GptOssForCausalLM", _DEFAULTS, _model)
