"""SmolVLM2, which is SmolVLM under another name as far as text and images go."""

from dataclasses import replace

from loradock.model.families import idefics3

FAMILY = replace(idefics3.FAMILY, model_type="smolvlm", class_name="SmolVLMForConditionalGeneration")
