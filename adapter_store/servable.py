"""Finds out whether the running executors could serve a packed adapter, by making their loader's refusals earlier.

Executors report their limits for this. The store cannot call an executor, and waiting for one's next poll would add a
second to every push.
"""

import math
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from loradock.errors import FailedPrecondition
from loradock.executor_limits import ExecutorLimits
from loradock.fingerprint import check_base
from loradock.formats.packed import DTYPES, PackedAdapter, map_packed, read_packed
from loradock.formats.profile import TextProfile
from loradock.model.description import Model
from loradock.model.parts import Module
from loradock.model.shards import shard_of
from loradock.names import quote
from loradock.settings import format_bytes

_UNCONVERTED_PARTS = ("scale", "bias", "ids")
_VOCABULARY_PARTS = (("embedding", "a"), ("head", "b"), ("head", "bias"))  # executors widen their last axis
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
            _check(packed, model, limits)
        except FailedPrecondition as error:  # a fresh one is returned, since its traceback keeps the file mapped
            message = f"The executor {quote(executor_id)} could not serve this version. {error.message}"
            return FailedPrecondition(message, error.reason)
    return None


def device_adapter_size(packed: PackedAdapter, model: Model, limits: ExecutorLimits) -> int:
    """Returns the bytes that the adapter takes in the executor's pool, and in its host cache.

    Each rank takes as many as the first.
    """
    shard = shard_of(model, 0, limits.ranks)
    sizes = [limits.table_bytes]
    for name, tensor in packed.tensors.items():
        module_name, _, part = name.rpartition(".")
        module = shard.modules[module_name]
        is_widened = (module.kind, part) in _VOCABULARY_PARTS
        width = limits.max_vocab_size if is_widened else _own_width(module, part, tensor.shape[-1])
        is_kept = part in _UNCONVERTED_PARTS or (limits.fp8 and tensor.dtype == DTYPES["F8_E4M3"])
        converted_size = 4 if limits.dtype == "float32" else 2
        sizes.append(math.prod(tensor.shape[:-1]) * width * (tensor.itemsize if is_kept else converted_size))
    return limits.ranks * sum(math.ceil(size / limits.alignment) * limits.alignment for size in sizes)


def _own_width(module: Module, part: str, whole: int) -> int:
    """Returns the length of a tensor's last axis in a rank's shard of the module."""
    cuts = {"a": module.inputs, "b": module.outputs, "bias": module.outputs, "rows": module.inputs or module.outputs}
    own = cuts.get(part)
    return whole if own is None else len(own)


def _check(packed: PackedAdapter, model: Model, limits: ExecutorLimits) -> None:
    for entry in packed.entries:
        if entry.module not in model.modules:
            raise FailedPrecondition(f"The base model no longer has the module {entry.module}.", "MODEL_MISMATCH")
        if entry.rank > limits.max_rank:
            raise FailedPrecondition(
                f"{entry.module}: rank {entry.rank} is above its limit of {limits.max_rank}. Raise --max-rank.",
                "RANK_LIMIT",
            )
    vocab_size = TextProfile.decode(packed.profile).vocab_size if packed.profile else None
    if vocab_size and vocab_size > limits.max_vocab_size:
        raise FailedPrecondition(
            f"The adapter adds {vocab_size - model.vocab_size} tokens to the vocabulary, and there is room for "
            f"{limits.max_vocab_size - model.vocab_size}. Raise --max-added-tokens.",
            "VOCABULARY_LIMIT",
        )
    _check_size(device_adapter_size(packed, model, limits), limits)
    if limits.dtype == "float16":
        _check_float16(packed)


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
        is_converted = name.rpartition(".")[2] not in _UNCONVERTED_PARTS
        if is_converted and tensor.dtype in (DTYPES["BF16"], DTYPES["F32"]) and _absmax(tensor) >= _FLOAT16_OVERFLOW:
            raise FailedPrecondition(
                f"{name} has values beyond the range of float16. Serve the model with --dtype bfloat16.", "OVERFLOW"
            )


def _absmax(tensor: np.ndarray) -> float:
    """Returns the largest magnitude. Without their sign floats sort like their bits, which are far faster than bf16."""
    bits = tensor.view(f"u{tensor.itemsize}")
    unsigned = np.iinfo(bits.dtype).max >> 1
    return float((bits & unsigned).max(keepdims=True).view(tensor.dtype).item())
