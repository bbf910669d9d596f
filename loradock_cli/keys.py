"""`loradock keys`: edits a keys file, which running servers read again by themselves."""

from pathlib import Path
from typing import Any

import click

from loradock.names import DEFAULT_TENANT
from loradock.serving.keys import ROLES, Key, add_key, list_keys, revoke_key
from loradock_cli.connection import json_option
from loradock_cli.terminal import console, print_json, say, table

_file_option = click.option(
    "--keys-file",
    type=click.Path(path_type=Path, dir_okay=False),
    envvar="LORADOCK_KEYS_FILE",
    required=True,
    help="The file that servers are given with --keys-file.",
)


@click.group()
def keys() -> None:
    """Add, list and revoke API keys."""


@keys.command()
@_file_option
@click.option("--tenant", default=DEFAULT_TENANT, show_default=True, help="The tenant whose adapters the key may use.")
@click.option(
    "--role",
    "roles",
    type=click.Choice(ROLES),
    multiple=True,
    required=True,
    help="What the key may do. admin includes generate and upload, and executor is for servers. Repeatable.",
)
@click.option("--note", default="", help="A note on what the key is for, which `keys list` shows.")
@json_option
def add(keys_file: Path, tenant: str, roles: tuple[str, ...], note: str, as_json: bool) -> None:
    """Create a key and print it once. The file keeps only its hash."""
    key, secret = add_key(keys_file, tenant, roles, note)
    if as_json:
        return print_json({**_public(key), "key": secret})
    say(f"Key {key.id} is for tenant {tenant} ({', '.join(key.roles)}). It cannot be shown again:", err=True)
    say(secret)


@keys.command("list")
@_file_option
@json_option
def list_(keys_file: Path, as_json: bool) -> None:
    """List the keys' ids, tenants and roles."""
    found = list_keys(keys_file)
    if as_json:
        return print_json({"keys": [_public(key) for key in found]})
    rows = [(key.id, key.tenant, ", ".join(key.roles), key.created, key.note) for key in found]
    console().print(table(["Id", "Tenant", "Roles", "Created", "Note"], rows))


@keys.command()
@click.argument("key_id", metavar="ID")
@_file_option
@json_option
def revoke(key_id: str, keys_file: Path, as_json: bool) -> None:
    """Remove the key with this id."""
    key = revoke_key(keys_file, key_id)
    if as_json:
        return print_json(_public(key))
    say(f"Revoked key {key.id} of tenant {key.tenant}.")


def _public(key: Key) -> dict[str, Any]:
    return {"id": key.id, "tenant": key.tenant, "roles": key.roles, "created": key.created, "note": key.note}
