"""The child process of `--http-port`: a gateway that reaches its server through a private unix socket."""

import logging
import sys

import grpc

from loradock.client import AsyncClient
from loradock.errors import LoradockError
from loradock.rpc import ChannelSecurity, open_aio_channel
from loradock.serving.http_process import Parent
from loradock.serving.logs import configure_logging

log = logging.getLogger(__name__)


def _open_channel(address: str, security: ChannelSecurity | None = None, *, detour: bool = False) -> grpc.aio.Channel:
    return open_aio_channel(address, None if address.startswith("unix:") else security, detour=detour)


class _LocalClient(AsyncClient):
    """Uses TLS towards a separate store only. The socket's folder is closed to other users, and needs none."""

    _open = _open_channel


def main() -> int:
    parent = Parent()
    settings, address, store_address, security = parent.settings
    configure_logging(settings.log_level, settings.log_format)
    try:
        from loradock_gateway.server import run_for_parent

        run_for_parent(settings, lambda: _LocalClient(address, store_address, security=security), parent)
    except LoradockError as error:
        parent.report_failure(error.message)
        return 1
    except Exception:
        log.exception("the HTTP process failed unexpectedly")
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
