"""Describes a block of experts, with all the names and layouts that checkpoints and trainers have for it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from loradock.model import blocks
from loradock.model.description import Experts, SharedExpert
from loradock.model.family import Config
from loradock.model.naming import BlockNames, join, stored
from loradock.model.parts import EXPERT, CheckpointTensor, Matrix, Module, Target


@dataclass(frozen=True)
class ExpertNames:
    """Where a family's files keep a block of experts. There are alternatives, since transformers 5 renamed much."""

    blocks: tuple[str, ...] = ("mlp",)  # under a layer
    routers: tuple[str, ...] = ("gate",)  # under the block
    gate_up: tuple[str, ...] = ("gate_proj", "up_proj")  # under `experts.N`
    down: tuple[str, ...] = ("down_proj",)
    # Modules under the block that hold all experts at once, or with EXPERT in their name all of one expert's matrix.
    whole_gate_up: tuple[str, ...] = ()
    whole_down: tuple[str, ...] = ()
    per_token_key: str = "num_experts_per_tok"  # in config.json


@dataclass(frozen=True)
class _ExpertParameter:
    """One of the two parameters in which transformers 5 holds all experts, whatever the family."""

    name: str
    wrapper: str  # PEFT wraps the experts once for each parameter, gate_up first, and writes neither's name
    holds: Literal["all", "outer"]
    split: Literal["rows", "columns"]


_GATE_UP = _ExpertParameter("experts.gate_up_proj", "experts.base_layer", "all", "rows")
_DOWN = _ExpertParameter("experts.down_proj", "experts", "outer", "columns")


def experts(
    config: Config, index: int, names: ExpertNames, *, width: int, renormalize: bool = True, bias: bool = False
) -> Experts:
    hidden = config.size("hidden_size")
    count = config.size("num_experts" if "num_experts" in {*config.written, *config.defaults} else "num_local_experts")
    prefix = f"layers.{index}"
    paths = [join(prefix, block) for block in names.blocks]
    router = (Module(f"{prefix}.router", "router", hidden, count),)
    gate = Module(f"{prefix}.experts.gate_proj", "experts", hidden, width, count)
    up = Module(f"{prefix}.experts.up_proj", "experts", hidden, width, count)
    down = Module(f"{prefix}.experts.down_proj", "experts", width, hidden, count)
    routers = tuple(Target(f"{path}.{name}", router) for path in paths for name in names.routers)
    return Experts(
        activation=blocks.activation(config),
        per_token=config.integer(names.per_token_key),
        renormalize=renormalize,
        router=Matrix(router, tuple((stored(config.root, target, bias),) for target in routers), routers, split=None),
        gate_up=_matrix(config.root, (gate, up), paths, names.gate_up, names.whole_gate_up, _GATE_UP, bias),
        down=_matrix(config.root, (down,), paths, names.down, names.whole_down, _DOWN, bias),
    )


def shared_expert(config: Config, index: int) -> SharedExpert:
    outer = BlockNames(config.root, index, "mlp")
    inner = BlockNames(config.root, index, "mlp.shared_expert", "shared_expert.")
    return SharedExpert(
        dense=blocks.dense(config, index, width=config.size("shared_expert_intermediate_size"), names=inner),
        gate=outer.matrix(config.size("hidden_size"), {"shared_expert_gate": 1}, None),
    )


def _matrix(
    root: str,
    parts: tuple[Module, ...],
    paths: Sequence[str],
    names: Sequence[str],
    whole_names: Sequence[str],
    parameter: _ExpertParameter,
    bias: bool,
) -> Matrix:
    layouts: list[tuple[CheckpointTensor, ...]] = []
    targets: list[Target] = []
    for path in paths:
        each = [
            Target(f"{path}.experts.{EXPERT}.{name}", (part,), "each") for name, part in zip(names, parts, strict=True)
        ]
        whole = [Target(f"{path}.{name}", parts, "each" if EXPERT in name else "all") for name in whole_names]
        targets += [*each, *whole, Target(f"{path}.{parameter.wrapper}", parts, parameter.holds)]
        weight = f"{root}{path}.{parameter.name}"
        layouts.append(tuple(stored(root, target, bias) for target in each))
        layouts.append((CheckpointTensor(weight, parts, f"{weight}_bias" if bias else None),))
        layouts += [(stored(root, target, bias),) for target in whole]
    return Matrix(parts, tuple(layouts), tuple(targets), parameter.split)
