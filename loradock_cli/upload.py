"""`loradock upload` and `loradock validate`, which share their sources, options and report."""

import csv
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import click

from loradock.settings import format_bytes
from loradock_cli.connection import Connection, client_command, expect_option, json_option, model_option
from loradock_cli.extras import require
from loradock_cli.flags import Size, read_labels
from loradock_cli.terminal import console, counted, print_json, progress_bar, say, table, text

if TYPE_CHECKING:
    from loradock.client import FolderUpload, Upload


def _class_names(context: click.Context, option: click.Parameter, value: str | None) -> tuple[str, ...]:
    if value is None:
        return ()
    try:
        names = tuple(name.strip() for name in next(csv.reader([value], skipinitialspace=True, strict=True)))
    except csv.Error as error:
        raise click.BadParameter(f"it is not one line of comma-separated names: {error}") from None
    if not (names and all(names)):
        raise click.BadParameter("a name is empty. Write one for each label, as in billing,bug,other")
    return names


def _pack_options(command: Callable[..., Any]) -> Callable[..., Any]:
    options = [
        click.option("--fp8", is_flag=True, help="Store the weights in FP8 (E4M3), which halves their size."),
        click.option(
            "--pad",
            is_flag=True,
            help="Pad the ranks of an adapter that is already in FP8 with zeros, to a multiple of 16.",
        ),
        click.option(
            "--expert-layout",
            type=click.Choice(["rank_major", "grouped_by_expert"]),
            help="How the factors of fused MoE experts are laid out, if the adapter's config does not say.",
        ),
        click.option(
            "--base-text",
            is_flag=True,
            help="Use the base model's tokenizer, chat template, end tokens and sampling defaults, not the adapter's.",
        ),
        click.option("--text-only", is_flag=True, help="Drop what the adapter changes for images."),
        click.option(
            "--class-names",
            callback=_class_names,
            metavar="A,B,C",
            help="A classifier's labels, in the order of its logits. Put a name that has a comma in double quotes. "
            "Default: those in the folder's config.json.",
        ),
        click.option(
            "--multi-label", is_flag=True, help="The classifier's labels are independent, so several may apply at once."
        ),
        click.option(
            "--pooling",
            type=click.Choice(["last", "mean"]),
            help="How an embedding adapter makes one vector of its tokens, if its folder does not say.",
        ),
        click.option(
            "--ignore",
            multiple=True,
            metavar="NAME",
            help="Accept the adapter without applying this file or setting, although that changes its answers. The "
            "error that refuses an upload says which NAME to give. Repeatable.",
        ),
        click.option(
            "--max-expanded-size", type=Size(), help="The largest size that an archive may unpack to. Default: 16GiB."
        ),
    ]
    for option in reversed(options):
        command = option(command)
    return command


@client_command("upload")
@click.argument("name")
@click.argument("source")
@_pack_options
@click.option(
    "--promote/--no-promote",
    default=True,
    help="Make the new version current (the default), or only store it, to promote it later.",
)
@expect_option
@click.option("--alias", help="Point this alias at the new version.")
@click.option(
    "--label",
    "-l",
    "labels",
    multiple=True,
    metavar="KEY=VALUE",
    callback=read_labels,
    help="Set this label on the adapter. Repeatable.",
)
@click.option(
    "--keep", type=click.IntRange(1), metavar="N", help="Afterwards keep only the N newest versions, as `prune` does."
)
@click.option(
    "--original/--no-original",
    default=True,
    help="Also store the uploaded files (the default), for `export --original`.",
)
@click.option("--each", is_flag=True, help="Upload every adapter and checkpoint in and below the folder SOURCE.")
@model_option
def upload(connection: Connection, name: str, source: str, each: bool, as_json: bool, **options: Any) -> int | None:
    """Store SOURCE as a new version of the adapter NAME.

    SOURCE is a PEFT adapter's folder or either of its two files, a trainer's output folder, a .zip or .tar.gz of one,
    a Hugging Face id (OWNER/NAME[@REVISION][/SUBFOLDER]), or s3://BUCKET/PREFIX.

    With --each, the adapter in SOURCE/SUB is named NAME/SUB, or SUB if NAME is a dot. Checkpoints become versions of
    one adapter, and only the last becomes current. Repeating the command changes nothing, and after more training it
    adds only the new checkpoints.
    """
    if each:
        return _upload_each(connection, name, source, as_json, options)
    with connection.client() as client, _progress(name) as progress:
        result = client.upload(name, source, progress=progress, **options)
    if as_json:
        print_json(result)
    else:
        _print_upload(result, options["promote"])
    return None


def _print_upload(result: "Upload", is_promoted: bool) -> None:
    stored = f"{result.version.name}@{result.version.version}"
    verb = "Uploaded" if is_promoted else "Staged"
    say(f"Unchanged: {stored} already has this content." if result.unchanged else f"{verb} {stored}", bold=True)
    _print_report(asdict(result.version) | asdict(result.report))
    if result.removed_versions:
        say(f"Deleted {counted(len(result.removed_versions), 'older version')}.")
    if not (is_promoted or result.unchanged):
        say(f"`loradock promote {stored}` makes it current.")


def _upload_each(connection: Connection, name: str, source: str, as_json: bool, options: dict[str, Any]) -> int:
    """Uploads a folder of adapters, prints the results and returns the exit code."""
    with connection.client() as client, _progress(name) as progress:
        results = client.upload_each(name, source, progress=progress, **options)
    failed = sum(result.upload is None for result in results)
    if as_json:
        print_json({"uploads": results})
    else:
        console().print(table(["Folder", "Version", "Task", "Result"], map(_result_cells, results)))
        stored = sum(not result.upload.is_deleted for result in results if result.upload)
        say(f"{stored} of {counted(len(results), 'adapter')} stored.", bold=True)
    if failed:
        say(f"Error: {counted(failed, 'upload')} failed.", err=True)
    return 1 if failed else 0


def _result_cells(result: "FolderUpload") -> tuple[Any, ...]:
    upload = result.upload
    if upload is None:
        return result.folder, result.name, "", text(f"failed: {result.error}", "red")
    state = "current" if result.is_promoted else "not current" if upload.unchanged else "staged"
    lines = [f"unchanged, {state}" if upload.unchanged else state]
    if upload.is_deleted:
        lines = ["deleted since its upload, and not stored again"]
    if upload.removed_versions:
        lines.append(f"Deleted {counted(len(upload.removed_versions), 'older version')}.")
    lines += [f"Warning: {warning}" for warning in upload.report.warnings]
    return result.folder, f"{result.name}@{upload.version.version}", upload.version.task, "\n".join(lines)


@click.command()
@click.argument("source")
@click.option("--model", required=True, help="The base model: a folder, a Hugging Face id or ID@REVISION.")
@_pack_options
@json_option
def validate(
    source: str,
    model: str,
    fp8: bool,
    pad: bool,
    expert_layout: str | None,
    base_text: bool,
    text_only: bool,
    class_names: tuple[str, ...],
    multi_label: bool,
    pooling: str | None,
    ignore: tuple[str, ...],
    max_expanded_size: int | None,
    as_json: bool,
) -> None:
    """Check that an adapter would be accepted, without a server.

    It runs the same checks as an upload. SOURCE is as for `loradock upload`, except that it cannot be in S3.
    """
    require("store")
    from adapter_store import validation
    from loradock.client.sources import open_source

    with open_source(source, max_expanded_size) as files:
        options = validation.PackOptions(
            fp8=fp8,
            pad=pad,
            expert_layout=expert_layout or "",
            base_text=base_text,
            text_only=text_only,
            ignore=ignore,
            class_names=class_names,
            multi_label=multi_label,
            pooling=pooling or "",
        )
        verdict = validation.validate(files, model, options, files.unused)
    if as_json:
        return print_json(verdict)
    say(f"Valid for {model}", bold=True)
    _print_report(asdict(verdict))


@contextmanager
def _progress(name: str) -> Iterator[Callable[[int, int], None]]:
    from rich.progress import DownloadColumn, TransferSpeedColumn

    with progress_bar(DownloadColumn(binary_units=True), TransferSpeedColumn()) as bar:
        task = bar.add_task(f"Reading {name}", total=None)

        def show(sent: int, total: int) -> None:
            # Once every byte is sent, the store still has to check and pack them.
            verb = "Uploading" if sent < total else "Packing"
            bar.update(task, description=f"{verb} {name}", completed=sent, total=total)

        yield show


def _print_report(report: dict[str, Any]) -> None:
    rows: list[tuple[Any, Any]] = [
        ("Task", report["task"]),
        ("Modules", f"{report['module_count']:,}: {', '.join(report['modules'])}"),
        ("Ranks", ", ".join(map(str, report["ranks"])) or "none"),
        ("Packed", f"{format_bytes(report['size_bytes'])} of {report['dtype']}"),
        ("Digest", report["digest"]),
    ]
    if report["fp8_error"] is not None:
        rows.append(("FP8 error", f"{report['fp8_error']:.2%} at worst, in {report['fp8_error_module']}"))
    rows += [("Text", change) for change in report["text_changes"]]
    rows += [("Ignored", name) for name in report["ignored"]]
    rows += [("Note", note) for note in report["notes"]]
    rows += [(text("Warning", "yellow"), text(warning, "yellow")) for warning in report["warnings"]]
    console().print(table(["", ""], rows))
