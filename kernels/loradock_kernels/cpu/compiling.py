"""How the CPU kernels are compiled: for this very processor, as they are imported, and only once on a machine."""

import hashlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import numpy as np
import torch
from numpy.typing import NDArray

from loradock_kernels.panels import LANES

Floats = NDArray[np.float32]
Ints = NDArray[np.int32]

# Sums may be reordered and fused, which vector instructions need. NaN and infinity keep their meaning.
_REORDERED = {"reassoc", "contract"}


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


def _start_threads() -> None:
    """Starts Numba's threads, and keeps torch's number of them.

    Numba shares torch's OpenMP, and its start sets that to every core, whatever a quota or the operator allows.
    """
    allowed = torch.get_num_threads()
    numba.config.THREADING_LAYER_PRIORITY = ["omp", "tbb", "workqueue"]
    numba.get_num_threads()
    torch.set_num_threads(allowed)


numba.config.CACHE_DIR = _cache_folder()
_start_threads()


def kernel(*signatures: str, parallel: bool = False) -> Callable[[Callable[..., None]], Any]:
    """Compiles a kernel for the given signatures at once, so that no request can make it compile another."""
    return numba.njit(
        list(signatures), parallel=parallel, nogil=True, cache=True, fastmath=_REORDERED, error_model="numpy"
    )


# For the functions that kernels call.
part = numba.njit(fastmath=_REORDERED, error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)
exact_part = numba.njit(fastmath={"contract"}, error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)
