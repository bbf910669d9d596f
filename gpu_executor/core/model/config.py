"""Reads config.json for the executor. Whatever the decoder would compute wrongly is refused here, by name."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from gpu_executor.core.model.loading.quantization import FourBit, Fp8, read_quantization
from gpu_executor.core.model.rotary import ROPE_TYPES, angle_table, context_limit
from loradock.errors import FailedPrecondition
from loradock.model.comparing import text_settings
from loradock.model.description import Activation, Attention, Model
from loradock.model.families import describe
from loradock.model_files import ModelFiles
from loradock_kernels.activation import Gating
from loradock_kernels.tuning import SEQUENCE_TILE

# By transformers' names.
GATINGS = {"silu": Gating("silu"), "swish": Gating("silu"), "gelu_pytorch_tanh": Gating("gelu")}
_MAX_HEAD_DIM = 512
_MAX_DELTA_KEY_DIM = 128  # a DeltaNet's program holds all of a key's rows of the state in registers
_LONGROPE_FACTORS = ("short_factor", "long_factor")


@dataclass(frozen=True)
class DecoderConfig:
    model: Model
    dtype: torch.dtype | None  # the checkpoint's
    quantization: Fp8 | FourBit | None  # of the checkpoint's projections
    max_positions: int


def read_config(files: ModelFiles) -> DecoderConfig:
    """Describes the model in these files, or refuses it with the setting that the decoder cannot compute."""
    written = files.config()
    model = describe(written)
    mixers = model.attentions
    quantization = read_quantization(files)
    for mixer in mixers:
        _check_rotary(mixer)
    if model.problems:
        raise _refusal(model.problems[0])
    for layer in model.layers:
        _check_activation(layer.feed_forwards[0].activation.function)
    for mixer in mixers:
        _check_attention(mixer)
        _check_scaling(mixer)
    _check_delta_nets(model)
    # All layers read one position for each token.
    switches = {mixer.rotary.switch for mixer in mixers}
    if len(switches) > 1 or (any(switches) and any(mixer.query_scaling for mixer in mixers)):
        raise _refusal("the RoPE type 'longrope' is supported only in all layers, and without llama_4_scaling_beta.")
    return DecoderConfig(
        model=model,
        dtype=_checkpoint_dtype(written),
        quantization=quantization,
        max_positions=min(context_limit(mixer.rotary) for mixer in mixers),
    )


def gating_of(activation: Activation) -> Gating:
    """Returns an MLP's activation as the kernels take it."""
    return GATINGS[activation.function]._replace(limit=activation.limit, slope=activation.slope)


def _checkpoint_dtype(written: Mapping[str, Any]) -> torch.dtype | None:
    """Reads the type. transformers 4 wrote `torch_dtype`, and a vision checkpoint may name only its text model's."""
    names = (level.get(key) for level in (written, text_settings(written)) for key in ("dtype", "torch_dtype"))
    name = next(filter(None, names), None)
    if name is None:
        return None
    dtype = getattr(torch, str(name), None)
    if not isinstance(dtype, torch.dtype):
        raise _refusal(f"dtype must be a type such as 'bfloat16', not {name!r}.")
    return dtype


def _check_rotary(block: Attention) -> None:
    kind = block.rotary.kind
    if kind not in ROPE_TYPES:
        raise _refusal(f"the RoPE type {kind!r} is not supported. loradock computes {', '.join(ROPE_TYPES)}.")
    for key in _LONGROPE_FACTORS if kind == "longrope" else ():
        factors = block.rotary.scaling.get(key)
        if not isinstance(factors, list) or len(factors) != block.rotated_dim // 2:
            raise _refusal(f"the RoPE type 'longrope' needs a {key} of {block.rotated_dim // 2} numbers.")


def _check_scaling(block: Attention) -> None:
    try:
        angle_table(block.rotary, block.head_dim, positions=1)
        context_limit(block.rotary)
    except Exception as error:  # whatever transformers' formulas make of a value that is missing or no number
        cause = " ".join(str(error).split())
        raise _refusal(f"RoPE of type {block.rotary.kind!r} fails on {dict(block.rotary.scaling)}: {cause}") from error


def _check_activation(activation: str) -> None:
    if activation not in GATINGS:
        raise _refusal(f"the activation {activation!r} (hidden_act) is not supported, only {', '.join(GATINGS)}.")


def _check_attention(block: Attention) -> None:
    if block.head_dim % 2 or block.head_dim > _MAX_HEAD_DIM or block.heads % block.kv_heads:
        raise _refusal(
            f"head_dim must be even and at most {_MAX_HEAD_DIM}, and num_attention_heads a multiple of "
            f"num_key_value_heads. They are {block.head_dim}, {block.heads} and {block.kv_heads}."
        )
    if not 0 < block.rotary.fraction <= 1 or block.rotated_dim % 2 or not block.rotated_dim:
        raise _refusal(f"partial_rotary_factor {block.rotary.fraction} must leave an even part of head_dim to rotate.")


def _check_delta_nets(model: Model) -> None:
    if not model.attentions:
        raise _refusal("layer_types has no full_attention layer, and a model without one is not supported.")
    for block in model.delta_nets:
        if block.value_heads % block.key_heads:
            raise _refusal(
                f"linear_num_value_heads must be a multiple of linear_num_key_heads. They are {block.value_heads} "
                f"and {block.key_heads}."
            )
        if block.key_dim > _MAX_DELTA_KEY_DIM:
            raise _refusal(f"linear_key_head_dim must be at most {_MAX_DELTA_KEY_DIM}, not {block.key_dim}.")
        taps = block.convolution.shape[-1]
        if not 2 <= taps <= SEQUENCE_TILE:
            raise _refusal(f"linear_conv_kernel_dim must be from 2 to {SEQUENCE_TILE}, not {taps}.")


def _refusal(cause: str) -> FailedPrecondition:
    return FailedPrecondition(f"config.json: {cause}")
