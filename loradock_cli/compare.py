"""`loradock compare`."""

from typing import Any

import click

from loradock.client.comparing import DEFAULT_MAX_TOKENS, MAX_CONCURRENCY, MAX_PROMPTS
from loradock_cli.comparison_tables import print_comparison
from loradock_cli.connection import Connection, client_command
from loradock_cli.flags import FiniteNumber
from loradock_cli.prompt_files import as_chat, has_piped_input, read_prompts
from loradock_cli.scoring import prompt_name_option, truncate_option
from loradock_cli.terminal import print_json

_BASE_MODEL = "-"


@client_command("compare")
@click.argument("first", metavar="A")
@click.argument("second", metavar="B")
@click.argument("path", metavar="[PROMPTS]", required=False)
@click.option("--chat", is_flag=True, help="Send each prompt as a user's message, through the chat template.")
@click.option("--system", help="Send this system message before each prompt. Implies --chat.")
@click.option("--jsonl", is_flag=True, help="Read PROMPTS as JSON Lines, whatever the file's name.")
@click.option(
    "--max-tokens",
    type=click.IntRange(1),
    default=DEFAULT_MAX_TOKENS,
    show_default=True,
    help="The longest answer, in tokens.",
)
@click.option(
    "--temperature", type=FiniteNumber(0), default=0, show_default=True, help="The sampling temperature. 0 is greedy."
)
@click.option("--seed", type=int, default=0, show_default=True, help="The sampling seed, the same for both versions.")
@prompt_name_option
@truncate_option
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
    without it, standard input is read. In a .jsonl file each line is a string, or an object with `prompt`, `messages`
    or `prompt_ids`.

    Both must have the same task. Classifiers are compared by their labels, reward models by their scores, and embedding
    adapters by the cosine of their vectors.
    """
    if path in (None, "-") and not has_piped_input():
        raise click.UsageError("Give a file of PROMPTS, or prompts on standard input.")
    prompts = list(read_prompts("-" if path is None else path, jsonl, MAX_PROMPTS).values())
    if chat or system is not None:
        prompts = [as_chat(prompt, system) for prompt in prompts]
    one, other = (None if reference == _BASE_MODEL else reference for reference in (first, second))
    with connection.client() as client:
        comparison = client.compare(one, other, prompts, **options)
    if as_json:
        return print_json(comparison)
    print_comparison(comparison)
