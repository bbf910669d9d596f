"""Tiny models and PEFT adapters whose every value follows from a name, on any machine and with any library.

The records depend on these values: add bases and kinds, but change none.
"""

import hashlib
import json
import math
from dataclasses import dataclass, field

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

VOCABULARY = 272
HIDDEN = 64
WIDTH = 96  # of a dense layer and of an expert
LAYERS = 2
HEADS = 4
KV_HEADS = 2
EXPERTS = 3
TRAINED_TOKENS = [200, 5, 17]

_GRANITE = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.2,
    "residual_multiplier": 0.6,
    "logits_scaling": 0.7,
}
_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}


def noise(name, *shape, dtype=np.float32):
    """Multiples of 2**-17 between -0.25 and 0.25, rounded to `dtype`."""
    stream = hashlib.shake_256(name.encode()).digest(2 * math.prod(shape))
    values = np.frombuffer(stream, "<i2").astype(np.float32) / 2**17
    return values.reshape(shape).astype(dtype)


@dataclass(frozen=True)
class Base:
    """A family as its own checkpoints have it. This says so independently of loradock's description."""

    model_type: str
    class_name: str
    config: dict = field(default_factory=dict)
    biased: tuple[str, ...] = ()
    head_norms: bool = False
    fused: bool = False
    router: str | None = None  # under a layer; a base with one has experts
    expert_parts: tuple[str, ...] = ()  # gate, up and down; none if the checkpoint stacks the experts

    @property
    def tied(self):
        return self.config.get("tie_word_embeddings", False)

    @property
    def head_dim(self):
        return self.config.get("head_dim", HIDDEN // HEADS)

    @property
    def expert_block(self):
        return self.router.partition(".")[0]

    def projections(self):
        """(outputs, inputs) by path under a layer, without the router and the experts."""
        queries = HEADS * self.head_dim
        keys = KV_HEADS * self.head_dim
        shapes = {"self_attn.o_proj": (HIDDEN, queries)}
        if self.fused:
            shapes["self_attn.qkv_proj"] = (queries + 2 * keys, HIDDEN)
            shapes["mlp.gate_up_proj"] = (2 * WIDTH, HIDDEN)
        else:
            shapes["self_attn.q_proj"] = (queries, HIDDEN)
            shapes["self_attn.k_proj"] = (keys, HIDDEN)
            shapes["self_attn.v_proj"] = (keys, HIDDEN)
        if not (self.fused or self.router):
            shapes["mlp.gate_proj"] = (WIDTH, HIDDEN)
            shapes["mlp.up_proj"] = (WIDTH, HIDDEN)
        if not self.router:
            shapes["mlp.down_proj"] = (HIDDEN, WIDTH)
        return shapes

    def experts(self):
        """Likewise for each expert's own projections."""
        shapes = [(WIDTH, HIDDEN), (WIDTH, HIDDEN), (HIDDEN, WIDTH)]
        return {
            f"{self.expert_block}.experts.{expert}.{part}": shapes[position]
            for expert in range(EXPERTS)
            for position, part in enumerate(self.expert_parts)
        }

    def norms(self):
        """Widths by full path."""
        widths = {"input_layernorm": HIDDEN, "post_attention_layernorm": HIDDEN}
        if self.head_norms:
            widths |= {"self_attn.q_norm": self.head_dim, "self_attn.k_norm": self.head_dim}
        return _in_each_layer(widths) | {"model.norm": HIDDEN}


BASES = {
    "llama": Base("llama", "LlamaForCausalLM"),
    "llama-tied": Base("llama", "LlamaForCausalLM", {"tie_word_embeddings": True, "rope_scaling": _LLAMA3_ROPE}),
    "mistral": Base("mistral", "MistralForCausalLM", {"sliding_window": 24}),
    "qwen2": Base("qwen2", "Qwen2ForCausalLM", {"rope_scaling": _YARN}, biased=("q_proj", "k_proj", "v_proj")),
    "qwen3": Base("qwen3", "Qwen3ForCausalLM", {"head_dim": 32}, head_norms=True),
    "phi3": Base("phi3", "Phi3ForCausalLM", fused=True),
    "granite": Base("granite", "GraniteForCausalLM", {"tie_word_embeddings": True, **_GRANITE}),
    "qwen3_moe": Base(
        "qwen3_moe",
        "Qwen3MoeForCausalLM",
        {"num_experts": EXPERTS, "num_experts_per_tok": 2, "moe_intermediate_size": WIDTH, "norm_topk_prob": False},
        head_norms=True,
        router="mlp.gate",
        expert_parts=("gate_proj", "up_proj", "down_proj"),
    ),
    "mixtral": Base(
        "mixtral",
        "MixtralForCausalLM",
        {"num_local_experts": EXPERTS, "num_experts_per_tok": 2},
        router="block_sparse_moe.gate",
        expert_parts=("w1", "w3", "w2"),
    ),
    "granitemoe": Base(
        "granitemoe",
        "GraniteMoeForCausalLM",
        {"num_local_experts": EXPERTS, "num_experts_per_tok": 2, "tie_word_embeddings": True, **_GRANITE},
        router="block_sparse_moe.router.layer",
    ),
}


def _in_each_layer(by_path):
    return {f"model.layers.{layer}.{path}": value for layer in range(LAYERS) for path, value in by_path.items()}


def _checkpoint(base):
    matrices = base.projections()
    if base.router:
        matrices[base.router] = (EXPERTS, HIDDEN)
        matrices |= base.experts()
    if base.router and not base.expert_parts:
        matrices[f"{base.expert_block}.input_linear"] = (EXPERTS, 2 * WIDTH, HIDDEN)
        matrices[f"{base.expert_block}.output_linear"] = (EXPERTS, HIDDEN, WIDTH)
    matrices = _in_each_layer(matrices)
    matrices["model.embed_tokens"] = (VOCABULARY, HIDDEN)
    if not base.tied:
        matrices["lm_head"] = (VOCABULARY, HIDDEN)

    tensors = {}
    for path, shape in matrices.items():
        tensors[f"{path}.weight"] = noise(path, *shape)
        if path.endswith(base.biased):
            tensors[f"{path}.bias"] = noise(f"{path}.bias", shape[0])
    for path, width in base.norms().items():
        tensors[f"{path}.weight"] = 1 + noise(path, width)
    return tensors


def write_model(folder, base):
    config = {
        "model_type": base.model_type,
        "architectures": [base.class_name],
        "vocab_size": VOCABULARY,
        "hidden_size": HIDDEN,
        "intermediate_size": WIDTH,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": HEADS,
        "num_key_value_heads": KV_HEADS,
        "max_position_embeddings": 256,
        "hidden_act": "silu",
        "rms_norm_eps": 1e-5,
        "rope_theta": 10000.0,
        "tie_word_embeddings": False,
        "eos_token_id": 256,
        "bos_token_id": 257,
        "pad_token_id": None,
    }
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config | base.config))
    save_file(_checkpoint(base), folder / "model.safetensors")
    return folder


def write_tokenizer(folder):
    """One token a byte, and a chat template."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({byte: token for token, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["</s>", "<s>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": "</s>",
        "bos_token": "<s>",
        "chat_template": "{% for turn in messages %}<s>{{ turn.role }}: {{ turn.content }}</s>{% endfor %}<s>",
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


@dataclass(frozen=True)
class Adapter:
    tensors: dict
    config: dict

    def write(self, folder):
        """Returns the files by name."""
        folder.mkdir(parents=True)
        config = {"peft_type": "LORA", "peft_version": "0.22.0", "lora_alpha": 6} | self.config
        (folder / "adapter_config.json").write_text(json.dumps(config))
        tensors = {f"base_model.model.{key}": tensor for key, tensor in self.tensors.items()}
        save_file(tensors, folder / "adapter_model.safetensors")
        return {path.name: path for path in folder.iterdir()}


def _factors(shapes, rank, dtype=ml_dtypes.bfloat16):
    tensors = {}
    for path, (outputs, inputs) in shapes.items():
        tensors[f"{path}.lora_A.weight"] = noise(f"{path} A", rank, inputs, dtype=dtype)
        tensors[f"{path}.lora_B.weight"] = noise(f"{path} B", outputs, rank, dtype=dtype)
    return tensors


def _projection_adapters(base):
    """On Phi-3 these are the fused ones."""
    shapes = _in_each_layer(base.projections())
    first_layer = {path: shape for path, shape in shapes.items() if ".layers.0." in path}
    patterns = {"r": 3, "rank_pattern": {r"layers\.0\..*": 20}, "alpha_pattern": {"o_proj": 2.5}, "use_rslora": True}
    biases = {f"{path}.lora_B.bias": noise(f"{path} bias", shape[0]) for path, shape in shapes.items()}
    return {
        "bf16": Adapter(_factors(shapes, 16), {"r": 16}),
        "fp16": Adapter(_factors(shapes, 8, np.float16), {"r": 8}),
        "fp32": Adapter(_factors(shapes, 8, np.float32), {"r": 8}),
        "e4m3": Adapter(_factors(shapes, 16, ml_dtypes.float8_e4m3fn), {"r": 16}),
        "patterns": Adapter(_factors(shapes, 3) | _factors(first_layer, 20), patterns),
        "bias": Adapter(_factors(shapes, 4) | biases, {"r": 4, "lora_bias": True}),
    }


def _vocabulary_adapters(base):
    lora = _factors({"lm_head": (VOCABULARY, HIDDEN)}, 4)
    lora["model.embed_tokens.lora_embedding_A"] = noise("embedding A", 4, VOCABULARY)
    lora["model.embed_tokens.lora_embedding_B"] = noise("embedding B", HIDDEN, 4)

    copies = {}
    for path in ("model.embed_tokens", "lm_head"):
        copy = noise("model.embed_tokens" if base.tied else path, VOCABULARY, HIDDEN)
        copy[TRAINED_TOKENS] = noise(f"{path} rows", len(TRAINED_TOKENS), HIDDEN)
        copies[f"{path}.weight"] = copy

    rows = noise("tokens", len(TRAINED_TOKENS), HIDDEN, dtype=ml_dtypes.bfloat16)
    tokens = {"model.embed_tokens.token_adapter.trainable_tokens_delta": rows}
    return {
        "vocabulary-lora": Adapter(lora, {"r": 4}),
        "vocabulary-saved": _with_a_lora(base, copies, modules_to_save=["embed_tokens", "lm_head"]),
        "vocabulary-tokens": _with_a_lora(base, tokens, trainable_token_indices=TRAINED_TOKENS),
    }


def _with_a_lora(base, tensors, **config):
    lora = _factors({"model.layers.1.self_attn.o_proj": base.projections()["self_attn.o_proj"]}, 4)
    return Adapter(tensors | lora, {"r": 4, **config})


def _expert_adapters(base):
    experts = f"{base.expert_block}.experts"
    stacked = _in_each_layer({f"{experts}.base_layer": (2 * WIDTH, HIDDEN), experts: (HIDDEN, WIDTH)})
    transposed = {path: shape[::-1] for path, shape in stacked.items()}
    rank = 2
    found = {
        "router": Adapter(_factors(_in_each_layer({base.router: (EXPERTS, HIDDEN)}), rank), {"r": rank}),
        "experts-stacked": Adapter(_factors(stacked, EXPERTS * rank), {"r": rank}),
        "experts-transposed": Adapter(_factors(transposed, EXPERTS * rank), {"r": rank, "peft_version": "0.18.1"}),
        "experts-grouped": Adapter(
            _factors(stacked, EXPERTS * rank), {"r": rank, "lora_B_layout": "grouped_by_expert"}
        ),
    }
    if base.expert_parts:
        all_but_one = {path: shape for path, shape in base.experts().items() if ".experts.1." not in path}
        found["experts-each"] = Adapter(_factors(_in_each_layer(all_but_one), rank), {"r": rank})
    return found


def adapters(base):
    """Each kind of adapter that the base takes, by name."""
    norms = {f"{path}.weight": 1 + noise(f"{path} saved", width) for path, width in base.norms().items()}
    found = _projection_adapters(base) | _vocabulary_adapters(base)
    found["norms"] = _with_a_lora(base, norms, modules_to_save=["norm"])
    if base.router:
        found |= _expert_adapters(base)
    return found
