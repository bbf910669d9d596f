"""Writes the tables of docs/configuration.md from the settings: `python -m tests.support.configuration_page`."""

import re
from dataclasses import fields
from pathlib import Path

from adapter_store.settings import StoreSettings
from gpu_executor.front.service.settings import ExecutorSettings, RemoteStoreSettings
from loradock.serving.settings import ServerSettings
from loradock_cli import flags
from loradock_cli.connection import Connection
from loradock_cli.http_port import HttpSettings
from loradock_cli.rank import RankSettings
from loradock_gateway.settings import GatewaySettings

PAGE = Path(__file__).resolve().parents[2] / "docs/configuration.md"
_CLASSES = (ServerSettings, ExecutorSettings, RemoteStoreSettings, StoreSettings, GatewaySettings, Connection)
_CLASSES += (RankSettings, HttpSettings)
_TABLE = re.compile(r"<!-- (\w+) -->\n(?:\|.*\n)*")


def _row(option, field):
    meaning, _, computed = option.help.partition(" Default: ")
    if choices := getattr(option.type, "choices", None):
        meaning += f" One of {', '.join(f'`{choice}`' for choice in choices)}."
    if field.metadata["maximum"] is not None:
        meaning += f" From {field.metadata['minimum']:g} to {field.metadata['maximum']:g}."
    if option.required or computed:
        default = "required" if option.required else computed.removesuffix(".")
    elif option.is_flag:
        default = "on" if option.default else "off"
    elif option.default in (None, ()):
        default = "none"
    else:
        default = f"`{option.default:g}`" if isinstance(option.default, float) else f"`{option.default}`"
    return f"| `{option.opts[0]}` | {default} | {meaning} |\n"


def _table(marker):
    cls = next(cls for cls in _CLASSES if cls.__name__ == marker[1])
    rows = map(_row, flags.options(cls), fields(cls))
    return "".join([f"<!-- {marker[1]} -->\n", "| Flag | Default | Meaning |\n|---|---|---|\n", *rows])


def refreshed(page):
    """`page` with a new table below each `<!-- SettingsClass -->` line."""
    return _TABLE.sub(_table, page)


if __name__ == "__main__":
    PAGE.write_text(refreshed(PAGE.read_text()))
