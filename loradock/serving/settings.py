"""Defines what every server is started with, whichever services it carries."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from loradock.serving.exposure import is_loopback
from loradock.settings import setting


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    host: str = setting("The address to listen on; 0.0.0.0 opens the server to the network.", "127.0.0.1")
    port: int = setting("The gRPC port; 0 takes a free one.", 50051, minimum=0, maximum=65535)
    tls_cert: Path | None = setting("The server's certificate chain (PEM). Turns TLS on.", None)
    tls_key: Path | None = setting("The certificate's private key (PEM).", None)
    tls_client_ca: Path | None = setting("Require client certificates signed by this authority (PEM).", None)
    keys_file: Path | None = setting("Require API keys from this file, which `loradock keys` manages.", None)
    api_key: str | None = setting(
        "Require this API key; with --keys-file it must be one of the file's. Prefer the variable to the flag.", None
    )
    allow_anonymous: bool = setting("Listen beyond loopback even without keys or client certificates.", False)
    metrics_port: int | None = setting("Serve Prometheus metrics on this port.", None, minimum=0, maximum=65535)
    drain_delay: float = setting(
        "Seconds to keep taking calls after SIGTERM has turned health down, so that proxies notice.", 0.0, minimum=0
    )
    grace: float = setting("Seconds that open calls get to finish after --drain-delay.", 30.0, minimum=0)
    log_level: Literal["debug", "info", "warning", "error"] = setting("The least severe lines to log.", "info")
    log_format: Literal["text", "json"] = setting("How lines are written to standard error.", "text")

    @property
    def open_to_anyone(self) -> bool:
        return not (is_loopback(self.host) or self.keys_file or self.api_key or self.tls_client_ca)
