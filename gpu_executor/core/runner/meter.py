"""Measures how much of a GPU's memory this process has taken."""

import gc

import torch


def release_memory() -> None:
    """Hands back to the driver all that torch holds for tensors and graphs that are no longer used."""
    gc.collect()
    torch.cuda.empty_cache()


class MemoryMeter:
    """Adds to torch's own allocations what the driver takes, which shows only in the whole card's free memory."""

    def __init__(self) -> None:
        self._last = self._read()

    def growth(self, most_in_driver: int) -> int:
        """Returns the bytes taken since the last call. Any more than `most_in_driver` are another process's."""
        (reserved_before, free_before), self._last = self._last, self._read()
        reserved, free = self._last
        in_torch = reserved - reserved_before
        return in_torch + min(max(free_before - free - in_torch, 0), most_in_driver)

    def _read(self) -> tuple[int, int]:
        return torch.cuda.memory_reserved(), torch.cuda.mem_get_info()[0]
