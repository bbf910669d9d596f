"""Runs the gateway under uvicorn, as a command of its own or as a server's child process."""

import asyncio
import gc
import logging
import math
import signal
import socket
import ssl
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager, nullcontext, suppress
from dataclasses import replace
from typing import Any

import uvicorn

from loradock.client import AsyncClient
from loradock.errors import DeadlineExceeded, FailedPrecondition, Unauthenticated, Unavailable
from loradock.serving.event_loop import switch_threads_quickly
from loradock.serving.exposure import is_loopback
from loradock.serving.http_process import Parent
from loradock.serving.listening import allow_most_files, join_address, listen, tls_context
from loradock_gateway.app import make_app
from loradock_gateway.connections import http_protocol
from loradock_gateway.gate import KeylessRules
from loradock_gateway.settings import GatewaySettings

log = logging.getLogger(__name__)

_SERVER_SECONDS = 30.0  # a server answers as soon as its process is up, long before its model is loaded


def run_gateway(settings: GatewaySettings, connect: Callable[[], AsyncClient]) -> None:
    """Serves until SIGTERM or SIGINT, and then lets open requests finish."""
    settings, tls = _prepare(settings)
    if closed := KeylessRules.of(settings).closed:
        if is_loopback(settings.host):
            log.info("the server checks the keys of --keys-file; no request is served unless it has keys")
        elif not asyncio.run(_server_has_keys(connect)):
            raise FailedPrecondition(closed)

    async def serve(listener: socket.socket) -> None:
        async with _open_server(settings, tls, connect) as server:
            for number in (signal.SIGTERM, signal.SIGINT):
                signal.signal(number, server.handle_exit)
            if settings.api_key:
                log.info("--api-key is required, unless the server has keys of its own, which then decide")
            log.info("ready", extra={"address": join_address(*listener.getsockname()[:2])})
            await server.serve([listener])

    with listen(settings.host, settings.port, "--port") as listener:
        asyncio.run(serve(listener))


def run_for_parent(settings: GatewaySettings, connect: Callable[[], AsyncClient], parent: Parent) -> None:
    """Serves on the parent's port until the parent asks for a drain, or has gone."""
    settings, tls = _prepare(settings)

    async def serve() -> None:
        async with _open_server(settings, tls, connect) as server:
            parent.report_ready(drain=server.drain)
            await server.serve([parent.listener])

    asyncio.run(serve())


class _Uvicorn(uvicorn.Server):
    def capture_signals(self) -> Any:
        """Leaves signals to the caller. uvicorn would raise them again after its drain, and so die by signal."""
        return nullcontext()

    def drain(self) -> None:
        self.should_exit = True


def _prepare(settings: GatewaySettings) -> tuple[GatewaySettings, ssl.SSLContext | None]:
    """Sets the process up and reads the TLS files. Returns the settings without the guards that TLS replaces."""
    allow_most_files()
    tls = tls_context(settings.tls_cert, settings.tls_key, settings.tls_client_ca)
    if tls:  # a web page that points its own name at the gateway fails on the certificate
        settings = replace(settings, allow_host=(*settings.allow_host, "*"))
    if settings.tls_client_ca:  # as on a gRPC port, certificates may stand in for keys
        settings = replace(settings, allow_anonymous=True)
    return settings, tls


async def _server_has_keys(connect: Callable[[], AsyncClient]) -> bool:
    """Waits for the server, and finds out whether it turns down a call without a key."""
    cause = "The server does not answer."
    log.info("asking whether the server has keys, before listening beyond loopback")
    with suppress(TimeoutError):
        async with connect() as client, asyncio.timeout(_SERVER_SECONDS):
            while True:
                try:
                    await client.status()
                except Unauthenticated:
                    return True
                except (Unavailable, DeadlineExceeded) as error:  # the client has paused between its own tries
                    cause = error.message
                else:
                    return False
    raise FailedPrecondition(
        f"The gateway listens beyond loopback only before a server with keys. {cause} Start the server first, or set "
        "LORADOCK_API_KEY."
    )


@asynccontextmanager
async def _open_server(
    settings: GatewaySettings, tls: ssl.SSLContext | None, connect: Callable[[], AsyncClient]
) -> AsyncIterator[_Uvicorn]:
    switch_threads_quickly()
    async with connect() as client:
        app = make_app(client, settings)
        config = uvicorn.Config(
            app,
            http=http_protocol(settings, tls),
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            timeout_graceful_shutdown=math.ceil(settings.grace),
        )
        if not (tls or is_loopback(settings.host)):
            log.warning("serving HTTP beyond loopback without TLS: keys and prompts travel in the clear")
        gc.freeze()  # a full collection would otherwise walk all that was imported, and stall every stream
        async with aclosing(app.state.responses):
            yield _Uvicorn(config)
