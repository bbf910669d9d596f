"""Finds out whether the running executors could serve a packed adapter, by making their loader's refusals earlier.

Executors report their limits for this. The store cannot call an executor, and waiting for one's next poll would add a
second to every push.
"""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from loradock.errors import FailedPrecondition
from loradock.executor_limits import ExecutorLimits
from loradock.fingerprint import check_base
from loradock.formats.device_adapter import device_size
from loradock.formats.packed import DTYPES, PackedAdapter, map_packed, read_packed
from loradock.formats.task_head import MODULE as TASK_HEAD
from loradock.model.description import Model
from loradock.names import quote
from loradock.settings import format_bytes

_UNCONVERTED_PARTS = ("scale", "bias", "ids")
_FLOAT16_OVERFLOW = 65520.0  # the smallest value that rounds to infinity


def find_obstacle(
    content: Path | bytearray, name: str, base_fingerprint: str, model: Model, executors: Mapping[str, ExecutorLimits]
) -> FailedPrecondition | None:
    """Returns why an executor would refuse the packed file, which is given by its path or its bytes. It blocks."""
    if not executors:
        return None
    packed = map_packed(content) if isinstance(content, Path) else read_packed(content)
    for limits, executor_id in {limits: executor_id for executor_id, limits in executors.items()}.items():
        try:
            check_base(base_fingerprint, limits.base_fingerprint, limits.accepted_bases, name)
            _check_size(device_size(packed, model, limits), limits)
            if limits.dtype == "float16":
                _check_float16(packed)
        except FailedPrecondition as error:  # a fresh one is returned, since its traceback keeps the file mapped
            message = f"The executor {quote(executor_id)} could not serve this version. {error.message}"
            return FailedPrecondition(message, error.reason)
    return None


def _check_size(size: int, limits: ExecutorLimits) -> None:
    places = {"--pool-size": limits.pool_bytes, "--host-cache-size": limits.host_cache_bytes}
    for flag, room in places.items():
        if size > room:
            raise FailedPrecondition(
                f"The adapter needs {format_bytes(size)}, and there is room for {format_bytes(room)}. Raise {flag}.",
                "ADAPTER_TOO_LARGE",
            )


def _check_float16(packed: PackedAdapter) -> None:
    for name, tensor in packed.tensors.items():
        is_converted = name.rpartition(".")[2] not in _UNCONVERTED_PARTS and not name.startswith(TASK_HEAD)
        if is_converted and tensor.dtype in (DTYPES["BF16"], DTYPES["F32"]) and _absmax(tensor) >= _FLOAT16_OVERFLOW:
            raise FailedPrecondition(
                f"{name} has values beyond the range of float16. Serve the model with --dtype bfloat16.", "OVERFLOW"
            )


def _absmax(tensor: np.ndarray) -> float:
    """Returns the largest magnitude. Without their sign floats sort like their bits, which are far faster than bf16."""
    bits = tensor.view(f"u{tensor.itemsize}")
    unsigned = np.iinfo(bits.dtype).max >> 1
    return float((bits & unsigned).max(keepdims=True).view(tensor.dtype).item())
