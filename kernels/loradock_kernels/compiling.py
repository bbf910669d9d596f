"""Compiles Triton kernels on all cores, ahead of their first launch."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any

import triton


@contextmanager
def compile_only() -> Iterator[list[Any]]:
    """Makes `kernel[grid](...)` start compiling that variant and launch nothing, so its outputs are garbage.

    The block ends when all have compiled, and the list then holds them. One that fails raises when it is next launched.
    Triton has no switch for this that callers of a launch can reach, so the method is replaced meanwhile.
    """
    started = {}
    compiled: list[Any] = []

    def start(function: Any, grid: Any, /, *args: Any, **kwargs: Any) -> None:
        kernel = function.run(*args, grid=grid, warmup=True, **kwargs)
        started[id(kernel)] = kernel

    def bind_grid(function: Any, grid: Any) -> Callable[..., None]:
        return partial(start, function, grid)

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as threads:
        triton.JITFunction.__getitem__ = bind_grid
        try:
            with triton.AsyncCompileMode(threads, ignore_errors=True):
                yield compiled
        finally:
            del triton.JITFunction.__getitem__  # which uncovers the one that it inherits
    results = (one.result(True) if isinstance(one, triton.FutureKernel) else one for one in started.values())
    compiled += filter(None, results)
