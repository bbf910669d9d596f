"""Qwen3.5 and 3.6: most layers are Gated DeltaNets, and the others have gated attention with partial rotary."""

from loradock.model import blocks
from loradock.model.description import Layer, Mixer, Model
from loradock.model.family import Config, Family
from loradock.model.packaging import Packaging

NORM_OFFSET = 1.0
# A text model that transformers took out of a vision checkpoint is saved again under the names that it had there.
PACKAGING = Packaging(
    roots=("model.", "model.language_model."),
    towers=("visual",),
    # Some releases of transformers save the tower under the text model.
    left_out=("model.visual.", "visual.", "model.language_model.visual.", "mtp."),
)
SHARED_DEFAULTS = {
    "vocab_size": 248320,
    "num_attention_heads": 16,
    "hidden_act": "silu",
    "max_position_embeddings": 32768,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10_000.0,
    "partial_rotary_factor": 0.25,
    "tie_word_embeddings": False,
    "head_dim": 256,
    "attention_bias": False,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}
_DEFAULTS = SHARED_DEFAULTS | {
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 32,
    "num_key_value_heads": 4,
}
_LINEAR = "linear_attention"
_FULL = "full_attention"
_FULL_INTERVAL = 4


def _model(config: Config) -> Model:
    return blocks.model(config, _layer, norm_offset=NORM_OFFSET)


def _layer(config: Config, index: int) -> Layer:
    return blocks.layer(config, index, mixer(config, index), blocks.dense(config, index), norm_offset=NORM_OFFSET)


def mixer(config: Config, index: int) -> Mixer:
    # Published configs have these two keys. transformers reads neither, and other programs read both.
    if config.get("attn_output_gate") is False:
        config.note("attn_output_gate is false, and attention without its gate is not supported.")
    if config.get("output_gate_type") not in (None, "silu", "swish"):
        config.note(f"output_gate_type {config.get('output_gate_type')!r} is not supported, only 'swish'.")
    if _layer_types(config)[index] == _LINEAR:
        return blocks.delta_net(config, index)
    bias = config.flag("attention_bias")
    return blocks.attention(
        config,
        index,
        qkv_bias=bias,
        output_bias=bias,
        head_norms=True,
        norm_offset=NORM_OFFSET,
        gated=True,
        partial_rotary=True,
    )


def _layer_types(config: Config) -> list[str]:
    count = config.size("num_hidden_layers")
    interval = config.size("full_attention_interval", if_null=_FULL_INTERVAL)
    written = config.items("layer_types")
    if len(written) == count and all(kind in (_LINEAR, _FULL) for kind in written):
        return written
    if written:
        config.note(f"layer_types must be {_LINEAR!r} or {_FULL!r} for each of the {count} layers.")
    return [_LINEAR if (index + 1) % interval else _FULL for index in range(count)]


FAMILY = Family("qwen3_5_text", "Qwen3_5ForCausalLM", _DEFAULTS, _model, PACKAGING)
