"""Listens to rank 0 on another rank. It does so on a thread, so that it hears even while a step hangs."""

import mmap
import socket
import threading
from collections.abc import Callable
from contextlib import suppress

from gpu_executor.core.parallel.frames import Frame, FrameKind, read_into, receive
from loradock.errors import DataLoss


class Lifeline:
    def __init__(
        self, connection: socket.socket, host_cache: mmap.mmap, timeout: float, on_end: Callable[[str | None], None]
    ) -> None:
        """Starts to listen. `on_end` gets None if rank 0 has ended as it should, and otherwise the reason."""
        self.adapters_received = 0
        self._is_ready = False
        self._connection = connection
        self._host_cache = host_cache
        connection.settimeout(timeout)
        self._listener = threading.Thread(target=lambda: on_end(self._listen(timeout)), daemon=True)
        self._listener.start()

    def report(self, loads_finished: int) -> None:
        self._is_ready = True
        self._connection.sendall(Frame(FrameKind.ALIVE, (loads_finished,)).encode())

    def fail(self, reason: str) -> None:
        with suppress(OSError):
            self._connection.sendall(Frame.failure(reason).encode())

    def wait_for_end(self, seconds: float) -> None:
        self._listener.join(seconds)

    def _listen(self, timeout: float) -> str | None:
        try:
            while (frame := receive(self._connection)).kind in (FrameKind.ALIVE, FrameKind.ADAPTER):
                if not self._is_ready:  # loading may take any time, so meanwhile this thread answers
                    self._connection.sendall(Frame(FrameKind.ALIVE).encode())
                elif frame.kind is FrameKind.ADAPTER:
                    place, size = frame.numbers
                    read_into(self._connection, memoryview(self._host_cache)[place : place + size])
                    self.adapters_received += 1
        except TimeoutError:
            return f"Rank 0 hangs: it has been silent for {timeout:g} seconds (--step-timeout)."
        except (OSError, DataLoss):
            return "Rank 0 is gone: its process ended, or the connection to it broke."
        return None if frame.kind is FrameKind.STOP else frame.text()
