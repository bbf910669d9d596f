"""The text model of the Gemma 4 without towers. It has neither experts nor inputs for each layer."""

from loradock.model.description import Model
from loradock.model.families.gemma4_text import PACKAGING, SHARED_DEFAULTS, describe
from loradock.model.family import Config, Family

_DEFAULTS = SHARED_DEFAULTS | {
    "max_position_embeddings": 262144,
    "sliding_window": 1024,
    "use_bidirectional_attention": "vision",
}


def _model(config: Config) -> Model:
    with config.overridden({"hidden_size_per_layer_input": 0, "enable_moe_block": False}):
        return describe(config)


FAMILY = Family("gemma4_unified_text", "Gemma4UnifiedForCausalLM", _DEFAULTS, _model, PACKAGING)
