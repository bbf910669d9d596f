"""Takes apart factors for experts that stack all of a layer's in one tensor of three axes.

    writer                      names below the experts                     A             B
    Tinker                      w1, w3, w2                                  [E, r, in]    [E, out, r]
    Megatron-Bridge, MLX        gate_up_proj, gate_proj, up_proj, down_proj [E, r, in]    [E, out, r]
    Megatron-Bridge, for vLLM   base_layer for gate_up, none for down       [E, r, in]    [out, r, E]
    NeMo Automodel              lora_gate_and_up_A, lora_down_A and _B      [E, in, r]    [E, r, out]

A factor that all experts share has 1 for E.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from adapter_store.reading.findings import Findings, Refusal
from adapter_store.reading.keys import ROOT, check_tensor, split_key
from adapter_store.reading.misfits import check_shape
from adapter_store.reading.tensors import Tensor
from loradock.model.description import Experts, Model
from loradock.model.parts import EXPERT, Module
from loradock.names import quote

_GATE_UP = "gate_up_proj"
_DOWN = "down_proj"
_TINKER_NAMES = {"w1": "gate_proj", "w3": "up_proj", "w2": _DOWN}
_PATH = re.compile(
    rf"(?P<block>{ROOT.pattern}layers\.(?P<layer>[0-9]{{1,6}})\.(?:mlp\.|block_sparse_moe\.)?"
    r"(?:experts\.switch_glu|experts|switch_mlp))(?:\.(?P<name>w[123]|(?:gate_up|gate|up|down)_proj|base_layer))?"
)
_AUTOMODEL_KEY = re.compile(r"(?P<block>.*\.experts)\.lora_(?P<name>gate_and_up|down)_(?P<factor>[AB])")


@dataclass(frozen=True)
class _Stack:
    stored: Tensor
    experts: Experts
    projection: str
    factor: str  # lora_A or lora_B
    path: str  # by which the config's patterns know it
    axes: tuple[int, int, int] = (0, 1, 2)  # the order that gives [E, r, in] or [E, out, r]


def unstack_experts(tensors: dict[str, Tensor], model: Model, findings: Findings) -> dict[str, Tensor]:
    """Returns the same adapter with one pair of factors for each expert, under the keys that PEFT has for those."""
    found: dict[str, Tensor] = {}
    earlier = len(findings.problems)
    for key, stored in tensors.items():
        with findings:
            stack = _recognize(key, tensors, model)
            for new_key, tensor in _by_expert(stack) if stack else [(key, stored)]:
                first = found.setdefault(new_key, tensor)
                if first is not tensor:
                    raise Refusal(stored.name, "DUPLICATE", f"it is the same weight as {quote(first.name)}. Keep one.")
    if len(findings.problems) > earlier:  # the partners of refused stacks would only echo these
        findings.raise_problems()
    return found


def _recognize(key: str, tensors: dict[str, Tensor], model: Model) -> _Stack | None:
    stored = tensors[key]
    if automodel := _AUTOMODEL_KEY.fullmatch(key):
        projection = _DOWN if automodel["name"] == "down" else _GATE_UP
        key = f"{automodel['block']}.{projection}.lora_{automodel['factor']}.weight"
    try:
        path, factor, _ = split_key(key)
    except Refusal:  # `group_tensors` reports it
        return None
    match = _PATH.fullmatch(path)
    if match is None or factor not in ("lora_A", "lora_B"):
        return None
    experts = model.expert_layers.get(int(match["layer"]))
    name = match["name"]
    if experts is None:
        return None
    if name not in (None, "base_layer"):
        axes = (0, 2, 1) if automodel else (0, 1, 2)
        return _Stack(stored, experts, _TINKER_NAMES.get(name, name), factor, path, axes)
    if len(stored.shape) != 3:  # PEFT's own layout
        return None
    a = tensors.get(key.replace("lora_B", "lora_A"), stored)
    _, hidden, width = experts.down.shape
    projection = _GATE_UP if name or (a.shape[-1:] == (hidden,) and hidden != width) else _DOWN
    outputs = 2 * width if projection == _GATE_UP else hidden
    experts_last = factor == "lora_B" and stored.shape[0] == outputs and stored.shape[2] in (1, experts.count)
    axes = (2, 0, 1) if experts_last and stored.shape[1:2] == a.shape[1:2] else (0, 1, 2)
    return _Stack(stored, experts, projection, factor, f"{match['block']}.{projection}", axes)


def _by_expert(stack: _Stack) -> Iterator[tuple[str, Tensor]]:
    stored = stack.stored
    count = stack.experts.count
    modules = _modules(stack)
    _check(stack, modules)
    stacked = stored.values.transpose(stack.axes)
    start = 0
    for module in modules:
        rows = slice(start, start + module.out_features) if stack.factor == "lora_B" else slice(None)
        start += module.out_features
        targets = (target for matrix in stack.experts.matrices for target in matrix.targets)
        path = next(target.path for target in targets if target.experts == "each" and target.parts == (module,))
        for expert in range(count):
            values = stacked[expert % len(stacked), rows]
            key = f"model.{path.replace(EXPERT, str(expert))}.{stack.factor}.weight"
            yield key, replace(stored, shape=values.shape, values=values, module_path=stack.path)


def _modules(stack: _Stack) -> tuple[Module, ...]:
    gate, up = stack.experts.gate_up.parts
    by_name = {_GATE_UP: (gate, up), "gate_proj": (gate,), "up_proj": (up,), _DOWN: stack.experts.down.parts}
    return by_name[stack.projection]


def _check(stack: _Stack, modules: tuple[Module, ...]) -> None:
    stored = stack.stored
    count = stack.experts.count
    check_tensor(stored)
    if len(stored.shape) != 3:
        raise Refusal(
            stored.name,
            "EXPERT_LAYOUT",
            f"its name is that of a stack of experts, but its shape {list(stored.shape)} does not say which values "
            "are whose. Save it with the experts on an axis of their own, or in PEFT's format.",
        )
    if len(modules) > 1 and stack.experts.gate_up.interleaved:
        raise Refusal(
            stored.name,
            "EXPERT_LAYOUT",
            "this model's gate and up rows alternate, trainers differ in whether they keep them so, and the file does "
            "not say. Save gate_proj and up_proj apart, or in PEFT's format.",
        )
    stacked, rows, columns = (stored.shape[axis] for axis in stack.axes)
    if stacked not in (1, count):
        raise Refusal(
            stored.name,
            "EXPERT_COUNT",
            f"it stacks {stacked} experts' factors, and the base model has {count} experts. If it is one rank's "
            "shard, gather all experts before saving. Otherwise the adapter was trained on another base.",
        )
    if stack.factor == "lora_A":
        expected = (stacked, rows, modules[0].in_features)
    else:
        expected = (stacked, sum(module.out_features for module in modules), columns)
    check_shape(stored, tuple(expected[stack.axes.index(axis)] for axis in range(3)))
