"""`loradock usage`."""

import re
from datetime import UTC, datetime, timedelta
from typing import Any

import click

from loradock.client import Client, UsageRecord, UsageReport
from loradock.client.results import Latency
from loradock.names import quote
from loradock_cli.connection import Connection, client_command, model_option
from loradock_cli.terminal import counted, local_time, print_json, print_rows, say, short_duration

_AGO = re.compile(r"([0-9]{1,4})([hd])")
_COLUMNS = [
    *("Tenant", "Adapter", ">Version", ">Attempts", ">Requests", ">Prompt", ">Cached", ">Completion"),
    *(">Errors server/client", ">First token p50/p99", ">Duration p50/p99", "Last used"),
]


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
@click.option("--adapter", metavar="NAME[@VERSION]", help="Show only this adapter, or one version of it.")
@click.option("--top", type=click.IntRange(1, 100_000), metavar="N", help="Show only the N highest, as --by says.")
@click.option(
    "--by",
    "order_by",
    type=click.Choice(["attempts", "errors", "tokens", "latency"]),
    help="Put the highest first. Errors are the server's, and latency is the first token's p99. Default with --top: "
    "attempts.",
)
@click.option("--tenant", help="Show another tenant's usage. This needs a key with the role executor.")
@click.option("--all-tenants", is_flag=True, help="Show every tenant's usage. This needs a key with the role executor.")
@click.option("--unused", is_flag=True, help="List only the adapters that had no requests.")
@model_option
def usage(connection: Connection, unused: bool, as_json: bool, **question: Any) -> None:
    """Show each version's requests, tokens, errors and latencies.

    Attempts are all calls to generate, and requests are those that got a token.
    """
    if unused and (question["tenant"] or question["all_tenants"]):
        raise click.UsageError("--unused lists the key's own tenant's adapters. Use a key of the other tenant.")
    if unused and (question["adapter"] or question["top"] or question["order_by"]):
        raise click.UsageError("--unused looks at all adapters. Leave out --adapter, --top and --by.")
    with connection.client() as client:
        report = client.usage(**question)
        if unused:
            return _print_unused(client, report, question["model_id"], as_json)
    if as_json:
        return print_json(report)
    only = f" for {question['adapter']}" if question["adapter"] else ""
    say(f"{'Usage' if report.records or report.unresolved else 'No requests'}{only} {_period(report)}.", err=True)
    if report.records:
        print_rows(_COLUMNS, map(_cells, report.records))
    for one in report.unresolved:
        say(
            f"{counted(one.attempts, 'attempt')} of {one.tenant} reached no version, with "
            f"{counted(one.server_errors, 'server error')} and {counted(one.client_errors, 'client error')}.",
            err=True,
        )


def _cells(record: UsageRecord) -> list[object]:
    return [
        *(record.tenant, record.name or "(base)", record.version or "-", record.attempts, record.requests),
        *(record.prompt_tokens, record.cached_tokens, record.completion_tokens),
        f"{record.server_errors}/{record.client_errors}",
        *map(_median_and_tail, (record.first_token, record.duration)),
        local_time(record.last_used) if record.last_used else "-",
    ]


def _median_and_tail(latency: Latency | None) -> str:
    return f"{short_duration(latency.p50)}/{short_duration(latency.p99)}" if latency else "-"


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
