"""Runs a list of kernel calls on a team of threads, with no Python between the calls.

A call's tasks are dealt out in one range for each thread, and a thread that has finished its own takes the others'.
Nobody waits for a thread that has no task in hand. So a core that another program keeps busy costs only its own share
of the work, where OpenMP would wait for it at every call.
"""

import ctypes
import threading
import weakref
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from loradock_kernels.cpu.compiling import has_feature, part
from loradock_kernels.cpu.vectors import I32, call

# The words of a team's shared state. Those that different threads write lie in different cache lines.
_LINE = 16
_FUNCTION, _ARGUMENTS, _TASKS, _THREADS, _STOPPED = range(5)
_DONE = _LINE
_SLEEPERS = 2 * _LINE
_SEMAPHORE = 3 * _LINE
_LEFT = 4 * _LINE  # from here on, one line for each thread: how many tasks of its range nobody has taken

_SPINS = 256  # pauses in a round of waiting, which takes 4 to 10 microseconds
_IDLE_ROUNDS = 64  # before a worker sleeps. They span the Python between two steps
_WAITING_ROUNDS = 64  # before the leader sleeps, so that the system can move a displaced worker to its core
_NAP_MICROSECONDS = 10

_sem_wait = types.ExternalFunction("sem_wait", types.int32(types.intp))
_sem_post = types.ExternalFunction("sem_post", types.int32(types.intp))
_sched_yield = types.ExternalFunction("sched_yield", types.int32())
_usleep = types.ExternalFunction("usleep", types.int32(types.int32))


class Team:
    """The thread that calls `run`, and `size - 1` workers, which end when the team is collected."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._state = np.zeros(_LEFT + size * _LINE, np.int64)
        self._state[_THREADS] = size
        ctypes.CDLL(None).sem_init(self._state[_SEMAPHORE:].ctypes, 0, 0)
        workers = [
            threading.Thread(target=_work, args=(self._state, thread), name=f"kernels-{thread}", daemon=True)
            for thread in range(1, size)
        ]
        for worker in workers:
            worker.start()
        weakref.finalize(self, _stop, self._state, workers)

    def run(self, calls: bytes) -> None:
        """Runs calls, each of which is words: a function's address, its tasks, a count, and that many of arguments."""
        _lead(self._state, calls)


def _stop(state: np.ndarray, workers: list[threading.Thread]) -> None:
    state[_STOPPED] = 1
    for _ in workers:
        ctypes.CDLL(None).sem_post(state[_SEMAPHORE:].ctypes)
    for worker in workers:
        worker.join()


def _word(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    return builder.gep(context.make_array(signature.args[0])(context, builder, arguments[0]).data, [arguments[1]])


@intrinsic
def _read(typing: Any, state: Any, index: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load_atomic(_word(context, builder, signature, arguments), "acquire", 8)

    return types.int64(state, types.intp), build


@intrinsic
def _publish(typing: Any, state: Any, index: Any, value: Any) -> Any:
    """Writes a word. Whoever reads it also sees all that this thread wrote before."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store_atomic(arguments[2], _word(context, builder, signature, arguments), "release", 8)

    return types.void(state, types.intp, types.int64), build


@intrinsic
def _add(typing: Any, state: Any, index: Any, value: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.atomic_rmw("add", _word(context, builder, signature, arguments), arguments[2], "acq_rel")

    return types.void(state, types.intp, types.int64), build


@intrinsic
def _count_down(typing: Any, state: Any, index: Any, seen: Any) -> Any:
    """Takes 1 from a word if that still is `seen`, and returns whether it was."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        word, old = _word(context, builder, signature, arguments), arguments[2]
        return builder.extract_value(builder.cmpxchg(word, old, builder.sub(old, old.type(1)), "acq_rel", "acquire"), 1)

    return types.boolean(state, types.intp, types.int64), build


@intrinsic
def _call(typing: Any, function: Any, address: Any, task: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        form = ir.FunctionType(ir.VoidType(), [arguments[1].type, arguments[2].type])
        builder.call(builder.inttoptr(arguments[0], form.as_pointer()), arguments[1:])

    return types.void(types.int64, types.int64, types.int64), build


@intrinsic
def _pause(typing: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        if has_feature("sse2"):
            call(builder, "llvm.x86.sse2.pause", ir.VoidType(), [])
        elif has_feature("neon"):
            call(builder, "llvm.aarch64.isb", ir.VoidType(), [I32(15)])  # Arm's `yield` takes no time

    return types.void(), build


@part
def _take_tasks(state: np.ndarray, thread: int) -> None:
    """Runs tasks until none is left. The call cannot change from taking a task until that is reported as done."""
    threads = state[_THREADS]
    done = 0
    for offset in range(threads):
        owner = (thread + offset) % threads
        left = _read(state, _LEFT + owner * _LINE)
        while left:
            if _count_down(state, _LEFT + owner * _LINE, left):
                _call(state[_FUNCTION], state[_ARGUMENTS], state[_TASKS] * (owner + 1) // threads - left)
                done += 1
            left = _read(state, _LEFT + owner * _LINE)
    if done:
        _add(state, _DONE, done)


@part
def _share(state: np.ndarray, function: int, arguments: int, tasks: int) -> None:
    threads = state[_THREADS]
    state[_FUNCTION], state[_ARGUMENTS], state[_TASKS], state[_DONE] = function, arguments, tasks, 0
    for thread in range(threads):
        _publish(state, _LEFT + thread * _LINE, tasks * (thread + 1) // threads - tasks * thread // threads)
    # A worker that is just falling asleep is missed, and woken by the next call.
    sleepers = _read(state, _SLEEPERS)
    if sleepers:
        _add(state, _SLEEPERS, -sleepers)
        for _ in range(sleepers):
            _sem_post(state[_SEMAPHORE:].ctypes.data)
    _take_tasks(state, 0)
    waited = 0
    while _read(state, _DONE) < tasks:
        waited += 1
        if waited < _SPINS * _WAITING_ROUNDS:
            _pause()
        else:
            _usleep(_NAP_MICROSECONDS)


@numba.njit(types.void(types.int64[::1], numba.typeof(b"")), nogil=True, cache=True, error_model="numpy")
def _lead(state: np.ndarray, calls: bytes) -> None:
    words = np.frombuffer(calls, np.int64)
    at = 0
    while at < len(words):
        function, tasks, arguments = words[at], words[at + 1], np.int64(words[at + 3 :].ctypes.data)
        if tasks > 1 and state[_THREADS] > 1:
            _share(state, function, arguments, tasks)
        else:
            for task in range(tasks):
                _call(function, arguments, task)
        at += 3 + words[at + 2]


@numba.njit("void(i8[::1], i8)", nogil=True, cache=True, error_model="numpy")
def _work(state: np.ndarray, thread: int) -> None:
    idle = 0
    while not _read(state, _STOPPED):
        idle += 1
        if _read(state, _LEFT + thread * _LINE):
            _take_tasks(state, thread)
            idle = 0
        elif idle % _SPINS:
            _pause()
        elif idle < _SPINS * _IDLE_ROUNDS:
            _sched_yield()  # if the core is shared, this is the time to give it up, with no task in hand
        else:
            _add(state, _SLEEPERS, 1)
            _sem_wait(state[_SEMAPHORE:].ctypes.data)
            idle = 0
