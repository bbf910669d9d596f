"""Takes made-up adapters through the host cache and the pool, and checks what arrives and what is left."""

import mmap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpu_executor.core.runner.runtime import Runtime
from gpu_executor.core.self_check.errors import LIMITS, describe, relative_error
from gpu_executor.core.self_check.report import Report
from loradock.formats.device_adapter import DeviceAdapter, DeviceTarget
from loradock.formats.packed import PackedAdapter
from loradock_kernels import table
from loradock_kernels.reference import SlotEntry

_COPIED_PARTS = ("scale", "bias", "ids")  # the others are converted to the model's type


class MadeUpAdapter(NamedTuple):
    name: str
    packed: PackedAdapter
    on_device: DeviceAdapter


def device_target(runtime: Runtime) -> DeviceTarget:
    runner = runtime.runner
    return DeviceTarget(
        runtime.model, runtime.dtype, runtime.kernels.fp8_adapters, runner.max_rank, runner.sampler.max_vocab_size
    )


class Loading:
    def __init__(self, runtime: Runtime, host_cache: mmap.mmap, report: Report) -> None:
        self._runtime = runtime
        self._pool = runtime.runner.pool
        # Ranks of one machine share the host cache, so each takes a part of its own.
        size = len(host_cache) // runtime.ranks.size // table.UNIT * table.UNIT
        self._host_offset = runtime.ranks.rank * size
        self._host_cache = memoryview(host_cache)[self._host_offset : self._host_offset + size]
        self._report = report
        self._streams = torch.get_device_module(runtime.hardware.device)

    def rounds(self, adapters: dict[str, PackedAdapter], most: int) -> list[list[MadeUpAdapter]]:
        """Returns the adapters in as few groups as the pool can hold at once, each of at most `most`."""
        runtime = self._runtime
        device = runtime.hardware.device
        groups: list[list[MadeUpAdapter]] = [[]]
        used = 0
        # All ranks must run the same steps, though their shards and their host caches may differ in size.
        largest = runtime.ranks.all_reduce_min(min(self._pool.size, len(self._host_cache)), device)
        for name, packed in adapters.items():
            on_device = DeviceAdapter(packed, device_target(runtime))
            size = runtime.ranks.all_reduce_max(on_device.size, device)
            if size > largest:
                self._report.left_out.append(f"the {name} adapter, which --pool-size or --host-cache-size cannot hold")
                continue
            if len(groups[-1]) == most or used + size > self._pool.size:
                groups.append([])
                used = 0
            used += size
            groups[-1].append(MadeUpAdapter(name, packed, on_device))
        return groups

    @contextmanager
    def loaded(self, adapters: Sequence[MadeUpAdapter]) -> Iterator[list[int]]:
        """Gives their slots. Every group takes the last slots and bytes, where too narrow an offset would overflow."""
        placed = []
        offset = self._pool.size
        for number, adapter in enumerate(adapters):
            slot = len(self._pool.table) - 1 - number
            offset -= adapter.on_device.size
            adapter.on_device.write(self._host_cache)
            self._pool.load(slot, offset, adapter.on_device.size, self._host_offset)
            self._streams.synchronize()
            self._check_slot(slot, adapter)
            placed.append((slot, offset, adapter.on_device.size))
        yield [slot for slot, _, _ in placed]
        self._streams.synchronize()
        for place in placed:
            self._pool.clear(*place)
        self._streams.synchronize()
        memory = self._pool.memory[offset:]
        zeroed = not memory.any() and not self._pool.table.any()
        self._report.require("zeroing a slot", describe(memory, self._pool.table), zeroed, "leaves bytes behind")

    def _check_slot(self, slot: int, adapter: MadeUpAdapter) -> None:
        """Holds the slot to the adapter's own tensors, because the reference reads the pool just as the kernels do."""
        indices = self._runtime.model.module_indices
        used = self._pool.table[slot, :, [table.RANK, table.COUNT]].any(1).nonzero()[:, 0].tolist()
        named = sorted({indices[entry.module] for entry in adapter.packed.entries})
        self._report.require("loading a slot", f"the {adapter.name} adapter", used == named, "sets other modules")
        for name in adapter.packed.tensors:
            module, _, part = name.rpartition(".")
            entry = SlotEntry.of(self._pool.views[indices[module]], slot)
            expected = torch.from_numpy(self._widened(adapter.packed, name)).to(self._pool.memory.device)
            found = _read_back(entry, part, expected).float()
            shapes = f"{name} of the {adapter.name} adapter, {describe(expected)}"
            self._report.require("loading a slot", shapes, found.numel() == expected.numel(), "sets another size")
            error = relative_error(found.view_as(expected), expected)
            limit = 0.0 if part in _COPIED_PARTS else LIMITS[entry.pool.wide.dtype]
            self._report.record("loading a slot", shapes, error, limit)

    def _widened(self, packed: PackedAdapter, name: str) -> np.ndarray:
        """Returns the tensor in fp32, with zeros for the tokens that the adapter's vocabulary lacks."""
        values = packed.tensors[name].astype(np.float32)
        model = self._runtime.model
        if name not in (f"{model.embedding.name}.a", f"{model.head.name}.b"):
            return values
        return np.pad(values, ((0, 0), (0, self._runtime.runner.sampler.max_vocab_size - values.shape[1])))


def _read_back(entry: SlotEntry, part: str, like: Tensor) -> Tensor:
    width = like.shape[-1]
    stacked = like.ndim == (3 if part in ("a", "b") else 2)
    experts = range(len(like) if stacked else 1)
    match part:
        case "a" | "b":
            field = table.A if part == "a" else table.B
            return torch.stack([entry.factor(field, width, expert) for expert in experts])
        case "scale":
            return torch.stack([entry.scale(expert) for expert in experts])
        case "bias":
            return torch.stack([entry.bias(width, expert) for expert in experts])
        case "ids":
            return entry.ids()
    return entry.rows(width)
