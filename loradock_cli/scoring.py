"""The inputs, options and calls that `loradock classify` and `loradock embed` have in common."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import click

from loradock.client.batching import Reply, in_batches
from loradock.client.scores import Scored
from loradock_cli.answers import say_if_stale, say_version
from loradock_cli.flags import FiniteNumber, read_token_ids
from loradock_cli.prompt_files import (
    Prompt,
    as_chat,
    has_piped_input,
    prompt_text,
    read_prompts,
    read_source,
    source_name,
)
from loradock_cli.terminal import one_line

MAX_INPUTS = 1_000_000
_EXCERPT_LENGTH = 60  # characters, which leaves room for a result in a terminal of 100 columns

prompt_name_option = click.option(
    "--prompt-name",
    metavar="NAME",
    help="Put this prompt of the adapter's sentence-transformers folder, such as `query`, before each input.",
)
truncate_option = click.option(
    "--truncate-prompt-tokens",
    type=click.IntRange(-1, 2**31 - 1),
    metavar="N",
    help="Cut each input to N tokens, or with -1 to the most that the adapter takes. Default: refuse longer inputs.",
)


def _id_lists(context: click.Context, option: click.Parameter, values: tuple[str, ...]) -> list[list[int] | None]:
    return [read_token_ids(context, option, value) for value in values]


def input_options(command: Callable[..., Any]) -> Callable[..., Any]:
    options = [
        click.argument("texts", nargs=-1, metavar="[TEXT]..."),
        click.option("--adapter", "-a", required=True, metavar="NAME[@VERSION]", help="The adapter that answers."),
        click.option(
            "--file",
            "-f",
            "path",
            metavar="FILE",
            help=f"Read one input from each line that is not blank: at most {MAX_INPUTS:,} inputs and 64 MiB.",
        ),
        click.option(
            "--jsonl",
            is_flag=True,
            help="Read each line as JSON, as in a .jsonl file: a string, or an object with `prompt`, `messages` or "
            "`prompt_ids`.",
        ),
        click.option("--whole", is_flag=True, help="Read the whole file or standard input as one input."),
        click.option(
            "--prompt-ids",
            multiple=True,
            callback=_id_lists,
            metavar="1,2,3",
            help="Send these token ids as an input. Repeatable.",
        ),
        click.option("--chat", is_flag=True, help="Send each text as a user's message, through the chat template."),
        click.option("--system", help="Send this system message before each input. Implies --chat."),
        prompt_name_option,
        click.option("--instruction", help="Put this text before each input, in place of the adapter's own prompt."),
        truncate_option,
        click.option(
            "--add-special-tokens/--no-add-special-tokens",
            default=None,
            help="Whether the tokenizer adds its own tokens. Default: to texts, and not to chats.",
        ),
        click.option(
            "--timeout",
            type=FiniteNumber(0, min_open=True),
            metavar="SECONDS",
            help="The time limit for each call, which has up to 2,048 inputs. Default: none.",
        ),
    ]
    for option in reversed(options):
        command = option(command)
    return command


@dataclass(frozen=True)
class Inputs:
    prompts: list[Prompt]
    place: str = "Input"
    line_numbers: Sequence[int] = ()

    def name(self, index: int) -> str:
        """Says where the user finds an input, counting from 1."""
        return f"{self.place} {self.line_numbers[index] if self.line_numbers else index + 1}"


def take_inputs(options: dict[str, Any]) -> Inputs:
    """Reads the inputs that the options give, and removes those options. The rest are the client's keywords."""
    if not options["adapter"]:
        raise click.BadParameter("it is empty.", param_hint="--adapter")
    if options["prompt_name"] is not None and options["instruction"] is not None:
        raise click.UsageError("Give either --prompt-name or --instruction.")
    inputs = _read_inputs(*(options.pop(name) for name in ("texts", "prompt_ids", "path", "jsonl", "whole")))
    chat, system = options.pop("chat"), options.pop("system")
    if chat or system is not None:
        return Inputs([as_chat(prompt, system) for prompt in inputs.prompts], inputs.place, inputs.line_numbers)
    return inputs


def _read_inputs(texts: Sequence[str], ids: list[list[int]], path: str | None, jsonl: bool, whole: bool) -> Inputs:
    if bool(texts) + bool(ids) + (path is not None) > 1:
        raise click.UsageError("Give only one of TEXT, --prompt-ids and --file.")
    if "-" in texts and len(texts) > 1:
        raise click.UsageError("`-` reads standard input, and goes without other TEXT.")
    if [] in ids:
        raise click.BadParameter("it is empty.", param_hint="--prompt-ids")
    if ids or (texts and "-" not in texts):
        if jsonl or whole:
            raise click.UsageError("--jsonl and --whole say how to read --file or standard input.")
        return Inputs([*texts, *ids])
    if not (texts or path is not None or has_piped_input()):
        raise click.UsageError("Give TEXT, --prompt-ids, --file, or inputs on standard input.")
    if jsonl and whole:
        raise click.UsageError("Give either --jsonl or --whole.")
    path = "-" if path is None else path
    if whole:
        return Inputs([read_source(path).removesuffix("\n")])
    lines = read_prompts(path, jsonl, MAX_INPUTS)
    return Inputs(list(lines.values()), f"{source_name(path)}, line", list(lines))


def replies(
    call: Callable[..., Reply], adapter: str, inputs: Inputs, as_json: bool, repeated_bytes: int = 0
) -> Iterator[Reply]:
    """Yields one version's replies to all inputs, and says on standard error which version that is."""
    has_warned = False
    for index, reply in enumerate(
        in_batches(call, adapter, inputs.prompts, inputs.name, repeated_bytes=repeated_bytes)
    ):
        if not has_warned:
            say_if_stale(reply)
            has_warned = reply.adapter_stale
        if index == 0 and not as_json:
            say_version(reply, adapter)
        yield reply


def version_fields(reply: Scored) -> dict[str, Any]:
    return {name: value for name, value in vars(reply).items() if name.startswith("adapter_")}


def excerpt(prompt: Prompt) -> str:
    text = prompt_text(prompt)
    return one_line(text if len(text) <= _EXCERPT_LENGTH else text[: _EXCERPT_LENGTH - 1] + "…")
