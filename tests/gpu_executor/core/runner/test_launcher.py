"""The real Triton builds its launcher against an empty libcuda.so.1, with one part taken away at a time."""

import os
import shutil
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")

PROGRAM = """
import os, sys, sysconfig
sys.setdlopenflags(os.RTLD_LAZY)  # the empty library defines none of the driver's functions
import triton
from gpu_executor.core.runner.launcher import launcher_problem
{prelude}
print(launcher_problem())
"""


@pytest.fixture
def check(tmp_path):
    subprocess.run(["gcc", "-shared", "-xc", os.devnull, "-o", tmp_path / "libcuda.so.1"], check=True)

    def run(prelude="", **changes):
        variables = {
            "PATH": os.environ["PATH"],
            "PYTHONPATH": os.pathsep.join(sys.path),
            "LD_LIBRARY_PATH": os.pathsep.join([str(tmp_path), os.environ.get("LD_LIBRARY_PATH", "")]),
            "TRITON_LIBCUDA_PATH": str(tmp_path),
            "TRITON_CACHE_DIR": str(tmp_path / "cache"),
        }
        command = [sys.executable, "-c", PROGRAM.format(prelude=prelude)]
        return subprocess.run(command, env=variables | changes, capture_output=True, text=True, check=True)

    return run


def sentence(done):
    assert not done.stderr
    [line] = done.stdout.splitlines()
    return line


def test_a_filled_cache_serves_without_a_compiler_and_warns(check):
    assert sentence(check()) == "None"
    cached = check(CC="/nowhere")
    assert cached.stdout == "None\n"
    assert "C compiler" in cached.stderr


def test_a_missing_compiler_is_named(check):
    assert "neither gcc nor clang" in sentence(check(PATH="/nowhere"))


def test_a_wrong_cc_is_named_although_gcc_is_there(check):
    assert "CC='ccache gcc' names no program" in sentence(check(CC="ccache gcc"))


def test_missing_headers_are_named_without_the_compilers_noise(check):
    line = sentence(check("sysconfig.get_paths = lambda scheme: {'include': '/nowhere'}"))
    assert "/nowhere has no Python.h" in line
    assert f"python3.{sys.version_info.minor}-dev" in line


def test_a_broken_compiler_is_quoted(check, tmp_path):
    compiler = tmp_path / "cc"
    compiler.write_text("#!/bin/sh\necho 'In main.c' >&2\necho 'fatal error: no stdlib.h' >&2\nexit 1\n")
    compiler.chmod(0o755)
    assert "(fatal error: no stdlib.h)" in sentence(check(CC=str(compiler)))


def test_a_cache_that_cannot_be_written_is_named(check):
    assert "TRITON_CACHE_DIR" in sentence(check(TRITON_CACHE_DIR=f"{os.devnull}/cache"))


@pytest.mark.skipif(bool(shutil.which("nvidia-smi")), reason="the linker finds this machine's own libcuda.so.1")
def test_a_missing_libcuda_is_named(check):
    unlisted = check(TRITON_LIBCUDA_PATH="", LD_LIBRARY_PATH=os.environ.get("LD_LIBRARY_PATH", ""))
    assert "set TRITON_LIBCUDA_PATH" in sentence(unlisted)
