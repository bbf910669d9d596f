"""Runs the gateway under uvicorn."""

import asyncio
import ipaddress
import logging
import resource
import signal
import socket
from collections.abc import Callable
from contextlib import suppress

import uvicorn

from loradock.client import AsyncClient
from loradock.errors import FailedPrecondition
from loradock_gateway.app import make_app
from loradock_gateway.connections import http_protocol
from loradock_gateway.settings import GatewaySettings

log = logging.getLogger(__name__)


def run_gateway(settings: GatewaySettings, connect: Callable[[], AsyncClient]) -> None:
    """Serves until SIGTERM or SIGINT, and then lets open requests finish."""
    # The usual soft limit of 1,024 files is below the limits on connections.
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):  # macOS reports no hard limit, and then refuses that
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    with _listen(settings.host.strip("[]"), settings.port) as listener:
        asyncio.run(_serve(settings, connect, listener))


async def _serve(settings: GatewaySettings, connect: Callable[[], AsyncClient], listener: socket.socket) -> None:
    async with connect() as client:
        config = uvicorn.Config(
            make_app(client, settings),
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
        if not ipaddress.ip_address(host).is_loopback:
            log.warning("open to the network without TLS: anyone can generate unless the server behind it has keys")
        log.info("ready", extra={"address": f"[{host}]:{port}" if ":" in host else f"{host}:{port}"})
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
