"""`loradock classify`."""

from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain
from typing import Any

import click

from loradock.client import Classification
from loradock.client.predictions import Prediction, TokenPredictions, predictions, token_predictions
from loradock_cli.connection import Connection, client_command
from loradock_cli.prompt_files import Prompt
from loradock_cli.scoring import excerpt, input_options, replies, take_inputs, version_fields
from loradock_cli.terminal import label_list, one_line, print_json, print_rows, say


@client_command("classify")
@input_options
@click.option("--query", help="Send each text as the second of a pair, after this one, as a reranker takes them.")
@click.option(
    "--canary-key",
    metavar="KEY",
    help="An id such as a user's. During a canary, requests with the same key get the same version.",
)
def classify(connection: Connection, as_json: bool, **options: Any) -> None:
    """Label or score texts with a classifier or a reward model.

    Each TEXT is one input. Without any, or with `-`, each line of standard input is one. One version answers all of
    them. --json prints one object for each input, on a line of its own.
    """
    inputs = take_inputs(options)
    if options["query"] is not None and not all(isinstance(prompt, str) for prompt in inputs.prompts):
        raise click.UsageError("--query goes with texts, and not with chats or token ids.")
    adapter = options.pop("adapter")
    query_bytes = len((options["query"] or "").encode(errors="replace"))
    with connection.client() as client:
        answers = replies(partial(client.classify, **options), adapter, inputs, as_json, query_bytes)
        if as_json:
            for prompt, fields in zip(inputs.prompts, chain.from_iterable(map(_json_fields, answers)), strict=True):
                print_json({"input": prompt, **fields})
        else:
            _print(inputs.prompts, answers)


def _json_fields(reply: Classification) -> Iterator[dict[str, Any]]:
    names = ["label", "logits", "probabilities", *(["token_ids", "token_texts"] if reply.token_ids else [])]
    for values in zip(*(getattr(reply, name) for name in names), strict=True):
        yield {"labels": reply.labels, **dict(zip(names, values, strict=True)), **version_fields(reply)}


def _print(prompts: list[Prompt], answers: Iterator[Classification]) -> None:
    first = next(answers)
    answers = chain([first], answers)
    if first.token_ids:
        return _print_tokens(prompts, chain.from_iterable(map(token_predictions, answers)))
    sample = next(predictions(first))
    if len(prompts) == 1 and len(sample.labels) > 1:
        return _print_every_label(sample)
    results = zip(prompts, chain.from_iterable(map(predictions, answers)), strict=True)
    print_rows([*_headers(sample), "Input"], ([*_cells(result), excerpt(prompt)] for prompt, result in results))


def _print_every_label(prediction: Prediction) -> None:
    rows = zip(map(one_line, prediction.labels), prediction.probabilities, prediction.logits, strict=True)
    if prediction.is_regression:
        return print_rows(["Label", ">Score"], ([label, f"{logit:.4f}"] for label, _, logit in rows))
    ranked = sorted(rows, key=lambda row: -row[2])
    print_rows(["Label", ">Probability", ">Logit"], ([label, f"{p:.3f}", f"{logit:.4f}"] for label, p, logit in ranked))


def _print_tokens(prompts: list[Prompt], results: Iterable[TokenPredictions]) -> None:
    for number, (prompt, result) in enumerate(zip(prompts, results, strict=True), 1):
        if len(prompts) > 1:
            say(f"--- input {number}: {excerpt(prompt)} ---", dim=True)
        tokens = zip(result.token_texts, result.token_ids, result.predictions, strict=True)
        rows = ([repr(text), token_id, *_cells(prediction)] for text, token_id, prediction in tokens)
        print_rows(["Token", ">Id", *_headers(result.predictions[0])], rows)


def _headers(prediction: Prediction) -> list[str]:
    if prediction.is_regression:
        return [f">{one_line(label)}" for label in prediction.labels] if len(prediction.labels) > 1 else [">Score"]
    return [">Score" if len(prediction.labels) == 1 else "Label", ">Probability"]


def _cells(prediction: Prediction) -> list[str]:
    if prediction.is_regression:
        return [f"{logit:.4f}" for logit in prediction.logits]
    if len(prediction.labels) == 1:
        return [f"{prediction.logits[0]:.4f}", f"{prediction.probabilities[0]:.3f}"]
    chosen, probabilities = prediction.chosen, prediction.by_label
    return [label_list(chosen), ", ".join(f"{probabilities[label]:.3f}" for label in chosen)]
