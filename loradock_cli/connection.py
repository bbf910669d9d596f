"""The options by which commands find a server."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from loradock.settings import setting
from loradock_cli import flags
from loradock_cli.help_sections import ClientCommand

if TYPE_CHECKING:
    from loradock.client import AsyncClient, ChannelSecurity, Client

json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
model_option = click.option("--model", "model_id", metavar="ID", help="Which base model, if the store has several.")
expect_option = click.option(
    "--expect",
    "expected_version",
    type=click.IntRange(0),
    metavar="VERSION",
    help="Fail unless this version is still the current one. 0 expects no current version.",
)


@dataclass(frozen=True, kw_only=True)
class ServerAddress:
    address: str = setting("The server's gRPC address, as HOST:PORT.", "127.0.0.1:50051")
    store_address: str | None = setting("The adapter store's address, if it runs separately.", None)
    tls: bool = setting("Connect over TLS, trusting the system's certificate authorities.", False)
    tls_ca: Path | None = setting("Connect over TLS, trusting this certificate authority (PEM).", None)
    tls_client_cert: Path | None = setting("The client certificate, if the server requires one (PEM).", None)
    tls_client_key: Path | None = setting("The client certificate's private key (PEM).", None)

    def security(self) -> "ChannelSecurity":
        from loradock.client import ChannelSecurity

        return ChannelSecurity(self.tls_ca, self.tls_client_cert, self.tls_client_key, self.tls)


@dataclass(frozen=True, kw_only=True)
class Connection(ServerAddress):
    api_key: str | None = setting(
        "Your API key. Prefer LORADOCK_API_KEY, because other users of the machine can see flags.", None
    )

    def client(self, **options: Any) -> "Client":
        from loradock.client import Client

        return Client(self.address, self.store_address, self.api_key, self.security(), **options)

    def async_client(self, **options: Any) -> "AsyncClient":
        from loradock.client import AsyncClient

        return AsyncClient(self.address, self.store_address, self.api_key, self.security(), **options)


def client_command(name: str) -> Callable[[Callable[..., Any]], click.Command]:
    """Makes a command of a function that takes a `Connection`, `as_json` and its own options."""

    def decorate(function: Callable[..., Any]) -> click.Command:
        @wraps(function)
        def callback(**values: Any) -> Any:
            connection = Connection(**{field.name: values.pop(field.name) for field in fields(Connection)})
            return function(connection, **values)

        command = json_option(click.command(name, cls=ClientCommand)(callback))
        command.params += flags.options(Connection)
        return command

    return decorate
