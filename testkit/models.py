"""Tiny random models and PEFT adapters, and what transformers with PEFT makes of them: the tests' reference."""

import copy
import functools
from pathlib import Path

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from tokenizers import Tokenizer, decoders, pre_tokenizers
from tokenizers.models import BPE
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedTokenizerFast

from testkit.qwen3_5 import TEXT_CONFIGS
from testkit.towers import VISION_TYPES, written_config
from testkit.windowed import WINDOWED_CONFIGS

PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
VOCAB_SIZE = 272  # 256 bytes, the special tokens, and a few that the tokenizer lacks, as in real models
EOS = 256
CHAT_TEMPLATE = (
    "{% for message in messages %}<s>{{ message.role }}: {{ message.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant:{% endif %}"
)

_TINY_BYTES = 16 << 20
_COMMON = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "initializer_range": 0.1,
    "bos_token_id": 257,
    "eos_token_id": EOS,
    "pad_token_id": None,
}
_GRANITE = {"embedding_multiplier": 3.0, "attention_multiplier": 0.2, "residual_multiplier": 0.6, "logits_scaling": 0.7}
DENSE_GRANITE_4 = {"layer_types": ["attention"] * 2, "num_local_experts": 0, "position_embedding_type": "rope"}
_BY_TYPE = {
    "mistral": {"sliding_window": 24},
    "qwen3": {"head_dim": 32},
    "granite": _GRANITE,
    "qwen3_moe": {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 48, "norm_topk_prob": True},
    "mixtral": {"num_local_experts": 3, "num_experts_per_tok": 2},
    "granitemoe": {"num_local_experts": 3, "num_experts_per_tok": 2, **_GRANITE},
    "granitemoehybrid": {**DENSE_GRANITE_4, **_GRANITE, "shared_intermediate_size": 80},
    **TEXT_CONFIGS,
    **WINDOWED_CONFIGS,
}


def make_model(folder, model_type="llama", *, seed=0, dtype=torch.float32, shard_size="1GB", **config):
    """Saves a random model with a tokenizer of one token a byte, so random answers are full of split characters."""
    torch.manual_seed(seed)
    written = written_config(model_type, copy.deepcopy(_COMMON | _BY_TYPE.get(model_type, {}) | config))
    model = model_class(model_type).from_config(AutoConfig.for_model(**written))
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):  # as they start, all heads forget within a few tokens, which would hide a lost state
            parameter.data = torch.linspace(-6, 1, len(parameter))
        # Norms start as ones and biases as zeros, which would hide a mix-up.
        if parameter.ndim == 1 or name.endswith("_bias"):
            parameter.data += torch.randn_like(parameter) * 0.1
    for name, buffer in model.named_buffers():
        if name.endswith("layer_scalar"):
            buffer.uniform_(0.4, 1.2)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    tokenizer = Tokenizer(BPE({byte: n for n, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["</s>", "<s>"])
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="</s>", bos_token="<s>", chat_template=CHAT_TEMPLATE
    ).save_pretrained(folder)
    return folder


def model_class(model_type):
    return AutoModelForImageTextToText if model_type in VISION_TYPES else AutoModelForCausalLM


def load_model(folder):
    """A model of the caller's own. Copying a tiny one takes a fifth of the time that transformers takes to load it."""
    paths = [path for path in Path(folder).glob("*") if path.is_file()]
    if not 0 < sum(path.stat().st_size for path in paths) < _TINY_BYTES:
        return _load(folder)
    content = hash(frozenset((path.name, path.read_bytes()) for path in paths))
    return copy.deepcopy(_load_once(str(folder), content))


@functools.lru_cache(32)
def _load_once(folder, content):
    return _load(folder)


def _load(folder):
    model_type = AutoConfig.from_pretrained(folder).model_type
    with torch.random.fork_rng([]):  # some families draw numbers, and a copy draws none
        return model_class(model_type).from_pretrained(folder, dtype=torch.float32).eval()


def make_adapter(folder, base, *, seed=0, std=0.1, **config):
    """Saves a PEFT adapter of the model in `base`. Its files are fp32, with values that bf16 holds exactly."""
    torch.manual_seed(seed)
    config = {"r": 16, "lora_alpha": 16, "target_modules": PROJECTIONS} | config
    model = get_peft_model(load_model(base), LoraConfig(**config))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data.copy_((parameter.data + torch.randn_like(parameter) * std).bfloat16())
    model.save_pretrained(folder)
    return folder


class Reference:
    """transformers, with PEFT if there is an adapter, in fp32."""

    def __init__(self, base, adapter=None):
        self.model = load_model(base)
        if adapter:
            self.model = PeftModel.from_pretrained(self.model, adapter).eval()

    @torch.no_grad()
    def logprobs(self, ids):
        """[len(ids), vocabulary]: the distribution that follows each token."""
        return self.model(input_ids=torch.tensor([list(ids)])).logits[0].log_softmax(-1)

    def prompt_logprobs(self, ids):
        """Of each token but the first."""
        return self.logprobs(ids[:-1]).gather(1, torch.tensor(list(ids[1:]))[:, None])[:, 0]

    def assert_greedy(self, prompt, token_ids, logprobs=None, tolerance=1e-3):
        """Each token must be the reference's first choice after those before it, with its log-probability."""
        assert len(token_ids) > 0
        ids = [*prompt, *token_ids[:-1]]
        found = self.logprobs(ids)
        rope = getattr(self.model.config, "rope_parameters", None) or {}
        if rope.get("rope_type") == "longrope":  # tokens up to the switch were drawn while the sequence was short
            switch = rope["original_max_position_embeddings"]
            found[:switch] = self.logprobs(ids[:switch])
        expected, choices = found[len(prompt) - 1 :].max(-1)
        assert list(token_ids) == choices.tolist()
        if logprobs is not None:
            torch.testing.assert_close(torch.tensor(list(logprobs)), expected, atol=tolerance, rtol=0)
