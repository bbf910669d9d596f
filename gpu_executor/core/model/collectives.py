"""Runs the collectives of tensor parallelism. Every rank must make the same calls in the same order."""

import json
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributed import AllreduceOptions, BroadcastOptions, ProcessGroup, ReduceOp

from loradock_kernels.ops import Ops
from loradock_kernels.projection import Projection


@dataclass(frozen=True)
class Ranks:
    """One rank's view of its group. With the defaults it is alone, and no collective costs a launch."""

    rank: int = 0
    size: int = 1
    group: ProcessGroup | None = None
    on_this_machine: int = 1

    def all_reduce(self, tensor: Tensor) -> None:
        """Leaves the sum of all ranks' tensors in each. On a GPU the stream waits for that, and the host does not."""
        if self.group is not None:
            self.group.allreduce([tensor], AllreduceOptions()).wait()

    def all_reduce_projection(self, ops: Ops, y: Projection, dtype: torch.dtype) -> Projection:
        """Returns the sum of all ranks' y. Each adds its adapters' delta first, so adapters need no collective."""
        if self.group is None:
            return y
        out = y.gemm
        if y.row_scale is not None or y.bias is not None or y.delta is not None:
            out = torch.empty_like(out, dtype=dtype)
            ops.add_up(y, out)
        self.all_reduce(out)
        return Projection(out)

    def broadcast(self, tensor: Tensor) -> None:
        """Copies rank 0's tensor into every other rank's."""
        if self.group is not None:
            self.group.broadcast([tensor], BroadcastOptions()).wait()

    def all_reduce_min(self, value: int, device: torch.device) -> int:
        """Returns the least of all ranks' values. The host waits for it, so it is not for steps."""
        if self.group is None:
            return value
        tensor = torch.tensor([value], device=device)
        options = AllreduceOptions()
        options.reduceOp = ReduceOp.MIN  # type: ignore[assignment]
        self.group.allreduce([tensor], options).wait()
        return int(tensor)

    def all_reduce_max(self, value: int, device: torch.device) -> int:
        return -self.all_reduce_min(-value, device)

    def all_gather(self, value: Any, device: torch.device) -> list[Any]:
        """Returns every rank's value, which must be JSON. The host waits for it, so it is not for steps."""
        if self.group is None:
            return [value]
        text = json.dumps(value).encode()
        length = self.all_reduce_max(len(text), device)
        texts = torch.zeros((self.size, length), dtype=torch.int32, device=device)
        texts[self.rank] = torch.tensor(list(text.ljust(length)), device=device)
        self.all_reduce(texts)
        return [json.loads(bytes(row)) for row in texts.tolist()]


ALONE = Ranks()
