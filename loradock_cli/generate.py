"""`loradock generate`."""

import json
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from loradock.client import Choice, Generation, Message
from loradock.names import quote
from loradock_cli.answers import say_if_stale, say_version
from loradock_cli.connection import Connection, client_command
from loradock_cli.flags import FiniteNumber, read_token_ids
from loradock_cli.terminal import clean, console, print_json, say, table
from loradock_cli.text_input import read_text

_CONSTRAINTS = ("json_schema", "json_object", "regex", "choices", "grammar")


def _schema(context: click.Context, option: click.Parameter, value: str | None) -> str | None:
    if value is None:
        return None
    text = value if value.lstrip().startswith("{") else _read_file(value)
    try:
        json.loads(text)
    except (ValueError, RecursionError) as error:
        raise click.BadParameter(f"it is not JSON: {error}") from None
    return text


def _grammar(context: click.Context, option: click.Parameter, path: str | None) -> str | None:
    return None if path is None else _read_file(path)


def _read_file(path: str) -> str:
    try:
        with open(path, "rb") as file:
            return read_text(file, quote(path))
    except OSError as error:
        raise click.BadParameter(f"cannot read {quote(path)}: {error.strerror}") from None


@client_command("generate")
@click.argument("prompt", required=False)
@click.option("--adapter", "-a", metavar="NAME[@VERSION]", help="The adapter that answers. Default: the base model.")
@click.option(
    "--canary-key",
    metavar="KEY",
    help="An id such as a user's. During a canary, requests with the same key get the same version.",
)
@click.option("--chat", is_flag=True, help="Send PROMPT as a user's message, through the chat template.")
@click.option("--system", help="Send this system message first. Implies --chat.")
@click.option(
    "--image",
    "images",
    multiple=True,
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="Show the model this PNG, JPEG or WebP file before PROMPT. Repeatable. Implies --chat.",
)
@click.option("--prompt-ids", callback=read_token_ids, metavar="1,2,3", help="Send these token ids instead of PROMPT.")
@click.option("--max-tokens", type=int, help="The longest answer, in tokens. Default: the rest of the context.")
@click.option("--temperature", type=float, help="The sampling temperature. 0 is greedy.")
@click.option("--top-k", type=int, help="Sample from this many of the likeliest tokens. 0 turns it off.")
@click.option("--top-p", type=float, help="Sample from the likeliest tokens whose probabilities add up to this.")
@click.option("--min-p", type=float, help="Drop tokens below this fraction of the likeliest token's probability.")
@click.option("--repetition-penalty", type=float, help="Penalise tokens of the prompt and the answer. 1 turns it off.")
@click.option("--presence-penalty", type=float, help="Penalise each token that the answer already has.")
@click.option("--frequency-penalty", type=float, help="Penalise each token by how often the answer has it.")
@click.option("--seed", type=int, help="Make the sampling repeatable.")
@click.option("--stop", multiple=True, help="End the text before this string. Repeatable.")
@click.option("--stop-token-ids", callback=read_token_ids, metavar="1,2,3", help="End at any of these tokens.")
@click.option("--ignore-eos", is_flag=True, help="Carry on past the end-of-sequence token.")
@click.option("--json-schema", callback=_schema, metavar="FILE|JSON", help="Answer with JSON that fits this schema.")
@click.option("--json-object", is_flag=True, help="Answer with any JSON object.")
@click.option("--regex", metavar="PATTERN", help="Answer with text that fully matches this regular expression.")
@click.option(
    "--choice", "choices", multiple=True, help="Answer with one of the given choices. Repeat the flag for each."
)
@click.option("--grammar", callback=_grammar, metavar="FILE", help="Answer in this grammar (Lark or GBNF).")
@click.option("--logprobs", "top_logprobs", type=int, metavar="K", help="Report the K likeliest tokens at each step.")
@click.option("--prompt-logprobs", is_flag=True, help="Report the prompt's log-probabilities too.")
@click.option("--n", "-n", type=int, help="How many answers to sample.")
@click.option(
    "--timeout",
    type=FiniteNumber(0, min_open=True),
    metavar="SECONDS",
    help="The time limit for the whole answer. Default: none.",
)
def generate(
    connection: Connection,
    prompt: str | None,
    chat: bool,
    system: str | None,
    images: tuple[Path, ...],
    prompt_ids: list[int] | None,
    top_logprobs: int | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Stream an answer from an adapter or the base model.

    The model continues PROMPT as plain text. To ask a chat model a question, add --chat. If PROMPT is missing or `-`,
    it is read from standard input. Sampling flags that you leave out take the model's own defaults.
    """
    if options["adapter"] == "":  # an unset shell variable must not get an answer from the base model
        raise click.BadParameter("it is empty. Leave it out to use the base model.", param_hint="--adapter")
    is_chat = chat or system is not None or bool(images)
    request = _request(prompt, prompt_ids, is_chat, system, images)
    options |= {"top_logprobs": top_logprobs or 0, "token_texts": top_logprobs is not None}
    options["choices"] = options["choices"] or None
    is_constrained = any(options[name] for name in _CONSTRAINTS)
    options["separate_reasoning"] = is_constrained and is_chat  # so that standard output has the answer alone
    live = not as_json and (options["n"] or 1) == 1  # several samples at once would be a jumble
    parts = []
    with connection.client() as client, client.stream(request, **options) as stream:
        try:
            for part in stream:
                parts.append(part)
                if live:
                    _write_reasoning(part.reasoning)
                    _write(part.text)
        finally:
            if live and parts and not "".join(part.text for part in parts).endswith("\n"):
                _write("\n")
    answer = Generation.join(parts)
    say_if_stale(answer)
    if as_json:
        return print_json({**asdict(answer.choices[0]), **asdict(answer)})
    say_version(answer, options["adapter"])
    if isinstance(request, str) and all(len(one.token_ids) == 1 and not one.text for one in answer.choices):
        say("The model added nothing to the prompt. To ask a chat model a question, add --chat.", err=True, dim=True)
    for choice in answer.choices:
        if not live:
            say(f"--- sample {choice.index + 1} ---", dim=True)
            _write_reasoning(choice.reasoning)
            _write(choice.text + "\n")
        if top_logprobs is not None:
            _print_logprobs(choice)
    if is_constrained and any(one.finish_reason == "length" for one in answer.choices):
        say("--max-tokens or --stop cut the answer short, so it may not meet its constraint.", err=True)
    if options["prompt_logprobs"]:
        say("Prompt log-probabilities: " + " ".join(f"{logprob:.3f}" for logprob in answer.prompt_logprobs))


def _request(
    prompt: str | None, prompt_ids: list[int] | None, chat: bool, system: str | None, images: tuple[Path, ...]
) -> str | list[int] | list[Message]:
    if prompt_ids is not None:
        if prompt is not None or chat:
            raise click.UsageError("--prompt-ids goes without PROMPT, --chat, --system and --image.")
        return prompt_ids
    if prompt is None and (not sys.stdin or sys.stdin.isatty()):
        raise click.UsageError("Give a PROMPT, --prompt-ids, or text on standard input.")
    text = _read_input() if prompt is None or prompt == "-" else prompt
    if not chat:
        return text
    first: list[Message] = [] if system is None else [{"role": "system", "content": system}]
    parts = [*({"type": "image", "image": path} for path in images), {"type": "text", "text": text}]
    return [*first, {"role": "user", "content": parts if images else text}]


def _read_input() -> str:
    """Reads standard input, without the final newline that `echo` and editors add."""
    text = read_text(sys.stdin.buffer, "Standard input")
    if not text:
        raise click.UsageError("Standard input is empty. Give a PROMPT or --prompt-ids.")
    return text.removesuffix("\n")


def _write(text: str) -> None:
    click.echo(clean(text, keep="" if sys.stdout.isatty() else "\r"), nl=False)


def _write_reasoning(text: str) -> None:
    if text:
        say(text, err=True, nl=False, dim=True)


def _print_logprobs(choice: Choice) -> None:
    likeliest = ["  ".join(f"{one.text!r} {one.logprob:.2f}" for one in top) for top in choice.top_logprobs]
    rows = (
        (repr(text), token_id, f"{logprob:.3f}", likeliest[n] if likeliest else "")
        for n, (text, token_id, logprob) in enumerate(
            zip(choice.token_texts, choice.token_ids, choice.logprobs, strict=True)
        )
    )
    console().print("", table(["Token", ">Id", ">Log-prob", "Likeliest" * bool(likeliest)], rows))
