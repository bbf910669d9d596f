"""`loradock usage`."""

import re
from datetime import UTC, datetime, timedelta
from typing import Any

import click

from loradock.client import Client, UsageRecord, UsageReport
from loradock.names import quote
from loradock_cli.connection import Connection, client_command, model_option
from loradock_cli.terminal import local_time, print_json, print_rows, say

_AGO = re.compile(r"([0-9]{1,4})([hd])")
_COLUMNS = ["Tenant", "Adapter", ">Version", ">Requests", ">Prompt", ">Cached", ">Completion", "Last used"]


def _time(context: click.Context, option: click.Parameter, text: str | None) -> datetime | None:
    if text is None:
        return None
    if ago := _AGO.fullmatch(text):
        return datetime.now(UTC) - int(ago[1]) * timedelta(hours=24 if ago[2] == "d" else 1)
    try:
        time = datetime.fromisoformat(text)
        return time.astimezone(UTC) if time.tzinfo else time.replace(tzinfo=UTC)
    except (ValueError, OverflowError):
        raise click.BadParameter(
            f"give a time as in 2026-12-01, 2026-12-01T08:00, 7d or 12h, not {quote(text)}"
        ) from None


@client_command("usage")
@click.option(
    "--since",
    callback=_time,
    metavar="TIME",
    help="The start: a date or time in UTC, or an age such as 7d or 12h. Default: 30d.",
)
@click.option(
    "--until",
    callback=_time,
    metavar="TIME",
    help="The end, which is not included, written like --since. Default: the end of this hour.",
)
@click.option("--tenant", help="Show another tenant's usage. This needs a key with the role executor.")
@click.option("--all-tenants", is_flag=True, help="Show every tenant's usage. This needs a key with the role executor.")
@click.option("--unused", is_flag=True, help="List only the adapters that had no requests.")
@model_option
def usage(connection: Connection, unused: bool, as_json: bool, **question: Any) -> None:
    """Show the requests and tokens that each version has served."""
    if unused and (question["tenant"] or question["all_tenants"]):
        raise click.UsageError("--unused lists the key's own tenant's adapters. Use a key of the other tenant.")
    with connection.client() as client:
        report = client.usage(**question)
        if unused:
            return _print_unused(client, report, question["model_id"], as_json)
    if as_json:
        return print_json(report)
    say(f"{'Tokens' if report.records else 'No requests'} {_period(report)}.", err=True)
    if report.records:
        print_rows(_COLUMNS, map(_cells, report.records))


def _cells(record: UsageRecord) -> list[object]:
    counts = (record.requests, record.prompt_tokens, record.cached_tokens, record.completion_tokens)
    return [record.tenant, record.name or "(base)", record.version or "-", *counts, local_time(record.last_used)]


def _print_unused(client: Client, report: UsageReport, model_id: str | None, as_json: bool) -> None:
    used = {record.name for record in report.records}
    adapters = [one for one in client.adapters(model_id=model_id, include_staged=True) if one.name not in used]
    if as_json:
        return print_json({"adapters": adapters, "since": report.since, "until": report.until})
    say(f"{'These had no request' if adapters else 'No adapter was without requests'} {_period(report)}.", err=True)
    if adapters:
        rows = ([one.name, local_time(one.current.create_time) if one.current.version else "-"] for one in adapters)
        print_rows(["Name", "Uploaded"], rows)


def _period(report: UsageReport) -> str:
    return f"from {report.since:%Y-%m-%d %H:%M} to {report.until:%Y-%m-%d %H:%M} UTC"
