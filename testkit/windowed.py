"""Tiny Gemma 3, Gemma 4, gpt-oss, Ministral 3 and Phi-4-mini configs, with the published ones' odd ratios.

Their windows, and the lengths at which RoPE changes, are short enough for the tests' prompts to pass them.
"""

SLIDING = "sliding_attention"
FULL = "full_attention"

# As in the 27B, heads times their width is not the hidden size, nor is the scale that of the width.
_GEMMA3 = {
    "num_hidden_layers": 3,
    "layer_types": [SLIDING, FULL, SLIDING],
    "sliding_window": 9,
    "head_dim": 24,
    "query_pre_attn_scalar": 21,
    "rope_parameters": {
        SLIDING: {"rope_type": "default", "rope_theta": 100.0},
        FULL: {"rope_type": "linear", "factor": 8.0, "rope_theta": 10_000.0},
    },
    "tie_word_embeddings": True,
}
_GEMMA4 = {
    "sliding_window": 9,
    "head_dim": 16,
    "global_head_dim": 32,
    "final_logit_softcapping": 3.0,
    "pad_token_id": 0,
    "tie_word_embeddings": True,
}
# E2B: one KV head, an input for each layer, and upper layers that share keys and have a wider dense block.
GEMMA4_SMALL = _GEMMA4 | {
    "num_hidden_layers": 4,
    "layer_types": [SLIDING, FULL] * 2,
    "num_key_value_heads": 1,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 16,
    "vocab_size_per_layer_input": 272,
}
# 31B: fewer KV heads in the global layers, whose keys are their values.
_GEMMA4_LARGE = _GEMMA4 | {"layer_types": [SLIDING, FULL], "attention_k_eq_v": True, "num_global_key_value_heads": 1}
# 26B-A4B: experts a third as wide as the dense block beside them.
GEMMA4_EXPERTS = _GEMMA4_LARGE | {
    "hidden_size_per_layer_input": 0,
    "enable_moe_block": True,
    "num_experts": 3,
    "top_k_experts": 2,
    "moe_intermediate_size": 32,
}
# The experts are as wide as the hidden state, so `down_proj` is square.
_GPT_OSS = {
    "intermediate_size": 64,
    "num_attention_heads": 8,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "num_local_experts": 3,
    "num_experts_per_tok": 2,
    "sliding_window": 8,
    "swiglu_limit": 1.0,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 1500.0,
        "factor": 32.0,
        "truncate": False,
        "original_max_position_embeddings": 32,
    },
}
_MINISTRAL3 = {
    "head_dim": 24,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 1000.0,
        "factor": 64.0,
        "original_max_position_embeddings": 16,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
        "llama_4_scaling_beta": 0.4,
    },
}
LONGROPE_SWITCH = 35
PHI4_MINI = {
    "hidden_size": 96,
    "num_attention_heads": 6,
    "partial_rotary_factor": 0.75,
    "original_max_position_embeddings": LONGROPE_SWITCH,
    "rope_parameters": {
        "rope_type": "longrope",
        "rope_theta": 1000.0,
        "short_factor": [1.0, 1.0, 1.1, 1.2, 1.3, 1.4],
        "long_factor": [1.0, 2.0, 4.0, 8.0, 16.0, 32.0],
    },
    "sliding_window": 262144,
    "tie_word_embeddings": True,
}
WINDOWED_CONFIGS = {
    "gemma3": _GEMMA3,
    "gemma3_text": _GEMMA3,
    "gemma4": GEMMA4_SMALL,
    "gemma4_text": GEMMA4_EXPERTS,
    "gemma4_unified": _GEMMA4_LARGE,
    "gemma4_unified_text": _GEMMA4_LARGE,
    "gpt_oss": _GPT_OSS,
    "ministral3": _MINISTRAL3,
    "mistral3": _MINISTRAL3 | {"text_model_type": "ministral3", "tie_word_embeddings": True},
}
