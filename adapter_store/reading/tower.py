"""Reads what an adapter changes in the vision tower and its connector. The base's checkpoint gives their shapes."""

from dataclasses import dataclass, replace

from adapter_store.reading.base_model import BaseModel
from adapter_store.reading.changes import ReplacedTensor
from adapter_store.reading.factors import check_replacement
from adapter_store.reading.findings import Findings, Refusal
from adapter_store.reading.keys import check_tensor, copied_name
from adapter_store.reading.misfits import OTHER_BASE
from adapter_store.reading.tensors import Tensor, TensorFile
from loradock.model.parts import TOWER
from loradock.names import quote
from loradock.stored_values import StoredTensor
from loradock.tower_weights import vision_path


@dataclass(frozen=True)
class TowerReader:
    file: TensorFile
    base: BaseModel
    findings: Findings

    def factors(self, tensors: list[Tensor]) -> dict[str, Tensor]:
        """Returns the LoRA factors among the tensors, by key. Those of a convolution are flattened into matrices."""
        return {tensor.name: _flattened(tensor) for tensor in tensors if _is_factor(tensor)}

    def replacements(self, tensors: list[Tensor]) -> list[ReplacedTensor]:
        """Returns the other tensors, where they differ from the base's. `modules_to_save` and `bias` save such ones."""
        found: dict[str, Tensor] = {}
        known = self.base.tower if tensors else {}
        for tensor in tensors:
            if not _is_factor(tensor) and ".original_module." not in tensor.name:  # PEFT runs its copy of that
                with self.findings:
                    path = self._checked_path(tensor, known)
                    if (first := found.setdefault(path, tensor)) is not tensor:
                        message = f"it is the same weight as {quote(first.name)}. Keep one."
                        raise Refusal(tensor.name, "DUPLICATE", message)
        replaced = []
        for path, tensor in sorted(found.items()):
            if self.base.equals_tower_tensor(path, self.file, tensor):
                self.findings.note("Dropped a copy that equals the base model's weight", TOWER + path)
            else:
                self.findings.note("Replaces a tensor of the vision tower", TOWER + path)
                replaced.append(ReplacedTensor(TOWER + path, tensor.values))
        return replaced

    def _checked_path(self, tensor: Tensor, known: dict[str, StoredTensor]) -> str:
        path = vision_path(copied_name(tensor.name), self.base.model)
        if path is None or path not in known:
            raise Refusal(tensor.name, "UNKNOWN_MODULE", f"the base model's tower has no such tensor. {OTHER_BASE}")
        check_tensor(tensor)
        check_replacement(self.file, tensor, known[path].shape)
        return path


def _is_factor(tensor: Tensor) -> bool:
    return ".lora_" in tensor.name


def _flattened(tensor: Tensor) -> Tensor:
    if len(tensor.shape) <= 2 or not tensor.values.size:
        return tensor
    values = tensor.values.reshape(tensor.shape[0], -1)
    return replace(tensor, shape=values.shape, values=values)
