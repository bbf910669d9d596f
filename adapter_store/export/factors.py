"""Writes packed LoRA entries as PEFT's factors, for each matrix of the model's description."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from adapter_store.export.peft_adapter import PeftAdapter, cannot_export
from adapter_store.reading.base_model import BaseModel
from loradock.formats.packed import DTYPES, Entry, PackedAdapter
from loradock.model.parts import EXPERT, TOWER, Matrix, Module, Target

_LINEAR_KEYS = ("lora_A.weight", "lora_B.weight")
_EMBEDDING_KEYS = ("lora_embedding_A", "lora_embedding_B")


@dataclass(frozen=True)
class _PeftFactors:
    """Holds y += scale * (x @ a.T) @ b. a is [rank, in] and b is [rank, out], after any axis of experts."""

    a: np.ndarray
    b: np.ndarray
    scale: float

    @property
    def rank(self) -> int:
        return self.a.shape[-2]


class FactorWriter:
    def __init__(self, packed: PackedAdapter, base: BaseModel, peft: PeftAdapter) -> None:
        self._packed = packed
        self._base = base
        self._peft = peft
        self._entries = {entry.module: entry for entry in packed.entries if entry.kind in ("lora", "experts")}

    @cached_property
    def _tower_shapes(self) -> dict[str, tuple[int, ...]]:
        return {path: tensor.shape for path, tensor in self._base.tower.items()}

    def write(self) -> None:
        matrices = [weight for weight in self._peft.model.weights.values() if isinstance(weight, Matrix)]
        kinds = {self._peft.model.modules[name].kind for name in self._entries}
        has_biases = any(f"{name}.bias" in self._packed.tensors for name in self._entries)
        self._peft.lora_bias = has_biases and kinds <= {"linear", "head", "tower"}  # PEFT allows it with no others
        for matrix in matrices:
            if not matrix.experts:
                for target in filter(self._is_adapted, _own_targets(matrix)):
                    self._write_plain(target)
        for module in self._peft.model.tower_modules:
            if module.name in self._entries:
                self._write_plain(Target(module.name, (module,)))
        for block in self._peft.model.expert_layers.values():
            self._write_experts([matrix for matrix in (block.gate_up, block.down) if self._is_adapted(matrix)])
        if has_biases and not self._peft.lora_bias:
            self._write_base_biases()
        if not self._peft.scalings:  # PEFT loads no adapter without a target
            self._write_plain(next(matrix for matrix in matrices if matrix.kind == "linear").targets[0])

    def _is_adapted(self, whole: Matrix | Target) -> bool:
        return any(part.name in self._entries for part in whole.parts)

    def _write_plain(self, target: Target) -> None:
        peft = self._peft
        path = peft.path(target.path)
        kind = target.parts[0].kind
        factors = self._fused(target.parts)
        if kind == "router":  # transformers' routers are no Linear, so PEFT reaches them by their weight
            self._declare(peft.target_parameters, f"{path}.weight", factors)
        else:
            self._declare(peft.target_modules, path, factors)
        a_key, b_key = _EMBEDDING_KEYS if kind == "embedding" else _LINEAR_KEYS
        a, b = factors.a, factors.b.T
        if kind == "tower":  # a convolution's factors are convolutions too
            _, *inputs = self._tower_shapes[f"{target.path.removeprefix(TOWER)}.weight"]
            a, b = a.reshape(-1, *inputs), b.reshape(*b.shape, *[1] * (len(inputs) - 1))
        peft.add(f"{path}.{a_key}", a)
        peft.add(f"{path}.{b_key}", b)
        if peft.lora_bias:
            peft.add(f"{path}.lora_B.bias", self._bias(target.parts) / np.float32(factors.scale))

    def _write_experts(self, matrices: list[Matrix]) -> None:
        """Writes a block's factors. PEFT wraps its experts once for each adapted parameter, the first innermost.

        A is [experts * rank, in] and B is [out, rank * experts], whether or not the parameter is transposed.
        """
        for position, matrix in enumerate(matrices):
            parameter = self._peft.path(_fused_parameter(matrix))
            factors = self._fused(matrix.parts)
            self._declare(self._peft.target_parameters, parameter, factors)
            b = factors.b
            if matrix.interleaved:
                b = np.stack(np.split(b, len(matrix.parts), axis=-1), axis=-1).reshape(b.shape)
            depth = len(matrices) - 1 - position
            wrapper = parameter.rpartition(".")[0] + ".base_layer" * depth
            self._peft.add(f"{wrapper}.lora_A.weight", factors.a.reshape(-1, factors.a.shape[-1]))
            self._peft.add(f"{wrapper}.lora_B.weight", b.transpose(2, 1, 0).reshape(b.shape[-1], -1))

    def _write_base_biases(self) -> None:
        """Writes the base's own biases plus what they gained, as `bias: all` saves them."""
        model = self._base.model
        biased = [name for name in self._entries if f"{name}.bias" in self._packed.tensors]
        for name in biased:
            if name not in model.biases or model.modules[name].experts:
                raise cannot_export(f"{name} has a LoRA bias, beside factors of the embedding, a router or experts")
        stored = list(dict.fromkeys(model.biases[name] for name in biased))
        for tensor, original in zip(stored, self._base.biases(stored), strict=True):
            target = next(target for target in model.targets.values() if target.parts == tensor.parts)
            self._peft.add(f"{self._peft.path(target.path)}.base_layer.bias", original + self._bias(tensor.parts))
        self._peft.base_biases = True

    def _declare(self, targets: list[str], path: str, factors: _PeftFactors) -> None:
        targets.append(path)
        alpha = factors.scale * factors.rank
        self._peft.scalings[path] = (factors.rank, int(alpha) if float(alpha).is_integer() else alpha)

    def _bias(self, parts: Sequence[Module]) -> np.ndarray:
        tensors = self._packed.tensors
        return np.concatenate([tensors.get(f"{p.name}.bias", np.zeros(p.out_features, np.float32)) for p in parts])

    def _fused(self, parts: Sequence[Module]) -> _PeftFactors:
        """Returns one pair for parts whose outputs are stacked. Unless they share A, their ranks add up."""
        own = {part: self._unpacked(self._entries[part.name]) for part in parts if part.name in self._entries}
        if not own:
            own = {parts[0]: _zeros(parts[0])}
        if len({(factors.scale, factors.b.dtype) for factors in own.values()}) > 1:
            own = {part: _folded(factors.a, factors.b, factors.scale) for part, factors in own.items()}
        first = next(iter(own.values()))
        shares_a = all(np.array_equal(first.a, factors.a) for factors in own.values())
        a = first.a if shares_a else np.concatenate([factors.a for factors in own.values()], axis=-2)
        b = np.zeros((*a.shape[:-1], sum(part.out_features for part in parts)), first.b.dtype)
        row = 0
        column = 0
        for part in parts:
            if factors := own.get(part):
                b[..., row : row + factors.rank, column : column + part.out_features] = factors.b
                row += 0 if shares_a else factors.rank
            column += part.out_features
        return _PeftFactors(a, b, first.scale)

    def _unpacked(self, entry: Entry) -> _PeftFactors:
        """Returns the factors without their padding. Values stay as stored, unless ranks have scales of their own."""
        a = self._packed.tensors[f"{entry.module}.a"][..., : entry.rank, :]
        b = self._packed.tensors[f"{entry.module}.b"][..., : entry.rank, :]
        scales = self._packed.tensors[f"{entry.module}.scale"][..., : entry.rank, None]
        if a.dtype == DTYPES["F8_E4M3"]:  # PEFT cannot compute in it
            a = a.astype(DTYPES["BF16"])
            b = b.astype(DTYPES["BF16"])
        if entry.scale and (scales == np.float32(entry.scale)).all():
            return _PeftFactors(a, b, entry.scale)
        return _folded(a, b, scales)


def _folded(a: np.ndarray, b: np.ndarray, scales: np.ndarray | float) -> _PeftFactors:
    return _PeftFactors(a.astype(np.float32), b.astype(np.float32) * np.float32(scales), 1.0)


def _zeros(module: Module) -> _PeftFactors:
    return _PeftFactors(
        np.zeros((1, module.in_features), np.float32), np.zeros((1, module.out_features), np.float32), 1.0
    )


def _own_targets(matrix: Matrix) -> Iterator[Target]:
    """Yields the modules that transformers has. A description lists them before other programs' names for them."""
    covered: set[Module] = set()
    for target in matrix.targets:
        if covered.isdisjoint(target.parts):
            covered.update(target.parts)
            yield target


def _fused_parameter(matrix: Matrix) -> str:
    """Returns the path of the parameter in which transformers holds all of a matrix's experts."""
    wrapper = next(target.path for target in matrix.targets if target.experts != "each" and ".experts" in target.path)
    stored = next(layout[0].weight for layout in matrix.layouts if EXPERT not in layout[0].weight)
    return f"{wrapper.removesuffix('.base_layer')}.{stored.rpartition('.')[2]}"
