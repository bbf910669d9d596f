"""Sends a `Call` over gRPC, blocking or with asyncio. Both ways share their options, deadlines and retries."""

import asyncio
import copy
import random
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Generator, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any, ClassVar, Self, TypeVar

import grpc
from grpc_health.v1.health_pb2_grpc import HealthStub

from loradock.client.calls import Call, Metadata, header
from loradock.errors import DeadlineExceeded, LoradockError, Unavailable, Unimplemented
from loradock.names import KEY_CHECK_METADATA, REQUEST_ID_METADATA
from loradock.rpc import (
    ChannelSecurity,
    found_no_server,
    from_rpc_error,
    open_aio_channel,
    open_channel,
    status_details,
    was_turned_away,
)
from loradock.v1.adapter_store_pb2_grpc import AdapterStoreServiceStub
from loradock.v1.executor_pb2_grpc import ExecutorServiceStub

T = TypeVar("T")

_STUBS = {"executor": ExecutorServiceStub, "health": HealthStub, "store": AdapterStoreServiceStub}
_FIRST_PAUSE = 0.25  # doubling from here, three retries outlast the channel's longest wait between reconnects
_LONGEST_PAUSE = 2.0
_INLINE_BYTES = 16 << 10  # a larger reply is read in a thread: this much of log-probabilities takes milliseconds


class _Attempts:
    """Decides whether and when one call is tried again. All its attempts share one deadline."""

    def __init__(self, call: Call[Any], address: str, metadata: Metadata, timeout: float | None, retries: int) -> None:
        self._call = call
        self._address = address
        self._metadata = metadata
        self._timeout = timeout
        self._deadline = None if timeout is None else time.monotonic() + timeout
        self._retries_left = retries
        self._pause = _FIRST_PAUSE
        self._refusal: grpc.RpcError | None = None

    @property
    def on_detour(self) -> bool:
        """Says whether a server turned the last attempt away. The next then goes to any healthy address."""
        return self._refusal is not None

    def request(self) -> Any:
        request = self._call.request
        return request() if callable(request) else request

    def options(self) -> dict[str, Any]:
        left = None if self._deadline is None else max(self._deadline - time.monotonic(), 0)
        return {"timeout": left, "metadata": self._metadata}

    def began(self) -> None:
        """Stops further retries, which would repeat the part of the answer that the caller has seen."""
        self._retries_left = 0

    def pause_after(self, failure: grpc.RpcError) -> float:
        """Returns the seconds to wait before the next attempt, or raises the call's error if there will be none."""
        refusal = self._refusal
        self._refusal = None
        if refusal is None and was_turned_away(failure) and self._retries_left > 0:
            self._refusal = failure
            return 0
        if refusal is not None and found_no_server(failure):
            failure = refusal

        error = self.explain(failure)
        may_repeat = isinstance(error, Unavailable) and (self._call.retry or was_turned_away(failure))
        pause = self._pause * random.uniform(0.8, 1.2)
        too_late = self._deadline is not None and time.monotonic() + pause >= self._deadline
        if not may_repeat or self._retries_left <= 0 or too_late:
            raise error from None
        self._retries_left -= 1
        self._pause = min(2 * self._pause, _LONGEST_PAUSE)
        return pause

    def explain(self, failure: grpc.RpcError) -> LoradockError:
        """Returns a server's own error unchanged. An error from gRPC itself gains the address and a way out."""
        error = from_rpc_error(failure)
        if status_details(failure):
            return error
        if error.code in ("UNKNOWN", "CANCELLED") and error.message.startswith(("Stream removed", "CANCELLED")):
            # A proxy that loses the server in mid-answer ends the stream without a status, and a server that stops
            # cancels the calls that it has not yet picked up.
            return Unavailable(f"The server behind {self._address} went away before its answer ended. Try again.")
        if isinstance(error, Unavailable):
            cause = error.message.rpartition("last error: ")[2].rpartition("remote host: ")[2]
            return Unavailable(
                f"No loradock server answers at {self._address} ({cause}). Check the address, that the server is "
                "running, and whether it uses TLS."
            )
        if isinstance(error, Unimplemented):
            way_out = "Give the store's address too." if self._call.service == "store" else "Use an executor's address."
            return Unimplemented(f"The server at {self._address} has no {self._call.method} call. {way_out}")
        if isinstance(error, DeadlineExceeded) and self._timeout is not None:
            return DeadlineExceeded(f"{self._call.method} at {self._address} did not end within {self._timeout:g} s.")
        return error


class Transport:
    """Holds a client's options and channels."""

    _open: ClassVar[Callable[..., Any]]

    def __init__(
        self,
        address: str = "127.0.0.1:50051",
        store_address: str | None = None,
        api_key: str | None = None,
        security: ChannelSecurity | None = None,
        *,
        timeout: float | None = 30,
        retries: int = 3,
    ) -> None:
        """Makes a client, which connects on its first call. Give `store_address` if the store runs separately.

        `timeout` is the deadline of management calls, in seconds. `retries` is how often a call may be repeated after
        UNAVAILABLE. Only safe calls are repeated: reads, generations that have not begun to answer, and calls that a
        server turned away because it was starting or stopping.
        """
        self._addresses = {"executor": address, "health": address, "store": store_address or address}
        self._api_key = api_key
        self._request_id: str | None = None
        self._key_check = False
        self._security = security
        self._timeout = timeout
        self._retries = retries
        self._channels: dict[str, Any] = {at: type(self)._open(at, security) for at in set(self._addresses.values())}
        self._stubs = {service: _STUBS[service](self._channels[at]) for service, at in self._addresses.items()}
        self._detours: set[Any] = set()

    def with_api_key(self, api_key: str | None) -> Self:
        """Returns a client that calls with another key over the same connections. Close only the original."""
        other = copy.copy(self)
        other._api_key = api_key
        return other

    def with_request_id(self, request_id: str | None) -> Self:
        """Returns a client on the same connections whose calls are logged under this id, unless they have their own."""
        other = copy.copy(self)
        other._request_id = request_id
        return other

    def with_key_check(self, required: bool = True) -> Self:
        """Returns a client on the same connections whose calls are refused by a server that has no keys.

        A proxy that passes on its callers' keys cannot see whether the server checks them. With this, it stays closed
        even if the server restarts without keys.
        """
        other = copy.copy(self)
        other._key_check = required
        return other

    def _prepare(self, call: Call[Any]) -> _Attempts:
        timeout = self._timeout if call.timeout == "default" else call.timeout
        metadata = header("authorization", f"Bearer {self._api_key.strip()}", "An API key") if self._api_key else ()
        if self._request_id and REQUEST_ID_METADATA not in dict(call.metadata):
            metadata += header(REQUEST_ID_METADATA, self._request_id, "A request id")
        if self._key_check:
            metadata += ((KEY_CHECK_METADATA, "1"),)
        return _Attempts(call, self._addresses[call.service], metadata + call.metadata, timeout, self._retries)

    def _open_detour(self, call: Call[Any]) -> Any:
        """Opens a new channel for one attempt, so that the host name is resolved again."""
        channel = type(self)._open(self._addresses[call.service], self._security, detour=True)
        self._detours.add(channel)
        return channel

    def _method(self, call: Call[Any], detour: Any = None) -> Any:
        stub = _STUBS[call.service](detour) if detour else self._stubs[call.service]
        return getattr(stub, call.method)

    def _all_channels(self) -> list[Any]:
        return [*self._channels.values(), *self._detours]


class BlockingTransport(Transport):
    _open = open_channel

    def close(self) -> None:
        """Closes the connections, and cancels the calls that are in flight."""
        for channel in self._all_channels():
            channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _call(self, call: Call[T]) -> T:
        attempts = self._prepare(call)
        while True:
            try:
                with self._stub_for(call, attempts) as method:
                    return call.read(method(attempts.request(), **attempts.options()))
            except grpc.RpcError as failure:
                time.sleep(attempts.pause_after(failure))

    def _stream(self, call: Call[T]) -> Generator[T, None, None]:
        attempts = self._prepare(call)
        while True:
            with self._stub_for(call, attempts) as method:
                replies = method(attempts.request(), **attempts.options())
                try:
                    for reply in replies:
                        attempts.began()
                        yield call.read(reply)
                    return
                except grpc.RpcError as failure:
                    time.sleep(attempts.pause_after(failure))
                finally:
                    replies.cancel()

    @contextmanager
    def _stub_for(self, call: Call[Any], attempts: _Attempts) -> Iterator[Any]:
        """Yields the stub's method for one attempt."""
        if not attempts.on_detour:
            yield self._method(call)
            return
        detour = self._open_detour(call)
        try:
            yield self._method(call, detour)
        finally:
            self._detours.discard(detour)
            detour.close()


class AsyncTransport(Transport):
    _open = open_aio_channel

    async def close(self) -> None:
        """Closes the connections, and cancels the calls that are in flight."""
        for channel in self._all_channels():
            await channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def _call(self, call: Call[T]) -> T:
        attempts = self._prepare(call)
        while True:
            try:
                async with self._stub_for(call, attempts) as method:
                    return await _read(call, await method(attempts.request(), **attempts.options()))
            except grpc.RpcError as failure:
                await asyncio.sleep(attempts.pause_after(failure))

    async def _stream(self, call: Call[T]) -> AsyncGenerator[T, None]:
        attempts = self._prepare(call)
        while True:
            async with self._stub_for(call, attempts) as method:
                replies = method(attempts.request(), **attempts.options())
                try:
                    while (reply := await replies.read()) is not grpc.aio.EOF:
                        attempts.began()
                        yield await _read(call, reply)
                    return
                except grpc.RpcError as failure:
                    await asyncio.sleep(attempts.pause_after(failure))
                finally:
                    replies.cancel()

    @asynccontextmanager
    async def _stub_for(self, call: Call[Any], attempts: _Attempts) -> AsyncIterator[Any]:
        """Yields the stub's method for one attempt."""
        if not attempts.on_detour:
            yield self._method(call)
            return
        detour = self._open_detour(call)
        try:
            yield self._method(call, detour)
        finally:
            self._detours.discard(detour)
            await detour.close()


async def _read(call: Call[T], reply: Any) -> T:
    if reply.ByteSize() <= _INLINE_BYTES:
        return call.read(reply)
    return await asyncio.to_thread(call.read, reply)
