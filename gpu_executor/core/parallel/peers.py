"""Keeps rank 0's connections to another rank."""

import queue
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from gpu_executor.core.parallel.frames import HEARTBEAT_SECONDS, Frame, FrameKind, receive
from loradock.errors import DataLoss
from loradock.settings import MIB

_PIECE = MIB  # of an adapter; the timeout holds for each


class Connections(NamedTuple):
    orders: socket.socket
    lifeline: socket.socket


class _AdapterBytes(NamedTuple):
    place: int
    content: memoryview


class Peer:
    """Another rank. Two threads serve its lifeline, and one calls `on_failure` if it fails, dies or falls silent."""

    def __init__(self, rank: int, connections: Connections, remote: bool, on_failure: Callable[[str], None]) -> None:
        self.rank = rank
        self.remote = remote  # if not, it has mapped rank 0's host cache
        self.orders, self.lifeline = connections
        self.loads_finished = 0
        self.ready = threading.Event()
        self._on_failure = on_failure
        self._outbox: queue.SimpleQueue[Frame | _AdapterBytes] = queue.SimpleQueue()
        self._closed = False
        self._sender = threading.Thread(target=self._keep_sending, daemon=True)

    def start(self, welcome: Frame, timeout: float) -> None:
        """Welcomes the rank. Once it has answered, it may be silent for `timeout` seconds."""
        self._outbox.put(welcome)
        self._sender.start()
        threading.Thread(target=self._listen, args=(timeout,), daemon=True).start()

    def send_adapter(self, place: int, content: memoryview) -> None:
        self._outbox.put(_AdapterBytes(place, content))

    def close(self, reason: str | None) -> None:
        """Tells the rank to exit: with a reason, as a failure."""
        self._closed = True
        if self._sender.ident is None:
            self._sender.start()
        self._outbox.put(Frame(FrameKind.STOP) if reason is None else Frame.failure(reason))
        self._sender.join(HEARTBEAT_SECONDS)

    def _keep_sending(self) -> None:
        with suppress(OSError):  # the other thread reports it
            while True:
                try:
                    item = self._outbox.get(timeout=HEARTBEAT_SECONDS)
                except queue.Empty:
                    item = Frame(FrameKind.ALIVE)
                if isinstance(item, _AdapterBytes):
                    self._send_adapter(*item)
                    continue
                self.lifeline.sendall(item.encode())
                if item.kind in (FrameKind.STOP, FrameKind.FAILED):
                    return

    def _send_adapter(self, place: int, content: memoryview) -> None:
        self.lifeline.sendall(Frame(FrameKind.ADAPTER, (place, len(content))).encode())
        for start in range(0, len(content), _PIECE):
            self.lifeline.sendall(content[start : start + _PIECE])

    def _listen(self, timeout: float) -> None:
        try:
            while (frame := receive(self.lifeline)).kind is FrameKind.ALIVE:
                self.lifeline.settimeout(timeout)
                if frame.numbers:
                    (self.loads_finished,) = frame.numbers
                    self.ready.set()
            reason = f"Rank {self.rank} failed: {frame.text()}"
        except TimeoutError:
            reason = f"Rank {self.rank} hangs: it has been silent for {timeout:g} seconds (--step-timeout)."
        except (OSError, DataLoss, ValueError):
            reason = f"Rank {self.rank} is gone: its process ended, or the connection to it broke."
        if not self._closed:
            self._on_failure(reason)
