"""`loradock upload` and `loradock validate`, which share their sources, options and report."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

import click

from loradock.settings import format_bytes
from loradock_cli.connection import Connection, client_command, json_option, model_option
from loradock_cli.extras import require
from loradock_cli.flags import Size
from loradock_cli.terminal import console, print_json, progress_bar, say, table, text


def _pack_options(command: Callable[..., Any]) -> Callable[..., Any]:
    options = [
        click.option("--fp8", is_flag=True, help="Quantise to E4M3, which halves the size."),
        click.option("--pad", is_flag=True, help="Fill an FP8 file's rank with zeros to a multiple of 16."),
        click.option(
            "--expert-layout",
            type=click.Choice(["rank_major", "grouped_by_expert"]),
            help="For fused expert factors whose config does not say.",
        ),
        click.option(
            "--base-text",
            is_flag=True,
            help="Keep the base's tokenizer, chat template, end tokens and sampling defaults.",
        ),
        click.option("--max-expanded-size", type=Size(), help="What an archive may expand to; 16GiB by default."),
    ]
    for option in reversed(options):
        command = option(command)
    return command


@client_command("upload")
@click.argument("name")
@click.argument("source")
@_pack_options
@model_option
def upload(connection: Connection, name: str, source: str, as_json: bool, **options: Any) -> None:
    """Store SOURCE as a new version of NAME.

    SOURCE is a PEFT adapter's folder or either of its two files, a trainer's output folder, a .zip or .tar.gz of one,
    a Hugging Face id (OWNER/NAME[@REVISION][/SUBFOLDER]), or s3://BUCKET/PREFIX.
    """
    with connection.client() as client, _progress(name) as progress:
        result = client.upload(name, source, progress=progress, **options)
    if as_json:
        return print_json(result)
    stored = f"{name}@{result.version.version}"
    say(f"Unchanged: {stored} already has this content." if result.unchanged else f"Uploaded {stored}", bold=True)
    _print_report(asdict(result.version) | asdict(result.report))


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
    max_expanded_size: int | None,
    as_json: bool,
) -> None:
    """Give the store's verdict on SOURCE, without a server."""
    require("store")
    from adapter_store import validation
    from loradock.client.sources import open_source

    with open_source(source, max_expanded_size) as files:
        options = validation.PackOptions(fp8=fp8, pad=pad, expert_layout=expert_layout or "", base_text=base_text)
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
        ("Modules", f"{report['module_count']:,}: {', '.join(report['modules'])}"),
        ("Ranks", ", ".join(map(str, report["ranks"])) or "none"),
        ("Packed", f"{format_bytes(report['size_bytes'])} of {report['dtype']}"),
        ("Digest", report["digest"]),
    ]
    if report["fp8_error"] is not None:
        rows.append(("FP8 error", f"{report['fp8_error']:.2%} at worst, in {report['fp8_error_module']}"))
    rows += [("Text", change) for change in report["text_changes"]]
    rows += [("Note", note) for note in report["notes"]]
    rows += [(text("Warning", "yellow"), text(warning, "yellow")) for warning in report["warnings"]]
    console().print(table(["", ""], rows))
