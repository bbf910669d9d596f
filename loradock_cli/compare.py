"""`loradock compare`."""

import json
import sys
from typing import Any

import click

from loradock.client import AdapterVersion, Comparison, Difference, Message
from loradock.client.comparing import MAX_CONCURRENCY
from loradock.errors import InvalidArgument
from loradock.names import quote
from loradock.settings import MIB
from loradock_cli.connection import Connection, client_command
from loradock_cli.flags import FiniteNumber
from loradock_cli.terminal import console, counted, print_json, say, text
from loradock_cli.text_input import read_text

_BASE_MODEL = "-"
_MAX_FILE_SIZE = 64 * MIB
_PIPE_WIDTH = 120

_Prompt = str | list[Message]


@client_command("compare")
@click.argument("first", metavar="A")
@click.argument("second", metavar="B")
@click.argument("path", metavar="[PROMPTS]", required=False)
@click.option("--chat", is_flag=True, help="Send each prompt as a user's message, through the chat template.")
@click.option("--system", help="Send this system message before each prompt. Implies --chat.")
@click.option("--jsonl", is_flag=True, help="Read PROMPTS as JSON Lines, whatever the file's name.")
@click.option(
    "--max-tokens", type=click.IntRange(1), default=128, show_default=True, help="The longest answer, in tokens."
)
@click.option(
    "--temperature", type=FiniteNumber(0), default=0, show_default=True, help="The sampling temperature. 0 is greedy."
)
@click.option("--seed", type=int, default=0, show_default=True, help="The sampling seed, the same for both versions.")
@click.option(
    "--concurrency",
    type=click.IntRange(1, MAX_CONCURRENCY),
    default=8,
    show_default=True,
    help="How many prompts run at once.",
)
def compare(
    connection: Connection,
    first: str,
    second: str,
    path: str | None,
    chat: bool,
    system: str | None,
    jsonl: bool,
    as_json: bool,
    **options: Any,
) -> None:
    """Show two versions' answers to the same prompts, side by side.

    A and B are each NAME, NAME@VERSION, or `-` for the base model. PROMPTS is a file with one prompt on each line;
    without it, standard input is read. In a .jsonl file each line is a string, or an object with `prompt` or
    `messages`.
    """
    prompts = _read_prompts(path, jsonl)
    if chat or system is not None:
        prompts = [_as_chat(prompt, system) for prompt in prompts]
    one, other = (None if reference == _BASE_MODEL else reference for reference in (first, second))
    with connection.client() as client:
        comparison = client.compare(one, other, prompts, **options)
    if as_json:
        return print_json(comparison)
    _print(comparison)


def _read_prompts(path: str | None, jsonl: bool) -> list[_Prompt]:
    if path is None or path == "-":
        if not sys.stdin or sys.stdin.isatty():
            raise click.UsageError("Give a file of PROMPTS, or prompts on standard input.")
        source = "Standard input"
        content = read_text(sys.stdin.buffer, source, _MAX_FILE_SIZE, "a file of prompts")
    else:
        source = quote(path, 300)
        jsonl |= path.lower().endswith((".jsonl", ".ndjson"))
        try:
            with open(path, "rb") as file:
                content = read_text(file, source, _MAX_FILE_SIZE, "a file of prompts")
        except OSError as error:
            raise InvalidArgument(f"Cannot read {source}: {error.strerror}.") from None
    lines = {number: line for number, line in enumerate(content.split("\n"), 1) if line.strip()}
    if not lines:
        raise InvalidArgument(f"{source} has no prompts.")
    return [_from_json(line, f"{source}, line {number}") if jsonl else line for number, line in lines.items()]


def _from_json(line: str, place: str) -> _Prompt:
    try:
        value = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise InvalidArgument(f"{place} is not JSON: {error}.") from None
    match value:
        case str(prompt) | {"prompt": str(prompt)}:
            return prompt
        case {"messages": [dict(), *_] as messages} | {"prompt": [dict(), *_] as messages}:
            return list(messages)
    raise InvalidArgument(f"{place} must be a string, or an object with `prompt` or `messages`.")


def _as_chat(prompt: _Prompt, system: str | None) -> list[Message]:
    start: list[Message] = [] if system is None else [{"role": "system", "content": system}]
    return [*start, {"role": "user", "content": prompt}] if isinstance(prompt, str) else [*start, *prompt]


def _print(comparison: Comparison) -> None:
    from rich.table import Table

    screen = console()
    if not screen.is_terminal:
        screen.width = _PIPE_WIDTH
    grid = Table(show_lines=True, expand=True, header_style="bold")
    for title, ratio in (
        ("Prompt", 2),
        (_title(comparison.first), 3),
        (_title(comparison.second), 3),
        ("Difference", 2),
    ):
        grid.add_column(text(title), ratio=ratio, overflow="fold")
    for difference in comparison.differences:
        prompt = difference.prompt
        asked = prompt if isinstance(prompt, str) else prompt[-1].get("content", "")
        grid.add_row(text(asked), text(difference.first.text), text(difference.second.text), text(_verdict(difference)))
    screen.print(grid)
    summary = f"{comparison.identical} of {counted(len(comparison.differences), 'answer')} identical"
    summary += f"; on average {comparison.similarity:.0%} of the words shared"
    if comparison.logprob_gap is not None:
        summary += f", and a log-probability gap of {comparison.logprob_gap:.3f} a token"
    say(f"{summary}.", bold=True)


def _title(version: AdapterVersion | None) -> str:
    return f"{version.name}@{version.version}" if version else "base model"


def _verdict(difference: Difference) -> str:
    lines = ["identical"]
    if not difference.identical:
        lines = [f"from token {difference.shared_tokens + 1}", f"{difference.similarity:.0%} of words shared"]
    if difference.logprob_gap is not None:
        lines.append(f"gap {difference.logprob_gap:.3f}")
    return "\n".join(lines)
