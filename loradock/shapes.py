"""A base model's sizes, and the canonical name and shape of every module that an adapter can change."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from loradock.architectures import ARCHITECTURES, Architecture
from loradock.errors import FailedPrecondition


@dataclass(frozen=True)
class Module:
    kind: Literal["linear", "experts", "embedding", "head", "norm"]
    in_features: int
    out_features: int


@dataclass(frozen=True)
class ModelShape:
    model_type: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    tied_embeddings: bool = False
    num_experts: int = 0
    expert_size: int = 0
    expert_layers: tuple[int, ...] = ()

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> "ModelShape":
        """Reads the contents of a model's config.json."""
        architecture = _architecture(config)
        hidden, heads = _size(config, "hidden_size"), _size(config, "num_attention_heads")
        layers = _size(config, "num_hidden_layers")
        num_experts, expert_size, expert_layers = 0, 0, []
        if architecture.experts:
            num_experts = _size(config, "num_experts" if "num_experts" in config else "num_local_experts")
            expert_size = _size(config, architecture.experts.width_key)
            dense, stride = config.get("mlp_only_layers") or (), _size(config, "decoder_sparse_step", 1)
            expert_layers = [n for n in range(layers) if n not in dense and (n + 1) % stride == 0]
        return cls(
            model_type=config["model_type"],
            vocab_size=_size(config, "vocab_size"),
            hidden_size=hidden,
            intermediate_size=_size(config, "intermediate_size"),
            num_layers=layers,
            num_heads=heads,
            num_kv_heads=_size(config, "num_key_value_heads", heads),
            head_dim=_size(config, "head_dim", architecture.default_head_dim or hidden // heads),
            tied_embeddings=bool(config.get("tie_word_embeddings")),
            num_experts=num_experts,
            expert_size=expert_size,
            expert_layers=tuple(expert_layers),
        )

    @property
    def architecture(self) -> Architecture:
        return ARCHITECTURES[self.model_type]

    @cached_property
    def modules(self) -> dict[str, Module]:
        """By canonical name. Modules that run as one matrix product (q, k, v; gate, up) are neighbours, in order."""
        hidden = self.hidden_size
        modules = {"embed_tokens": Module("embedding", self.vocab_size, hidden)}
        for layer in range(self.num_layers):
            modules |= {f"layers.{layer}.{name}": module for name, module in self._layer(layer).items()}
        return modules | {"norm": Module("norm", hidden, hidden), "lm_head": Module("head", hidden, self.vocab_size)}

    @cached_property
    def module_indices(self) -> dict[str, int]:
        """Each module's place in a slot's row of the device table."""
        return {name: index for index, name in enumerate(self.modules)}

    def _layer(self, layer: int) -> dict[str, Module]:
        hidden, queries, keys = self.hidden_size, self.num_heads * self.head_dim, self.num_kv_heads * self.head_dim
        modules = {
            "input_layernorm": Module("norm", hidden, hidden),
            "q_proj": Module("linear", hidden, queries),
            "k_proj": Module("linear", hidden, keys),
            "v_proj": Module("linear", hidden, keys),
            "o_proj": Module("linear", queries, hidden),
            "post_attention_layernorm": Module("norm", hidden, hidden),
        }
        if self.architecture.qk_norm:
            modules |= dict.fromkeys(("q_norm", "k_norm"), Module("norm", self.head_dim, self.head_dim))
        if layer in self.expert_layers:
            return modules | {
                "router": Module("linear", hidden, self.num_experts),
                "experts.gate_proj": Module("experts", hidden, self.expert_size),
                "experts.up_proj": Module("experts", hidden, self.expert_size),
                "experts.down_proj": Module("experts", self.expert_size, hidden),
            }
        return modules | {
            "gate_proj": Module("linear", hidden, self.intermediate_size),
            "up_proj": Module("linear", hidden, self.intermediate_size),
            "down_proj": Module("linear", self.intermediate_size, hidden),
        }


def _architecture(config: Mapping[str, Any]) -> Architecture:
    model_type = config.get("model_type")
    architecture = ARCHITECTURES.get(str(model_type))
    classes = config.get("architectures") or []
    if architecture is None or (classes and architecture.class_name not in classes):
        served = ", ".join(known.class_name for known in ARCHITECTURES.values())
        raise FailedPrecondition(
            f"config.json: the architecture {classes or ''} with model_type {model_type!r} is not supported. "
            f"loradock serves {served}."
        )
    return architecture


def _size(config: Mapping[str, Any], key: str, default: int | None = None) -> int:
    value = default if config.get(key) is None else config[key]
    if type(value) is not int or value <= 0:
        raise FailedPrecondition(f"config.json: {key} must be a positive integer, not {value!r}.")
    return value
