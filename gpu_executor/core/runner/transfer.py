"""Copies small tensors to and from the device, so that neither side waits."""

from typing import Any

import torch
from torch import Tensor


def upload(values: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    return pinned(torch.tensor(values, dtype=dtype), device).to(device, non_blocking=True)


def pinned(tensor: Tensor, device: torch.device) -> Tensor:
    """Returns the tensor in pinned memory, which torch keeps out of use until the copies that read it are done."""
    return tensor.pin_memory() if device.type == "cuda" else tensor


def download(tensor: Tensor) -> Tensor:
    """Starts a copy to the host. The result may be read once the stream has passed this point."""
    return tensor.to("cpu", non_blocking=True)
