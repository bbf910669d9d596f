"""Records a step's kernel calls and replays them without Python, as a GPU does with a CUDA graph.

The same rules hold: nothing runs while it is recorded, and the step must read its inputs from buffers that stay in
place. torch's own operations between the kernels are replayed too. One that reads a value on the host cannot be, so
every torch fallback calls `require_eager` first.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from loradock_kernels.cpu.calls import current, run
from loradock_kernels.cpu.scratch import Scratch

Replay = Callable[[], object]

_ALLOCATIONS = (torch.ops.aten.empty, torch.ops.aten.new_empty, torch.ops.aten.empty_like)


class _NotRecordable(BaseException):
    """It is no `Exception`, since nothing between the fallback and the recorder should take it for a fault."""


def require_eager() -> None:
    """Ends a recording, if there is one. Steps of that shape then make their calls one by one."""
    if current.recorder is not None:
        raise _NotRecordable


def cpu_capture() -> Callable[[Replay], Replay]:
    """Returns a function that records steps. They share their scratch memory, since only one runs at a time."""
    scratch = Scratch()

    def capture(forward: Replay) -> Replay:
        recording = _Recording(scratch)
        current.recorder = recording
        try:
            with recording:
                forward()
        except _NotRecordable:
            return forward
        finally:
            current.recorder = None
        recording.end_calls()
        return recording.replay

    return capture


class _Recording(TorchDispatchMode):
    def __init__(self, scratch: Scratch) -> None:
        super().__init__()
        self._scratch = scratch
        self._calls: list[bytes] = []
        self._steps: list[Replay] = []
        self._kept: dict[int, Tensor] = {}  # the calls have only their addresses

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch would import its compiler, which takes seconds

    def replay(self) -> None:
        for step in self._steps:
            step()

    def add(self, call: bytes, tensors: list[Tensor]) -> None:
        self._calls.append(call)
        for tensor in tensors:
            if (address := _address(tensor)) not in self._scratch.addresses:
                self._kept[address] = tensor

    def end_calls(self) -> None:
        if self._calls:
            self._steps.append(partial(run, b"".join(self._calls)))
            self._calls.clear()

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        operation = partial(func, *args, **(kwargs or {}))
        if func.overloadpacket in _ALLOCATIONS:
            wanted = operation()
            return self._scratch.empty(wanted.shape, wanted.dtype)
        if func._schema.is_mutable:
            self._add_step(operation)
            return (kwargs or {}).get("out", args[0])
        result = operation()  # for its shape; the values are not yet there
        if not isinstance(result, Tensor):
            raise _NotRecordable
        if not any(isinstance(value, Tensor) and _address(value) == _address(result) for value in args):
            self._add_step(lambda: result.copy_(operation()))
        return result

    def _add_step(self, step: Replay) -> None:
        self.end_calls()
        self._steps.append(step)


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
