"""Bounds the connections that have no request in progress. uvicorn times only those that are silent after a reply.

TLS starts here and not in uvicorn, so that a connection counts from before its handshake.
"""

import asyncio
import ssl
from asyncio.sslproto import SSLProtocol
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
        self._timers: dict[_Connection, asyncio.TimerHandle] = {}

    def add(self, connection: "_Connection") -> None:
        self.discard(connection)
        if len(self._timers) >= self._limit:
            self._close(next(iter(self._timers)))
        self._timers[connection] = asyncio.get_running_loop().call_later(self._seconds, self._close, connection)

    def discard(self, connection: "_Connection") -> None:
        if timer := self._timers.pop(connection, None):
            timer.cancel()

    def _close(self, connection: "_Connection") -> None:
        self.discard(connection)
        connection.close()


class _Connection(H11Protocol, asyncio.BufferedProtocol):
    idle: _Idle
    tcp: asyncio.Transport | None = None  # under TLS, what `transport` runs over

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._buffer = memoryview(bytearray(_READ_SIZE))  # TLS writes into slices of it
        self.idle.add(self)

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._buffer

    def buffer_updated(self, nbytes: int) -> None:
        self.data_received(bytes(self._buffer[:nbytes]))

    def handle_events(self) -> None:
        super().handle_events()
        if self.cycle and not self.cycle.response_complete:
            self.idle.discard(self)

    def on_response_complete(self) -> None:
        if self.transport.is_closing():
            self.close()
        else:
            self.idle.add(self)
        super().on_response_complete()  # this may begin a request that was already waiting

    def shutdown(self) -> None:
        super().shutdown()
        if self.transport.is_closing():
            self.close()

    def connection_lost(self, exc: Exception | None) -> None:
        self.idle.discard(self)
        super().connection_lost(exc)

    def close(self) -> None:
        """Closes the connection. TLS would wait 30 s for a goodbye, which a connection in a pool never sends."""
        if self.transport and not self.transport.is_closing():
            self.transport.close()
        if self.tcp and not self.tcp.get_write_buffer_size():  # otherwise TLS may have more to send
            self.tcp.close()


class _Tls(SSLProtocol):
    def __init__(self, connection: _Connection, context: ssl.SSLContext) -> None:
        super().__init__(connection.loop, connection, context, None, server_side=True)  # type: ignore[arg-type]
        self._connection = connection

    def connection_made(self, transport: Any) -> None:
        self._connection.tcp = transport
        self._connection.idle.add(self._connection)
        super().connection_made(transport)

    def connection_lost(self, exc: BaseException | None) -> None:
        self._connection.idle.discard(self._connection)
        super().connection_lost(exc)


def http_protocol(settings: GatewaySettings, tls: ssl.SSLContext | None) -> Any:
    """Returns what uvicorn calls for each connection, in place of its protocol class."""
    idle = _Idle(settings.header_timeout, max(settings.max_connections, MIN_IDLE_CONNECTIONS))

    def accept(**arguments: Any) -> asyncio.BaseProtocol:
        connection = _Connection(**arguments)
        connection.idle = idle
        return _Tls(connection, tls) if tls else connection

    return accept
