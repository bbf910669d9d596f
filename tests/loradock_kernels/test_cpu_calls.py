"""The team of threads that runs a CPU's kernels, and the recordings that it replays."""

from functools import partial
from itertools import pairwise

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from loradock_kernels.cpu.calls import Kernel, Strided, empty
from loradock_kernels.cpu.ops import CpuOps
from loradock_kernels.cpu.recording import cpu_capture


@Kernel
def _count(task, counts, earlier, late):
    """Counts the task, and notes if a task of the call before has not been counted yet."""
    counts[task] += 1
    if len(earlier) and earlier[task * 7 % len(earlier)] != counts[task]:
        late[0] = 1


@Kernel
def _scale(task, x, factor, out):
    for n in range(x.shape[1]):
        out[task, n] = x[task, n] * factor


def scaled(x, factor):
    out = empty(*x.shape)
    _scale(len(x), Strided(x), factor, out)
    return out


@pytest.fixture(autouse=True, scope="module")
def restore_threads(request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(1, 5), st.lists(st.integers(0, 300), min_size=1, max_size=20))
def test_every_task_runs_once_and_after_all_tasks_of_the_call_before(threads, sizes):
    """There may be more threads than cores, so the system stops some of them in the middle of a call."""
    torch.set_num_threads(threads)
    counts = [torch.zeros(size, dtype=torch.int32) for size in (0, *sizes)]
    late = torch.zeros(1, dtype=torch.int32)
    replay = cpu_capture()(lambda: [_count(len(new), new, old, late) for old, new in pairwise(counts)])
    for _ in range(200):
        replay()
    assert all((own == 200).all() for own in counts) and not late


def test_a_recording_runs_nothing_and_its_replays_follow_their_inputs_through_torchs_own_operations():
    x, rows, out = torch.zeros(3, 8), torch.tensor([0, 0]), torch.ones(2, 4)

    def step():
        chosen = scaled(scaled(x[:, ::2], 2.0), 3.0).index_select(0, rows)
        out.copy_(scaled(chosen, 5.0))
        out.add_(torch.ones_like(out))

    with torch.inference_mode():
        replay = cpu_capture()(step)
        assert (out == 1).all()
        for order in ([2, 0], [1, 1]):
            x.normal_()
            rows.copy_(torch.tensor(order))
            replay()
            torch.testing.assert_close(out, x[order, ::2] * 30 + 1)


def test_recordings_reuse_the_memory_of_tensors_that_are_gone_but_not_of_one_that_has_a_view_left():
    x, out, addresses = torch.randn(4, 16), torch.zeros(2, 16), set()

    def step():
        view = scaled(x, 2.0)[1:3]
        for _ in range(50):
            addresses.add(scaled(scaled(x, 0.0), 0.0).data_ptr())
        _scale(2, Strided(view), 1.0, out)

    capture = cpu_capture()
    with torch.inference_mode():
        for replay in (capture(step), capture(step)):
            out.zero_()
            replay()
            assert torch.equal(out, 2 * x[1:3]) and len(addresses) <= 3


@pytest.mark.parametrize("on_host", [lambda x: CpuOps.quantize(x).scales[0], lambda x: x.abs().max().item() / 448])
def test_a_step_that_reads_a_value_on_the_host_is_not_recorded(on_host):
    x, out = torch.ones(1, 4), torch.zeros(1, 4)
    with torch.inference_mode():
        replay = cpu_capture()(lambda: out.copy_(scaled(x, float(on_host(scaled(x, 448.0))))))
        x.fill_(3)
        replay()
    assert (out == 9).all()
