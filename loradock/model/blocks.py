"""Describes blocks under the config keys and tensor names that Llama and its relatives share.

A family's file puts these together, and passes what sets it apart.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from loradock.model.description import Attention, Dense, Experts, FeedForward, Layer, Mixer, Model, Rotary
from loradock.model.family import Config
from loradock.model.parts import EXPERT, CheckpointTensor, Matrix, Module, RmsNorm, Target, vocabulary_matrix

_TEXT_MODEL = "model."  # in a checkpoint, all but the head lies under this
_FULL_LAYERS = {"full_attention", "attention"}  # the second is the older name
_SLIDING_LAYER = "sliding_attention"
_COMMON_ROPE_KEYS = ("rope_type", "type", "rope_theta", "partial_rotary_factor")
_ORIGINAL_LENGTH = "original_max_position_embeddings"


def model(config: Config, describe_layer: Callable[[Config, int], Layer]) -> Model:
    if config.get("is_causal") is False:
        config.note("is_causal is false, and attention in both directions is not supported.")
    if config.get("per_layer_config"):
        config.note("per_layer_config is not supported.")
    hidden = config.size("hidden_size")
    layers = tuple(describe_layer(config, index) for index in range(config.size("num_hidden_layers")))
    vocabulary = config.size("vocab_size")
    embedding = Module("embed_tokens", "embedding", vocabulary, hidden)
    head = Module("lm_head", "head", hidden, vocabulary)
    return Model(
        model_type=config.get("model_type"),
        embedding=vocabulary_matrix(embedding, f"{_TEXT_MODEL}embed_tokens.weight"),
        layers=layers,
        norm=_norm(config, "norm", "norm", hidden),
        head=vocabulary_matrix(head, "lm_head.weight"),
        declares_tied=config.flag("tie_word_embeddings"),
    )


def layer(config: Config, index: int, mixer: Mixer, feed_forward: FeedForward) -> Layer:
    def norm(name: str) -> RmsNorm:
        path = f"layers.{index}.{name}"
        return _norm(config, path, path, config.size("hidden_size"))

    return Layer(norm("input_layernorm"), mixer, norm("post_attention_layernorm"), feed_forward)


def attention(
    config: Config,
    index: int,
    *,
    qkv_bias: bool = False,
    output_bias: bool = False,
    head_norms: bool = False,
    window: int = 0,
    scale: float | None = None,
    fused_as: str | None = None,
) -> Attention:
    """`fused_as` names the module of a family that holds queries, keys and values in one."""
    hidden = config.size("hidden_size")
    heads = config.size("num_attention_heads")
    kv_heads = config.size("num_key_value_heads", if_null=heads)
    head_dim = config.size("head_dim", if_null=config.defaults.get("head_dim") or hidden // heads)
    block = _BlockNames(index, "self_attn")
    widths = {"q_proj": heads * head_dim, "k_proj": kv_heads * head_dim, "v_proj": kv_heads * head_dim}

    def head_norm(name: str) -> RmsNorm | None:
        return _norm(config, block.name(name), block.path(name), head_dim) if head_norms else None

    return Attention(
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        scale=head_dim**-0.5 if scale is None else scale,
        window=window,
        rotary=_rotary(config),
        qkv=block.matrix(hidden, widths, "rows", qkv_bias, fused_as),
        output=block.matrix(heads * head_dim, {"o_proj": hidden}, "columns", output_bias),
        q_norm=head_norm("q_norm"),
        k_norm=head_norm("k_norm"),
    )


def dense(config: Config, index: int, *, bias: bool = False, fused_as: str | None = None) -> Dense:
    """`fused_as` names the module of a family that holds gate and up in one."""
    hidden = config.size("hidden_size")
    width = config.size("intermediate_size")
    block = _BlockNames(index, "mlp")
    return Dense(
        activation=str(config.get("hidden_act")),
        gate_up=block.matrix(hidden, {"gate_proj": width, "up_proj": width}, "rows", bias, fused_as),
        down=block.matrix(width, {"down_proj": hidden}, "columns", bias),
    )


@dataclass(frozen=True)
class ExpertNames:
    """Where a family's files keep a block of experts. There are alternatives, since transformers 5 renamed much."""

    blocks: tuple[str, ...] = ("mlp",)  # under a layer
    routers: tuple[str, ...] = ("gate",)  # under the block
    gate_up: tuple[str, ...] = ("gate_proj", "up_proj")  # under `experts.N`
    down: tuple[str, ...] = ("down_proj",)
    stacked_gate_up: tuple[str, ...] = ()  # modules under the block that hold all experts at once
    stacked_down: tuple[str, ...] = ()


def experts(config: Config, index: int, names: ExpertNames, *, width: int, renormalize: bool = True) -> Experts:
    hidden = config.size("hidden_size")
    count = config.size("num_experts" if "num_experts" in config.written else "num_local_experts")
    prefix = f"layers.{index}"
    blocks = [f"{prefix}.{block}" for block in names.blocks]
    router = (Module(f"{prefix}.router", "router", hidden, count),)
    gate = Module(f"{prefix}.experts.gate_proj", "experts", hidden, width, count)
    up = Module(f"{prefix}.experts.up_proj", "experts", hidden, width, count)
    down = Module(f"{prefix}.experts.down_proj", "experts", width, hidden, count)
    routers = tuple(Target(f"{block}.{name}", router) for block in blocks for name in names.routers)
    return Experts(
        activation=str(config.get("hidden_act")),
        per_token=config.integer("num_experts_per_tok"),
        renormalize=renormalize,
        router=Matrix(router, tuple((_stored(target),) for target in routers), routers, split=None),
        gate_up=_expert_matrix((gate, up), blocks, names.gate_up, names.stacked_gate_up, _GATE_UP),
        down=_expert_matrix((down,), blocks, names.down, names.stacked_down, _DOWN),
    )


def shared_window(config: Config, enabled: bool = True) -> int:
    """The sliding window of a family in which all layers have the same."""
    window = _window(config, enabled)
    if window and _FULL_LAYERS.intersection(_layer_types(config)):
        config.note(f"layer_types is not supported for {config.get('model_type')}.")
    return window


def layer_window(config: Config, index: int, enabled: bool, first_sliding: int) -> int:
    """The sliding window of a family that reads `layer_types`. Without them, layers slide from `first_sliding` on."""
    types = _layer_types(config)
    if unknown := set(types) - {*_FULL_LAYERS, _SLIDING_LAYER}:
        config.note(f"the layer_types {sorted(unknown)} are not supported.")
    slides = types[index] == _SLIDING_LAYER if index < len(types) else index >= first_sliding
    return _window(config, enabled and slides)


def _layer_types(config: Config) -> list[str]:
    return [str(kind) for kind in config.items("layer_types")]


def _window(config: Config, enabled: bool) -> int:
    return config.integer("sliding_window") if enabled and config.flag("sliding_window") else 0


def _rotary(config: Config) -> Rotary:
    """transformers 4 wrote `rope_scaling`, with some keys beside it. transformers 5 has all in `rope_parameters`."""
    parameters = config.table("rope_scaling") or config.table("rope_parameters")
    if any(isinstance(value, dict) for value in parameters.values()):
        config.note(f"RoPE parameters by layer type are not supported for {config.get('model_type')}.")
    max_positions = config.integer("max_position_embeddings")
    kind = str(parameters.get("rope_type") or parameters.get("type") or "default")
    theta = parameters.get("rope_theta", config.get("rope_theta"))
    fraction = parameters.get("partial_rotary_factor", config.get("partial_rotary_factor"))
    scaling = {key: value for key, value in parameters.items() if key not in _COMMON_ROPE_KEYS}
    if kind in ("llama3", "yarn", "longrope"):
        scaling[_ORIGINAL_LENGTH] = config.get(_ORIGINAL_LENGTH) or scaling.get(_ORIGINAL_LENGTH, max_positions)
    return Rotary(
        kind=kind,
        theta=config.as_number("rope_theta", theta),
        fraction=1.0 if fraction is None else config.as_number("partial_rotary_factor", fraction),
        max_positions=max_positions,
        scaling=scaling,
    )


def _norm(config: Config, name: str, path: str, width: int) -> RmsNorm:
    return RmsNorm(name, width, config.number("rms_norm_eps"), f"{_TEXT_MODEL}{path}.weight", path)


def _stored(target: Target, bias: bool = False) -> CheckpointTensor:
    path = _TEXT_MODEL + target.path
    return CheckpointTensor(f"{path}.weight", target.parts, f"{path}.bias" if bias else None)


@dataclass(frozen=True)
class _BlockNames:
    """Files put a module under its block, and canonical names leave the block out."""

    layer: int
    block: str

    def name(self, module: str) -> str:
        return f"layers.{self.layer}.{module}"

    def path(self, module: str) -> str:
        return f"layers.{self.layer}.{self.block}.{module}"

    def matrix(
        self,
        in_features: int,
        widths: Mapping[str, int],
        split: Literal["rows", "columns"],
        bias: bool,
        fused_as: str | None = None,
    ) -> Matrix:
        modules = {name: Module(self.name(name), "linear", in_features, width) for name, width in widths.items()}
        parts = tuple(modules.values())
        if fused_as:
            targets = [Target(self.path(fused_as), parts)]
        else:
            targets = [Target(self.path(name), (module,)) for name, module in modules.items()]
        layout = tuple(_stored(target, bias) for target in targets)
        return Matrix(parts, (layout,), tuple(targets), split)


@dataclass(frozen=True)
class _ExpertParameter:
    """One of the two parameters in which transformers 5 holds all experts, whatever the family."""

    name: str
    wrapper: str  # PEFT wraps the experts once for each parameter, gate_up first, and writes neither's name
    holds: Literal["all", "outer"]
    split: Literal["rows", "columns"]


_GATE_UP = _ExpertParameter("experts.gate_up_proj", "experts.base_layer", "all", "rows")
_DOWN = _ExpertParameter("experts.down_proj", "experts", "outer", "columns")


def _expert_matrix(
    parts: tuple[Module, ...],
    blocks: Sequence[str],
    names: Sequence[str],
    stacked_names: Sequence[str],
    parameter: _ExpertParameter,
) -> Matrix:
    layouts: list[tuple[CheckpointTensor, ...]] = []
    targets: list[Target] = []
    for block in blocks:
        each = [
            Target(f"{block}.experts.{EXPERT}.{name}", (part,), "each") for name, part in zip(names, parts, strict=True)
        ]
        stacked = [Target(f"{block}.{name}", parts, "all") for name in stacked_names]
        targets += [*each, *stacked, Target(f"{block}.{parameter.wrapper}", parts, parameter.holds)]
        layouts.append(tuple(_stored(target) for target in each))
        layouts.append((CheckpointTensor(f"{_TEXT_MODEL}{block}.{parameter.name}", parts),))
        layouts += [(_stored(target),) for target in stacked]
    return Matrix(parts, tuple(layouts), tuple(targets), parameter.split)
