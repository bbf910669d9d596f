"""Lays out a device adapter: its row of the slot table and then its tensors, exactly as they lie in the pool.

The front builds it in the host cache, off the step path. The table row comes with it, so that one copy loads both.
Offsets in that row count from the start of the device adapter. A task head's tensors follow the row directly, so the
host finds them without reading the table. The vision tower's come last, and are listed for the host in `tower`.

The store uses the same layout to refuse a version that a running executor could not hold. It cannot call an executor,
and waiting for one's next poll would add a second to every push, so executors report their limits in advance.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from loradock.errors import FailedPrecondition
from loradock.executor_limits import ExecutorLimits
from loradock.formats.packed import DTYPES, Entry, PackedAdapter, padded_rank
from loradock.formats.profile import TextProfile
from loradock.formats.task_head import MODULE as TASK_HEAD
from loradock.formats.task_head import TaskHead, tensor_shapes
from loradock.model.description import Model
from loradock.model.parts import TOWER
from loradock.model.shards import as_slice, shard_of
from loradock_kernels import table

_MODEL_DTYPES = {"bfloat16": DTYPES["BF16"], "float16": DTYPES["F16"], "float32": DTYPES["F32"]}
_FIELDS = {
    "a": table.A,
    "b": table.B,
    "scale": table.SCALE,
    "bias": table.BIAS,
    "ids": table.IDS,
    "rows": table.ROWS,
    "weight": table.ROWS,
}
_ENTRY_KINDS = {
    "linear": ("lora",),
    "router": ("lora",),
    "experts": ("experts",),
    "embedding": ("lora", "rows"),
    "head": ("lora", "rows"),
    "norm": ("norm",),
}
_TOWER_PARTS = ("a", "b", "scale", "bias", "values")
_VOCABULARY_PARTS = (("embedding", "a"), ("head", "b"), ("head", "bias"))  # their last axis counts tokens
# fp16 holds a bf16 value exactly from 2**-17 on, and rounds a smaller one by up to 2**-25. A factor's row whose absmax
# is at least 2**-8 therefore moves by under 1e-5 of that. PEFT's usual A is so large already.
_FP16_ROW_EXPONENT = -8
_BF16_MAGNITUDE = 0x7FFF


@dataclass(frozen=True)
class DeviceTarget:
    """Describes the engine that an adapter is laid out for."""

    model: Model
    dtype: str
    fp8: bool  # whether it reads E4M3
    max_rank: int
    max_vocab_size: int


class TowerTensor(NamedTuple):
    """Says where a device adapter has one of its tensors for the vision tower."""

    path: str  # in the tower: of the module for a factor, and of the tensor that `values` replaces
    part: str  # as in the packed format
    offset: int
    shape: tuple[int, ...]
    dtype: str  # as torch calls it


@dataclass(frozen=True)
class _Placement:
    name: str
    source: np.ndarray
    shape: tuple[int, ...]  # the source's, or wider: zeros fill it up to the engine's vocabulary
    dtype: np.dtype[Any]
    offset: int
    shifts: np.ndarray | None = None  # for each row, the power of two by which it is multiplied


class DeviceAdapter:
    """Lays out `packed` for one engine. FailedPrecondition if that engine could not apply all of it."""

    def __init__(self, packed: PackedAdapter, target: DeviceTarget) -> None:
        model = target.model
        self._target = target
        self._row = np.zeros((len(model.modules), table.FIELDS), np.int32)
        self._placements: list[_Placement] = []
        self.size = _aligned(self._row.nbytes)
        # What it changes beyond the seven projections, so that its steps launch those kernels.
        self.extras = False  # the vocabulary or a norm
        self.experts = False  # a router or an expert
        profile = TextProfile.decode(packed.profile) if packed.profile else TextProfile()
        self.vocab_size = self._add_vocabulary(profile.vocab_size)
        if profile.task_head:
            self._add_task_head(profile.task_head, packed)
        for entry in packed.entries:
            if entry.rank > target.max_rank:
                raise FailedPrecondition(
                    f"{entry.module}: rank {entry.rank} is above this executor's limit of {target.max_rank}. "
                    "Raise --max-rank.",
                    "RANK_LIMIT",
                )
            if entry.kind == "dense" or entry.module.startswith(TOWER):
                continue
            parts = _parts(entry, packed, model, self.vocab_size)
            kind = model.modules[entry.module].kind
            self.extras |= kind in ("embedding", "head", "norm")
            self.experts |= kind in ("router", "experts")
            fields = self._row[model.module_indices[entry.module]]
            self._add(fields, entry, parts)
        of_tower = [entry for entry in packed.entries if entry.module.startswith(TOWER)]
        self.tower = tuple(tensor for entry in of_tower for tensor in self._add_to_tower(entry, packed))
        if len(self._placements) != len(packed.tensors):
            raise FailedPrecondition("The adapter holds tensors that this release cannot apply.", "NEWER_FORMAT")

    def write(self, out: memoryview) -> None:
        """Fills all `size` bytes of `out`, so nothing of an earlier adapter travels to the device."""
        target = np.frombuffer(out, np.uint8, self.size)
        end = self._row.nbytes
        target[:end] = self._row.view(np.uint8).ravel()
        for tensor in self._placements:
            target[end : tensor.offset] = 0
            end = tensor.offset + math.prod(tensor.shape) * tensor.dtype.itemsize
            values = target[tensor.offset : end].view(tensor.dtype).reshape(tensor.shape)
            width = tensor.source.shape[-1]
            values[..., width:] = 0
            source = tensor.source
            if tensor.shifts is not None:
                source = np.ldexp(source.astype(np.float32), tensor.shifts[..., None])
            with np.errstate(over="ignore"):
                np.copyto(values[..., :width], source, casting="unsafe")
            narrowed = tensor.dtype == np.float16 and tensor.source.dtype != np.float16
            if narrowed and not np.isfinite(values).all():
                raise FailedPrecondition(
                    f"{tensor.name} has values beyond the range of float16. Serve the model with --dtype bfloat16.",
                    "OVERFLOW",
                )
        target[end:] = 0

    def _add_task_head(self, head: TaskHead, packed: PackedAdapter) -> None:
        shapes = tensor_shapes(head.layers, self._target.model.hidden_size)
        for name, offset in task_head_offsets(self._row.nbytes, shapes).items():
            source = packed.tensors.get(name)
            if source is None or source.shape != shapes[name]:
                raise _mismatch(f"{name} would need the shape {list(shapes[name])}")
            self._placements.append(_Placement(name, source, source.shape, DTYPES["F32"], offset))
            self.size = offset + _aligned(4 * source.size)

    def _add_vocabulary(self, size: int | None) -> int:
        """Returns its size."""
        model = self._target.model
        if size is None:
            return model.vocab_size
        check_vocab_size(size, model.vocab_size, self._target.max_vocab_size)
        self.extras = True
        if size < model.vocab_size:
            self._row[model.module_indices[model.head.name], table.SHRUNK_TO] = size
        return size

    def _add_to_tower(self, entry: Entry, packed: PackedAdapter) -> list[TowerTensor]:
        """No kernel of ours reads these, so their shapes are checked when they meet the tower."""
        names = {part: f"{entry.module}.{part}" for part in _TOWER_PARTS}
        parts = {part: packed.tensors[name] for part, name in names.items() if name in packed.tensors}
        path = entry.module.removeprefix(TOWER)
        placed = self._place(entry.module, "tower", parts).items()
        return [TowerTensor(path, part, one.offset, one.shape, one.dtype.name) for part, one in placed]

    def _place(self, module: str, kind: str, parts: dict[str, np.ndarray]) -> dict[str, _Placement]:
        shifts = _fp16_shifts(parts) if self._target.dtype == "float16" else {}
        if shifts:
            parts = parts | {"scale": np.ldexp(parts["scale"], -sum(shifts.values()))}
        placed = {}
        for part, source in parts.items():
            keep = part in ("scale", "bias", "ids") or (self._target.fp8 and source.dtype == DTYPES["F8_E4M3"])
            dtype = source.dtype if keep else _MODEL_DTYPES[self._target.dtype]
            shape = source.shape
            if (kind, part) in _VOCABULARY_PARTS:
                shape = (*shape[:-1], self._target.max_vocab_size)
            placed[part] = _Placement(f"{module}.{part}", source, shape, dtype, self.size, shifts.get(part))
            self.size += _aligned(math.prod(shape) * dtype.itemsize)
        self._placements += placed.values()
        return placed

    def _add(self, fields: np.ndarray, entry: Entry, parts: dict[str, np.ndarray]) -> None:
        kind = self._target.model.modules[entry.module].kind
        for part, placement in self._place(entry.module, kind, parts).items():
            fields[_FIELDS[part]] = placement.offset // table.UNIT
        if "a" in parts:
            fields[table.RANK] = parts["scale"].shape[-1]
            fields[table.IS_FP8] = self._target.fp8 and parts["a"].dtype == DTYPES["F8_E4M3"]
            fields[table.HAS_BIAS] = "bias" in parts
        else:
            fields[table.COUNT] = len(parts["ids"]) if "ids" in parts else 1


class ShardedAdapter:
    """Lays out `packed` for a model on several ranks: one device adapter for each shard, all of one size, end to end.

    A is cut where a matrix is split by input, and B where it is split by output. A rank's delta for the first kind is a
    partial one, which joins the all-reduce that the base needs anyway.
    """

    def __init__(self, packed: PackedAdapter, target: DeviceTarget, shards: list[Model]) -> None:
        whole = DeviceAdapter(packed, target)
        self.extras = whole.extras
        self.experts = whole.experts
        self._adapters = [DeviceAdapter(_cut(packed, shard), replace(target, model=shard)) for shard in shards]
        self.tower = self._adapters[0].tower
        self._size_of_one = max(adapter.size for adapter in self._adapters)
        self.size = len(shards) * self._size_of_one

    def write(self, out: memoryview) -> None:
        for rank, adapter in enumerate(self._adapters):
            own = out[rank * self._size_of_one : (rank + 1) * self._size_of_one]
            adapter.write(own)
            np.frombuffer(own, np.uint8)[adapter.size :] = 0


class DeviceAdapterMaker:
    """Lays out adapters for an engine with any number of ranks. It works out the model's shards once."""

    def __init__(self, target: DeviceTarget, ranks: int) -> None:
        self._target = target
        self._shards = [shard_of(target.model, rank, ranks) for rank in range(ranks)]

    def __call__(self, packed: PackedAdapter) -> DeviceAdapter | ShardedAdapter:
        if len(self._shards) == 1:
            return DeviceAdapter(packed, self._target)
        return ShardedAdapter(packed, self._target, self._shards)


def device_size(packed: PackedAdapter, model: Model, limits: ExecutorLimits) -> int:
    """Returns the bytes that the adapter takes in the pool of an executor with these limits, and in its host cache.

    Raises FailedPrecondition, as that executor would, if a rank, the vocabulary or a module does not fit it.
    """
    target = DeviceTarget(model, limits.dtype, limits.fp8, limits.max_rank, limits.max_vocab_size)
    return DeviceAdapterMaker(target, limits.ranks)(packed).size


def task_head_offsets(row_bytes: int, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, int]:
    """Returns where each fp32 tensor of a task head starts in its device adapter, whose table row has `row_bytes`."""
    offsets = {}
    end = row_bytes
    for name, shape in shapes.items():
        offsets[name] = _aligned(end)
        end = offsets[name] + 4 * math.prod(shape)
    return offsets


def _cut(packed: PackedAdapter, shard: Model) -> PackedAdapter:
    tensors = {}
    for name, tensor in packed.tensors.items():
        if name.startswith((TASK_HEAD, TOWER)):  # only rank 0 reads these, but all ranks' parts have one size anyway
            tensors[name] = tensor
            continue
        module_name, _, part = name.rpartition(".")
        module = shard.modules[module_name]
        if part == "bias" and module.inputs and shard.rank:  # it counts once in the sum
            continue
        own = {"a": module.inputs, "b": module.outputs, "bias": module.outputs, "rows": module.inputs or module.outputs}
        tensors[name] = tensor[..., as_slice(own.get(part))]
    return replace(packed, tensors=tensors)


def _fp16_shifts(parts: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Returns, for each bf16 factor with rows too small for fp16, the power of two that each of its rows needs.

    The rank's fp32 scale is divided by the same powers, so the delta stays the same.
    """
    shifts: dict[str, np.ndarray] = {}
    for part in ("a", "b"):
        if part in parts and parts[part].dtype == DTYPES["BF16"]:
            # Magnitudes are ordered as their bits are, and numpy compares integers much faster.
            absmax = (parts[part].view(np.uint16) & _BF16_MAGNITUDE).max(-1).view(DTYPES["BF16"])
            exponents = np.frexp(absmax.astype(np.float32))[1] - 1
            if (needed := np.maximum(_FP16_ROW_EXPONENT - exponents, 0)).any():
                shifts[part] = needed
    return shifts


def check_vocab_size(size: int, base_size: int, max_vocab_size: int) -> None:
    if size > max_vocab_size:
        raise FailedPrecondition(
            f"The adapter adds {size - base_size} tokens to the vocabulary, and this executor has room for "
            f"{max_vocab_size - base_size}. Raise --max-added-tokens.",
            "VOCABULARY_LIMIT",
        )


def _parts(entry: Entry, packed: PackedAdapter, model: Model, vocab_size: int) -> dict[str, np.ndarray]:
    """Returns the entry's tensors. It checks their shapes, which the kernels trust: the store's base may differ."""
    module = model.modules.get(entry.module)
    if module is None or entry.kind not in _ENTRY_KINDS[module.kind]:
        raise _mismatch(f"it has no module {entry.module} that takes {entry.kind}")
    names = {part: f"{entry.module}.{part}" for part in _FIELDS}
    found = {part: packed.tensors[name] for part, name in names.items() if name in packed.tensors}
    expected: dict[str, tuple[int, ...]]
    if entry.kind == "norm":
        expected = {"weight": (module.out_features,)}
    elif entry.kind == "rows":
        count = len(found.get("ids", ()))
        if count and not 0 <= found["ids"][0] <= found["ids"][-1] < vocab_size:
            raise _mismatch(f"{entry.module} replaces rows beyond its vocabulary")
        expected = {"ids": (count,), "rows": (count, model.embedding.shape[1])}
    else:
        experts = module.expert_axis
        rows = (*experts, padded_rank(entry.rank))
        inputs = vocab_size if module.kind == "embedding" else module.in_features
        outputs = vocab_size if module.kind == "head" else module.out_features
        expected = {"a": (*rows, inputs), "b": (*rows, outputs), "scale": rows}
        if "bias" in found:
            expected["bias"] = (*experts, outputs)
    for part, dimensions in expected.items():
        if part not in found or found[part].shape != dimensions:
            raise _mismatch(f"{entry.module}.{part} would need the shape {list(dimensions)}")
    return {part: found[part] for part in expected}


def _mismatch(cause: str) -> FailedPrecondition:
    return FailedPrecondition(
        f"The adapter does not fit this executor's model: {cause}. Give the store and the executor the same --model.",
        "MODEL_MISMATCH",
    )


def _aligned(size: int) -> int:
    return math.ceil(size / table.UNIT) * table.UNIT
