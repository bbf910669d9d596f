"""`loradock embed`."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import click

from loradock_cli.connection import Connection, client_command
from loradock_cli.scoring import excerpt, input_options, replies, take_inputs, version_fields
from loradock_cli.terminal import print_json, print_rows, say

_SHOWN_NUMBERS = 4


@client_command("embed")
@input_options
@click.option(
    "--dimensions", type=click.IntRange(1, 2**31 - 1), metavar="N", help="Keep only each vector's first N numbers."
)
@click.option(
    "--normalize/--no-normalize",
    default=None,
    help="Whether vectors have the length 1. Default: yes, unless the adapter's folder has no normalising module.",
)
def embed(connection: Connection, as_json: bool, **options: Any) -> None:
    """Turn texts into vectors with an embedding adapter.

    Each TEXT is one input. Without any, or with `-`, each line of standard input is one. One version answers all of
    them. --json prints one object for each input, with its whole vector, on a line of its own.
    """
    inputs = take_inputs(options)
    adapter = options.pop("adapter")
    rows = []
    with connection.client() as client:
        answers = replies(partial(client.embed, **options), adapter, inputs, as_json)
        results = ((vector, reply) for reply in answers for vector in reply.vectors)
        for prompt, (vector, reply) in zip(inputs.prompts, results, strict=True):
            if as_json:
                print_json({"input": prompt, "vector": vector, **version_fields(reply)})
            else:
                rows.append([len(vector), f"{math.hypot(*vector):.3f}", _first_numbers(vector), excerpt(prompt)])
    if not as_json:
        print_rows([">Dimensions", ">Norm", "Vector", "Input"], rows)
        if len(vector) > _SHOWN_NUMBERS:
            say("--json prints the whole vectors.", err=True, dim=True)


def _first_numbers(vector: Sequence[float]) -> str:
    return " ".join(f"{value:+.4f}" for value in vector[:_SHOWN_NUMBERS]) + " …" * (len(vector) > _SHOWN_NUMBERS)
