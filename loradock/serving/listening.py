"""Opens a server's HTTP port, and reads the TLS files that its gRPC and HTTP ports share."""

import resource
import socket
import ssl
from contextlib import suppress
from pathlib import Path

from loradock.errors import FailedPrecondition


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def allow_most_files() -> int:
    """Raises this process's limit on open files, which is usually 1,024, as far as it may. Returns the limit."""
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):  # macOS reports no hard limit, and then refuses that
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def listen(host: str, port: int, port_flag: str) -> socket.socket:
    """Returns a listening socket. `port_flag` is the flag that the error tells the user to change."""
    host = host.strip("[]")
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise FailedPrecondition(
            f"Cannot listen on {join_address(host, port)}: {error.strerror}. Change {port_flag} or --host."
        ) from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it; tokens must not wait
    return listener


def tls_context(cert: Path | None, key: Path | None, client_ca: Path | None) -> ssl.SSLContext | None:
    """Returns a server's TLS context, or None if no file is given. With `client_ca`, clients need a certificate."""
    if not (cert or key or client_ca):
        return None
    if not (cert and key):
        raise FailedPrecondition("TLS needs both --tls-cert and --tls-key.")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        for path in filter(None, (key, cert, client_ca)):
            path.open("rb").close()  # OpenSSL would not say which file it cannot read
        context.load_cert_chain(cert, key, password="")
        if client_ca:
            context.load_verify_locations(client_ca)
            context.verify_mode = ssl.CERT_REQUIRED
    except ssl.SSLError as error:
        raise FailedPrecondition(
            f"The TLS files must be PEM, and --tls-key the unencrypted key of --tls-cert ({error.reason or error})."
        ) from error
    except OSError as error:
        raise FailedPrecondition(f"Cannot read {error.filename}: {error.strerror}.") from error
    return context
