"""Adapters of every kind and layout that the store serves, each with its reference, and tools to rewrite PEFT files.

for name, case in CASES.items():
    base = case.make_base(folder / "base")            # equal `case.base` means an equal model
    adapter, reference = case.build(folder / name, base)
"""

import json
import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from testkit.models import PROJECTIONS, Reference, make_adapter, make_model
from testkit.qwen3_5 import TEXT_CONFIGS, UNSLOTH_TARGETS, as_tinker, separate_qkv
from testkit.towers import untrained_tower
from testkit.windowed import PHI4_MINI, WINDOWED_CONFIGS

PREFIX = "base_model.model."
FUSED_EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]
BASES = {
    **{name: (name, {}) for name in ("mistral", "qwen2", "qwen3", "phi3", "qwen3_moe", "mixtral")},
    "llama": ("llama", {"tie_word_embeddings": False}),
    "tied": ("llama", {"tie_word_embeddings": True}),
    "biased": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "granite": ("granite", {"tie_word_embeddings": True}),
    # The hidden size is twice the experts' width, as in the real one, so gate_up is square.
    "granitemoe": ("granitemoe", {"intermediate_size": 32, "tie_word_embeddings": True}),
    "granite_4": ("granitemoehybrid", {"tie_word_embeddings": True}),
    "qwen3_5": ("qwen3_5", {"tie_word_embeddings": True}),
    **{name: (name, {}) for name in ("qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text", "qwen3_vl")},
    **{name: (name, {}) for name in ("idefics3", "smolvlm")},
    **{name: (name, {}) for name in WINDOWED_CONFIGS},
    "phi4_mini": ("phi3", PHI4_MINI),
}


def read_adapter(folder):
    """The tensors and the config."""
    return load_file(folder / "adapter_model.safetensors"), json.loads((folder / "adapter_config.json").read_text())


def write_adapter(folder, tensors, config):
    folder.mkdir(parents=True, exist_ok=True)
    copies = {key: tensor.clone(memory_format=torch.contiguous_format) for key, tensor in tensors.items()}
    save_file(copies, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def adapter_files(folder):
    """What `validate` and `pack` take."""
    paths = (path for path in Path(folder).rglob("*") if path.is_file() and path.name != "README.md")
    return {path.relative_to(folder).as_posix(): path for path in paths}


def _noise(*shape):
    return (torch.randn(shape) * 0.1).bfloat16().float()


def peft(rewrite=None, *, after=None, **config):
    """An adapter as PEFT saves it. `rewrite(tensors, config)` changes it before the reference is loaded from it, and
    `after` changes its form once that is done."""

    def build(folder, base):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # PEFT's advice about tied weights
            make_adapter(folder, base, **{"r": 4, "lora_alpha": 6, "target_modules": ["q_proj"]} | config)
            _apply(rewrite, folder)
            reference = Reference(base, folder)
        _apply(after, folder)
        return folder, reference

    return build


def _apply(change, folder):
    if change:
        tensors, config = read_adapter(folder)
        change(tensors, config)
        write_adapter(folder, tensors, config)


def _stacked_pairs(tensors):
    return [(key, key.replace("lora_A", "lora_B")) for key in tensors if ".experts." in key and "lora_A" in key]


def old_layout(tensors, config, experts=3):
    """As PEFT up to 0.19.0 saved fused experts: the factors of the transposed delta."""
    for key_a, key_b in _stacked_pairs(tensors):
        a, b = tensors[key_a].unflatten(0, (experts, -1)), tensors[key_b].unflatten(1, (-1, experts))
        tensors[key_a], tensors[key_b] = b.permute(2, 1, 0).flatten(0, 1), a.permute(2, 1, 0).flatten(1)
    config["peft_version"] = "0.18.1"


def grouped_by_expert(tensors, config, experts=3):
    """As Unsloth packed B: each expert's columns side by side."""
    for _, key_b in _stacked_pairs(tensors):
        tensors[key_b] = tensors[key_b].unflatten(1, (-1, experts)).transpose(1, 2).flatten(1)
    config["lora_B_layout"] = "grouped_by_expert"


def _old_and_grouped(tensors, config):
    old_layout(tensors, config)
    grouped_by_expert(tensors, config)


def _old_without_version(tensors, config):
    old_layout(tensors, config)
    del config["peft_version"]


def _old_version(tensors, config):
    config["peft_version"] = "0.17.0"


def _granite_names(tensors, config):
    """GraniteMoE's names before transformers 5."""
    names = {"experts.base_layer.": "input_linear.", "experts.": "output_linear.", "router.": "router.layer."}
    for key in list(tensors):
        if old := next((name for name in names if name in key), None):
            tensors[key.replace(old, names[old])] = tensors.pop(key)
    config["target_parameters"] = ["input_linear.weight", "output_linear.weight"]


def _one_expert(tensors, config):
    for _, key_b in _stacked_pairs(tensors):
        tensors[key_b] = tensors[key_b] * 8 * (torch.arange(6) % 3 == 1)


def _change_base_copies(tensors, config):
    """Two rows of each saved base weight, to values that no 16-bit type holds."""
    for key in tensors:
        if key.endswith("base_layer.weight"):
            tensors[key][[5, 200]] += 0.123456


def _embedding_copy_only(tensors, config):
    """What save_embedding_layers=True adds without targeting the embedding."""
    del tensors[f"{PREFIX}lm_head.weight"]
    config["modules_to_save"] = None


def _without_head(tensors, config):
    for key in [key for key in tensors if "lm_head" in key]:
        del tensors[key]


def _tinker_names(tensors, config):
    """Tinker has its own name for the head, and saves no copy of it."""
    del tensors[f"{PREFIX}lm_head.base_layer.weight"]
    for key in [key for key in tensors if "lm_head" in key]:
        tensors[key.replace("lm_head", "model.unembed_tokens")] = tensors.pop(key)
    config["target_modules"] = "all-linear"


def per_expert(block="mlp", names=("gate_proj", "up_proj", "down_proj"), experts=(0, 1, 2), ranks=None, **config):
    """One LoRA for each expert's projection, as saved under transformers 4. The reference has them merged in."""

    def build(folder, base):
        torch.manual_seed(0)
        reference, tensors = Reference(base), {}
        for layer in range(2):
            weights = reference.model.get_submodule(f"model.layers.{layer}.mlp.experts")
            for expert in experts:
                rank = (ranks or {}).get(expert, 2)
                scale = 6 / (math.sqrt(rank) if config.get("use_rslora") else rank)
                matrices = *weights.gate_up_proj.data[expert].chunk(2), weights.down_proj.data[expert]
                for name, weight in zip(names, matrices, strict=True):
                    if name:
                        a, b = _noise(rank, weight.shape[1]), _noise(weight.shape[0], rank)
                        path = f"{PREFIX}model.layers.{layer}.{block}.experts.{expert}.{name}"
                        tensors |= {f"{path}.lora_A.weight": a, f"{path}.lora_B.weight": b}
                        weight += scale * b @ a
        pattern = {rf"experts\.{expert}\.\w+": rank for expert, rank in (ranks or {}).items()}
        keys = {"peft_type": "LORA", "r": 2, "lora_alpha": 6, "rank_pattern": pattern} | config
        return write_adapter(folder, tensors, keys), reference

    return build


def _expert_matrices(experts):
    """Views [experts, out, in] of gate, up and down."""
    gate_up, down = experts.gate_up_proj.data, experts.down_proj.data
    if type(experts).__name__ == "GptOssExperts":
        return gate_up.mT[:, 0::2], gate_up.mT[:, 1::2], down.mT
    return *gate_up.chunk(2, 1), down


def unsloth_gpt_oss(folder, base):
    """For bitsandbytes, each expert has two linear layers. The reference has them merged in."""
    torch.manual_seed(0)
    reference = Reference(base)
    tensors = {}
    for layer in range(2):
        block = reference.model.get_submodule(f"model.layers.{layer}.mlp")
        weights = {"router.linear": block.router.weight.data}
        for expert in range(3):
            weights[f"experts.gate_up_projs.{expert}"] = block.experts.gate_up_proj.data[expert].T
            weights[f"experts.down_projs.{expert}"] = block.experts.down_proj.data[expert].T
        for name, weight in weights.items():
            a, b = _noise(2, weight.shape[1]), _noise(weight.shape[0], 2)
            path = f"{PREFIX}model.layers.{layer}.mlp.{name}"
            tensors |= {f"{path}.lora_A.weight": a, f"{path}.lora_B.weight": b}
            weight += 3 * b @ a
    return write_adapter(folder, tensors, {"peft_type": "LORA", "r": 2, "lora_alpha": 6}), reference


def _renamed(old, new):
    def rename(tensors, config):
        for key in list(tensors):
            tensors[key.replace(old, new)] = tensors.pop(key)

    return rename


def tinker_experts(folder, base):
    """Stacked, with the factor on the hidden state's side shared by all experts. The reference has them merged in."""
    torch.manual_seed(0)
    reference = Reference(base)
    tensors = {}
    for layer in range(2):
        gate, up, down = _expert_matrices(reference.model.get_submodule(f"model.layers.{layer}.mlp.experts"))
        for name, weight in {"w1": gate, "w3": up, "w2": down}.items():
            experts, outputs, inputs = weight.shape
            a = _noise(experts if name == "w2" else 1, 2, inputs)
            b = _noise(1 if name == "w2" else experts, outputs, 2)
            path = f"{PREFIX}model.layers.{layer}.mlp.experts.{name}"
            tensors |= {f"{path}.lora_A.weight": a, f"{path}.lora_B.weight": b}
            weight += 3 * b @ a
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 6, "target_modules": "all-linear"}
    return write_adapter(folder, tensors, config), reference


@dataclass(frozen=True)
class Case:
    base: str  # a key of BASES
    build: Callable[[Path, Path], tuple[Path, Reference]]

    def make_base(self, folder):
        model_type, config = BASES[self.base]
        return make_model(folder, model_type, **config)


_VOCABULARY = ["embed_tokens", "lm_head"]
_EXPERTS = {"r": 2, "target_parameters": FUSED_EXPERTS}
_PATTERNS = {
    "rank_pattern": {r"layers\.0\..*_proj": 20, "v_proj": 1, "^model.layers.1.mlp.up_proj": 3, "_proj": 9},
    "alpha_pattern": {"layers.1.self_attn.q_proj": 2.5, "(q|k)_proj": 11},
}
_NORMS = ["norm", "input_layernorm", "post_attention_layernorm", "score"]
_GEMMA_NORMS = ["q_norm", "k_norm", "pre_feedforward_layernorm", "post_feedforward_layernorm"]
_LAYER_INPUT_NORMS = ["per_layer_projection_norm", "post_per_layer_input_norm"]
_EXPERT_NORMS = ["pre_feedforward_layernorm_2", "post_feedforward_layernorm_1", "post_feedforward_layernorm_2"]

CASES = {
    **{
        name: Case(name, peft(target_modules=PROJECTIONS)) for name in ("llama", "mistral", "qwen2", "qwen3", "granite")
    },
    "rslora": Case("llama", peft(use_rslora=True, lora_alpha=4.5)),
    "patterns": Case("llama", peft(target_modules=PROJECTIONS, use_rslora=True, **_PATTERNS)),
    "some-modules": Case("llama", peft(target_modules=r".*0.*(q|k|up)_proj|.*1.*(v|gate)_proj")),
    "lora-bias": Case("qwen2", peft(target_modules=[*PROJECTIONS, "lm_head"], lora_bias=True)),
    "qwen2-all-biases": Case("qwen2", peft(bias="all")),
    "qwen2-lora-biases": Case("qwen2", peft(target_modules=["k_proj", "o_proj"], bias="lora_only")),
    "all-biases": Case("biased", peft(target_modules=["k_proj", "up_proj"], bias="all", lora_bias=True)),
    "tinker-head": Case("tied", peft(after=_tinker_names, target_modules=["q_proj", "lm_head"])),
    "parameter-target": Case("llama", peft(target_parameters=["k_proj.weight"], alpha_pattern={"k_proj.weight": 20})),
    "phi3-fused": Case("phi3", peft(target_modules=["qkv_proj", "o_proj", "gate_up_proj", "down_proj"])),
    "phi3-fused-bias": Case("phi3", peft(target_modules=["qkv_proj"], lora_bias=True, rank_pattern={"qkv_proj": 5})),
    **{
        f"{base}-{name}": Case(base, build)
        for base in ("llama", "tied")
        for name, build in {
            "embedding": peft(target_modules=["embed_tokens"]),
            "head": peft(target_modules=["lm_head"]),
            "embedding-and-head": peft(target_modules=_VOCABULARY),
            "changed-embedding-copy": peft(_change_base_copies, target_modules=["embed_tokens"]),
            "changed-head-copy": peft(_change_base_copies, target_modules=["lm_head"]),
            "unlisted-copy": peft(_embedding_copy_only, modules_to_save=_VOCABULARY),
            "saved-embedding": peft(modules_to_save=["embed_tokens"]),
            "saved-head": peft(modules_to_save=["lm_head"]),
            "saved-both": peft(modules_to_save=_VOCABULARY),
            "saved-embedding-lora-head": peft(modules_to_save=["embed_tokens"], target_modules=["lm_head"]),
            "tokens": peft(trainable_token_indices=[200, 5, 17]),
            "head-tokens": peft(trainable_token_indices={"lm_head": [5, 3]}),
            "tokens-apart": peft(trainable_token_indices={"embed_tokens": [5], "lm_head": [17, 3]}),
            "tokens-alike": peft(trainable_token_indices={"embed_tokens": [5, 3], "lm_head": [5, 3]}),
            "tokens-and-lora-head": peft(trainable_token_indices=[5], target_modules=["lm_head"]),
            "tying-lora": peft(target_modules=_VOCABULARY, ensure_weight_tying=True, alpha_pattern={"lm_head": 3}),
            "tying-saved": peft(modules_to_save=["embed_tokens"], ensure_weight_tying=True),
        }.items()
    },
    "tying-lora-without-head": Case("tied", peft(_without_head, target_modules=_VOCABULARY, ensure_weight_tying=True)),
    "tying-saved-without-head": Case(
        "tied", peft(after=_without_head, modules_to_save=["embed_tokens"], ensure_weight_tying=True)
    ),
    "granite-vocabulary": Case("granite", peft(target_modules=_VOCABULARY)),
    "granite-4": Case("granite_4", peft(target_modules="all-linear")),
    "granite-tokens": Case("granite", peft(trainable_token_indices=[5, 17])),
    "norms": Case("llama", peft(modules_to_save=_NORMS)),
    "qk-norms": Case("qwen3", peft(modules_to_save=["q_norm", "k_norm"])),
    **{
        f"{base}-{name}": Case(base, build)
        for base, router in (("qwen3_moe", "gate"), ("mixtral", "gate"), ("granitemoe", "router"))
        for name, build in {
            "attention": peft(target_modules=["q_proj", "v_proj"]),
            "router": peft(target_parameters=[f"{router}.weight"], alpha_pattern={f"{router}.weight": 12}),
            "experts": peft(**_EXPERTS, rank_pattern={"gate_up_proj": 3}, use_rslora=True),
            "gate-up-only": peft(r=2, target_parameters=FUSED_EXPERTS[:1]),
            "down-only": peft(r=2, target_parameters=FUSED_EXPERTS[1:]),
            "old-experts": peft(after=_old_without_version, **_EXPERTS),
            "old-gate-up-only": peft(after=old_layout, r=2, target_parameters=FUSED_EXPERTS[:1]),
        }.items()
    },
    "experts-by-module-names": Case("qwen3_moe", peft(target_modules=[*PROJECTIONS, "gate"])),
    "grouped-experts": Case("qwen3_moe", peft(after=grouped_by_expert, **_EXPERTS)),
    "old-grouped-experts": Case("qwen3_moe", peft(after=_old_and_grouped, **_EXPERTS)),
    "granitemoe-old-names": Case(
        "granitemoe", peft(after=_granite_names, r=2, target_parameters=[*FUSED_EXPERTS, "router.weight"])
    ),
    "per-expert": Case("qwen3_moe", per_expert(use_rslora=True, ranks={1: 17})),
    "per-expert-up-only": Case("qwen3_moe", per_expert(names=(None, "up_proj", None))),
    "per-expert-mixtral": Case("mixtral", per_expert("block_sparse_moe", ("w1", "w3", "w2"))),
    "one-expert-fused": Case("qwen3_moe", peft(_one_expert, **_EXPERTS)),
    "one-expert-old": Case("qwen3_moe", peft(_one_expert, after=old_layout, **_EXPERTS)),
    "one-expert-grouped": Case("qwen3_moe", peft(_one_expert, after=grouped_by_expert, **_EXPERTS)),
    "one-expert-per-expert": Case("qwen3_moe", per_expert(experts=(1,))),
    **{f"{base}-all-linear": Case(base, peft(untrained_tower, target_modules="all-linear")) for base in TEXT_CONFIGS},
    **{
        f"{base}-{name}": Case(base, build)
        for base in ("qwen3_5", "qwen3_5_moe")
        for name, build in {
            "unsloth": peft(target_modules=UNSLOTH_TARGETS),
            "tinker": peft(separate_qkv, after=as_tinker, r=6, target_modules=["in_proj_qkv", "in_proj_z", "q_proj"]),
        }.items()
    },
    "qwen3_5-vocabulary": Case("qwen3_5", peft(target_modules=_VOCABULARY)),
    "qwen3_5-tokens": Case("qwen3_5", peft(trainable_token_indices=[5, 17])),
    "qwen3_5-norms": Case("qwen3_5_text", peft(modules_to_save=[*_NORMS, "q_norm", "k_norm"])),
    "qwen3_5-decay-only": Case("qwen3_5_text", peft(target_modules=["in_proj_a"], lora_bias=True)),
    "qwen3_5-experts": Case("qwen3_5_moe", peft(r=2, target_parameters=[*FUSED_EXPERTS, "mlp.gate.weight"])),
    "qwen3_5-tinker-experts": Case("qwen3_5_moe_text", tinker_experts),
    "tinker-experts": Case("qwen3_moe", tinker_experts),
    "qwen3_5-per-expert": Case("qwen3_5_moe_text", per_expert()),
    "idefics3-vocabulary": Case("idefics3", peft(target_modules=["embed_tokens"], modules_to_save=["lm_head"])),
    "smolvlm-all-linear": Case("smolvlm", peft(untrained_tower, target_modules="all-linear")),
    "qwen3_vl-vocabulary": Case("qwen3_vl", peft(target_modules=["embed_tokens"], modules_to_save=["lm_head"])),
    **{
        f"{base}-all-linear": Case(base, peft(untrained_tower, target_modules="all-linear"))
        for base in (*WINDOWED_CONFIGS, "phi4_mini")
    },
    **{
        f"{base}-{name}": Case(base, build)
        for base in ("gemma3", "gemma4", "mistral3")
        for name, build in {
            "unsloth": peft(target_modules=UNSLOTH_TARGETS),
            "vocabulary": peft(target_modules=_VOCABULARY),
            "tokens": peft(target_modules=UNSLOTH_TARGETS, trainable_token_indices={"embed_tokens": [5, 17]}),
        }.items()
    },
    # transformers 4 had the text model's own `model` under `language_model`.
    "gemma3-old-names": Case(
        "gemma3", peft(after=_renamed("model.language_model", "language_model.model"), target_modules=UNSLOTH_TARGETS)
    ),
    "gemma3-norms": Case("gemma3_text", peft(modules_to_save=[*_NORMS, *_GEMMA_NORMS])),
    "gemma4-norms": Case("gemma4", peft(target_modules=["per_layer_projection"], modules_to_save=_LAYER_INPUT_NORMS)),
    "gemma4-experts": Case("gemma4_text", peft(**_EXPERTS, target_modules=["router.proj", "k_proj", "up_proj"])),
    "gemma4-experts-norms": Case("gemma4_text", peft(modules_to_save=_EXPERT_NORMS)),
    "gpt_oss-experts": Case("gpt_oss", peft(r=2, target_parameters=[*FUSED_EXPERTS, "router.weight"])),
    "gpt_oss-down-only": Case("gpt_oss", peft(after=_old_version, r=2, target_parameters=FUSED_EXPERTS[1:])),
    "gpt_oss-biases": Case("gpt_oss", peft(target_modules=["k_proj", "o_proj"], bias="lora_only")),
    "gpt_oss-unsloth": Case("gpt_oss", unsloth_gpt_oss),
    "gpt_oss-tinker": Case("gpt_oss", peft(after=_renamed("self_attn", "attn"), target_modules=PROJECTIONS[:4])),
    "gpt_oss-tinker-experts": Case("gpt_oss", tinker_experts),
}
