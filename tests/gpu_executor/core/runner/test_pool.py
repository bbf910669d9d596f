"""Loads, zeroing and moves are queued on two streams. Whichever of them runs ahead, steps see whole adapters."""

import pytest
import torch

from gpu_executor.core.runner import pool as pool_module
from gpu_executor.core.runner.pool import AdapterPool
from loradock_kernels import table
from loradock_kernels.table import UNIT
from tests.support.recording import Streams

SIZE = 6 * UNIT


def image(value):
    """A table row whose A starts one unit in, then that unit and four more, each of other bytes."""
    row = torch.zeros(UNIT // 4, dtype=torch.int32)
    row[table.A], row[table.RANK] = 1, 16
    return torch.cat((row.view(torch.uint8), torch.arange(value, value + 5, dtype=torch.uint8).repeat_interleave(UNIT)))


@pytest.mark.parametrize("copies_first", [False, True])
@pytest.mark.parametrize("distance", [2 * UNIT, SIZE, SIZE + UNIT])
def test_zeroing_moving_and_loading_keep_their_order_with_the_steps(distance, copies_first, monkeypatch):
    streams = Streams()
    monkeypatch.setattr(torch, "get_device_module", lambda device: streams)
    monkeypatch.setattr(pool_module, "_MOVE_PIECE", 4 * UNIT)
    monkeypatch.setattr(pool_module, "_LOAD_PIECE", 4 * UNIT)
    host = torch.cat([image(10), image(20), image(30)])
    pool = AdapterPool(torch.zeros(4 * SIZE, dtype=torch.uint8), host, 2, 1, torch.float32, fp8=False)
    pool.load(0, 0, 2 * UNIT, 0)
    pool.load(1, distance, SIZE, SIZE)
    seen = [(torch.empty_like(pool.memory), torch.empty_like(pool.table)) for _ in range(2)]

    def step(number):
        for copy, source in zip(seen[number], (pool.memory, pool.table), strict=True):
            copy.copy_(source)

    def work():
        step(0)
        pool.clear(0, 0, 2 * UNIT)
        pool.move(1, distance, SIZE, 0)
        pool.load(0, SIZE, SIZE, 2 * SIZE)  # where the moved adapter has just been
        step(1)

    streams.record(work).replay(copies_first)
    for memory, slot_table in seen:
        start = slot_table[1, 0, table.A] * UNIT
        assert torch.equal(memory[start : start + SIZE - UNIT], image(20)[UNIT:])
    assert torch.equal(pool.memory[: 2 * SIZE], host[SIZE:]) and not pool.memory[2 * SIZE :].any()
    assert pool.table[:, 0, table.A].tolist() == [SIZE // UNIT + 1, 1]
