"""Ministral 3 and Mistral Small 3.1 and 3.2 as they are published: a text model inside a vision checkpoint."""

from dataclasses import replace

from loradock.model.families import ministral3, mistral
from loradock.model.packaging import LLAVA_ROOT

_TEXT = replace(
    mistral.FAMILY,
    packaging=ministral3.FAMILY.packaging,
    text_models={"mistral": mistral.FAMILY, "ministral3": ministral3.FAMILY},
)
FAMILY = _TEXT.inside("mistral3", "Mistral3ForConditionalGeneration", None, LLAVA_ROOT)
