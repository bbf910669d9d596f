"""The families that loradock serves. Each file here is one, and is found by being here."""

import importlib
import pkgutil
from collections.abc import Container, Mapping
from dataclasses import replace
from typing import Any

from loradock.errors import FailedPrecondition
from loradock.model.description import Model
from loradock.model.family import Config, Family

_CLASSIFIERS = ("ForSequenceClassification", "ForTokenClassification", "ForQuestionAnswering")


def served_families() -> dict[str, Family]:
    """Returns the families by the `model_type` of config.json."""
    files = [importlib.import_module(f"{__name__}.{file.name}") for file in pkgutil.iter_modules(__path__)]
    return {file.FAMILY.model_type: file.FAMILY for file in files}


def describe(written: Mapping[str, Any], checkpoint: Container[str] = ()) -> Model:
    """Returns the model that the contents of a config.json stand for.

    Some families' tensors go by two sets of names. `checkpoint` has those of the tensors that are to be read.
    """
    family = family_of(written)
    packaging = family.packaging
    config = Config(packaging.text_settings(written), family.defaults, packaging.root_in(checkpoint))
    model = family.describe(config)
    outer = Config(written, {})
    vision = family.describe_vision(outer, config) if family.describe_vision else None
    return replace(
        model,
        vision=None if outer.problems else vision,
        model_type=family.model_type,
        towers=packaging.towers,
        left_out=(*packaging.left_out, *(f"{config.root}{path}." for path in model.unused)),
        problems=tuple(config.problems),
    )


def unread_keys(written: Mapping[str, Any]) -> list[str]:
    """Returns the keys that a config.json sets, at either level, and that have no part in its description."""
    family = family_of(written)
    config = Config(family.packaging.text_settings(written), family.defaults)
    family.describe(config)
    unread = config.written.keys() - config.read - family.defaults.keys()
    outer = family.packaging.outer_settings(written)
    return sorted({key for key in unread if config.written[key]} | {key for key in outer if outer[key]})


def family_of(written: Mapping[str, Any]) -> Family:
    """Returns the family of a config.json. One that is not served is refused."""
    families = served_families()
    model_type = written.get("model_type")
    family = families.get(str(model_type))
    classes = written.get("architectures") or []
    classifiers = [name for name in classes if str(name).endswith(_CLASSIFIERS)]
    if classifiers and not (family and family.class_name in classes):
        raise FailedPrecondition(
            f"config.json: {classifiers[0]!r} is a classifier or a reward model, and loradock generates text. Serve "
            "the language model that it was made from."
        )
    if family is None or (classes and family.class_name not in classes):
        served = ", ".join(known.class_name for known in families.values())
        raise FailedPrecondition(
            f"config.json: the architecture {classes or ''} with model_type {model_type!r} is not supported. "
            f"loradock serves {served}."
        )
    return family.for_config(written)
