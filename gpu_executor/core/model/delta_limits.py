"""Refuses, by the setting's name, the DeltaNets that the kernels cannot compute."""

from loradock.errors import FailedPrecondition
from loradock.model.description import Model
from loradock_kernels.tuning import SEQUENCE_TILE

_MAX_HEAD_DIM = 128  # a program holds all of a key's rows of the state in registers


def check_delta_nets(model: Model) -> None:
    if not model.attentions:
        raise _refusal("layer_types has no full_attention layer, and a model without one is not supported.")
    for block in model.delta_nets:
        if block.value_heads % block.key_heads:
            raise _refusal(
                f"linear_num_value_heads must be a multiple of linear_num_key_heads. They are {block.value_heads} "
                f"and {block.key_heads}."
            )
        if block.key_dim > _MAX_HEAD_DIM:
            raise _refusal(f"linear_key_head_dim must be at most {_MAX_HEAD_DIM}, not {block.key_dim}.")
        taps = block.convolution.shape[-1]
        if not 2 <= taps <= SEQUENCE_TILE:
            raise _refusal(f"linear_conv_kernel_dim must be from 2 to {SEQUENCE_TILE}, not {taps}.")


def _refusal(cause: str) -> FailedPrecondition:
    return FailedPrecondition(f"config.json: {cause}")
