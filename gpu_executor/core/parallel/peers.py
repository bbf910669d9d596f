"""Rank 0's end of the connections to another rank."""

import queue
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from gpu_executor.core.parallel.frames import HEARTBEAT_SECONDS, Frame, Kind, receive
from loradock.errors import DataLoss
from loradock.settings import MIB

_PIECE = MIB  # of an image; the timeout holds for each


class Connections(NamedTuple):
    orders: socket.socket
    lifeline: socket.socket


class _Image(NamedTuple):
    place: int
    content: memoryview


class Peer:
    """Two threads serve its lifeline. One of them calls `on_failure` if the rank fails, dies or falls silent."""

    def __init__(self, rank: int, connections: Connections, remote: bool, on_failure: Callable[[str], None]) -> None:
        self.rank = rank
        self.remote = remote  # if not, it has mapped rank 0's host cache
        self.orders, self.lifeline = connections
        self.loads_finished = 0
        self.ready = threading.Event()
        self._on_failure = on_failure
        self._outbox: queue.SimpleQueue[Frame | _Image] = queue.SimpleQueue()
        self._closed = False
        self._sender = threading.Thread(target=self._keep_sending, daemon=True)

    def start(self, welcome: Frame, patience: float) -> None:
        """Once it has answered, it may be silent for `patience` seconds."""
        self._outbox.put(welcome)
        self._sender.start()
        threading.Thread(target=self._listen, args=(patience,), daemon=True).start()

    def send_image(self, place: int, content: memoryview) -> None:
        self._outbox.put(_Image(place, content))

    def close(self, reason: str | None) -> None:
        """Tells the rank to exit: with a reason, as a failure."""
        self._closed = True
        if self._sender.ident is None:
            self._sender.start()
        self._outbox.put(Frame(Kind.STOP) if reason is None else Frame.failure(reason))
        self._sender.join(HEARTBEAT_SECONDS)

    def _keep_sending(self) -> None:
        with suppress(OSError):  # the other thread reports it
            while True:
                try:
                    item = self._outbox.get(timeout=HEARTBEAT_SECONDS)
                except queue.Empty:
                    item = Frame(Kind.ALIVE)
                if isinstance(item, _Image):
                    self._send_image(*item)
                    continue
                self.lifeline.sendall(item.encode())
                if item.kind in (Kind.STOP, Kind.FAILED):
                    return

    def _send_image(self, place: int, content: memoryview) -> None:
        self.lifeline.sendall(Frame(Kind.IMAGE, (place, len(content))).encode())
        for start in range(0, len(content), _PIECE):
            self.lifeline.sendall(content[start : start + _PIECE])

    def _listen(self, patience: float) -> None:
        try:
            while (frame := receive(self.lifeline)).kind is Kind.ALIVE:
                self.lifeline.settimeout(patience)
                if frame.numbers:
                    (self.loads_finished,) = frame.numbers
                    self.ready.set()
            reason = f"Rank {self.rank} failed: {frame.text()}"
        except TimeoutError:
            reason = f"Rank {self.rank} hangs: it has been silent for {patience:g} seconds (--step-timeout)."
        except (OSError, DataLoss, ValueError):
            reason = f"Rank {self.rank} is gone: its process ended, or the connection to it broke."
        if not self._closed:
            self._on_failure(reason)
