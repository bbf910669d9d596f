"""Reads the base's own biases, which `bias: all` and `lora_only` train. What they gained joins the LoRA's bias."""

from dataclasses import dataclass, replace

import numpy as np

from adapter_store.reading.base_model import BaseModel
from adapter_store.reading.changes import Factors, Lora
from adapter_store.reading.factors import check_replacement
from adapter_store.reading.findings import Findings, Refusal
from adapter_store.reading.keys import Site, TensorGroup
from adapter_store.reading.tensors import Tensor, TensorFile
from loradock.model.parts import CheckpointTensor, Module

_FP32_MAX = float(np.finfo(np.float32).max)


@dataclass(frozen=True)
class BiasReader:
    file: TensorFile
    base: BaseModel
    findings: Findings

    def add_to(self, loras: list[Lora], groups: dict[Site, TensorGroup]) -> list[Lora]:
        """Returns `loras` with the biases' changes, and one more for each module of which only the bias changed."""
        saved = {site: group.parts["bias"] for site, group in groups.items() if "bias" in group.parts}
        for site, tensor in saved.items():
            with self.findings:
                check_replacement(self.file, tensor, (self.base.model.biases[site.modules[0]].rows,))
        if self.findings.problems or not saved:  # spare the base's biases a download
            return loras
        by_module = {lora.module: lora for lora in loras}
        stored = [self.base.model.biases[site.modules[0]] for site in saved]
        for tensor, place, original in zip(saved.values(), stored, self.base.biases(stored), strict=True):
            gained = self.file.read(tensor.values).astype(np.float64) - original
            for module, change in _by_module(place, gained):
                if not change.any():
                    self.findings.note("Dropped a bias that equals the base model's", module.name)
                    continue
                self.findings.note("Changes the base model's bias", module.name)
                with self.findings:
                    by_module[module.name] = _with_bias(by_module.get(module.name) or _empty(module), change, tensor)
        return list(by_module.values())


def _by_module(stored: CheckpointTensor, values: np.ndarray) -> list[tuple[Module, np.ndarray]]:
    """Splits a fused projection's bias into those of its modules."""
    ends = np.cumsum([part.out_features for part in stored.parts])
    return list(zip(stored.parts, np.split(values, ends[:-1]), strict=True))


def _empty(module: Module) -> Lora:
    a = np.zeros((1, module.in_features), np.float32)
    b = np.zeros((1, module.out_features), np.float32)
    return Lora(module.name, {0: Factors(a, b, scale=0.0)}, "BF16", only_bias=True)


def _with_bias(lora: Lora, change: np.ndarray, source: Tensor) -> Lora:
    factors = lora.factors[0]
    bias = change if factors.bias is None else factors.bias + change
    if np.abs(bias).max() > _FP32_MAX:
        raise Refusal(source.name, "NOT_FINITE", "its values overflow to infinity when packed. Training diverged.")
    return replace(lora, factors={0: replace(factors, bias=bias)})
