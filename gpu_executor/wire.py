"""Carries messages over the socket pair between the front and the engine: lists of them, pickled, behind a length.

Both ends are this program and nobody else can reach the socket, so pickle is safe here.
"""

import pickle
import select
import socket
import struct
import threading
from collections.abc import Sequence
from typing import Any

_LENGTH = struct.Struct("<I")
_FAREWELL_SECONDS = 5


class FrontGone(ConnectionError):
    """The front has closed its socket. That is no failure, since it happens whenever the executor ends."""


def encode(messages: Sequence[object]) -> bytes:
    payload = pickle.dumps(messages, pickle.HIGHEST_PROTOCOL)
    return _LENGTH.pack(len(payload)) + payload


class MessageReader:
    """Turns bytes, cut anywhere, back into messages."""

    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes) -> list[Any]:
        self._buffer += data
        messages: list[Any] = []
        while len(self._buffer) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(self._buffer)[0]
            if len(self._buffer) < end:
                break
            messages += pickle.loads(self._buffer[_LENGTH.size : end])
            del self._buffer[:end]
        return messages


class Link:
    """The engine's end. It never blocks on a slow front: what the socket does not take is kept for the next call."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        self._socket = connection
        self._messages = MessageReader()
        self._unsent = bytearray()
        self._sending = threading.Lock()  # the last message may come from another thread

    def send(self, messages: Sequence[object]) -> None:
        with self._sending:
            if messages:
                self._unsent += encode(messages)
            if self._unsent:
                try:
                    sent = self._socket.send(self._unsent)
                except BlockingIOError:
                    return
                except ConnectionError as error:
                    raise FrontGone from error
                del self._unsent[:sent]

    def send_last(self, message: object) -> None:
        """Waits a little for the front to take everything."""
        self._sending.acquire()  # for good
        self._socket.settimeout(_FAREWELL_SECONDS)
        self._socket.sendall(self._unsent + encode([message]))

    def receive(self, timeout: float | None) -> list[Any]:
        """Returns the messages that have arrived, and waits up to `timeout` for the first of them."""
        if timeout != 0:
            writing = [self._socket] if self._unsent else []
            select.select([self._socket], writing, [], timeout)
        try:
            data = self._socket.recv(1 << 18)
        except BlockingIOError:
            return []
        except ConnectionError as error:
            raise FrontGone from error
        if not data:
            raise FrontGone
        return self._messages.feed(data)
