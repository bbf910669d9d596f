"""CUDA streams and graphs, acted out on a CPU.

Work is queued on its stream and done later, in whichever order the waits allow, so a missing wait gives a wrong result.
"""

from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map
from triton.runtime.interpreter import InterpretedFunction

_RUN_KERNEL = InterpretedFunction.run
_ALLOCATIONS = {"empty", "new_empty", "empty_like"}
_HOST_READS = {"_local_scalar_dense", "nonzero", "is_nonzero", "equal"}


class Stream:
    def __init__(self, streams):
        self.queue, self.done, self._streams = [], 0, streams
        streams.all.append(self)

    def wait_stream(self, other):
        if self._streams.recording:
            self.queue.append(partial(other.advance, len(other.queue)))

    def advance(self, end):
        while self.done < end:
            self.done += 1
            self.queue[self.done - 1]()


class Streams:
    """Stands in for `torch.cuda`. Outside of `record`, work is done at once."""

    def __init__(self):
        self.all, self.recording = [], False
        self._current = Stream(self)
        self.Stream, self.current_stream = partial(Stream, self), lambda: self._current
        self.Event, self.synchronize = torch.cpu.Event, torch.cpu.synchronize

    @contextmanager
    def stream(self, stream):
        before, self._current = self._current, stream
        yield
        self._current = before

    def record(self, work):
        """Queues what `work` would do on the device, and does none of it."""
        graph = Graph()
        for stream in self.all:
            stream.queue = []
        self.recording = True
        with _Recorder(self, graph), kernels_replaced_by(partial(self._queue_kernel, graph)):
            work()
        self.recording = False
        graph.queues = {stream: stream.queue for stream in self.all}
        return graph

    def _queue_kernel(self, graph, kernel, *args, grid, **kwargs):
        graph.note((kernel.fn.__name__, self.all.index(self._current), grid), args, kwargs)
        self._current.queue.append(partial(_RUN_KERNEL, kernel, *args, grid=grid, **kwargs))


def kernels_replaced_by(launch):
    return mock.patch.object(InterpretedFunction, "run", lambda *args, **kwargs: launch(*args, **kwargs))


class Graph:
    def __init__(self):
        self.queues, self.launches, self.temporaries = {}, [], {}

    def note(self, name, *arguments):
        self.launches.append((name, tree_map(self._describe, arguments)))

    def _describe(self, value):
        """A buffer of the graph's own is named by its turn, and any other by its address."""
        if not isinstance(value, torch.Tensor):
            return value
        address = value.untyped_storage().data_ptr()
        name = list(self.temporaries).index(address) if address in self.temporaries else address
        return SimpleNamespace(at=(name, value.storage_offset()), form=(value.shape, value.stride(), value.dtype))

    def replay(self, side_streams_first=False):
        for temporary in self.temporaries.values():
            temporary.untyped_storage().fill_(0xFF)  # NaN, or -1
        for stream, queue in self.queues.items():
            stream.queue, stream.done = queue, 0
        for stream in reversed(self.queues) if side_streams_first else self.queues:
            stream.advance(len(stream.queue))


class _Recorder(TorchDispatchMode):
    def __init__(self, streams, graph):
        super().__init__()
        self._streams, self._graph = streams, graph

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, name, stream = kwargs or {}, func.__name__.partition(".")[0], self._streams.current_stream()
        assert name not in _HOST_READS, f"{func} reads a device value on the host"
        if func._schema.is_mutable:
            self._graph.note(name, args, kwargs)
            stream.queue.append(partial(func, *args, **kwargs))
            return kwargs.get("out", args[0])
        result = func(*args, **kwargs)
        inputs = {leaf.untyped_storage().data_ptr() for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor)}
        if isinstance(result, torch.Tensor) and result.untyped_storage().data_ptr() not in inputs:
            with _disable_current_modes():
                self._graph.temporaries[result.untyped_storage().data_ptr()] = result
            self._graph.note(name, args, kwargs)
            if name not in _ALLOCATIONS:
                stream.queue.append(lambda: result.copy_(func(*args, **kwargs)))
        return result
