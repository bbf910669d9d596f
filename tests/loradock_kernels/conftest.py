from functools import partial

import pytest
import torch

from loradock_kernels import reference
from loradock_kernels.backends import TritonOps, TwinOps
from loradock_kernels.cpu.ops import CpuOps
from tests.support.kernels import TARGETS


@pytest.fixture(params=TARGETS)
def target(request, poisoned_memory):
    torch.manual_seed(0)
    return request.param


@pytest.fixture(params=["triton", "twin", "cpu", "reference"])
def ops(request, target):
    """A kernel, its twin, the CPU's kernel and the reference are each held to the same independent formula."""
    if request.param == "cpu":
        if target != ("cpu", torch.float32):
            pytest.skip("the CPU's kernels compute in fp32")
        request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
        torch.set_num_threads(3)  # the other tests have one, and this many share the work unevenly
        return CpuOps()
    return {"triton": TritonOps(), "twin": TwinOps(), "reference": reference}[request.param]
