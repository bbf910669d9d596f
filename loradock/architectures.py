"""The architectures that loradock serves, each as its differences from Llama."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Experts:
    """Where a mixture-of-experts block keeps its parts. Paths are alternatives: transformers 5 renamed several."""

    blocks: tuple[str, ...]  # under a layer
    routers: tuple[str, ...]  # under the block
    projections: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")  # under `experts.N`
    stacked: tuple[str, str] | None = None  # gate_up and down of all experts at once, under the block
    width_key: str = "intermediate_size"
    renormalize_key: str | None = None  # the config's switch; without one, the chosen weights always sum to 1


@dataclass(frozen=True)
class Architecture:
    class_name: str
    qk_norm: bool = False  # an RMS norm on each query and key head
    qkv_bias: bool = False  # always; other biases follow `attention_bias` and `mlp_bias`
    fused: bool = False  # checkpoints and adapters have qkv_proj and gate_up_proj
    multipliers: bool = False  # the config scales embedding, attention, residual and logits
    sliding_window: bool = False  # the config's `sliding_window` and `layer_types` apply
    default_head_dim: int | None = None
    experts: Experts | None = None


# By the `model_type` of config.json.
ARCHITECTURES = {
    "llama": Architecture("LlamaForCausalLM"),
    "mistral": Architecture("MistralForCausalLM", sliding_window=True),
    "qwen2": Architecture("Qwen2ForCausalLM", qkv_bias=True, sliding_window=True),
    "qwen3": Architecture("Qwen3ForCausalLM", qk_norm=True, sliding_window=True, default_head_dim=128),
    "phi3": Architecture("Phi3ForCausalLM", fused=True, sliding_window=True),
    "granite": Architecture("GraniteForCausalLM", multipliers=True),
    "qwen3_moe": Architecture(
        "Qwen3MoeForCausalLM",
        qk_norm=True,
        sliding_window=True,
        experts=Experts(("mlp",), ("gate",), width_key="moe_intermediate_size", renormalize_key="norm_topk_prob"),
    ),
    "mixtral": Architecture(
        "MixtralForCausalLM",
        sliding_window=True,
        experts=Experts(("mlp", "block_sparse_moe"), ("gate",), projections=("w1", "w3", "w2")),
    ),
    "granitemoe": Architecture(
        "GraniteMoeForCausalLM",
        multipliers=True,
        experts=Experts(("block_sparse_moe",), ("router", "router.layer"), stacked=("input_linear", "output_linear")),
    ),
}
