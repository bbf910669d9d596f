"""Gives a block's weights their canonical names, and those that they have in files."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from loradock.model.family import Config
from loradock.model.parts import CheckpointTensor, Matrix, Module, Parameter, RmsNorm, Target


def norm(config: Config, name: str, path: str, width: int, offset: float = 0.0) -> RmsNorm:
    return RmsNorm(name, width, config.number("rms_norm_eps"), f"{config.root}{path}.weight", path, offset)


def stored(root: str, target: Target, bias: bool = False) -> CheckpointTensor:
    path = root + target.path
    return CheckpointTensor(f"{path}.weight", target.parts, f"{path}.bias" if bias else None)


def join(*pieces: str) -> str:
    return ".".join(filter(None, pieces))


@dataclass(frozen=True)
class BlockNames:
    """Names one block's weights. Files put a module under its block, and canonical names leave the block out."""

    root: str
    layer: int | None  # None for what lies outside of all layers
    block: str = ""
    prefix: str = ""  # of canonical names, where a layer has two blocks with the same modules

    def name(self, module: str) -> str:
        return join(self._layer, self.prefix + module)

    def path(self, module: str) -> str:
        return join(self._layer, self.block, module)

    def parameter(self, name: str, *shape: int) -> Parameter:
        return Parameter(self.name(name), shape, self.root + self.path(name))

    def matrix(
        self,
        in_features: int,
        widths: Mapping[str, int],
        split: Literal["rows", "columns"] | None,
        bias: bool = False,
        fused_as: str | None = None,
    ) -> Matrix:
        modules = {name: Module(self.name(name), "linear", in_features, width) for name, width in widths.items()}
        parts = tuple(modules.values())
        if fused_as:
            targets = [Target(self.path(fused_as), parts)]
        else:
            targets = [Target(self.path(name), (module,)) for name, module in modules.items()]
        layout = tuple(stored(self.root, target, bias) for target in targets)
        return Matrix(parts, (layout,), tuple(targets), split)

    @property
    def _layer(self) -> str:
        return "" if self.layer is None else f"layers.{self.layer}"
