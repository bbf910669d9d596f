"""Launches kernels on a GPU that is not there, and checks what reaches the driver against the Python arguments.

Triton's JIT, compiler, module loading and launcher are the real ones. The driver is stand_in_cuda.c, and tensors live
on torch's meta device, at made-up addresses.
"""

import ctypes
import os
import re
import shlex
import struct
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
import triton
import triton.language as tl
from triton.backends.nvidia import driver as nvidia
from triton.compiler import CompiledKernel

# The most that one block may ask for, by compute capability.
SHARED_MEMORY_KIB = {80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}
GRID_LIMITS = (2**31 - 1, 65535, 65535)
THREADS_PER_WARP = 32

FIRST_ADDRESS = 2**56  # above all host memory, so that the driver can refuse a tensor on the CPU
ALIGNMENT = 512  # that of torch's CUDA allocator
LIBRARY_NAME = "libstand_in_cuda.so"

# Triton ends every kernel's parameters with two pointers to scratch memory, which are null unless it needs some.
SCRATCH = {"global scratch": 0, "profile scratch": 0}
FLOAT_FORMATS = {4: "<f", 8: "<d"}

LaunchHandler = ctypes.CFUNCTYPE(
    None,
    ctypes.c_void_p,  # function
    ctypes.POINTER(ctypes.c_uint),  # grid
    ctypes.POINTER(ctypes.c_uint),  # block
    ctypes.c_uint,  # bytes of shared memory
    ctypes.POINTER(ctypes.c_void_p),  # where each parameter's bytes are
)


class Launch(NamedTuple):
    kernel: CompiledKernel
    grid: tuple[int, int, int]


@contextmanager
def absent_gpu(capability):
    """Checks every `kernel[grid](...)` inside it, and raises AssertionError from the call that is wrong.

    Use it once, in a process of its own with TRITON_INTERPRET=0: Triton remembers the driver and the chip.
    """
    assert not triton.knobs.runtime.interpret, "The interpreter launches nothing. Set TRITON_INTERPRET=0."
    gpu = AbsentGpu()
    handler = LaunchHandler(gpu.receive)
    addresses = Addresses()

    with tempfile.TemporaryDirectory() as folder:
        library = _build_stand_in(Path(folder))
        library.stand_in_start(SHARED_MEMORY_KIB[capability] * 1024, ctypes.c_uint64(FIRST_ADDRESS), handler)
        environment = {
            "CC": str(_write_compiler_script(Path(folder))),
            "TRITON_LIBCUDA_PATH": folder,
            # Triton keys its C modules by their source alone, so ours must stay out of the cache that real runs use.
            "TRITON_CACHE_DIR": str(Path(triton.knobs.cache.dir) / "absent-gpu"),
        }
        with (
            mock.patch.dict(os.environ, environment),
            mock.patch.object(torch.Tensor, "data_ptr", lambda tensor: addresses.of(tensor)),
            mock.patch.object(triton.JITFunction, "run", lambda *args, **kwargs: gpu.run(*args, **kwargs)),
        ):
            triton.runtime.driver.set_active(_cuda_driver(capability))
            yield gpu


class AbsentGpu:
    """Works out what each launch should hand to the driver, and compares that with what arrives."""

    def __init__(self):
        self.launches = []
        self._real_run = triton.JITFunction.run
        self._parameter_sizes = {}  # by the kernel's hash
        self._expected = None
        self._arrivals = []  # for each call of the driver, what was wrong with it or None

    def run(self, function, /, *args, grid, warmup, **kwargs):
        kernel = self._real_run(function, *args, grid=grid, warmup=True, **kwargs)
        if warmup:
            return kernel

        if kernel.hash not in self._parameter_sizes:
            self._parameter_sizes[kernel.hash] = _parameter_sizes(kernel)
        arguments = _bind(function, args, kwargs)
        launch = Launch(kernel, _checked_grid(kernel, grid, arguments))
        values = _run_time_values(function, kernel, arguments)
        parameters = _pack(kernel, values, self._parameter_sizes[kernel.hash])

        self._expected = (launch, parameters)
        self._arrivals = []
        self._real_run(function, *args, grid=grid, warmup=False, **kwargs)
        assert len(self._arrivals) == 1, f"{kernel.name}: reached the driver {len(self._arrivals)} times"
        if self._arrivals[0] is not None:
            raise self._arrivals[0]

        self.launches.append(launch)
        return kernel

    def receive(self, *received):
        """Called by the driver, while the parameters are still on the launcher's stack."""
        try:
            _compare(*self._expected, *received)
        except Exception as error:  # ctypes would print it and carry on
            self._arrivals.append(error)
        else:
            self._arrivals.append(None)


class Addresses:
    """Gives each storage on the meta device a range of its own, the first time that it is asked for."""

    def __init__(self):
        self._next = FIRST_ADDRESS
        self._real_data_ptr = torch.Tensor.data_ptr

    def of(self, tensor):
        if not tensor.is_meta:
            return self._real_data_ptr(tensor)
        if tensor.numel() == 0:  # as on any real device
            return 0

        storage = tensor.untyped_storage()  # the same object for every view
        if not hasattr(storage, "made_up_address"):
            storage.made_up_address = self._next
            self._next += triton.cdiv(storage.nbytes(), ALIGNMENT) * ALIGNMENT
        return storage.made_up_address + tensor.storage_offset() * tensor.element_size()


def _compiler():
    return os.environ.get("CC", "cc")


def _build_stand_in(folder):
    """Triton links to the file libcuda.so.1. Once loaded it has another name, as torch may have loaded the real one."""
    path = folder / "libcuda.so.1"
    source = Path(__file__).with_name("stand_in_cuda.c")
    headers = Path(nvidia.__file__).with_name("include")
    naming = [f"-Wl,-soname,{LIBRARY_NAME}", f'-DOWN_NAME="{LIBRARY_NAME}"']
    subprocess.run([_compiler(), "-shared", "-fPIC", f"-I{headers}", *naming, source, "-ldl", "-o", path], check=True)
    return ctypes.CDLL(str(path))


def _write_compiler_script(folder):
    """Triton's launcher also opens libcuda.so.1 by name. What this script compiles gets the stand-in instead."""
    path = folder / "cc"
    path.write_text(f'#!/bin/sh\nexec {shlex.quote(_compiler())} -Ddlopen=stand_in_dlopen "$@"\n')
    path.chmod(0o755)
    return path


def _cuda_driver(capability):
    """Triton's own, but for the three questions that it would put to torch.cuda."""
    driver = nvidia.CudaDriver()
    driver.get_current_device = lambda: 0
    driver.get_current_stream = lambda device: 0
    driver.get_device_capability = lambda device: divmod(capability, 10)
    return driver


def _parameter_sizes(kernel):
    """The bytes in each parameter, from the PTX: `.entry name(.param .u64 .ptr a, .param .u32 b)` gives [8, 4]."""
    entry = re.search(rf"\.entry\s+{re.escape(kernel.name)}\s*\(([^)]*)\)", kernel.asm["ptx"])
    sizes = []
    for declaration in entry[1].split(","):
        bits = re.match(r"\s*\.param\s+\.[bsuf](\d+)\s", declaration)
        assert bits, f"{kernel.name}: this check knows only pointers and numbers, not {declaration.strip()}"
        sizes.append(int(bits[1]) // 8)
    return sizes


def _bind(function, args, kwargs):
    """The kernel's arguments by name and in order, without options such as num_warps."""
    named = {name: value for name, value in kwargs.items() if name in function.arg_names}
    bound = function.signature.bind(*args, **named)
    bound.apply_defaults()
    return bound.arguments


def _checked_grid(kernel, grid, arguments):
    if callable(grid):
        grid = grid(arguments)
    assert 1 <= len(grid) <= 3, f"{kernel.name}: grid {grid} must have one to three axes"
    grid = (*grid, 1, 1)[:3]
    for size, limit in zip(grid, GRID_LIMITS, strict=True):
        assert size > 0, f"{kernel.name}: grid {grid} is empty"
        assert size <= limit, f"{kernel.name}: grid {grid} is over CUDA's limits of {GRID_LIMITS}"
    return grid


def _leaves(path, name, value):
    """Yields (path, name, value) for all that is not a tuple. A path holds the index at each level, as Triton's do."""
    if not isinstance(value, tuple):
        yield path, name, value
        return
    fields = getattr(value, "_fields", range(len(value)))
    for index, field in enumerate(fields):
        yield from _leaves((*path, index), f"{name}.{field}", value[index])


def _run_time_values(function, kernel, arguments):
    """The numbers that the kernel must be given, by name. Checks that what it was compiled to assume is true."""
    values = {}
    for parameter in function.params:
        if parameter.is_constexpr:
            continue
        for path, name, value in _leaves((parameter.num,), parameter.name, arguments[parameter.name]):
            if value is None or isinstance(value, tl.constexpr | str):
                continue
            if isinstance(value, torch.Tensor):
                value = value.data_ptr()
            assert isinstance(value, int | float), f"{kernel.name}: this check cannot pack {name}, a {type(value)}"

            if path in kernel.src.constants:
                constant = kernel.src.constants[path]
                assert value == constant == 1, f"{kernel.name}: {name} is {value}, but was compiled as {constant}"
                continue
            divisor = dict(kernel.src.attrs.get(path, ())).get("tt.divisibility")
            if divisor:
                assert value % divisor == 0, f"{kernel.name}: {name} is {value}, but must be a multiple of {divisor}"
            values[name] = value
    return values | SCRATCH


def _pack(kernel, values, sizes):
    """The bytes of each parameter, by name."""
    assert len(values) == len(sizes), f"{kernel.name}: has {len(sizes)} parameters, but is given {list(values)}"
    parameters = {}
    for (name, value), size in zip(values.items(), sizes, strict=True):
        if isinstance(value, float):
            parameters[name] = struct.pack(FLOAT_FORMATS[size], value)
        else:
            assert value.bit_length() <= 8 * size, f"{kernel.name}: {name} is {value}, too large for {size} bytes"
            parameters[name] = value.to_bytes(size, "little", signed=value < 0)
    return parameters


def _compare(launch, parameters, function, grid, block, shared, pointers):
    kernel = launch.kernel
    blocks_in_x = launch.grid[0] * kernel.metadata.num_ctas
    threads = kernel.metadata.num_warps * THREADS_PER_WARP
    _assert_arrived(kernel, "the function", function, kernel.function)
    _assert_arrived(kernel, "the grid", grid[:3], [blocks_in_x, *launch.grid[1:]])
    _assert_arrived(kernel, "the block", block[:3], [threads, 1, 1])
    _assert_arrived(kernel, "shared memory", shared, kernel.metadata.shared)

    # The array has no length. Stopping at the first difference avoids reading past the end of one that is too short.
    for index, (name, expected) in enumerate(parameters.items()):
        received = ctypes.string_at(pointers[index], len(expected))
        _assert_arrived(kernel, name, received.hex(), expected.hex())


def _assert_arrived(kernel, name, received, expected):
    assert received == expected, f"{kernel.name}: {name} reached the driver as {received}, not {expected}"
