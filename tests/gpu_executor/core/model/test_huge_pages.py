import os

import pytest
import torch

from gpu_executor.core.model.loading.huge_pages import HugePages
from testkit.engine import LocalEngine
from testkit.models import make_model


def flags_at(address):
    """Those of the mapping that holds the address, or none if it is not mapped."""
    inside = False
    with open("/proc/self/smaps") as lines:
        for first, *rest in map(str.split, lines):
            if not first.endswith(":"):
                start, end = (int(bound, 16) for bound in first.split("-"))
                inside = start <= address < end
            elif inside and first == "VmFlags:":
                return rest
    return []


def test_tensors_of_any_size_start_on_cache_lines_and_never_overlap():
    pages = HugePages()
    rows = [1, 3, 5000, 7, *[3999] * 9, 1]  # one has a block of its own, and the others fill more than one
    tensors = [pages.empty((count, 1001), torch.float16).fill_(number) for number, count in enumerate(rows)]
    tensors += [pages.empty((3999, 333), torch.float32).fill_(number) for number in range(len(rows), len(rows) + 2)]
    for number, tensor in enumerate(tensors):
        assert tensor.data_ptr() % 64 == 0
        assert tensor.min() == tensor.max() == number


@pytest.mark.skipif(not os.path.exists("/sys/kernel/mm/transparent_hugepage"), reason="needs huge pages")
def test_a_cpus_weights_ask_for_huge_pages_even_if_their_rows_are_not_whole_panels(tmp_path):
    weights = LocalEngine(make_model(tmp_path, vocab_size=275)).runtime.weights
    for panels in (weights.head.matrices, *(linear.matrices for linear in weights.linears.values())):
        assert "hg" in flags_at(panels.values.data_ptr())
