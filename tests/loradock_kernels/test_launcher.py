"""The launcher check passes a sound launch and fails a faulty one.

The launches need a process of their own, so the tests run this file as a program and read what it prints.
"""

import contextlib
import copy
import json
import os
import subprocess
import sys
from typing import NamedTuple
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl
from triton.backends.nvidia.driver import CudaLauncher

from tests.support.launcher import absent_gpu


class Rows(NamedTuple):
    data: torch.Tensor
    bias: torch.Tensor | None
    stride: int
    step: int


class Inputs(NamedTuple):
    rows: Rows
    shift: int
    block: tl.constexpr


def scale_rows(inputs, out, scale, negate, count, BLOCK: tl.constexpr = 16):
    columns = tl.arange(0, BLOCK) * inputs.rows.step + inputs.block
    x = tl.load(inputs.rows.data + inputs.rows.stride + inputs.shift + columns)
    tl.store(out + columns, tl.where(negate, -x, x) * scale, mask=columns < count)


def launch(grid=(3, 2), device="meta", stride=48, step=1):
    data = torch.empty(64, device=device)
    out = torch.empty(64, device=device)
    rows = Rows(data[1:], bias=None, stride=stride, step=step)
    inputs = Inputs(rows, shift=-(2**40), block=tl.constexpr(4))
    kernel = triton.jit(scale_rows, do_not_specialize=["count"])  # a new one, so that it gets a new launcher
    kernel[grid](inputs, out, 0.1, True, count=1, num_warps=2)


@contextlib.contextmanager
def launcher_given(change):
    """Lets `change` edit the list that the launcher is called with: the grid first, the kernel's arguments last."""
    real_call = CudaLauncher.__call__

    def call(launcher, *args):
        args = list(args)
        change(args)
        real_call(launcher, *args)

    with mock.patch.object(CudaLauncher, "__call__", call):
        yield


INPUTS = -6
OUT = -5


def swap_pointers(args):
    inputs = args[INPUTS]
    args[INPUTS] = inputs._replace(rows=inputs.rows._replace(data=args[OUT]))
    args[OUT] = inputs.rows.data


def lose_view_offset(args):
    inputs = args[INPUTS]
    whole = inputs.rows.data.as_strided((64,), (1,), storage_offset=0)
    args[INPUTS] = inputs._replace(rows=inputs.rows._replace(data=whole))


def truncate_integer(args):
    inputs = args[INPUTS]
    args[INPUTS] = inputs._replace(shift=inputs.shift % 2**32)


def change_grid(args):
    args[1] = 1


def skip_launch(args):
    args[0] = 0


def launcher_without_stride():
    """The launcher takes a member of the inner tuple for a constant, and so leaves it out."""
    real_init = CudaLauncher.__init__

    def init(launcher, source, metadata):
        types = source.signature["inputs"]
        types = types._replace(rows=types.rows._replace(stride="constexpr"))
        source = copy.copy(source)
        source.signature = source.signature | {"inputs": types}
        real_init(launcher, source, metadata)

    return mock.patch.object(CudaLauncher, "__init__", init)


def always_compiled_as(kernel):
    """The JIT picks this variant whatever the arguments are."""
    return mock.patch.object(triton.JITFunction, "_do_compile", return_value=kernel)


def complaint(fault=None, **options):
    try:
        with fault or contextlib.nullcontext():
            launch(**options)
    except (AssertionError, ValueError) as error:
        return str(error)
    return ""


def main():
    with absent_gpu(90) as gpu:
        launch()
        launch(grid=lambda arguments: (arguments["BLOCK"],))
        first = gpu.launches[0].kernel
        complaints = {
            "swapped pointers": complaint(launcher_given(swap_pointers)),
            "lost view offset": complaint(launcher_given(lose_view_offset)),
            "truncated integer": complaint(launcher_given(truncate_integer)),
            "dropped member": complaint(launcher_without_stride()),
            "wrong constant": complaint(always_compiled_as(first), step=2),
            "wrong alignment": complaint(always_compiled_as(first), stride=50),
            "changed grid": complaint(launcher_given(change_grid)),
            "skipped launch": complaint(launcher_given(skip_launch)),
            "empty grid": complaint(grid=(3, 0)),
            "tall grid": complaint(grid=(1, 65536)),
            "host tensor": complaint(device="cpu"),
        }
    launches = [(kernel.name, grid) for kernel, grid in gpu.launches]
    print(json.dumps({"launches": launches, "complaints": complaints}))


@pytest.fixture(scope="module")
def report(pytestconfig):
    done = subprocess.run(
        [sys.executable, "-m", "tests.loradock_kernels.test_launcher"],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        cwd=pytestconfig.rootpath,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout)


def test_sound_launches_pass_and_are_listed_in_order(report):
    assert report["launches"] == [["scale_rows", [3, 2, 1]], ["scale_rows", [16, 1, 1]]]


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("swapped pointers", "inputs.rows.data reached the driver as"),
        ("lost view offset", "inputs.rows.data reached the driver as"),
        ("truncated integer", "inputs.shift reached the driver as"),
        ("dropped member", "inputs.rows.stride reached the driver as"),
        ("wrong constant", "inputs.rows.step is 2, but was compiled as 1"),
        ("wrong alignment", "inputs.rows.stride is 50, but must be a multiple of 16"),
        ("changed grid", "the grid reached the driver as [3, 1, 1], not [3, 2, 1]"),
        ("skipped launch", "reached the driver 0 times"),
        ("empty grid", "is empty"),
        ("tall grid", "over CUDA's limits"),
        ("host tensor", "cpu tensor?"),
    ],
)
def test_faulty_launch_fails_and_names_the_fault(report, fault, message):
    assert message in report["complaints"][fault]


if __name__ == "__main__":
    main()
