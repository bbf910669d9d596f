"""The sizes of a program that several kernels are written for. They are the same on every chip, and never tuned.

A size that only one kernel has stands in that kernel's file. Whatever can vary comes from `Choices`.
"""

ROW_BLOCK = 1024  # columns that one program of an element-wise kernel takes: 16 bytes for each thread of four warps
VOCABULARY_BLOCK = 4096  # logits that one program scans
MAX_REGISTERS = 255  # given no limit, the assembler spills a few in some kernels to reach a round number
FALLBACK_ROWS = 2048  # of a quantised matrix that a torch fallback widens at once


def row_warps(block: int) -> int:
    """Returns the warps of a program that holds a whole row: 16 values for each thread, as far as 16 warps go."""
    return min(max(block // 512, 1), 16)
