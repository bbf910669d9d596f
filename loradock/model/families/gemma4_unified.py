"""The Gemma 4 that reads images and sound without towers, as it is published."""

from loradock.model import vision
from loradock.model.families import gemma4_unified_text

FAMILY = gemma4_unified_text.FAMILY.inside(
    "gemma4_unified", "Gemma4UnifiedForConditionalGeneration", vision.gemma4_unified
)
