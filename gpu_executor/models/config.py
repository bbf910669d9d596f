"""What config.json says about the maths. Whatever the decoder would compute wrongly is refused here, by name."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from loradock.errors import FailedPrecondition
from loradock.model_files import ModelFiles
from loradock.shapes import ModelShape

# The other types change their frequencies with the sequence's length, which would invalidate cached keys.
_ROPE_TYPES = ("default", "linear", "llama3", "yarn")
_MAX_HEAD_DIM = 256


@dataclass(frozen=True)
class DecoderConfig:
    shape: ModelShape
    dtype: torch.dtype | None  # the checkpoint's
    fp8: bool  # whether the checkpoint's projections are FP8
    fp8_block: tuple[int, int] | None
    max_positions: int
    norm_eps: float
    frequencies: Tensor  # fp32 [head_dim / 2]
    rope_factor: float
    windows: tuple[int, ...]  # for each layer; 0 is full attention
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    attention_scale: float
    embedding_multiplier: float
    residual_multiplier: float
    logits_divisor: float
    experts_per_token: int
    renormalize: bool

    def angles(self, positions: int) -> Tensor:
        """fp32 [positions, head_dim]: RoPE's cosines, then its sines."""
        angles = torch.outer(torch.arange(positions, dtype=torch.float32), self.frequencies)
        return torch.cat((angles.cos(), angles.sin()), 1) * self.rope_factor


def read_config(files: ModelFiles) -> DecoderConfig:
    raw = files.config()
    shape = ModelShape.from_config(raw)
    architecture = shape.architecture
    quantization = raw.pop("quantization_config", None) or {}
    fp8_block = _fp8_block(quantization) if quantization else None
    _check_rope_type(raw.get("rope_scaling") or raw.get("rope_parameters") or {})
    try:
        config = AutoConfig.for_model(**raw)  # fills in the architecture's defaults
    except Exception as error:  # transformers' validators raise classes of their own
        raise FailedPrecondition(f"config.json: {' '.join(str(error).split())}") from error
    if config.hidden_act not in ("silu", "swish"):
        raise FailedPrecondition(f"config.json: hidden_act {config.hidden_act!r} is not supported, only 'silu'.")
    if shape.head_dim % 2 or shape.head_dim > _MAX_HEAD_DIM or shape.num_heads % shape.num_kv_heads:
        raise FailedPrecondition(
            f"config.json: head_dim must be even and at most {_MAX_HEAD_DIM}, and num_attention_heads a multiple of "
            f"num_key_value_heads. They are {shape.head_dim}, {shape.num_heads} and {shape.num_kv_heads}."
        )
    frequencies, rope_factor, max_positions = _rope(config, shape.head_dim)
    experts, multipliers = architecture.experts, architecture.multipliers

    def has(key: str) -> bool:
        """A switch counts only if this architecture knows it: transformers ignores a stray one."""
        return hasattr(type(config), key) and bool(getattr(config, key))

    return DecoderConfig(
        shape=shape,
        dtype=config.dtype,
        fp8=bool(quantization),
        fp8_block=fp8_block,
        max_positions=max_positions,
        norm_eps=float(config.rms_norm_eps),
        frequencies=frequencies,
        rope_factor=rope_factor,
        windows=_windows(config, shape),
        qkv_bias=architecture.qkv_bias or has("attention_bias"),
        output_bias=has("attention_bias"),
        mlp_bias=has("mlp_bias"),
        attention_scale=float(config.attention_multiplier) if multipliers else shape.head_dim**-0.5,
        embedding_multiplier=float(config.embedding_multiplier) if multipliers else 1.0,
        residual_multiplier=float(config.residual_multiplier) if multipliers else 1.0,
        logits_divisor=float(config.logits_scaling) if multipliers else 1.0,
        experts_per_token=config.num_experts_per_tok if experts else 0,
        renormalize=experts is not None and (experts.renormalize_key is None or has(experts.renormalize_key)),
    )


def _check_rope_type(parameters: dict[str, Any]) -> None:
    kind = parameters.get("rope_type") or parameters.get("type") or "default"
    if kind not in _ROPE_TYPES:
        raise FailedPrecondition(
            f"config.json: the RoPE type {kind!r} is not supported. loradock computes {', '.join(_ROPE_TYPES)}."
        )


def _rope(config: Any, head_dim: int) -> tuple[Tensor, float, int]:
    parameters, limit = config.rope_parameters, config.max_position_embeddings
    _check_rope_type(parameters)  # again, because transformers reads Phi-3's `yarn` as `longrope`
    if parameters.get("partial_rotary_factor", 1.0) != 1.0:
        raise FailedPrecondition("config.json: a partial_rotary_factor other than 1 is not supported.")
    kind = parameters.get("rope_type", "default")
    if kind == "default":
        return 1.0 / parameters["rope_theta"] ** (torch.arange(0, head_dim, 2).float() / head_dim), 1.0, limit
    config.head_dim = head_dim
    frequencies, factor = ROPE_INIT_FUNCTIONS[kind](config)
    if kind == "yarn":  # Qwen's instructions add the scaling and leave max_position_embeddings as it was
        limit = max(limit, int(parameters["original_max_position_embeddings"] * (parameters["factor"] or 1)))
    return frequencies, float(factor), limit


def _windows(config: Any, shape: ModelShape) -> tuple[int, ...]:
    window = (config.sliding_window or 0) if shape.architecture.sliding_window else 0
    if not hasattr(type(config), "layer_types"):
        if window and "full_attention" in (getattr(config, "layer_types", None) or ()):
            raise FailedPrecondition(f"config.json: layer_types is not supported for {shape.model_type}.")
        return (window,) * shape.num_layers
    if unknown := set(config.layer_types) - {"full_attention", "sliding_attention"}:
        raise FailedPrecondition(f"config.json: the layer_types {sorted(unknown)} are not supported.")
    return tuple(window if kind == "sliding_attention" else 0 for kind in config.layer_types)


def _fp8_block(quantization: dict[str, Any]) -> tuple[int, int] | None:
    """Refuses all but symmetric E4M3 weights. Returns the size of their scales' blocks, if they have blocks."""
    method = quantization.get("quant_method")
    if method in ("fp8", "fbgemm_fp8") or (method == "modelopt" and quantization.get("quant_algo") == "FP8"):
        blocks = {tuple(quantization.get("weight_block_size") or ())}
    elif method == "compressed-tensors":
        schemes = [group.get("weights") or {} for group in (quantization.get("config_groups") or {}).values()]
        plain = all(
            (scheme.get("type"), scheme.get("num_bits"), scheme.get("symmetric", True)) == ("float", 8, True)
            and scheme.get("strategy") in ("tensor", "channel", "block")
            for scheme in schemes
        )
        extras = quantization.get("transform_config") or quantization.get("sparsity_config")
        blocks = {tuple(scheme.get("block_structure") or ()) for scheme in schemes} if plain and not extras else set()
    else:
        blocks = set()
    if len(blocks) != 1:
        raise FailedPrecondition(
            f"config.json: the quantisation {method!r} ({quantization.get('format') or 'as configured'}) is not "
            "supported. Use a 16-bit checkpoint, or an FP8 one with per-tensor, per-channel or block scales."
        )
    (block,) = blocks
    return (block[0], block[1]) if block else None
