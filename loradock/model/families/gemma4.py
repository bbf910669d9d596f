"""Gemma 4 as it is published: the text model inside a checkpoint for images and sound."""

from loradock.model import vision
from loradock.model.families import gemma4_text

FAMILY = gemma4_text.FAMILY.inside("gemma4", "Gemma4ForConditionalGeneration", vision.gemma4)
