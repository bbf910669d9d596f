"""Finds the settings in which another config.json describes other maths than a base's.

Releases of transformers spell the same model in different ways, so it compares descriptions and not files.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from loradock.errors import FailedPrecondition
from loradock.model.description import Model
from loradock.model.families import family_of
from loradock.model.family import Config, Family

ROPE_SCALING = "rope_scaling"
# Each release writes some of these in place of the others, so they count together.
ROPE_KEYS = ("rope_parameters", ROPE_SCALING, "rope_theta", "rope_local_base_freq", "partial_rotary_factor")
_SCALED_BY_LENGTH = ("yarn", "longrope")  # with any other RoPE, max_position_embeddings is only a limit
_LAYERS = "num_hidden_layers"
_TIED = "tie_word_embeddings"


def text_settings(written: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the text model's settings, from a config.json of any family."""
    inner = written.get("text_config")
    if not isinstance(inner, dict):
        return dict(written)
    return inner | {key: written[key] for key in (_TIED,) if key in written}


def differing_keys(base: Mapping[str, Any], other: Mapping[str, Any]) -> list[str]:
    """Returns the keys by which `other` changes the maths. A key that it omits counts as the base's.

    The vocabulary's size is left out, since an adapter's tensors give that.
    """
    family = family_of(base)
    ours = dict(family.packaging.text_settings(base))
    theirs = text_settings(other)
    types = [settings["model_type"] for settings in (other, theirs) if settings.get("model_type")]
    if types and base["model_type"] not in types and ours.get("model_type") not in types:
        return ["model_type"]
    config = Config(ours, family.defaults)
    model = replace(family.describe(config), problems=tuple(config.problems))
    if theirs.get(_LAYERS, len(model.layers)) != len(model.layers):  # it could be too many to describe
        return [_LAYERS]
    for key in ("model_type", "vocab_size"):
        theirs.pop(key, None)
    if not any(attention.rotary.kind in _SCALED_BY_LENGTH for attention in model.attentions):
        theirs.pop("max_position_embeddings", None)
    own_rope = {key: theirs.pop(key) for key in ROPE_KEYS if key in theirs}
    keys = _other_keys(family, ours, theirs)
    if own_rope:
        without_rope = {key: value for key, value in ours.items() if key not in ROPE_KEYS}
        keys += _rope_keys(model, _describe(family, without_rope | own_rope))
    return sorted(keys)


def _other_keys(family: Family, ours: dict[str, Any], theirs: dict[str, Any]) -> list[str]:
    read: set[str] = set()
    expected = _describe(family, ours, read)
    merged = ours | theirs
    found = _describe(family, merged, read)
    if found == expected:
        return []
    changed = [key for key in read & theirs.keys() if key not in ours or ours[key] != theirs[key]]

    def without(key: str) -> dict[str, Any]:
        return ours | {name: value for name, value in theirs.items() if name != key}

    def matters(key: str) -> bool:
        return _describe(family, ours | {key: theirs[key]}) != expected or _describe(family, without(key)) != found

    return list(filter(matters, changed)) or changed


def _rope_keys(base: Model, other: Model | None) -> list[str]:
    """Names the difference as transformers 4 would, however the files spell it."""
    if other is None or other.problems != base.problems:
        return [ROPE_SCALING]
    keys = set()
    for ours, theirs in zip(base.attentions, other.attentions, strict=True):
        if ours.rotary.theta != theirs.rotary.theta:
            keys.add("rope_theta")
        if ours.rotary != replace(theirs.rotary, theta=ours.rotary.theta):
            keys.add(ROPE_SCALING)
    return list(keys)


def _describe(family: Family, settings: Mapping[str, Any], read: set[str] | None = None) -> Model | None:
    """Returns the model that the settings describe, or None. The keys that were looked at are added to `read`."""
    config = Config(settings, family.defaults)
    if read is not None:
        config.read = read
    try:
        return replace(family.describe(config), problems=tuple(config.problems))
    except FailedPrecondition:
        return None
