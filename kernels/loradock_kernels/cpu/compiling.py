"""Compiles the CPU's kernels for this very processor, and only once on a machine."""

import hashlib
import os
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import FunctionType
from typing import Any

import numba
import numpy as np
from numba import types
from numba.core.registry import cpu_target
from numpy.typing import NDArray

from loradock_kernels.panels import LANES

Floats = NDArray[np.float32]
Ints = NDArray[np.int32]
to_int: Any = np.intp  # in a kernel, `int` would leave a narrow integer narrow

# Sums may be reordered and fused, which vector instructions need. NaN and infinity keep their meaning.
_REORDERED = {"reassoc", "contract"}
# Without Numba's runtime, no array's references are counted, which would take half of a short product's time.
_OPTIONS = {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True, "_nrt": False}
INLINED = _OPTIONS | {"forceinline": True}


def _cache_folder() -> str:
    """Returns a folder named for all the kernels' sources, since Numba notices a change only in a kernel's own file."""
    here = Path(__file__).parent
    sources = [*sorted(here.glob("*.py")), here.parent / "table.py", here.parent / "tuning.py"]
    digest = hashlib.sha256(b"".join([b"%d" % LANES, *map(Path.read_bytes, sources)])).hexdigest()[:16]
    caches = numba.config.CACHE_DIR or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
    folder = Path(caches, "loradock", digest)
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError:  # a read-only home costs the time to compile, and no more
        return tempfile.mkdtemp()
    return str(folder)


numba.config.CACHE_DIR = _cache_folder()

# For kernels and the functions that they call.
part = numba.njit(fastmath=_REORDERED, **_OPTIONS)
exact_part = numba.njit(fastmath={"contract"}, **_OPTIONS)
inlined_part = numba.njit(**INLINED)
allocating = numba.njit(fastmath=_REORDERED, **(_OPTIONS | {"_nrt": True}))


@cache
def has_feature(name: str) -> bool:
    """Returns whether the processor that Numba compiles for has these instructions, by LLVM's name for them."""
    return f"+{name}" in cpu_target.target_context.codegen().magic_tuple()[2].split(",")


def compile_task(body: Callable[..., None], argument_types: list[Any]) -> Any:
    """Returns the C function `void (arguments *, task)`, which calls `body(task, *arguments)`."""
    signature = types.void(types.CPointer(types.Tuple(argument_types)), types.intp)
    # Numba caches no closure over a compiled function, so each entry point is a copy with its own globals. Its name
    # gives each signature a file of its own, which two processes that compile at once cannot mix up.
    entry = FunctionType(_entry.__code__, {"__name__": __name__, "_body": body})
    entry.__qualname__ = f"{body.__name__}_{hashlib.sha256(f'{body.__module__}{signature}'.encode()).hexdigest()[:16]}"
    return numba.cfunc(signature, cache=True, error_model="numpy", _nrt=False)(entry)


_body: Any = None


def _entry(arguments: Any, task: int) -> None:
    _body(task, *arguments[0])
