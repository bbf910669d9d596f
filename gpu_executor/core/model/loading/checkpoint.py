"""Reads a checkpoint one tensor at a time, and makes sure that none is missing, misshapen or left over."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from gpu_executor.core.model.loading.stored_codes import StoredCodes
from loradock.errors import FailedPrecondition
from loradock_kernels.matmul import Matrices

# Tensors that do not affect the result: RoPE is computed from the config, activations are scaled as they come, and
# the KV cache is not quantised.
_UNUSED = (".rotary_emb.inv_freq", ".input_scale", ".activation_scale", ".k_scale", ".v_scale", ".kv_scale")
_UNQUANTIZED = (torch.float32, torch.float16, torch.bfloat16)
_READABLE = (*_UNQUANTIZED, torch.float8_e4m3fn)
_COMPARED_VALUES = 1 << 21  # at a time: 8 MiB in fp32


class Checkpoint:
    def __init__(self, paths: Sequence[Path], fp8_block: tuple[int, int] | None) -> None:
        self._block = fp8_block
        self._files: dict[str, Any] = {}
        for path in paths:
            try:
                file = safe_open(path, "pt")
            except (SafetensorError, OSError) as error:
                raise FailedPrecondition(f"Cannot read {path}: {error}. Download the model again.") from error
            self._files |= dict.fromkeys(file.keys(), file)

    def __contains__(self, name: object) -> bool:
        return name in self._files

    def tensor(self, name: str, *shape: int) -> Tensor:
        """Returns a view of the mapped file. Copy it: it is unaligned, and the file could be replaced at any time."""
        return self.typed_tensor(name, _READABLE, *shape)

    def typed_tensor(self, name: str, dtypes: Sequence[torch.dtype], *shape: int) -> Tensor:
        tensor = self._view(name, shape, dtypes)
        self.skip(name)
        return tensor

    def has_codes(self, name: str) -> bool:
        """Returns whether the weight is stored in four bits."""
        return False

    def skip(self, name: str) -> None:
        """Counts the tensor as used, if there is one."""
        self._files.pop(name, None)

    def equal(self, one: str, other: str, shape: tuple[int, ...]) -> bool:
        tensors = [self._view(name, shape).flatten() for name in (one, other)]
        if any(tensor.dtype not in _UNQUANTIZED for tensor in tensors):
            return False
        pieces = [tensor.split(_COMPARED_VALUES) for tensor in tensors]
        return all(torch.equal(x.float(), y.float()) for x, y in zip(*pieces, strict=True))

    def _view(self, name: str, shape: tuple[int, ...], dtypes: Sequence[torch.dtype] = _READABLE) -> Tensor:
        if name not in self._files:
            raise FailedPrecondition(f"The checkpoint has no {name}, which its config.json calls for.")
        tensor = self._files[name].get_tensor(name)
        if shape and tensor.shape != shape:
            raise FailedPrecondition(f"{name} has the shape {list(tensor.shape)}, but config.json says {list(shape)}.")
        if tensor.dtype not in dtypes:
            raise FailedPrecondition(f"{name} has the type {tensor.dtype}, which is not supported.")
        return tensor

    def matrices(self, name: str, *shape: int) -> Matrices | StoredCodes:
        """Returns a weight [out, in] or [experts, out, in], with its scales if it is FP8."""
        weight = self.tensor(name, *shape).view(-1, *shape[-2:])
        count, rows, columns = weight.shape
        if weight.dtype != torch.float8_e4m3fn:
            return Matrices(weight, None, columns)
        # Despite its name, `weight_scale_inv` multiplies too.
        scale_name = f"{name}_scale_inv" if f"{name}_scale_inv" in self else f"{name}_scale"
        scales = self.tensor(scale_name).float()
        for height, span in filter(None, (self._block, (rows, columns), (1, columns))):
            grid = count, math.ceil(rows / height), math.ceil(columns / span)
            if scales.numel() == math.prod(grid):
                scales = scales.view(grid).repeat_interleave(height, 1)[:, :rows]
                return Matrices(weight, scales.mT.contiguous(), min(span, columns))
        raise FailedPrecondition(
            f"{scale_name} has the shape {list(scales.shape)}: neither per tensor, per channel nor the config's blocks."
        )

    def finish(self, left_out: tuple[str, ...] = ()) -> None:
        """Refuses a checkpoint with unused tensors, except those whose names start with one of `left_out`."""
        if left := [name for name in self._files if not name.endswith(_UNUSED) and not name.startswith(left_out)]:
            raise FailedPrecondition(
                f"The checkpoint has {len(left)} tensors that this architecture does not use, such as {left[0]}. "
                "Leaving them out would change the model."
            )


class RandomCheckpoint(Checkpoint):
    """Makes up each tensor that is asked for, at a size that keeps activations in a real model's range."""

    def __init__(self, device: torch.device) -> None:
        super().__init__((), None)
        self._device = device
        torch.manual_seed(0)

    def tensor(self, name: str, *shape: int) -> Tensor:
        tensor = torch.empty(shape, device=self._device)
        return tensor.normal_(1.0 if "norm" in name or name.endswith(("scale", "scalar")) else 0.0, 0.02)
