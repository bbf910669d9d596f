"""What the blocking and the asyncio client share: their options, and the policy on deadlines and retries."""

import copy
import random
import time
from collections.abc import Callable
from typing import Any, ClassVar, Self

import grpc
from grpc_health.v1.health_pb2_grpc import HealthStub

from loradock.client.calls import Call, Metadata, header
from loradock.errors import DeadlineExceeded, LoradockError, Unavailable, Unimplemented
from loradock.names import KEY_CHECK_METADATA, REQUEST_ID_METADATA
from loradock.rpc import ChannelSecurity, found_no_server, from_rpc_error, status_details, was_turned_away
from loradock.v1.adapter_store_pb2_grpc import AdapterStoreServiceStub
from loradock.v1.executor_pb2_grpc import ExecutorServiceStub

LARGEST_PAGE = 1000
_STUBS = {"executor": ExecutorServiceStub, "health": HealthStub, "store": AdapterStoreServiceStub}
_FIRST_PAUSE = 0.25  # doubling from here, three retries outlast the channel's longest wait between reconnects
_LONGEST_PAUSE = 2.0


class Attempts:
    """One call's tries, under one deadline."""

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
        """The last try was turned away, so the next goes to whichever of the name's addresses is healthy."""
        return self._refusal is not None

    def request(self) -> Any:
        request = self._call.request
        return request() if callable(request) else request

    def options(self) -> dict[str, Any]:
        left = None if self._deadline is None else max(self._deadline - time.monotonic(), 0)
        return {"timeout": left, "metadata": self._metadata}

    def began(self) -> None:
        """The caller has seen part of the answer, which another try would repeat."""
        self._retries_left = 0

    def pause_after(self, failure: grpc.RpcError) -> float:
        """Seconds to wait before the next try. Raises the call's error when there is to be none."""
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
        """The server's own error as it is; gRPC's with the address and a way out."""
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
            return Unimplemented(
                f"The server at {self._address} has no {self._call.method} call. {way_out} If the address is right, "
                "upgrade the server."
            )
        if isinstance(error, DeadlineExceeded) and self._timeout is not None:
            return DeadlineExceeded(f"{self._call.method} at {self._address} did not end within {self._timeout:g} s.")
        return error


class BaseClient:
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
        """`store_address` is for a store that runs apart from the executor.

        `timeout` is the deadline of management calls, in seconds. `retries` bounds how often a call is repeated after
        UNAVAILABLE: a read, a generation that has not begun to answer, or any that a server turned away because it
        was starting or stopping.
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
        """A client that calls with another key over the same connections. Close only the original."""
        other = copy.copy(self)
        other._api_key = api_key
        return other

    def with_request_id(self, request_id: str | None) -> Self:
        """Likewise, a client whose calls the servers log under this id, unless a call is given one of its own."""
        other = copy.copy(self)
        other._request_id = request_id
        return other

    def with_key_check(self, required: bool = True) -> Self:
        """Likewise, a client whose calls a server without keys refuses, for a proxy that passes on strangers' keys."""
        other = copy.copy(self)
        other._key_check = required
        return other

    def _prepare(self, call: Call[Any]) -> Attempts:
        timeout = self._timeout if call.timeout == "default" else call.timeout
        key = header("authorization", f"Bearer {self._api_key.strip()}", "An API key") if self._api_key else ()
        if self._request_id and REQUEST_ID_METADATA not in dict(call.metadata):
            key += header(REQUEST_ID_METADATA, self._request_id, "A request id")
        if self._key_check:
            key += ((KEY_CHECK_METADATA, "1"),)
        return Attempts(call, self._addresses[call.service], key + call.metadata, timeout, self._retries)

    def _open_detour(self, call: Call[Any]) -> Any:
        """A new channel, so that it looks the name up anew."""
        channel = type(self)._open(self._addresses[call.service], self._security, detour=True)
        self._detours.add(channel)
        return channel

    def _method(self, call: Call[Any], detour: Any = None) -> Any:
        stub = _STUBS[call.service](detour) if detour else self._stubs[call.service]
        return getattr(stub, call.method)

    def _all_channels(self) -> list[Any]:
        return [*self._channels.values(), *self._detours]
