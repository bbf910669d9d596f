"""Makes RoPE's table of angles from its description. transformers supplies the scaled frequencies."""

from functools import cache

import torch
from torch import Tensor

from loradock.model.description import Attention, QueryScaling, Rotary
from loradock_kernels.rope import HeadForm

# `dynamic` changes its frequencies with every token, which would invalidate the cached keys each time.
ROPE_TYPES = ("default", "linear", "llama3", "yarn", "longrope", "proportional")


class RotaryTables:
    """The tables that the `rope` kernel reads, on the device. Layers that are alike share them."""

    def __init__(self, max_positions: int, device: torch.device) -> None:
        self._angles = cache(lambda rotary, head_dim: angle_table(rotary, head_dim, max_positions).to(device))
        self._query_scales = cache(lambda scaling: query_scales(scaling, max_positions).to(device))

    def head_form(self, block: Attention) -> HeadForm:
        return HeadForm(
            angles=self._angles(block.rotary, block.head_dim),
            spread=block.rotary.kind == "proportional",
            gated=block.gated,
            kv_parts=len(block.qkv.parts) - 1,
            value_eps=block.value_eps,
            query_scales=self._query_scales(block.query_scaling) if block.query_scaling else None,
        )


def context_limit(rotary: Rotary) -> int:
    """Returns the number of positions that the model is made for."""
    if rotary.kind != "yarn":
        return rotary.max_positions
    # Qwen's instructions add the scaling and leave max_position_embeddings as it was.
    scaled = rotary.scaling["original_max_position_embeddings"] * (rotary.scaling["factor"] or 1)
    return max(rotary.max_positions, int(scaled))


def angle_table(rotary: Rotary, head_dim: int, positions: int) -> Tensor:
    """Returns fp32 [rows, rotated columns]: the cosines, then the sines.

    Row n is position n. With a switch, that holds up to it, and position n of a longer sequence is row switch + n.
    """
    lengths = [rotary.switch, positions] if 0 < rotary.switch < positions else [positions]
    return torch.cat([_angles(rotary, head_dim, length) for length in lengths])


def query_scales(scaling: QueryScaling, positions: int) -> Tensor:
    """Returns the factor of the queries at each position: fp32 [positions]."""
    return 1 + scaling.beta * (torch.arange(positions) // scaling.period).log1p()


def _angles(rotary: Rotary, head_dim: int, length: int) -> Tensor:
    frequencies, factor = _frequencies(rotary, head_dim, length)
    angles = torch.outer(torch.arange(length, dtype=torch.float32), frequencies)
    return torch.cat((angles.cos(), angles.sin()), 1) * factor


def _frequencies(rotary: Rotary, head_dim: int, length: int) -> tuple[Tensor, float]:
    rotated = int(head_dim * rotary.fraction)
    if rotary.kind == "default":
        return 1.0 / rotary.theta ** (torch.arange(0, rotated, 2).float() / rotated), 1.0
    # These imports take seconds, and nothing else in the engine needs them.
    from transformers import LlamaConfig
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    # transformers' formulas take a config, of any family, and read only these keys.
    proportional = {"partial_rotary_factor": rotary.fraction} if rotary.kind == "proportional" else {}
    config = LlamaConfig(
        head_dim=head_dim if proportional else rotated,
        max_position_embeddings=rotary.max_positions,
        rope_parameters={"rope_type": rotary.kind, "rope_theta": rotary.theta, **rotary.scaling, **proportional},
    )
    frequencies, factor = ROPE_INIT_FUNCTIONS[rotary.kind](config, seq_len=length)
    return frequencies[: rotated // 2], float(factor)
