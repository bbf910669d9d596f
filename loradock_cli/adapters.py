"""The commands that manage stored adapters."""

import sys

import click

from loradock.client import Adapter, AdapterPage, AdapterVersion, Client, ReleaseEvent
from loradock.errors import Cancelled, FailedPrecondition
from loradock.names import Reference, quote
from loradock.settings import format_bytes
from loradock_cli.connection import Connection, client_command, model_option
from loradock_cli.flags import read_labels
from loradock_cli.terminal import (
    clean,
    console,
    counted,
    done,
    local_time,
    print_json,
    print_rows,
    say,
    short_digest,
    table,
)

_COLUMNS = [">Version", "Type", "Ranks", ">Size", "Digest", "Uploaded", "Task", ""]


def _cells(version: AdapterVersion, remarks: list[str]) -> list[object]:
    if not version.version:
        return ["-", "", "", "", "", "", "", ", ".join(["only staged", *remarks])]
    ranks = ", ".join(map(str, version.ranks))
    uploaded = local_time(version.create_time)
    size = format_bytes(version.size_bytes)
    digest = short_digest(version.digest)
    return [version.version, version.dtype, ranks, size, digest, uploaded, version.task, ", ".join(remarks)]


def _labels(adapter: Adapter) -> list[str]:
    return [f"{key}={value}" for key, value in adapter.labels.items()]


@client_command("list")
@click.argument("prefix", default="")
@click.option("--limit", type=click.IntRange(1), metavar="N", help="List at most N adapters.")
@click.option(
    "--label",
    "-l",
    "labels",
    multiple=True,
    metavar="KEY[=VALUE]",
    help="List only adapters with this label. Repeatable.",
)
@model_option
def list_(
    connection: Connection, prefix: str, limit: int | None, labels: tuple[str, ...], model_id: str | None, as_json: bool
) -> None:
    """List the adapters, each at its current version.

    With a PREFIX, list only the names that start with it.
    """
    with connection.client() as client:
        beyond = limit and limit + 1  # which shows whether there are more
        found = list(
            client.adapters(model_id=model_id, labels=labels, include_staged=True, prefix=prefix, limit=beyond)
        )
        page = client.list_page(model_id=model_id, page_size=1)  # it says where the store has looked
    adapters = found[:limit]
    more = len(found) > len(adapters)
    if as_json:
        place = {"tenant": page.tenant, "model_id": page.model_id, "location": page.location}
        return print_json({"adapters": adapters, "more": more, **place})
    if not adapters:
        return say(_nothing_found(page, connection.store_address or connection.address, prefix, labels), err=True)
    print_rows(["Name", *_COLUMNS], ([one.name, *_cells(one.current, _name_remarks(one))] for one in adapters))
    if more:
        say("There are more. Raise --limit to see them.", err=True)


def _nothing_found(page: AdapterPage, address: str, prefix: str, labels: tuple[str, ...]) -> str:
    filters = (f" starting with {quote(prefix)}" if prefix else "") + (" with those labels" if labels else "")
    place = f", which keeps them in {page.location}" if page.location else ""
    hint = "" if filters else " Add one with `loradock upload NAME SOURCE`."
    return f"No adapters{filters} for the tenant {page.tenant} and the model {page.model_id} at {address}{place}.{hint}"


def _name_remarks(adapter: Adapter) -> list[str]:
    remarks = ["pinned"] if adapter.pinned else []
    if canary := adapter.canary:
        remarks.append(f"{_percent(canary.share)} to canary {canary.version.version}")
    return remarks + _labels(adapter)


@client_command("show")
@click.argument("name", metavar="NAME[@VERSION]")
@model_option
def show(connection: Connection, name: str, model_id: str | None, as_json: bool) -> None:
    """Show an adapter's versions and release history, or the details of one version."""
    with connection.client() as client:
        if not Reference.parse(name).is_bare:
            return _show_version(client.resolve(name, model_id=model_id), as_json)
        adapter = client.get(name, model_id=model_id)
    if as_json:
        return print_json(adapter)
    console().print(table(["", ""], _facts(adapter)), "")
    print_rows(_COLUMNS, (_cells(version, _version_remarks(adapter, version)) for version in adapter.versions))
    if adapter.history:
        say("")
        print_rows(["When", "Change", "Key"], map(_event_cells, adapter.history))


def _show_version(version: AdapterVersion, as_json: bool) -> None:
    if as_json:
        return print_json({"version": version})
    console().print(table(["", ""], [("Adapter", f"{version.name}@{version.version}"), *_version_facts(version)]))


def _facts(adapter: Adapter) -> list[tuple[str, str]]:
    current = adapter.current
    labels = [("Label", label) for label in _labels(adapter)]
    if not current.version:
        return [("Adapter", f"{adapter.name}, with no current version"), ("Base model", current.model_id), *labels]
    title = f"{adapter.name}@{current.version}" + " (pinned)" * adapter.pinned
    return [("Adapter", title), *_version_facts(current), *labels]


def _version_facts(version: AdapterVersion) -> list[tuple[str, str]]:
    facts = [
        ("Task", version.task),
        ("Base model", version.model_id),
        ("Base weights", version.base_fingerprint or "not recorded, so it runs on any. Upload it again to mend that."),
        ("Digest", version.digest),
        ("Modules", ", ".join(version.modules)),
        *(("Text", change) for change in version.text_changes or ["as the base model"]),
        *(("Ignored", name) for name in version.ignored),
    ]
    if version.original is None:
        return [*facts, ("Original", "not kept")]
    files = [f"{file.sha256}  {file.name} ({format_bytes(file.size_bytes)})" for file in version.original.files]
    return [*facts, ("Source", version.original.source or "not known"), *(("Original", file) for file in files)]


def _version_remarks(adapter: Adapter, version: AdapterVersion) -> list[str]:
    number = version.version
    remarks = ["current"] if number == adapter.current.version else []
    if adapter.canary and number == adapter.canary.version.version:
        remarks.append(f"canary for {_percent(adapter.canary.share)}")
    remarks += [f"@{alias}" for alias, aliased in adapter.aliases.items() if aliased == number]
    return remarks + [f"ignores {name}" for name in version.ignored]


def _event_cells(event: ReleaseEvent) -> list[str]:
    match event.action, event.version:
        case "alias", 0:
            change = f"@{event.alias} was removed"
        case "alias", number:
            change = f"@{event.alias} was set to {number}"
        case "canary", 0:
            change = "the canary ended"
        case "canary", number:
            change = f"{number} became the canary for {_percent(event.share)}"
        case action, number:
            change = f"{number} went live by {action}"
    when = f"{event.time.astimezone():%Y-%m-%d %H:%M:%S}" if event.time else "unknown"
    return [when, change, event.key_id or "-"]


def _percent(fraction: float) -> str:
    return f"{100 * fraction:g}%"


@client_command("label")
@click.argument("name")
@click.argument("labels", nargs=-1, metavar="[KEY=VALUE]...", callback=read_labels)
@click.option("--remove", multiple=True, metavar="KEY", help="Remove this label. Repeatable.")
@model_option
def label(
    connection: Connection,
    name: str,
    labels: dict[str, str],
    remove: tuple[str, ...],
    model_id: str | None,
    as_json: bool,
) -> None:
    """Set, remove or show an adapter's labels."""
    with connection.client() as client:
        if labels or remove:
            adapter = client.set_labels(name, labels, remove=remove, model_id=model_id)
        else:
            adapter = client.get(name, model_id=model_id)
    done(as_json, "\n".join(_labels(adapter)) or f"{name} has no labels.", name=name, labels=adapter.labels)


@client_command("export")
@click.argument("adapter", metavar="NAME[@VERSION]")
@click.argument("folder")
@click.option("--original", is_flag=True, help="Write the originally uploaded files, byte for byte.")
@model_option
def export(
    connection: Connection, adapter: str, folder: str, original: bool, model_id: str | None, as_json: bool
) -> None:
    """Save a version as a folder that PEFT can load.

    FOLDER must be new or empty. It also gets the version's tokenizer and chat template.
    """
    with connection.client() as client:
        exported = client.export(adapter, folder, model_id=model_id, original=original)
    if as_json:
        return print_json(exported)
    say(f"Exported {exported.version.name}@{exported.version.version} to {folder}", bold=True)
    notes = [("Note", note) for note in exported.notes]
    console().print(table(["", ""], [("Files", ", ".join(exported.files)), *notes]))


@client_command("delete")
@click.argument("name", metavar="NAME[@VERSION]")
@click.option("--yes", "-y", is_flag=True, help="Do not ask for confirmation.")
@model_option
def delete(connection: Connection, name: str, yes: bool, model_id: str | None, as_json: bool) -> None:
    """Delete an adapter with all its versions, or one version."""
    with connection.client() as client:
        if not yes:
            _confirm(f"Delete {_to_be_deleted(client, name, model_id)} for good?")
        client.delete(name, model_id=model_id)
    done(as_json, f"Deleted {name}.", name=name, deleted=True)


def _to_be_deleted(client: Client, name: str, model_id: str | None) -> str:
    if Reference.parse(name).is_bare:
        return f"{name} and its {counted(len(client.get(name, model_id=model_id).versions), 'version')}"
    return f"{name} ({short_digest(client.resolve(name, model_id=model_id).digest)})"


def _confirm(question: str) -> None:
    if not (sys.stdin and sys.stdin.isatty()):
        raise FailedPrecondition("There is no terminal to ask on, so nothing was deleted. Add --yes.")
    if not click.confirm(clean(question), err=True):
        raise Cancelled("Nothing was deleted.")


@client_command("prune")
@click.argument("name")
@click.option("--keep", type=click.IntRange(1), required=True, metavar="N", help="Keep the N newest versions.")
@model_option
def prune(connection: Connection, name: str, keep: int, model_id: str | None, as_json: bool) -> None:
    """Delete an adapter's older versions.

    The current version, the canary and every version with an alias are always kept.
    """
    with connection.client() as client:
        removed = client.prune(name, keep, model_id=model_id)
    done(as_json, f"Deleted {counted(len(removed), 'version')} of {name}.", name=name, removed_versions=removed)


@client_command("pin")
@click.argument("name")
def pin(connection: Connection, name: str, as_json: bool) -> None:
    """Keep an adapter loaded on every executor, across restarts."""
    with connection.client() as client:
        client.pin(name)
    done(as_json, f"Pinned {name}.", name=name, pinned=True)


@client_command("unpin")
@click.argument("name")
def unpin(connection: Connection, name: str, as_json: bool) -> None:
    """Let a pinned adapter be evicted again."""
    with connection.client() as client:
        client.unpin(name)
    done(as_json, f"Unpinned {name}.", name=name, pinned=False)


@client_command("gc")
@click.option("--dry-run", is_flag=True, help="Report what would be removed, and remove nothing.")
def gc(connection: Connection, dry_run: bool, as_json: bool) -> None:
    """Free the storage that no version uses any more."""
    with connection.client() as client:
        garbage = client.gc(dry_run=dry_run)
    if as_json:
        return print_json(garbage)
    verb = "Would remove" if dry_run else "Removed"
    say(f"{verb} {counted(garbage.removed_blobs, 'blob')} ({format_bytes(garbage.removed_bytes)}).")
    if garbage.recent_blobs:
        say(f"Left {garbage.recent_blobs} that an upload could still commit.")
