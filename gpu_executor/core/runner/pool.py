"""Loads, moves and zeroes adapters in the device's pool and slot table. Bytes of no adapter are always zero."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from gpu_executor.core.runner.step import Copy
from loradock.formats.device_adapter import TowerTensor, task_head_offsets
from loradock.settings import MIB
from loradock_kernels import table
from loradock_kernels.pool import pool_views

# A step's inputs share the copy engine with adapters, and wait for at most one piece: 0.3 ms on PCIe 5.
_LOAD_PIECE = 16 * MIB
_MOVE_PIECE = 64 * MIB  # the scratch memory of a move


class AdapterPool:
    def __init__(
        self, memory: Tensor, host_cache: Tensor, slots: int, modules: int, dtype: torch.dtype, fp8: bool
    ) -> None:
        self.memory = memory
        self.size = len(memory)
        self.table = torch.zeros((slots, modules, table.FIELDS), dtype=torch.int32, device=memory.device)
        self.views = pool_views(memory, self.table, dtype, fp8)
        self._host_cache = host_cache
        self._offsets: dict[int, int] = {}  # by slot
        self._streams = torch.get_device_module(memory.device)
        # Loads and zeroing share this stream, so a range is always zeroed before its next load.
        self._copy_stream = self._streams.Stream()
        self._copy_stream.wait_stream(self._streams.current_stream())

    def read_fp8(self, fp8: bool) -> None:
        """Says whether kernels are to be compiled with their code for FP8 adapters. The pool must be empty."""
        self.views = pool_views(self.memory, self.table, self.views[0].wide.dtype, fp8)

    def load(self, slot: int, offset: int, size: int, host_offset: int) -> Copy:
        """Starts copying a device adapter. That begins with its row of the slot table, so one copy loads both."""
        self._offsets[slot] = offset
        adapter = self.memory[offset : offset + size]
        row = self.table[slot]
        source = self._host_cache[host_offset : host_offset + size]
        finished = self._streams.Event()
        with self._streams.stream(self._copy_stream):
            for target, piece in zip(adapter.split(_LOAD_PIECE), source.split(_LOAD_PIECE), strict=True):
                target.copy_(piece, non_blocking=True)
            row.copy_(adapter[: row.nbytes].view(torch.int32).view_as(row))
            row[:, : table.OFFSET_FIELDS].add_(offset // table.UNIT)
            finished.record()
        return finished

    def task_head(self, slot: int, shapes: Mapping[str, tuple[int, ...]]) -> list[Tensor]:
        """Returns the fp32 tensors of the slot's task head, as views that are valid until the pool next changes."""
        adapter = self.memory[self._offsets[slot] :]
        offsets = task_head_offsets(self.table[slot].nbytes, shapes).values()
        places = zip(offsets, shapes.values(), strict=True)
        return [
            adapter[start : start + 4 * math.prod(shape)].view(torch.float32).view(shape) for start, shape in places
        ]

    def tower_tensor(self, slot: int, place: TowerTensor) -> Tensor:
        """Returns one of the slot's tensors for the vision tower, as a view like those of `task_head`."""
        dtype = getattr(torch, place.dtype)
        start = self._offsets[slot] + place.offset
        return self.memory[start : start + dtype.itemsize * math.prod(place.shape)].view(dtype).view(place.shape)

    def clear(self, slot: int, offset: int, size: int) -> None:
        with self._streams.stream(self._copy_stream):
            self.table[slot].zero_()
            self.memory[offset : offset + size].zero_()

    def move(self, slot: int, offset: int, size: int, new_offset: int) -> None:
        # On the steps' own stream, so that it falls between two of them; loads and zeroing keep their order with it.
        self._offsets[slot] = new_offset
        main = self._streams.current_stream()
        main.wait_stream(self._copy_stream)
        source = self.memory[offset : offset + size]
        target = self.memory[new_offset : new_offset + size]
        for piece, new_piece in zip(source.split(_MOVE_PIECE), target.split(_MOVE_PIECE), strict=True):
            new_piece.copy_(piece.clone() if offset - new_offset < len(piece) else piece)
        self.table[slot, :, : table.OFFSET_FIELDS].sub_((offset - new_offset) // table.UNIT)
        self.memory[max(offset, new_offset + size) : offset + size].zero_()
        self._copy_stream.wait_stream(main)
