"""Builds a vision tower and its connector with transformers' own classes, without the text model around them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn

from loradock.errors import FailedPrecondition
from loradock.model.description import Model
from loradock.model_files import ModelFiles
from loradock.tower_weights import tower_tensors, vision_path


@dataclass(frozen=True)
class TowerCheckpoint:
    """Holds the weights' files open from the start, so that a tower that loads later is that of the served model."""

    model: Model
    config: Mapping[str, Any]
    files: list[Any]  # none with random weights
    num_values: int

    @classmethod
    def open(cls, files: ModelFiles, model: Model) -> "TowerCheckpoint | None":
        """Returns None if the checkpoint has no tower, or has it only quantised."""
        opened = [safe_open(path, "pt") for path in files.weight_files()]
        num_values = sum(tensor.size for tensor in tower_tensors(files, model).values())
        return cls(model, files.config(), opened, num_values) if num_values else None

    @classmethod
    def random(cls, files: ModelFiles, model: Model) -> "TowerCheckpoint":
        shapes = [tensor.shape for tensor in _empty_tower(files.config(), model).state_dict().values()]
        return cls(model, files.config(), [], sum(map(math.prod, shapes)))

    def load(self, dtype: torch.dtype) -> nn.Module:
        """Returns transformers' inner model on the host, with only its tower. It may run beside the engine's steps."""
        tower = _empty_tower(self.config, self.model)
        expected = tower.state_dict()
        tensors: dict[str, Tensor] = {}
        for file in self.files:
            paths = ((name, vision_path(name, self.model)) for name in list(file.keys()))
            tensors |= {path: file.get_tensor(name).to(dtype, copy=True) for name, path in paths if path}
        if not self.files:
            tensors = {path: (torch.randn(empty.shape) * 0.02).to(dtype) for path, empty in expected.items()}
        shapes = [{(path, tensor.shape) for path, tensor in side.items()} for side in (tensors, expected)]
        if differing := shapes[0] ^ shapes[1]:
            raise FailedPrecondition(f"The checkpoint's vision tower does not fit config.json, at {min(differing)[0]}.")
        tower.load_state_dict(tensors, assign=True)
        return tower.eval().requires_grad_(False)


def _empty_tower(written: Mapping[str, Any], model: Model) -> nn.Module:
    """Returns the model with no weights yet. Only what no checkpoint holds is there, such as RoPE's frequencies.

    `from_pretrained` would change torch's default type for all threads, and want the text model's weights too.
    """
    from transformers import AutoConfig, AutoModel  # late, since it takes seconds

    assert model.vision is not None
    config = AutoConfig.for_model(**{key: value for key, value in written.items() if key != "quantization_config"})
    for part in (config, *(getattr(config, name) for name in config.sub_configs)):
        if part is not None:
            part.dtype = torch.float32
    with torch.device("meta"):
        tower = AutoModel.from_config(config)
    for name in dict(tower.named_children()).keys() - {*model.vision.towers}:
        setattr(tower, name, None)
    stored = tower.state_dict().keys()
    for path, buffer in list(tower.named_buffers()):
        if path not in stored:
            owner, _, name = path.rpartition(".")
            setattr(tower.get_submodule(owner), name, torch.zeros_like(buffer, device="cpu"))
    tower.initialize_weights()
    return tower
