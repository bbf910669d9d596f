"""The slot table: int32 [slots, modules, FIELDS], which tells the kernels where each adapter's weights lie.

Offsets count `UNIT`s from the start of the pool. That lets 32 bits reach 256 GiB, and shows the compiler that every
tensor is aligned. An entry of zeros means that the adapter leaves the module alone.
"""

UNIT = 128
RANK_BLOCK = 16  # ranks are multiples of this
NO_SLOT = -1  # the slot of base-model rows and padding

# Offsets. Expert e of a stacked tensor starts e whole matrices further on.
A = 0  # [rank, in], the model's type or E4M3
B = 1  # [rank, out], the same type
SCALE = 2  # [rank], fp32
BIAS = 3  # [out], fp32
IDS = 4  # [count], int32, ascending
ROWS = 5  # [count, width], the model's type; a norm's weight is one row
OFFSET_FIELDS = 6

RANK = 6
IS_FP8 = 7
HAS_BIAS = 8
COUNT = 9  # replaced rows
SHRUNK_TO = 10  # of the head: the size of a vocabulary that is smaller than the base's
FIELDS = 12  # a multiple of 4 keeps every entry 16-byte aligned, so one compiled kernel serves all modules
