"""Runs every rank but the first once it is ready: it obeys rank 0's orders, in their order."""

import select
import socket
import time
from collections import deque
from dataclasses import dataclass

from gpu_executor.core.parallel.frames import HEARTBEAT_SECONDS, LARGEST, Frame, FrameKind, launch_in, receive
from gpu_executor.core.parallel.lifeline import Lifeline
from gpu_executor.core.runner.runner import Runner
from gpu_executor.core.runner.step import Copy

_COPY_POLL_SECONDS = 0.0002


@dataclass
class _WaitingLoad:
    slot: int
    offset: int
    size: int
    host_offset: int


class Follower:
    def __init__(self, runner: Runner, orders: socket.socket, lifeline: Lifeline, remote: bool) -> None:
        self._runner = runner
        self._orders = orders
        self._lifeline = lifeline
        self._remote = remote
        self._waiting: deque[_WaitingLoad] = deque()  # for their bytes to arrive, while steps go on
        self._copies: deque[Copy] = deque()
        self._loads_finished = 0
        self._steps: deque[Copy] = deque()  # that the device has not finished

    def serve(self) -> None:
        """Ends with a ConnectionError. Signs of life come from here, and stop while no step gets done."""
        reported_at = 0.0
        while True:
            finished = self._advance_loads()
            is_due = time.monotonic() - reported_at >= HEARTBEAT_SECONDS
            if finished or (is_due and self._device_advances()):
                self._lifeline.report(self._loads_finished)
                reported_at = time.monotonic()
            loading = self._waiting or self._copies
            if select.select([self._orders], [], [], _COPY_POLL_SECONDS if loading else HEARTBEAT_SECONDS)[0]:
                self._obey(receive(self._orders, LARGEST))

    def _obey(self, frame: Frame) -> None:
        runner = self._runner
        match frame.kind:
            case FrameKind.STEP:
                runner.follow(launch_in(frame))
                self._steps.append(runner.mark())
            case FrameKind.LOAD:
                self._waiting.append(_WaitingLoad(*frame.numbers))
            case FrameKind.CLEAR:
                runner.pool.clear(*frame.numbers)
            case FrameKind.MOVE:
                self._move(*frame.numbers)
            case FrameKind.CLEAR_STATE if runner.states:
                runner.states.clear(*frame.numbers)
            case FrameKind.COPY_PAGE:
                runner.copy_page(*frame.numbers)

    def _move(self, slot: int, offset: int, size: int, new_offset: int) -> None:
        """Moves an adapter in the pool. A load that has not begun has nothing to move, and only changes its offset."""
        for load in self._waiting:
            if load.slot == slot:
                load.offset = new_offset
                return
        self._runner.pool.move(slot, offset, size, new_offset)

    def _device_advances(self) -> bool:
        """Returns whether steps are finishing.

        Asking also raises the error of a GPU that has faulted, which nothing else on this rank would read.
        """
        before = len(self._steps)
        while self._steps and self._steps[0].query():
            self._steps.popleft()
        return not self._steps or len(self._steps) < before

    def _advance_loads(self) -> bool:
        """Returns whether any has finished."""
        before = self._loads_finished
        while self._waiting and (not self._remote or self._lifeline.adapters_received > before + len(self._copies)):
            load = self._waiting.popleft()
            self._copies.append(self._runner.pool.load(load.slot, load.offset, load.size, load.host_offset))
        while self._copies and self._copies[0].query():
            self._copies.popleft()
            self._loads_finished += 1
        return self._loads_finished > before
