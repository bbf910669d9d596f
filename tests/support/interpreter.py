"""Makes Triton's interpreter round as a GPU does, and quicker.

Left alone it truncates to bf16, halves a value that rounds up to a power of two in E4M3, and multiplies the bit
patterns of bf16 operands as integers. It computes sums and products in bf16 on the bit patterns too.
"""

import functools

import ml_dtypes
import numpy as np
import triton.language as tl
from triton.runtime import interpreter

from tests.support import ptx

_TYPES = {"fp32": np.float32, "fp16": np.float16, "bf16": ml_dtypes.bfloat16, "fp8e4nv": ml_dtypes.float8_e4m3fn}
_prepared_modules = set()  # in the launch that is running


def _convert(data, source, target, rounding_mode=None):
    converted = data.view(_TYPES[source.name]).astype(np.float32).astype(_TYPES[target.name])
    return converted.view(f"u{converted.itemsize}")


def _widen(operand):
    return interpreter.TensorHandle(
        _convert(operand.data, operand.dtype.scalar, tl.float32).view(np.float32), tl.float32
    )


def _call(function, *args, **kwargs):
    """The interpreter prepares `triton.language` again for each nested call, which takes milliseconds."""
    if function.fn.__module__ not in _prepared_modules:
        interpreter._patch_lang(function.fn)
        _prepared_modules.add(function.fn.__module__)
    return function.rewrite()(*args, **kwargs)


def _binary_op(original, builder, left, right, operation):
    if left.dtype.scalar != tl.bfloat16:
        return original(builder, left, right, operation)
    wide = operation(_widen(left).data, _widen(right).data)
    return interpreter.TensorHandle(_convert(wide, tl.float32, tl.bfloat16), tl.bfloat16)


@functools.cache
def improve_interpreter():
    launch = interpreter.GridExecutor.__call__

    def launch_afresh(*args, **kwargs):
        _prepared_modules.clear()
        return launch(*args, **kwargs)

    interpreter.interpreter_builder.options = interpreter.InterpreterOptions(sanitize_overflow=False)  # never reported
    interpreter.GridExecutor.__call__ = launch_afresh
    interpreter.InterpretedFunction.__call__ = _call
    tl.inline_asm_elementwise = ptx.inline_asm_elementwise
    binary_op = interpreter.InterpreterBuilder.binary_op
    interpreter.InterpreterBuilder.binary_op = lambda *args: _binary_op(binary_op, *args)
    dot = interpreter.InterpreterBuilder.create_dot
    interpreter._convert_float = _convert
    interpreter.InterpreterBuilder.create_dot = lambda self, a, b, *rest: dot(self, _widen(a), _widen(b), *rest)
