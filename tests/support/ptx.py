"""Runs a kernel's inline PTX in Triton's interpreter, which cannot. It knows the few instructions that we write."""

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import TensorHandle

_LANE = 11  # any will do
_SPECIAL = {"%lanemask_lt": (1 << _LANE) - 1, "%lanemask_gt": (0xFFFFFFFF << (_LANE + 1)) & 0xFFFFFFFF}


def _permute(a, b, selector):
    """Each of the selector's four low nibbles names a byte of b and a. Its top bit asks for that byte's sign."""
    source = b << 32 | a
    result = np.zeros_like(a)
    for place in range(4):
        nibble = selector >> (4 * place) & 15
        byte = source >> (8 * (nibble & 7)) & 0xFF
        sign = (byte >> 7) * 0xFF
        result |= np.where(nibble & 8, sign, byte) << (8 * place)
    return result


_INSTRUCTIONS = {
    "mov.u32": lambda a: a,
    "add.u32": lambda a, b: (a + b) & 0xFFFFFFFF,
    "and.b32": np.bitwise_and,
    "or.b32": np.bitwise_or,
    "shr.u32": np.right_shift,
    "prmt.b32": _permute,
}


def inline_asm_elementwise(asm, constraints, args, dtype, is_pure, pack):
    """Operands are numbered results first. Each takes as many registers as `pack` of its elements fill."""
    (argument,) = args
    data = np.ascontiguousarray(argument.handle.data)
    assert pack * data.itemsize == 4
    words = data.reshape(-1).view(np.uint32).astype(np.uint64)
    counts = [pack * kind.primitive_bitwidth // 32 for kind in dtype]
    assert constraints.split(",") == ["=r"] * sum(counts) + ["r"]
    registers = {f"${sum(counts)}": words} | {name: np.full_like(words, value) for name, value in _SPECIAL.items()}
    for statement in str(tl.core._unwrap_if_constexpr(asm)).strip("{}\n;").split(";"):
        instruction, target, *sources = statement.replace(",", " ").split()
        if instruction != ".reg":
            operands = [registers[name] if name in registers else np.full_like(words, int(name, 0)) for name in sources]
            registers[target] = _INSTRUCTIONS[instruction](*operands)

    results = []
    first = 0
    for kind, count in zip(dtype, counts, strict=True):
        stacked = np.stack([registers[f"${first + n}"] for n in range(count)], 1).astype(np.uint32)
        values = stacked.view({tl.float16: np.float16, tl.bfloat16: np.uint16, tl.float32: np.float32}[kind]).reshape(
            data.shape
        )
        results.append(tl.tensor(TensorHandle(values, kind), tl.block_type(kind, list(data.shape))))
        first += count
    return tuple(results)
