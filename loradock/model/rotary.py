"""Reads RoPE's settings from a config.json."""

from collections.abc import Mapping
from typing import Any

from loradock.model.description import Rotary
from loradock.model.family import Config

ORIGINAL_LENGTH = "original_max_position_embeddings"
_COMMON_KEYS = ("rope_type", "type", "rope_theta", "partial_rotary_factor")
_IMAGE_KEYS = ("mrope_section", "mrope_interleaved")  # they share out axes, on all of which text has one position
_WITH_ORIGINAL_LENGTH = ("llama3", "yarn", "longrope")


def written_parameters(config: Config) -> dict[str, Any]:
    """Returns RoPE's settings: transformers 5's `rope_parameters`, or 4's `rope_scaling` and the keys beside it."""
    return config.table("rope_scaling") or config.table("rope_parameters")


def shared_rotary(config: Config) -> Rotary:
    """Describes the RoPE of a family in which all layers have the same."""
    return rotary(config, written_parameters(config))


def rotary(config: Config, parameters: Mapping[str, Any]) -> Rotary:
    if any(isinstance(value, dict) for value in parameters.values()):
        config.note(f"RoPE parameters by layer type are not supported for {config.get('model_type')}.")
    max_positions = config.integer("max_position_embeddings")
    kind = str(parameters.get("rope_type") or parameters.get("type") or "default")
    theta = parameters.get("rope_theta", config.get("rope_theta"))
    fraction = parameters.get("partial_rotary_factor", config.get("partial_rotary_factor"))
    scaling = {key: value for key, value in parameters.items() if key not in _COMMON_KEYS + _IMAGE_KEYS}
    if kind in _WITH_ORIGINAL_LENGTH:
        length = config.get(ORIGINAL_LENGTH) or scaling.get(ORIGINAL_LENGTH, max_positions)
        scaling[ORIGINAL_LENGTH] = config.as_count(ORIGINAL_LENGTH, length)
    return Rotary(
        kind=kind,
        theta=config.as_number("rope_theta", theta),
        fraction=1.0 if fraction is None else config.as_number("partial_rotary_factor", fraction),
        max_positions=max_positions,
        scaling=scaling,
    )


def parameters_of(config: Config, sliding: bool) -> dict[str, Any]:
    """Returns a layer's settings in a family whose `rope_parameters` has one set for each type of layer."""
    kind = "sliding_attention" if sliding else "full_attention"
    return config.as_table(f"rope_parameters.{kind}", config.table("rope_parameters").get(kind))
