"""RoPE's table of angles, from the description of it. transformers supplies the scaled frequencies."""

import torch
from torch import Tensor
from transformers import LlamaConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from loradock.model.description import Rotary

# The other types change their frequencies with the sequence's length, which would invalidate cached keys.
ROPE_TYPES = ("default", "linear", "llama3", "yarn")


def context_limit(rotary: Rotary) -> int:
    if rotary.kind != "yarn":
        return rotary.max_positions
    # Qwen's instructions add the scaling and leave max_position_embeddings as it was.
    scaled = rotary.scaling["original_max_position_embeddings"] * (rotary.scaling["factor"] or 1)
    return max(rotary.max_positions, int(scaled))


def angle_table(rotary: Rotary, rotated_dim: int, positions: int) -> Tensor:
    """fp32 [positions, rotated_dim]: the cosines, then the sines."""
    frequencies, factor = _frequencies(rotary, rotated_dim)
    angles = torch.outer(torch.arange(positions, dtype=torch.float32), frequencies)
    return torch.cat((angles.cos(), angles.sin()), 1) * factor


def _frequencies(rotary: Rotary, rotated_dim: int) -> tuple[Tensor, float]:
    if rotary.kind == "default":
        return 1.0 / rotary.theta ** (torch.arange(0, rotated_dim, 2).float() / rotated_dim), 1.0
    # transformers' formulas take a config, of any family, and read only these keys.
    config = LlamaConfig(
        head_dim=rotated_dim,
        max_position_embeddings=rotary.max_positions,
        rope_parameters={"rope_type": rotary.kind, "rope_theta": rotary.theta, **rotary.scaling},
    )
    frequencies, factor = ROPE_INIT_FUNCTIONS[rotary.kind](config)
    return frequencies, float(factor)
