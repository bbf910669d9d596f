"""The commands that run servers. This is the only place where services are wired together."""

import os
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import click

from adapter_store.settings import StoreSettings
from gpu_executor.front.service.settings import ExecutorSettings, RemoteStoreSettings
from loradock.serving.settings import ServerSettings
from loradock_cli import flags, http_port
from loradock_cli.connection import ServerAddress
from loradock_cli.extras import require
from loradock_cli.help_sections import ServerCommand
from loradock_cli.rank import check_rendezvous
from loradock_cli.security_variables import check_server_tls, check_variables
from loradock_gateway.settings import GatewaySettings

if TYPE_CHECKING:
    from loradock.serving.server import Server, Service

_SERVE = (ExecutorSettings, StoreSettings, ServerSettings)
_EXECUTOR = (ExecutorSettings, RemoteStoreSettings, ServerSettings)
_HTTP = (http_port.HttpSettings, GatewaySettings)


@click.command(cls=ServerCommand, params=flags.options(*_SERVE, *_HTTP))
def serve(**values: Any) -> int:
    """Run the adapter store and an executor together.

    Only --model is required. --port speaks gRPC, and --http-port adds OpenAI's API.
    """
    require("store", "executor")
    from loradock.serving.server import run_server

    bases = {"model": (values["model"],), "model_id": (values["model_id"],) if values["model_id"] else ()}
    settings = flags.settings(StoreSettings, values | bases), flags.settings(ExecutorSettings, values)
    http = http_port.gateway_settings(values, *_SERVE)

    def build(server: "Server") -> list["Service"]:
        if http:
            http_port.add_gateway(server, http)
        return embedded(server, *settings)

    return run_server(_server_settings(values), build)


def embedded(server: "Server", store: StoreSettings, executor: ExecutorSettings) -> list["Service"]:
    local = server.open_local()
    route = RemoteStoreSettings(store_address=local.address, store_api_key=local.key)
    return [_store(server, store), _executor(server, executor, route)]


@click.command(cls=ServerCommand, params=flags.options(StoreSettings, ServerSettings))
def store(**values: Any) -> int:
    """Run the adapter store alone.

    It checks uploads and keeps their versions, in a folder or in S3. It needs no GPU.
    """
    require("store")
    from loradock.serving.server import run_server

    settings = flags.settings(StoreSettings, values)
    return run_server(_server_settings(values), lambda server: [_store(server, settings)])


@click.command(cls=ServerCommand, params=flags.options(*_EXECUTOR, *_HTTP))
def executor(**values: Any) -> int:
    """Run an executor that uses a separate store.

    It runs the base model, and pulls adapters from the store when requests ask for them. --port speaks gRPC, and
    --http-port adds OpenAI's API.
    """
    require("executor")
    from loradock.serving.server import run_server

    route = flags.settings(RemoteStoreSettings, values)
    if not (route.store_api_key or values["keys_file"]):  # one key for the whole installation
        route = replace(route, store_api_key=values["api_key"])
    settings = flags.settings(ExecutorSettings, values)
    if http := http_port.gateway_settings(values, *_EXECUTOR):
        http_port.check_store_certificate(http, route)

    def build(server: "Server") -> list["Service"]:
        if http:
            http_port.add_gateway(server, http, route)
        return [_executor(server, settings, route)]

    return run_server(_server_settings(values), build)


@click.command(cls=ServerCommand, params=flags.options(GatewaySettings, ServerAddress))
def gateway(**values: Any) -> None:
    """Run an OpenAI-compatible HTTP API in front of a server or a fleet.

    Each caller's API key is passed on to the server. For one server, its own --http-port does the same.
    """
    require("gateway")
    from loradock.client import AsyncClient
    from loradock.serving.logs import configure_logging
    from loradock_gateway.server import run_gateway

    _check_variables()
    settings = flags.settings(GatewaySettings, values)
    server = flags.settings(ServerAddress, values)
    configure_logging(settings.log_level, settings.log_format)
    run_gateway(settings, lambda: AsyncClient(server.address, server.store_address, security=server.security()))


def _server_settings(values: dict[str, Any]) -> ServerSettings:
    """Reads the server's settings. Raises FailedPrecondition if it would be less protected than it was asked to be."""
    settings = flags.settings(ServerSettings, values)
    _check_variables()
    check_server_tls(os.environ, has_certificate=settings.tls_cert is not None)
    if rendezvous := values.get("rendezvous"):
        check_rendezvous(rendezvous, settings.allow_anonymous)
    return settings


def _check_variables() -> None:
    check_variables(os.environ, click.get_current_context().command, [serve, executor, gateway])


def _store(server: "Server", settings: StoreSettings) -> "Service":
    from adapter_store.service import AdapterStore

    return AdapterStore(settings, server.calls, server.registry)


def _executor(server: "Server", settings: ExecutorSettings, route: RemoteStoreSettings) -> "Service":
    from gpu_executor.front.service.executor import Executor

    return Executor(settings, server.calls, server.registry, route, server.name)
