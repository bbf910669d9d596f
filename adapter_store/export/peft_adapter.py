"""Collects a PEFT adapter's tensors, and makes the config with which PEFT expects exactly those."""

import re
from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from loradock.errors import FailedPrecondition
from loradock.formats.task_head import Task
from loradock.model.description import Model
from loradock.model.families import served_families
from loradock.model.packaging import Packaging
from loradock.model.parts import TOWER

# The first release that lays out fused experts as they are written here. Readers go by it where matrices are square.
_PEFT_VERSION = "0.19.1"
_PREFIX = "base_model.model."
_TASK_TYPES = {
    "generate": "CAUSAL_LM",
    "classify": "SEQ_CLS",
    "classify_tokens": "TOKEN_CLS",
    "embed": "FEATURE_EXTRACTION",
}


@dataclass
class PeftAdapter:
    """Holds the adapter while it is written. Paths are those of transformers' modules, from the top of the model."""

    model: Model
    task: Task = "generate"
    tensors: dict[str, np.ndarray] = field(default_factory=dict)
    target_modules: list[str] = field(default_factory=list)
    target_parameters: list[str] = field(default_factory=list)
    scalings: dict[str, tuple[int, float]] = field(default_factory=dict)  # each target's rank and alpha
    modules_to_save: list[str] = field(default_factory=list)
    token_indices: dict[str, list[int]] = field(default_factory=dict)
    lora_bias: bool = False
    base_biases: bool = False
    notes: list[str] = field(default_factory=list)

    @property
    def is_nested(self) -> bool:
        """Returns whether transformers keeps the text model one level further down, beside a vision tower."""
        return self._packaging.nested

    @cached_property
    def _packaging(self) -> Packaging:
        return served_families()[self.model.model_type].packaging

    def path(self, text_path: str) -> str:
        """Returns the full path in transformers for a `Target.path`, or for a canonical name in the vision tower."""
        if text_path == self.model.head.targets[0].path:
            return text_path
        path = text_path.removeprefix(TOWER)
        if self.is_nested and not text_path.startswith(TOWER):
            path = f"{self._packaging.text_module}.{text_path}"
        return path if self.task == "embed" else f"model.{path}"  # an embedding adapter is for the bare decoder

    def add(self, key: str, tensor: np.ndarray) -> None:
        self.tensors[_PREFIX + key] = tensor

    def config(self, base_model: str) -> dict[str, Any]:
        scalings = self.scalings.items()
        ((rank, alpha), _), *_ = Counter(self.scalings.values()).most_common()
        return {
            "peft_type": "LORA",
            "peft_version": _PEFT_VERSION,
            "task_type": _TASK_TYPES[self.task],
            "base_model_name_or_path": base_model,
            "inference_mode": True,
            "r": rank,
            "lora_alpha": alpha,
            "rank_pattern": {path: own for path, (own, _) in scalings if own != rank},
            "alpha_pattern": {path: own for path, (_, own) in scalings if own != alpha},
            "target_modules": self._listed_targets(),
            "target_parameters": self.target_parameters or None,
            "modules_to_save": self.modules_to_save or None,
            "trainable_token_indices": self.token_indices or None,
            "lora_bias": self.lora_bias,
            "bias": "all" if self.base_biases else "none",
        }

    def _listed_targets(self) -> list[str] | str:
        """Returns `target_modules`.

        With experts it is a regex, since in a list PEFT takes names such as `up_proj` to mean the experts'.
        """
        if self.model.expert_layers and self.target_modules:
            return "|".join(map(re.escape, self.target_modules))
        return self.target_modules


def cannot_export(cause: str) -> FailedPrecondition:
    return FailedPrecondition(
        f"PEFT cannot hold this adapter: {cause}. The client's `pull` saves its packed file.", "NOT_EXPORTABLE"
    )
