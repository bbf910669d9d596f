"""Qwen3.5 and 3.6 as they are published: the text model inside a vision checkpoint."""

from loradock.model import vision
from loradock.model.families import qwen3_5_text

FAMILY = qwen3_5_text.FAMILY.inside("qwen3_5", "Qwen3_5ForConditionalGeneration", vision.qwen3_5)
