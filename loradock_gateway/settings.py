"""Defines what the gateway is started with.

Each field is a flag of `serve` and `executor` too. There, a name that the server also has is one flag for both.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from loradock.settings import MIB, Bytes, setting


@dataclass(frozen=True, kw_only=True)
class GatewaySettings:
    host: str = setting("The address to listen on; 0.0.0.0 opens the gateway to the network.", "127.0.0.1")
    port: int = setting("The HTTP port; 0 takes a free one.", 8000, minimum=0, maximum=65535)
    api_key: str | None = setting(
        "Require this API key where the server has no keys of its own. Prefer the variable to the flag.", None
    )
    keys_file: Path | None = setting("The server's keys file. If given, a server without keys serves no request.", None)
    allow_anonymous: bool = setting("Listen beyond loopback even without keys.", False)
    tls_cert: Path | None = setting("The gateway's own certificate chain (PEM). Turns HTTPS on.", None)
    tls_key: Path | None = setting("That certificate's private key (PEM).", None)
    tls_client_ca: Path | None = setting("Require callers' certificates signed by this authority (PEM).", None)
    allow_origin: tuple[str, ...] = setting(
        "Let web pages of this origin call, as in http://localhost:3000, or of any with *. Repeatable.", ()
    )
    allow_host: tuple[str, ...] = setting(
        "Without keys or TLS, also answer under this host name, or under any with *. Repeatable.", ()
    )
    served_model_name: tuple[str, ...] = setting(
        "A name for the base model, which /v1/models lists in place of its id. Repeatable.", ()
    )
    load_root: Path | None = setting(
        "A folder below which /v1/load_lora_adapter may read. {tenant} stands for the caller's, and without it only "
        "the tenant `default` may.",
        None,
    )
    list_adapters: Literal["stored", "loaded"] = setting(
        "Which adapters /v1/models lists: all in the store, or as in vLLM those loaded through this gateway.", "stored"
    )
    logprobs_mode: Literal["raw_logprobs", "processed_logprobs"] = setting(
        "Whether log-probabilities are the model's own, or those after temperature and filters.", "raw_logprobs"
    )
    max_pause: float = setting("Seconds after which a /pause ends without a /resume.", 120.0, minimum=0.1)
    max_body_size: Bytes = setting("The largest request body, apart from its images.", Bytes(3 * MIB), minimum=1)
    header_timeout: float = setting(
        "Seconds that a connection may take to send a request's line and headers.", 10.0, minimum=0.1
    )
    body_timeout: float = setting("Seconds that a request's body may take to arrive.", 60.0, minimum=0.1)
    max_connections: int = setting(
        "Connections with a request in progress; beyond them, 503 for tenants over their quota.", 2048, minimum=2
    )
    redis_url: str | None = setting(
        "Keep stored responses here, as in redis://HOST:6379/0, for all gateways. Default: in memory.", None
    )
    response_lifetime: int = setting("Seconds for which a stored response is kept after its last use.", 3600, minimum=1)
    response_store_size: Bytes = setting(
        "Room for one tenant's stored responses; the oldest go first. 0 stores none.", Bytes(64 * MIB), minimum=0
    )
    grace: float = setting("Seconds that open requests get to finish after SIGTERM.", 30.0, minimum=0)
    log_level: Literal["debug", "info", "warning", "error"] = setting("The least severe lines to log.", "info")
    log_format: Literal["text", "json"] = setting("How lines are written to standard error.", "text")
