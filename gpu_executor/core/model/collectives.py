"""What the ranks of one model compute together. Every rank must make the same calls in the same order."""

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
    """With the defaults it is one rank alone, for which nothing here costs a launch."""

    rank: int = 0
    size: int = 1
    group: ProcessGroup | None = None
    on_this_machine: int = 1

    def total(self, ops: Ops, y: Projection, dtype: torch.dtype) -> Projection:
        """The sum of all ranks' y. Each adds its own adapters' delta first, so that they need no collective."""
        if self.group is None:
            return y
        out = y.product
        if y.row_scale is not None or y.bias is not None or y.delta is not None:
            out = torch.empty_like(out, dtype=dtype)
            ops.add_up(y, out)
        self.add(out)
        return Projection(out)

    def add(self, tensor: Tensor) -> None:
        """Leaves the sum of all ranks' tensors in each. On a GPU the stream waits for that, and the host does not."""
        if self.group is not None:
            self.group.allreduce([tensor], AllreduceOptions()).wait()

    def take_from_first(self, tensor: Tensor) -> None:
        if self.group is not None:
            self.group.broadcast([tensor], BroadcastOptions()).wait()

    def least(self, value: int, device: torch.device) -> int:
        """Of all ranks' values. The host waits for it, so it is not for steps."""
        if self.group is None:
            return value
        tensor = torch.tensor([value], device=device)
        options = AllreduceOptions()
        options.reduceOp = ReduceOp.MIN  # type: ignore[assignment]
        self.group.allreduce([tensor], options).wait()
        return int(tensor)

    def most(self, value: int, device: torch.device) -> int:
        return -self.least(-value, device)

    def all_gather(self, value: Any, device: torch.device) -> list[Any]:
        """Returns every rank's value, which must be JSON. The host waits for it, so it is not for steps."""
        if self.group is None:
            return [value]
        text = json.dumps(value).encode()
        length = self.most(len(text), device)
        texts = torch.zeros((self.size, length), dtype=torch.int32, device=device)
        texts[self.rank] = torch.tensor(list(text.ljust(length)), device=device)
        self.add(texts)
        return [json.loads(bytes(row)) for row in texts.tolist()]


ALONE = Ranks()
