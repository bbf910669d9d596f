"""Qwen3.5-MoE and 3.6-MoE as they are published: the text model inside a vision checkpoint."""

from loradock.model import vision
from loradock.model.families import qwen3_5_moe_text

FAMILY = qwen3_5_moe_text.FAMILY.inside("qwen3_5_moe", "Qwen3_5MoeForConditionalGeneration", vision.qwen3_5)
