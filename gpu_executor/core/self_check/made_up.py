"""Makes random adapters of every kind that a model can take.

They change only some layers, so that the self-check's are small and quick to make for a model of any size.
"""

from collections.abc import Collection, Iterator
from dataclasses import replace

import numpy as np

from gpu_executor.core.model.loading.weights import Weights
from loradock.formats.packed import DTYPES, E4M3_MAX, Entry, PackedAdapter, padded_rank
from loradock.formats.profile import TextProfile
from loradock.model.description import Attention, Model
from loradock.model.parts import Module

_PERIOD = 262_139  # tensors repeat this many random values; it is a prime, so that no two rows or experts are alike
_SPREAD = {"BF16": 1.0, "F8_E4M3": 100.0}  # the store spreads FP8 factors over E4M3's range
_GAIN = 0.5  # a delta's size over its input's: about that of a base GEMM, so that neither hides the other
_EMBEDDING_SIZE = 0.02
# The other parts of their fused sites are absent.
_NARROW_MODULES = ("k_proj", "o_proj", "up_proj", "in_proj_k", "in_proj_a")


def checked_layers(model: Model, weights: Weights) -> set[int]:
    """Returns the layers to check. The others launch the same kernels on the same shapes as one of these."""

    def stored_form(name: str) -> object:
        """Returns how the weight is stored, since a checkpoint may have quantised only some layers."""
        linear = weights.linears.get(name)
        return linear and (type(linear.matrices), linear.fp8, getattr(linear.matrices, "span", None))

    first_of_kind: dict[object, int] = {}
    for index, layer in enumerate(model.layers):
        attention = layer.mixer.kind if isinstance(layer.mixer, Attention) else None
        forms = ((weight.shape, stored_form(weight.name)) for weight in layer.weights)
        first_of_kind.setdefault((attention, *forms), index)
    return {*first_of_kind.values(), len(model.layers) - 1}


def replaced_tokens(vocab_size: int) -> list[int]:
    return sorted({0, vocab_size // 2, vocab_size - 1})


class MadeUp:
    def __init__(self, model: Model, max_rank: int, layers: Collection[int]) -> None:
        self._layers = layers
        self._model = model
        self._max_rank = max_rank
        self._random = np.random.default_rng(0)
        normal = self._random.standard_normal(_PERIOD, np.float32)
        self._values = {
            dtype: (normal * spread).clip(-E4M3_MAX, E4M3_MAX).astype(DTYPES[dtype])
            for dtype, spread in _SPREAD.items()
        }

    def wide(self) -> PackedAdapter:
        return _join([self._lora(module, 48, "BF16", bias=True) for module in self._projections()])

    def fp8(self) -> PackedAdapter:
        return _join([self._lora(module, 32, "F8_E4M3") for module in self._projections()])

    def usual(self, dtype: str) -> PackedAdapter:
        """Returns an adapter of rank 16 on all projections, as most trainers make them."""
        return _join([self._lora(module, 16, dtype) for module in self._projections()])

    def narrow(self) -> PackedAdapter:
        modules = [module for module in self._projections() if module.name.endswith(_NARROW_MODULES)]
        return _join([self._lora(module, 4, "BF16") for module in modules])

    def vocabulary(self, dtype: str, size: int) -> PackedAdapter:
        """Returns an adapter with this vocabulary size, factors and replaced rows at both ends, and replaced norms."""
        parts = [self._norm(name) for name, module in self._modules() if module.kind == "norm"]
        (embedding,) = self._model.embedding.parts
        (head,) = self._model.head.parts
        for module in (replace(embedding, in_features=size), replace(head, out_features=size)):
            parts += [self._lora(module, 16, dtype), self._rows(module.name, size)]
        return replace(_join(parts), profile=TextProfile(vocab_size=size).encode())

    def experts(self) -> PackedAdapter:
        modules = [module for _, module in self._modules() if module.kind in ("router", "experts")]
        return _join([self._lora(module, 16, "BF16", bias=True) for module in modules])

    def _modules(self) -> Iterator[tuple[str, Module]]:
        prefixes = tuple(f"layers.{layer}." for layer in self._layers)
        for name, module in self._model.modules.items():
            if name.startswith(prefixes) or not name.startswith("layers."):
                yield name, module

    def _projections(self) -> list[Module]:
        return [module for _, module in self._modules() if module.kind == "linear"]

    def _random_values(self, dtype: str, *shape: int) -> np.ndarray:
        return np.resize(np.roll(self._values[dtype], self._random.integers(_PERIOD)), shape)

    def _small(self, size: float, *shape: int) -> np.ndarray:
        return self._random_values("BF16", *shape).astype(np.float32) * np.float32(size)

    def _lora(self, module: Module, rank: int, dtype: str, bias: bool = False) -> PackedAdapter:
        name = module.name
        rank = min(rank, self._max_rank)
        experts = module.expert_axis
        rows = (*experts, padded_rank(rank))
        gain = _EMBEDDING_SIZE if module.kind == "embedding" else _GAIN / module.in_features**0.5
        scale = self._random.uniform(0.5, 1.5, rows) * gain / (rank**0.5 * _SPREAD[dtype] ** 2)
        scale[..., rank:] = 0
        tensors = {
            f"{name}.a": self._random_values(dtype, *rows, module.in_features),
            f"{name}.b": self._random_values(dtype, *rows, module.out_features),
            f"{name}.scale": scale.astype(np.float32),
        }
        if bias:
            tensors[f"{name}.bias"] = self._small(0.1, *experts, module.out_features)
        return PackedAdapter((Entry(name, "experts" if experts else "lora", rank),), tensors)

    def _rows(self, name: str, vocab_size: int) -> PackedAdapter:
        ids = np.array(replaced_tokens(vocab_size), np.int32)
        rows = self._small(_EMBEDDING_SIZE, len(ids), self._model.embedding.shape[1])
        return PackedAdapter((Entry(name, "rows"),), {f"{name}.ids": ids, f"{name}.rows": rows})

    def _norm(self, name: str) -> PackedAdapter:
        weight = 0.5 + self._small(0.1, self._model.modules[name].out_features)
        return PackedAdapter((Entry(name, "norm"),), {f"{name}.weight": weight})


def _join(parts: list[PackedAdapter]) -> PackedAdapter:
    entries = tuple(entry for part in parts for entry in part.entries)
    return PackedAdapter(entries, {name: tensor for part in parts for name, tensor in part.tensors.items()})
