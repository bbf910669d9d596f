import pytest
import torch

from loradock_kernels import reference
from loradock_kernels.backends import CpuOps, TritonOps
from tests.support.kernels import TARGETS


@pytest.fixture(params=TARGETS)
def target(request, poisoned_memory):
    torch.manual_seed(0)
    return request.param


@pytest.fixture(params=["triton", "twin", "reference"])
def ops(request):
    """A kernel, its twin and its reference are each held to the same independent formula."""
    return {"triton": TritonOps(), "twin": CpuOps(), "reference": reference}[request.param]
