"""SmolVLM and Idefics3: Llama inside a vision checkpoint."""

from dataclasses import replace

from loradock.model import vision
from loradock.model.families import llama
from loradock.model.packaging import Packaging

_ROOT = "model.text_model."
_PACKAGING = Packaging(
    roots=(_ROOT,),
    towers=("vision_model", "connector"),
    left_out=("model.vision_model.", "model.connector."),
    tied=False,
    text_module="text_model",
)
_TEXT = replace(llama.FAMILY, packaging=_PACKAGING, text_models={"llama": llama.FAMILY})
FAMILY = _TEXT.inside("idefics3", "Idefics3ForConditionalGeneration", vision.idefics3, _ROOT)
