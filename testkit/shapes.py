"""Full-size model configs without weights, and random packed adapters for any shape."""

import json
import math

import numpy as np
import safetensors.numpy

from loradock.formats.packed import DTYPES, Entry, PackedAdapter, padded_rank

LLAMA_8B = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500000.0,
}
LLAMA_1B = LLAMA_8B | {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "tie_word_embeddings": True,
}
LLAMA_70B = LLAMA_8B | {
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
}
QWEN3_32B = {
    "model_type": "qwen3",
    "vocab_size": 151936,
    "hidden_size": 5120,
    "intermediate_size": 25600,
    "num_hidden_layers": 64,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 40960,
}
SMOLLM2_135M = {
    "model_type": "llama",
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
}
TINY = LLAMA_8B | {
    "vocab_size": 512,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
QWEN3_30B_A3B = {
    "model_type": "qwen3_moe",
    "vocab_size": 151936,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "moe_intermediate_size": 768,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
}
QWEN3_5_27B = {
    "model_type": "qwen3_5_text",
    "hidden_size": 5120,
    "intermediate_size": 17408,
    "num_hidden_layers": 64,
    "num_attention_heads": 24,
    "num_key_value_heads": 4,
    "linear_num_value_heads": 48,
    "max_position_embeddings": 262144,
}
QWEN3_5_08B = {
    "model_type": "qwen3_5_text",
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "linear_num_value_heads": 16,
    "max_position_embeddings": 262144,
    "tie_word_embeddings": True,
}
# transformers' defaults are these two's sizes.
QWEN3_5_9B = {"model_type": "qwen3_5_text", "max_position_embeddings": 262144}
QWEN3_5_35B_A3B = {"model_type": "qwen3_5_moe_text", "max_position_embeddings": 262144}
GEMMA3_27B = {
    "model_type": "gemma3_text",
    "hidden_size": 5376,
    "intermediate_size": 21504,
    "num_hidden_layers": 62,
    "num_attention_heads": 32,
    "num_key_value_heads": 16,
    "head_dim": 128,
    "sliding_window": 1024,
}
GEMMA4_E2B = {
    "model_type": "gemma4_text",
    "hidden_size": 1536,
    "intermediate_size": 6144,
    "num_hidden_layers": 35,
    "num_key_value_heads": 1,
    "num_kv_shared_layers": 20,
    "use_double_wide_mlp": True,
    "final_logit_softcapping": 30.0,
}
GEMMA4_31B = {
    "model_type": "gemma4_text",
    "hidden_size": 5376,
    "intermediate_size": 21504,
    "num_hidden_layers": 60,
    "num_attention_heads": 32,
    "num_key_value_heads": 16,
    "num_global_key_value_heads": 4,
    "attention_k_eq_v": True,
    "sliding_window": 1024,
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 30.0,
}
GEMMA4_26B_A4B = GEMMA4_31B | {
    "hidden_size": 2816,
    "intermediate_size": 2112,
    "num_hidden_layers": 30,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "num_global_key_value_heads": 2,
    "enable_moe_block": True,
    "num_experts": 128,
    "top_k_experts": 8,
    "moe_intermediate_size": 704,
}
GPT_OSS_20B = {"model_type": "gpt_oss", "num_hidden_layers": 24, "num_local_experts": 32}
MINISTRAL3_8B = {"model_type": "ministral3"}
PHI4_MINI_4B = {
    "model_type": "phi3",
    "vocab_size": 200064,
    "num_attention_heads": 24,
    "num_key_value_heads": 8,
    "partial_rotary_factor": 0.75,
    "max_position_embeddings": 131072,
    "rope_scaling": {"type": "longrope", "short_factor": [1.0] * 48, "long_factor": [2.0] * 48},
    "sliding_window": 262144,
}
# With these, two layers have each kind of mixer.
BOTH_MIXERS = {"full_attention_interval": 2}
BOTH_WINDOWS = {"sliding_window_pattern": 2}


def write_config(folder, config):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def random_adapter(shape, seed, rank=16, dtype="BF16"):
    """On all projections and experts, each of which it changes by about a quarter. Each seed gives other bytes."""
    # Windows of one random array: drawing 40 million numbers for each adapter would take longer than the benchmarks.
    rng = np.random.default_rng(seed)
    rows = padded_rank(rank)
    modules = [module for module in shape.modules.values() if module.kind in ("linear", "experts")]
    widest = max(max(module.in_features, module.out_features) for module in modules)
    most_experts = max(module.experts or 1 for module in modules)
    values = rng.standard_normal((1 + most_experts) * rows * widest, np.float32).astype(DTYPES[dtype])
    scale = np.float32(0.005 / rank**0.5) * (np.arange(rows) < rank)
    entries = []
    tensors = {}
    for module in modules:
        name = module.name
        experts = module.expert_axis
        entries.append(Entry(name, "experts" if experts else "lora", rank, float(scale[0])))
        for part, width in (("a", module.in_features), ("b", module.out_features)):
            size = (*experts, rows, width)
            tensors[f"{name}.{part}"] = values[rng.integers(rows * widest) :][: math.prod(size)].reshape(size)
        tensors[f"{name}.scale"] = np.broadcast_to(scale, (*experts, rows))
    return PackedAdapter(tuple(entries), tensors)


def peft_key(module, factor):
    layer, _, name = module.rpartition(".")
    block = "mlp" if name in ("gate_proj", "up_proj", "down_proj") else "self_attn"
    return f"base_model.model.model.{layer}.{block}.{name}.lora_{factor}.weight"


def write_peft(folder, packed):
    """One of `random_adapter`'s, as PEFT would have saved it."""
    first, tensors = packed.entries[0], {}
    for entry in packed.entries:
        tensors[peft_key(entry.module, "A")] = packed.tensors[f"{entry.module}.a"][: entry.rank]
        tensors[peft_key(entry.module, "B")] = packed.tensors[f"{entry.module}.b"][: entry.rank].T.copy()
    folder.mkdir(exist_ok=True)
    safetensors.numpy.save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": first.rank, "lora_alpha": first.scale * first.rank, "target_modules": ".*_proj"}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def write_classifier(folder, packed, score):
    """Saves one of `random_adapter`'s as PEFT saves a SEQ_CLS adapter. `score` is its head, [labels, hidden]."""
    write_peft(folder, packed)
    weights, config = folder / "adapter_model.safetensors", folder / "adapter_config.json"
    safetensors.numpy.save_file(
        safetensors.numpy.load_file(weights) | {"base_model.model.score.weight": score}, weights
    )
    config.write_text(json.dumps(json.loads(config.read_text()) | {"task_type": "SEQ_CLS"}))
    return folder
