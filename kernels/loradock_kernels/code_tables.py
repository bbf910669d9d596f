"""The 16 values that 4-bit codes stand for, and how a GPU looks them up without touching memory."""

from functools import cache

import torch

CodeTable = tuple[float, ...]

INT4: CodeTable = tuple(float(code - 8) for code in range(16))
_E2M1_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
E2M1: CodeTable = (*_E2M1_MAGNITUDES, *(-magnitude for magnitude in _E2M1_MAGNITUDES))
# QLoRA's quantiles of the normal distribution, as fp32 holds them.
NF4: CodeTable = (
    -1.0,
    -0.6961928009986877,
    -0.5250730514526367,
    -0.39491748809814453,
    -0.28444138169288635,
    -0.18477343022823334,
    -0.09105003625154495,
    0.0,
    0.07958029955625534,
    0.16093020141124725,
    0.24611230194568634,
    0.33791524171829224,
    0.44070982933044434,
    0.5626170039176941,
    0.7229568362236023,
    1.0,
)


@cache
def lookup_ptx(table: CodeTable, dtype: torch.dtype) -> str:
    """Returns PTX that turns the four bytes in $4 into 16-bit values: low halves in $0 and $1, high ones in $2 and $3.

    `prmt` picks four of eight bytes by four 3-bit numbers. So a value's low and high bytes are looked up apart, each in
    both halves of the table, and the code's fourth bit then picks the half. That is under 3 instructions for a value.
    """
    stored = torch.tensor(table, dtype=dtype).view(torch.uint8)
    planes = {"low": stored[0::2], "high": stored[1::2]}
    lines = [
        ".reg .b32 index, half, first, second, low, high, zero",
        # No lane is both below and above this one. The assembler does not know that, so it keeps what is joined with
        # this zero in registers. Plain constants it would copy into one again before every `prmt`.
        "mov.u32 first, %lanemask_lt",
        "mov.u32 second, %lanemask_gt",
        "and.b32 zero, first, second",
        "and.b32 index, $4, 0x77777777",
        "shr.u32 half, $4, 1",
        "add.u32 first, zero, 0x32103210",
        "and.b32 half, half, 0x44444444",
        "or.b32 half, half, first",
    ]
    for pair in range(2):
        if pair:  # `prmt` reads only the low 16 bits of its selector
            lines += ["shr.u32 index, index, 16", "shr.u32 half, half, 16"]
        for name, plane in planes.items():
            words = [f"{word:#x}" for word in plane.contiguous().view(torch.uint32).tolist()]
            lines += [
                f"or.b32 first, zero, {words[0]}",
                f"prmt.b32 first, first, {words[1]}, index",
                f"or.b32 second, zero, {words[2]}",
                f"prmt.b32 second, second, {words[3]}, index",
                f"prmt.b32 {name}, first, second, half",
            ]
        lines += [f"prmt.b32 ${pair}, low, high, 0x6240", f"prmt.b32 ${2 + pair}, low, high, 0x7351"]
    return "{" + "".join(f"{line};\n" for line in lines) + "}"
