"""Calls a kernel with tensors. The call becomes a few words, which run at once or join a recording.

    @Kernel
    def _scale(task: int, x: Floats, factor: float) -> None: ...

    _scale(tasks, x, 0.5)

Tasks run in any order and on any thread. An argument is a contiguous tensor, a `Strided` one, a number, or a named
tuple of those. A kernel is compiled when it first meets their types. One that makes arrays is marked `@allocating`.
"""

import math
import struct
import threading
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, Protocol

import numba
import torch
from numba import types
from numba.extending import is_jitted
from torch import Tensor

from loradock_kernels.cpu.compiling import compile_task, part
from loradock_kernels.cpu.scratch import Scratch
from loradock_kernels.cpu.threads import Team

# What a kernel gets for an argument that is left out.
NO_FLOATS = torch.empty(0)
NO_INTS = torch.empty(0, dtype=torch.int32)

_TASK_VALUES = 1 << 14  # of a kernel that does little with each; fewer are not worth another core's time
_SCRATCH_VALUES = 1 << 18  # the C library keeps the memory of smaller tensors by itself
# numpy has no bf16 or E4M3, and Numba no fp16, so integer types stand for them.
_ELEMENTS = {
    torch.float32: types.float32,
    torch.int32: types.int32,
    torch.int8: types.int8,
    torch.bfloat16: types.uint16,
    torch.float16: types.int16,
    torch.float8_e4m3fn: types.uint8,
}
_INTEGER = struct.Struct("q").pack
_FLOAT = struct.Struct("d").pack
_HEADER = struct.Struct("3q").pack


class Strided(NamedTuple):
    """Marks a tensor that need not be contiguous. The kernel gets the array alone."""

    tensor: Tensor


class Recorder(Protocol):
    def add(self, call: bytes, tensors: list[Tensor]) -> None: ...


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.team: Team | None = None
        self.recorder: Recorder | None = None
        self.scratch = Scratch()


current = _PerThread()


def run(calls: bytes) -> None:
    """Runs the calls on as many threads as torch has."""
    threads = torch.get_num_threads()
    if current.team is None or current.team.size != threads:
        current.team = Team(threads)
    current.team.run(calls)


class Kernel:
    def __init__(self, body: Callable[..., None]) -> None:
        self._body = body if is_jitted(body) else part(body)
        self._compiled: dict[Hashable, Any] = {}

    def __call__(self, tasks: int, *arguments: Any) -> None:
        words: list[bytes] = []
        tensors: list[Tensor] = []
        kinds = _pack(arguments, words, tensors)
        function = self._compiled.get(kinds)
        if function is None:
            function = self._compiled[kinds] = compile_task(self._body, [*map(_numba_type, arguments)])
        packed = b"".join(words)
        call = _HEADER(function.address, tasks, len(packed) // 8) + packed
        if current.recorder is None:
            run(call)
        else:
            current.recorder.add(call, tensors)


def empty(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    if current.recorder is None and math.prod(shape) >= _SCRATCH_VALUES:
        return current.scratch.empty(shape, dtype)
    return torch.empty(shape, dtype=dtype)


def row_tasks(rows: int, width: int) -> tuple[int, int]:
    """Returns the number of tasks for a kernel that works row by row, and the rows of each."""
    height = max(_TASK_VALUES // max(width, 1), 1)
    return -(-rows // height), height


@part
def own_rows(task: int, height: int, rows: int) -> range:
    return range(task * height, min((task + 1) * height, rows))


def _pack(values: tuple[Any, ...], words: list[bytes], tensors: list[Tensor]) -> Hashable:
    """Appends the values as Numba lays a tuple of them out in memory, and returns what their types depend on."""
    kinds: list[Any] = []
    for value in values:
        kind = type(value)
        if kind is Tensor or kind is Strided:
            tensor = value if kind is Tensor else value.tensor
            # It stays on the tensor, since most of a step's tensors are the weights of every step.
            array, is_contiguous, packed = tensor.__dict__.get("as_array") or _describe(tensor)
            assert is_contiguous or kind is Strided
            words.append(packed)
            tensors.append(tensor)
            kinds.append(array)
        elif kind is int or kind is bool:
            words.append(_INTEGER(value))
            kinds.append(int)
        elif kind is float:
            words.append(_FLOAT(value))
            kinds.append(float)
        else:
            kinds.append((kind, _pack(value, words, tensors)))
    return tuple(kinds)


def _describe(tensor: Tensor) -> tuple[Hashable, bool, bytes]:
    """Describes the tensor as an array of Numba's that has no owner, so that a kernel counts no references."""
    size = tensor.itemsize
    fields = (0, 0, tensor.numel(), size, tensor.data_ptr(), *tensor.shape, *[step * size for step in tensor.stride()])
    described = ((tensor.dtype, tensor.ndim), tensor.is_contiguous(), struct.pack(f"{len(fields)}q", *fields))
    tensor.__dict__["as_array"] = described
    return described


def _numba_type(value: Any) -> Any:
    match value:
        case Tensor():
            return types.Array(_ELEMENTS[value.dtype], value.ndim, "C")
        case Strided(tensor):
            return _numba_type(tensor).copy(layout="A")
        case tuple():
            return types.BaseTuple.from_types([*map(_numba_type, value)], type(value))
    return numba.float64 if isinstance(value, float) else numba.int64
