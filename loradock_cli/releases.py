"""The commands that decide which version answers."""

import math
from datetime import UTC, datetime

import click

from loradock.client.results import CanaryReport, UsageRecord
from loradock.names import Reference, quote
from loradock_cli.connection import Connection, client_command, expect_option, model_option
from loradock_cli.terminal import done, local_time, print_json, print_rows, say, short_digest, short_duration


@client_command("promote")
@click.argument("adapter", metavar="NAME@VERSION")
@expect_option
@model_option
def promote(
    connection: Connection, adapter: str, expected_version: int | None, model_id: str | None, as_json: bool
) -> None:
    """Make a version the current one.

    Requests for NAME then get that version. VERSION is a number or an alias.
    """
    with connection.client() as client:
        current = client.promote(adapter, expected_version=expected_version, model_id=model_id)
    done(as_json, f"{current.name} is now version {current.version} ({short_digest(current.digest)}).", version=current)


@client_command("rollback")
@click.argument("name", metavar="NAME[@VERSION]")
@click.option("--to", "version", type=click.IntRange(1), metavar="VERSION", help="The same as NAME@VERSION.")
@model_option
def rollback(connection: Connection, name: str, version: int | None, model_id: str | None, as_json: bool) -> None:
    """Undo an adapter's last release.

    If NAME has a canary, the canary ends and the current version stays. Otherwise the version that was current before
    becomes current again. If you give a VERSION, it becomes current and any canary ends.
    """
    reference = Reference.parse(name)
    if not reference.name or reference.digest or reference.alias or (version and reference.version):
        raise click.UsageError("Give NAME, NAME@VERSION or NAME --to VERSION.")
    with connection.client() as client:
        before = client.get(reference.name, model_id=model_id)
        current = client.rollback(reference.name, version or reference.version, model_id=model_id)
    verb = "stays at" if current.version == before.current.version else "is now"
    message = f"{current.name} {verb} version {current.version} ({short_digest(current.digest)})."
    if before.canary:
        message = f"Ended the canary of version {before.canary.version.version}. {message}"
    done(as_json, message, version=current)


@client_command("alias")
@click.argument("adapter", metavar="NAME[@VERSION]")
@click.argument("alias")
@click.option("--remove", is_flag=True, help="Remove the alias. The version that it pointed at stays.")
@model_option
def alias(connection: Connection, adapter: str, alias: str, remove: bool, model_id: str | None, as_json: bool) -> None:
    """Give a version an alias, such as staging.

    After `loradock alias pirate@4 staging`, requests for pirate@staging get version 4.
    """
    with connection.client() as client:
        if remove:
            changed = client.remove_alias(adapter, alias, model_id=model_id)
            message = f"Removed {changed.name}@{alias}."
        else:
            changed = client.set_alias(adapter, alias, model_id=model_id)
            message = f"{changed.name}@{alias} is now version {changed.aliases[alias]}."
    done(as_json, message, adapter=changed)


def _fraction(context: click.Context, option: click.Parameter, text: str | None) -> float | None:
    if text is None:
        return None
    try:
        fraction = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        fraction = math.nan
    if not 0 <= fraction <= 1:
        raise click.BadParameter(f"give a percentage such as 10%, or a fraction such as 0.1, not {quote(text)}")
    if fraction == 1 and not text.endswith("%"):
        raise click.BadParameter(f"{quote(text)} could mean 1% or 100%. Write one of those")
    return fraction


@client_command("canary")
@click.argument("adapter", metavar="NAME[@VERSION]")
@click.argument("fraction", required=False, callback=_fraction)
@click.option("--end", is_flag=True, help="Send all requests for NAME to its current version again.")
@model_option
def canary(
    connection: Connection, adapter: str, fraction: float | None, end: bool, model_id: str | None, as_json: bool
) -> None:
    """Send a fraction of requests to another version, or see how it does.

    For example, `loradock canary pirate@4 10%` sends a tenth of the requests for pirate to version 4. FRACTION is a
    percentage, or a number such as 0.1. Requests with the same canary key get the same version. The canary ends when
    you promote its version or roll back.

    `loradock canary pirate` shows the canary's errors, latencies and tokens beside those of the current version.
    """
    if fraction is None and not end and Reference.parse(adapter).is_bare:
        with connection.client() as client:
            report = client.canary_report(adapter, model_id=model_id)
        return print_json(report) if as_json else _print_canary(report)
    if end == (fraction is not None):
        raise click.UsageError("Give NAME@VERSION FRACTION, NAME --end, or only NAME.")
    with connection.client() as client:
        changed = client.set_canary(adapter, fraction or 0, model_id=model_id)
    message = f"{changed.name} has no canary now."
    if running := changed.canary:
        message = (
            f"{100 * running.share:g}% of the requests for {changed.name} go to version {running.version.version}."
        )
    done(as_json, message, adapter=changed)


def _print_canary(report: CanaryReport) -> None:
    attempts = report.current.attempts + report.canary.attempts
    current = _figures(report.current, 1 - report.share, attempts)
    canary = _figures(report.canary, report.share, attempts)
    say(
        f"Requests for {report.current.name} since {local_time(report.since)}, when these versions began to share them."
    )
    headers = ["", f">Current @{report.current.version}", f">Canary @{report.canary.version}"]
    print_rows(headers, ([name, current[name], canary[name]] for name in current))
    newest = "No request has been counted yet."
    if ends := [side.last_used for side in (report.current, report.canary) if side.last_used]:
        age = max((datetime.now(UTC) - max(ends)).total_seconds(), 0)
        newest = f"The newest request here ended {age:,.0f} s ago."
    say(f"{newest} A request is counted within --usage-interval (by default 5 s) of its end.")


def _figures(side: UsageRecord, fraction: float, all_attempts: int) -> dict[str, str]:
    def rate(count: int) -> str:
        return f"{count:,} ({count / side.attempts:.2%})" if side.attempts else "-"

    def mean(tokens: int) -> str:
        return f"{tokens / side.requests:,.1f}" if side.requests else "-"

    return {
        "Traffic, as set": f"{100 * fraction:g}%",
        "Traffic, as seen": f"{side.attempts / all_attempts:.1%}" if all_attempts else "-",
        "Attempts": f"{side.attempts:,}",
        "Requests that got a token": f"{side.requests:,}",
        "Server errors": rate(side.server_errors),
        "Client errors": rate(side.client_errors),
        "Cancelled or timed out": rate(side.cancelled),
        **{
            f"{title} {percentile}": short_duration(getattr(latency, percentile)) if latency else "-"
            for title, latency in (("First token", side.first_token), ("Duration", side.duration))
            for percentile in ("p50", "p90", "p99")
        },
        "Prompt tokens per request": mean(side.prompt_tokens),
        "Completion tokens per request": mean(side.completion_tokens),
    }
