"""Runs the gateway under uvicorn."""

import asyncio
import logging
import resource
import signal
import socket
from collections.abc import Callable
from contextlib import aclosing, suppress

import uvicorn

from loradock.client import AsyncClient
from loradock.errors import DeadlineExceeded, FailedPrecondition, Unauthenticated, Unavailable
from loradock.serving.event_loop import switch_threads_quickly
from loradock.serving.exposure import is_loopback
from loradock_gateway.app import make_app
from loradock_gateway.connections import http_protocol
from loradock_gateway.gate import KeylessRules
from loradock_gateway.settings import GatewaySettings

log = logging.getLogger(__name__)

_SERVER_SECONDS = 30.0  # a server answers as soon as its process is up, long before its model is loaded


def run_gateway(settings: GatewaySettings, connect: Callable[[], AsyncClient]) -> None:
    """Serves until SIGTERM or SIGINT, and then lets open requests finish."""
    # The usual soft limit of 1,024 files is below the limits on connections.
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):  # macOS reports no hard limit, and then refuses that
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    if closed := KeylessRules.of(settings).closed:
        if is_loopback(settings.host):
            log.info("the server checks the keys of --keys-file; no request is served unless it has keys")
        elif not asyncio.run(_server_has_keys(connect)):
            raise FailedPrecondition(closed)
    with _listen(settings.host.strip("[]"), settings.port) as listener:
        switch_threads_quickly()
        asyncio.run(_serve(settings, connect, listener))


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


async def _serve(settings: GatewaySettings, connect: Callable[[], AsyncClient], listener: socket.socket) -> None:
    async with connect() as client:
        app = make_app(client, settings)
        config = uvicorn.Config(
            app,
            http=http_protocol(settings),
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            timeout_graceful_shutdown=settings.grace,
        )
        server = uvicorn.Server(config)
        for number in (signal.SIGTERM, signal.SIGINT):
            # uvicorn raises the signal again after its drain, which would turn a clean stop into a death by signal.
            signal.signal(number, server.handle_exit)
        host, port = listener.getsockname()[:2]
        if not is_loopback(host):
            log.warning("listening beyond loopback without TLS: keys and prompts travel in the clear")
        if settings.api_key:
            log.info("--api-key is required, unless the server has keys of its own, which then decide")
        log.info("ready", extra={"address": f"[{host}]:{port}" if ":" in host else f"{host}:{port}"})
        async with aclosing(app.state.responses):
            await server.serve([listener])


def _listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise FailedPrecondition(
            f"Cannot listen on {host}:{port}: {error.strerror}. Change --port or --host."
        ) from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it; tokens must not wait
    return listener
