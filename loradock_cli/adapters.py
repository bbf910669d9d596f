"""The commands that manage stored adapters."""

import sys

import click

from loradock.client import AdapterVersion
from loradock.errors import Cancelled, FailedPrecondition
from loradock.names import Reference
from loradock.settings import format_bytes
from loradock_cli.connection import Connection, client_command, model_option
from loradock_cli.terminal import clean, console, print_json, print_rows, say, short_digest, table

_COLUMNS = [">Version", "Type", "Ranks", ">Size", "Digest", "Uploaded", ""]


def _cells(version: AdapterVersion, remark: str) -> list[object]:
    ranks = ", ".join(map(str, version.ranks))
    uploaded = f"{version.create_time.astimezone():%Y-%m-%d %H:%M}"
    size = format_bytes(version.size_bytes)
    return [version.version, version.dtype, ranks, size, short_digest(version.digest), uploaded, remark]


@client_command("list")
@model_option
def list_(connection: Connection, model_id: str | None, as_json: bool) -> None:
    """List the adapters, each at its current version."""
    with connection.client() as client:
        adapters = list(client.adapters(model_id=model_id))
    if as_json:
        return print_json({"adapters": adapters})
    if not adapters:
        return say("No adapters yet. Add one with `loradock upload NAME SOURCE`.", err=True)
    rows = ([adapter.name, *_cells(adapter.current, "pinned" * adapter.pinned)] for adapter in adapters)
    print_rows(["Name", *_COLUMNS], rows)


@client_command("show")
@click.argument("name")
@model_option
def show(connection: Connection, name: str, model_id: str | None, as_json: bool) -> None:
    """Show an adapter and all its versions."""
    with connection.client() as client:
        adapter = client.get(name, model_id=model_id)
    if as_json:
        return print_json(adapter)
    current = adapter.current
    facts = {
        "Adapter": f"{adapter.name}@{current.version}" + " (pinned)" * adapter.pinned,
        "Base model": current.model_id,
        "Digest": current.digest,
        "Modules": ", ".join(current.modules),
    }
    changes = [("Text", change) for change in current.text_changes or ["as the base model"]]
    console().print(table(["", ""], [*facts.items(), *changes]), "")
    print_rows(_COLUMNS, (_cells(version, "current" * (version == current)) for version in adapter.versions))


@client_command("rollback")
@click.argument("name", metavar="NAME[@VERSION]")
@click.option("--to", "version", type=click.IntRange(1), metavar="VERSION", help="The same as NAME@VERSION.")
@model_option
def rollback(connection: Connection, name: str, version: int | None, model_id: str | None, as_json: bool) -> None:
    """Point a name at its previous version, or at the one given."""
    reference = Reference.parse(name)
    if not reference.name or reference.digest or (version and reference.version):
        raise click.UsageError("Give NAME, NAME@VERSION or NAME --to VERSION.")
    with connection.client() as client:
        current = client.rollback(reference.name, version or reference.version, model_id=model_id)
    if as_json:
        return print_json({"version": current})
    say(f"{current.name} is now version {current.version} ({short_digest(current.digest)}).")


@client_command("delete")
@click.argument("name")
@click.option("--yes", "-y", is_flag=True, help="Do not ask first.")
@model_option
def delete(connection: Connection, name: str, yes: bool, model_id: str | None, as_json: bool) -> None:
    """Delete an adapter with all its versions."""
    with connection.client() as client:
        if not yes:
            count = len(client.get(name, model_id=model_id).versions)
            if not (sys.stdin and sys.stdin.isatty()):
                raise FailedPrecondition("There is no terminal to ask on, so nothing was deleted. Add --yes.")
            if not click.confirm(
                clean(f"Delete {name} and its {count} version{'s' * (count > 1)} for good?"), err=True
            ):
                raise Cancelled("Nothing was deleted.")
        client.delete(name, model_id=model_id)
    _done(as_json, f"Deleted {name}.", name=name, deleted=True)


@client_command("pin")
@click.argument("name")
def pin(connection: Connection, name: str, as_json: bool) -> None:
    """Keep an adapter in a slot on every executor, across restarts."""
    with connection.client() as client:
        client.pin(name)
    _done(as_json, f"Pinned {name}.", name=name, pinned=True)


@client_command("unpin")
@click.argument("name")
def unpin(connection: Connection, name: str, as_json: bool) -> None:
    """Let a pinned adapter be evicted again."""
    with connection.client() as client:
        client.unpin(name)
    _done(as_json, f"Unpinned {name}.", name=name, pinned=False)


@client_command("gc")
@click.option("--dry-run", is_flag=True, help="Count only; remove nothing.")
def gc(connection: Connection, dry_run: bool, as_json: bool) -> None:
    """Remove stored blobs that no version refers to."""
    with connection.client() as client:
        garbage = client.gc(dry_run=dry_run)
    if as_json:
        return print_json(garbage)
    verb = "Would remove" if dry_run else "Removed"
    count = garbage.removed_blobs
    say(f"{verb} {count} blob{'s' * (count != 1)} ({format_bytes(garbage.removed_bytes)}).")
    if garbage.recent_blobs:
        say(f"Left {garbage.recent_blobs} that an upload could still commit.")


def _done(as_json: bool, message: str, **result: object) -> None:
    if as_json:
        return print_json(result)
    say(message)
