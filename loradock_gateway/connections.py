"""Bounds the connections that have no request in progress. uvicorn times only those that are silent after a reply."""

import asyncio
from typing import Any

from uvicorn.protocols.http.h11_impl import H11Protocol

from loradock_gateway.settings import GatewaySettings

MIN_IDLE_CONNECTIONS = 1024  # however low --max-connections is, a burst gets to send its requests and hear 503
_READ_SIZE = 8192  # a body in chunks of one byte takes h11 about 2 ms for each KiB


class _Idle:
    """Holds the connections that wait for a request, oldest first. Each is closed at its deadline, or to make room."""

    def __init__(self, seconds: float, limit: int) -> None:
        self._seconds = seconds
        self._limit = limit
        self._timers: dict[asyncio.Transport, asyncio.TimerHandle] = {}

    def add(self, transport: asyncio.Transport) -> None:
        self.discard(transport)
        if len(self._timers) >= self._limit:
            self._close(next(iter(self._timers)))
        self._timers[transport] = asyncio.get_running_loop().call_later(self._seconds, self._close, transport)

    def discard(self, transport: asyncio.Transport) -> None:
        if timer := self._timers.pop(transport, None):
            timer.cancel()

    def _close(self, transport: asyncio.Transport) -> None:
        self.discard(transport)
        transport.close()


def http_protocol(settings: GatewaySettings) -> type[asyncio.Protocol]:
    idle = _Idle(settings.header_timeout, max(settings.max_connections, MIN_IDLE_CONNECTIONS))

    class Connection(H11Protocol, asyncio.BufferedProtocol):
        def connection_made(self, transport: Any) -> None:
            super().connection_made(transport)
            self._buffer = bytearray(_READ_SIZE)
            idle.add(transport)

        def get_buffer(self, sizehint: int) -> bytearray:
            return self._buffer

        def buffer_updated(self, nbytes: int) -> None:
            self.data_received(bytes(self._buffer[:nbytes]))

        def handle_events(self) -> None:
            super().handle_events()
            if self.cycle and not self.cycle.response_complete:
                idle.discard(self.transport)

        def on_response_complete(self) -> None:
            if not self.transport.is_closing():
                idle.add(self.transport)
            super().on_response_complete()  # this may begin a request that was already waiting

        def connection_lost(self, exc: Exception | None) -> None:
            idle.discard(self.transport)
            super().connection_lost(exc)

    return Connection
