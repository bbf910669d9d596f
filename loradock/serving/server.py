"""Runs one gRPC server for one or more services, with TLS, health, reflection, metrics, and the way up and down."""

import asyncio
import logging
import signal
import socket
import tempfile
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, ExitStack
from dataclasses import dataclass, field
from typing import Any, Protocol

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection
from prometheus_client import CollectorRegistry, ProcessCollector, start_http_server

from loradock.errors import FailedPrecondition
from loradock.rpc import SERVER_OPTIONS
from loradock.serving.access import Access, Caller
from loradock.serving.calls import Calls, Context
from loradock.serving.event_loop import cancel_and_wait, switch_threads_quickly
from loradock.serving.exposure import ANONYMOUS_ADVICE
from loradock.serving.http_process import HttpProcess
from loradock.serving.listening import join_address, listen, tls_context
from loradock.serving.logs import configure_logging
from loradock.serving.request_size import RequestSizeLimit
from loradock.serving.settings import ServerSettings

log = logging.getLogger(__name__)

_FLUSH_SECONDS = 1.0  # for last replies and statuses to leave before the sockets close


class Service(Protocol):
    name: str  # the full gRPC name, such as `loradock.v1.ExecutorService`

    def register(self, server: grpc.aio.Server) -> None: ...

    async def start(self) -> None:
        """Returns when the service is ready, or raises LoradockError."""

    async def wait_failed(self) -> str:
        """Returns the reason if the service can serve no more."""

    async def leave(self) -> None:
        """Ends the service's work before `close`, while the process's other services can still be reached."""

    async def close(self) -> None:
        """Frees what the service holds. It is called once `start` has been, even if that failed or was cancelled."""


@dataclass(frozen=True)
class LocalAccess:
    """Says how one service of a process reaches another, whatever keys and TLS the public port requires."""

    address: str
    key: str = field(repr=False)


class _ServerCalls(Calls):
    """Keeps taking the HTTP process's calls during a drain, since one open HTTP request may make many."""

    draining = False

    def handle(self, context: Context, *args: Any, **options: Any) -> AbstractAsyncContextManager[Caller]:  # type: ignore[override]
        if self.draining and context.peer().startswith("unix"):
            options["any_phase"] = True
        return super().handle(context, *args, **options)


class Server:
    """Takes its port at once, so that a clash shows before any model is read. Make it inside the event loop."""

    def __init__(self, settings: ServerSettings) -> None:
        if settings.open_to_anyone and not settings.allow_anonymous:
            raise FailedPrecondition(
                f"--host {settings.host} would let anyone on the network use, replace and delete adapters. Set "
                f"LORADOCK_API_KEY, or give --keys-file or --tls-client-ca. {ANONYMOUS_ADVICE}"
            )
        self._settings = settings
        self._access = Access(settings.keys_file, settings.api_key)
        self.registry = CollectorRegistry()
        self.calls = _ServerCalls(self._access, self.registry)
        self.calls.phase = "starting"
        self._grpc = grpc.aio.server(options=SERVER_OPTIONS, interceptors=[RequestSizeLimit()])
        self._health = health.aio.HealthServicer()
        self._services: list[Service] = []
        self._local: LocalAccess | None = None
        self._http: HttpProcess | None = None
        self._cleanup = ExitStack()
        self._host = settings.host.strip("[]")
        port = self._bind()
        self.address = join_address(self._host, port)
        self.name = f"{socket.gethostname()}:{port}"  # the same after a restart, and unlike any other server's

    def open_local(self) -> LocalAccess:
        """Listens on a socket in a private folder too, for a key with the executor role. Call it before `start`."""
        if self._local is None:
            # A socket's path has at most 107 bytes.
            parent = None if len(tempfile.gettempdir()) < 64 else "/tmp"
            folder = self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="loradock-", dir=parent))
            self._local = LocalAccess(f"unix:{folder}/local.sock", self._access.local_key)
            self._grpc.add_insecure_port(self._local.address)
        return self._local

    def open_http(self, port: int, module: str, settings: object) -> None:
        """Takes an HTTP port at once, for a child process that `start` runs before any service."""
        listener = listen(self._host, port, "--http-port")
        scheme = "https" if self._settings.tls_cert else "http"
        url = f"{scheme}://{join_address(self._host, listener.getsockname()[1])}"
        self._http = HttpProcess(listener, url, module, settings)

    async def start(self, services: Sequence[Service]) -> None:
        """Starts them in order. Until all are ready, health is NOT_SERVING and calls are UNAVAILABLE."""
        names = [service.name for service in services]
        for service in services:
            service.register(self._grpc)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._grpc)
        reflection.enable_server_reflection([*names, health.SERVICE_NAME, reflection.SERVICE_NAME], self._grpc)
        for name in ("", *names):
            await self._health.set(name, health_pb2.HealthCheckResponse.NOT_SERVING)
        self._serve_metrics()
        await self._grpc.start()
        log.info("listening", extra={"address": self.address, "keys": self._access.has_keys})
        if self._settings.open_to_anyone:
            log.warning("--allow-anonymous: anyone who reaches this address can use, replace or delete adapters")
        if self._http:
            await self._http.start()
        for service in services:
            self._services.append(service)
            await service.start()
        self.calls.phase = "serving"
        for name in ("", *names):
            await self._health.set(name, health_pb2.HealthCheckResponse.SERVING)
        log.info("ready", extra={"address": self.address} | ({"url": self._http.url} if self._http else {}))

    async def wait_failed(self) -> str:
        """Returns the reason once a service or the HTTP process can serve no more."""
        return await _first(*(part.wait_failed() for part in (*self._services, self._http) if part))

    async def drain(self) -> None:
        """Turns health down, and waits for the open calls and HTTP requests, which share one grace period.

        The server keeps listening meanwhile: probes must see NOT_SERVING, and an embedded executor still pulls.
        """
        self.calls.phase = "leaving"
        await self._health.enter_graceful_shutdown()
        log.info("draining", extra={"grace": self._settings.grace})
        await asyncio.sleep(self._settings.drain_delay)
        self.calls.phase = "stopping"
        self.calls.draining = True
        try:
            async with asyncio.timeout(self._settings.grace):
                if self._http:
                    await self._http.drain()
                await self.calls.wait_idle()
        except TimeoutError:
            log.warning("the grace period is over; ending the calls that are still open")
        finally:
            self.calls.draining = False

    async def stop(self) -> None:
        """Calls that are still open end as UNAVAILABLE."""
        self.calls.phase = "stopping"
        with self._cleanup:
            await self._health.enter_graceful_shutdown()
            for service in reversed(self._services):
                await service.leave()
            await self._grpc.stop(_FLUSH_SECONDS)
            if self._http:  # after gRPC, so that it passes on how the last calls ended
                await self._http.close()
            for service in reversed(self._services):
                await service.close()

    def _bind(self) -> int:
        address = join_address(self._host, self._settings.port)
        credentials = _credentials(self._settings)
        try:
            if credentials:
                return self._grpc.add_secure_port(address, credentials)
            return self._grpc.add_insecure_port(address)
        except RuntimeError as error:
            raise FailedPrecondition(
                f"Cannot listen on {address}: the port is taken, or the address is not this machine's. "
                "Change --port or --host."
            ) from error

    def _serve_metrics(self) -> None:
        if self._settings.metrics_port is None:
            return
        ProcessCollector(registry=self.registry)
        try:
            http, _ = start_http_server(self._settings.metrics_port, self._host, self.registry)
        except OSError as error:
            raise FailedPrecondition(
                f"Cannot serve metrics on port {self._settings.metrics_port}: {error.strerror}. Change --metrics-port."
            ) from error
        self._cleanup.callback(http.server_close)
        self._cleanup.callback(http.shutdown)
        url = f"http://{join_address(self._host, http.server_port)}/metrics"
        log.info("serving metrics, which name no tenant or adapter, without keys or TLS", extra={"url": url})


def run_server(settings: ServerSettings, build: Callable[[Server], Sequence[Service]]) -> int:
    """Serves what `build` returns until SIGTERM or SIGINT (returns 0) or a service fails (returns 1).

    A second signal cuts the drain short. Raises LoradockError if the server cannot start.
    """
    configure_logging(settings.log_level, settings.log_format)
    switch_threads_quickly()
    return asyncio.run(_run(settings, build))


async def _run(settings: ServerSettings, build: Callable[[Server], Sequence[Service]]) -> int:
    signals: asyncio.Queue[None] = asyncio.Queue()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, None)
    server = Server(settings)
    try:
        await _first(server.start(build(server)), signals.get())
        if server.calls.phase == "starting":
            return 0
        failure = await _first(server.wait_failed(), signals.get())
        if failure is None:
            failure = await _first(server.wait_failed(), server.drain(), signals.get())
        if failure is None:
            return 0
        log.error("stopping after a failure", extra={"cause": failure})
        return 1
    finally:
        await server.stop()


async def _first(*work: Awaitable[Any]) -> Any:
    """Returns the outcome of whichever ends first. The others are cancelled."""
    tasks = [asyncio.ensure_future(one) for one in work]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        await cancel_and_wait(tasks)
    return next(task for task in tasks if task in done).result()


def _credentials(settings: ServerSettings) -> grpc.ServerCredentials | None:
    cert, key, client_ca = settings.tls_cert, settings.tls_key, settings.tls_client_ca
    # gRPC reports bad files only as a failure to bind, so let OpenSSL say what is wrong with them.
    if not (tls_context(cert, key, client_ca) and cert and key):
        return None
    authority = client_ca.read_bytes() if client_ca else None
    pair = (key.read_bytes(), cert.read_bytes())
    return grpc.ssl_server_credentials([pair], authority, require_client_auth=authority is not None)
