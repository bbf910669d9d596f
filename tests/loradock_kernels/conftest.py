from contextlib import nullcontext
from functools import partial

import pytest
import torch

from gpu_executor.core.runner.hardware import find_hardware
from loradock_kernels import reference
from loradock_kernels.backends import TorchOps, TritonOps
from loradock_kernels.cpu.ops import CpuOps
from tests.support.kernels import TARGETS
from tests.support.libraries import stand_in_libraries


@pytest.fixture(params=TARGETS)
def target(request, poisoned_memory):
    torch.manual_seed(0)
    return request.param


@pytest.fixture(params=["triton", "fallback", "cpu", "reference"])
def ops(request, target):
    """A kernel, its torch fallback, the CPU's kernel and the reference are each held to one independent formula."""
    if request.param == "cpu":
        if target != ("cpu", torch.float32):
            pytest.skip("the CPU's kernels compute in fp32")
        request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
        torch.set_num_threads(3)  # the other tests have one, and this many share the work unevenly
        return CpuOps()
    return {"triton": TritonOps(), "fallback": TorchOps(), "reference": reference}[request.param]


@pytest.fixture
def libraries(target):
    """Call it with a library kernel's name and the types that it takes. A CPU gets a stand-in for it."""

    def require(name, *dtypes):
        if target.dtype not in dtypes or (target.device == "cuda" and name not in find_hardware("cuda").libraries):
            pytest.skip(f"{name} does not run here")

    with stand_in_libraries() if target.device == "cpu" else nullcontext():
        yield require
