"""Checks that Triton can build the C module through which it launches kernels."""

import logging
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

log = logging.getLogger(__name__)

_STDERR = 2


def launcher_problem() -> str | None:
    """Returns what is missing and how to get it, or None.

    Triton itself tries first, so that nothing is refused that would have worked: it may have the module in its cache,
    and a compiler may find headers by ways of its own.
    """
    from triton.backends.nvidia.driver import CudaUtils

    with tempfile.TemporaryFile("w+", errors="replace") as compiler_output:
        try:
            with _stderr_to(compiler_output):
                CudaUtils()
        except Exception as error:  # Triton asserts, raises, and passes on the errors of what it runs
            compiler_output.seek(0)
            missing = _missing_libcuda() or _missing_compiler() or _missing_headers()
            return missing or _other_failure(error, compiler_output.read())
    if missing := _missing_compiler():
        log.warning("%s, or whatever its cache lacks will fail.", missing)
    return None


def _missing_libcuda() -> str | None:
    from triton.backends.nvidia.driver import libcuda_dirs

    try:
        folders = libcuda_dirs()
    except (AssertionError, OSError, subprocess.CalledProcessError):  # the last two are from /sbin/ldconfig
        folders = []
    if any(Path(folder, "libcuda.so.1").exists() for folder in folders):
        return None
    return "Triton cannot find the driver's libcuda.so.1: set TRITON_LIBCUDA_PATH to the folder that holds it"


def _missing_compiler() -> str | None:
    named = os.environ.get("CC")
    if named is not None:
        if shutil.which(named):
            return None
        return f"Triton needs a C compiler, and CC={named!r} names no program: correct or unset CC"
    if shutil.which("gcc") or shutil.which("clang"):
        return None
    return (
        "Triton needs a C compiler, and neither gcc nor clang is on PATH: "
        "install one (sudo apt-get install build-essential) or name one in CC"
    )


def _missing_headers() -> str | None:
    scheme = sysconfig.get_default_scheme()
    if scheme == "posix_local":  # Debian's, which Triton passes over too
        scheme = "posix_prefix"
    folder = sysconfig.get_paths(scheme=scheme)["include"]
    if Path(folder, "Python.h").exists():
        return None
    package = f"python{sysconfig.get_python_version()}-dev"
    return f"Triton needs Python's headers, and {folder} has no Python.h: install them (sudo apt-get install {package})"


def _other_failure(error: Exception, compiler_output: str) -> str:
    if not isinstance(error, subprocess.CalledProcessError):
        return f"Triton cannot store or load its launcher ({error}): set TRITON_CACHE_DIR to a new folder that you own"
    errors = [line.strip() for line in compiler_output.splitlines() if "error" in line]
    cause = errors[0] if errors else f"exit code {error.returncode}"
    return (
        f"{error.cmd[0]} cannot build Triton's launcher ({cause}): "
        "install a complete compiler (sudo apt-get install build-essential) or name one in CC"
    )


@contextmanager
def _stderr_to(file: IO[str]) -> Iterator[None]:
    """Redirects standard error. Unlike contextlib's redirection, it holds for child processes too."""
    sys.stderr.flush()
    original = os.dup(_STDERR)
    os.dup2(file.fileno(), _STDERR)
    try:
        yield
    finally:
        os.dup2(original, _STDERR)
        os.close(original)
