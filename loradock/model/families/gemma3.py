"""Gemma 3 from 4B on: the text model inside a vision checkpoint."""

from loradock.model import vision
from loradock.model.families import gemma3_text
from loradock.model.packaging import LLAVA_ROOT

FAMILY = gemma3_text.FAMILY.inside("gemma3", "Gemma3ForConditionalGeneration", vision.gemma3, LLAVA_ROOT)
