import pytest
import torch

from loradock_kernels.ops import Ops
from tests.support.kernels import TARGETS


@pytest.fixture(params=TARGETS)
def target(request, poisoned_memory):
    torch.manual_seed(0)
    return request.param


@pytest.fixture(params=["triton", "twin"])
def ops(request):
    """A kernel and its twin are each held to the same independent formula."""
    return Ops(triton=request.param == "triton")
