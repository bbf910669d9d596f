"""`--http-port`: gives `serve` and `executor` a gateway of their own, which loradock_cli.http_child runs.

Every field of GatewaySettings is a flag of these commands. A field that the server has too, such as `keys_file` or
`redis_url`, is one flag for both.
"""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from gpu_executor.front.service.settings import RemoteStoreSettings
from loradock.errors import FailedPrecondition
from loradock.settings import setting
from loradock_cli import flags
from loradock_cli.extras import require
from loradock_gateway.settings import GatewaySettings

if TYPE_CHECKING:
    from loradock.serving.server import Server

# The server ends the calls that outlast its own grace. The gateway must still be there to tell their callers.
_EXTRA_GRACE = 5.0


@dataclass(frozen=True, kw_only=True)
class HttpSettings:
    http_port: int | None = setting(
        "Also serve OpenAI's API on this port, with the same host, keys and TLS; 0 takes a free one.",
        None,
        minimum=0,
        maximum=65535,
    )


def gateway_settings(values: Mapping[str, Any], *server_classes: Any) -> GatewaySettings | None:
    """Returns the settings of the server's gateway, or None without --http-port, which its flags then need."""
    if values["http_port"] is not None:
        require("gateway")
        own = {"port": values["http_port"], "grace": values["grace"] + _EXTRA_GRACE}
        return flags.settings(GatewaySettings, {**values, **own})
    shared = {field.name for cls in server_classes for field in fields(cls)}
    source_of = click.get_current_context().get_parameter_source
    for field in fields(GatewaySettings):
        # A variable may be meant for a `loradock gateway` in the same environment.
        if field.name not in shared and source_of(field.name) is ParameterSource.COMMANDLINE:
            raise click.UsageError(f"{flags.flag_of(field.name)} applies to the OpenAI API. Give --http-port too.")
    return None


def check_store_certificate(gateway: GatewaySettings, store: RemoteStoreSettings) -> None:
    """Refuses a gateway that would lend the executor's certificate to callers who show none of their own."""
    if store.store_tls_cert and not gateway.tls_client_ca:
        raise FailedPrecondition(
            "--http-port would let callers who have no client certificate reach the store with the executor's "
            "(--store-tls-cert). Add --tls-client-ca, or run `loradock gateway` with a certificate of its own."
        )


def add_gateway(server: "Server", gateway: GatewaySettings, store: RemoteStoreSettings | None = None) -> None:
    """Takes the HTTP port. Without `store`, the store is in the same server.

    The gateway gets addresses, but neither the server's local key nor the executor's key for the store. So each call
    carries its caller's own key, and is checked like any other.
    """
    from loradock.rpc import ChannelSecurity

    store_address = security = None
    if store:
        store_address = store.store_address
        security = ChannelSecurity(store.store_tls_ca, store.store_tls_cert, store.store_tls_key, store.store_tls)
    settings = gateway, server.open_local().address, store_address, security
    server.open_http(gateway.port, "loradock_cli.http_child", settings)
