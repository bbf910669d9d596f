"""`loradock bench`: keeps a fixed number of requests open against a running server, and times them."""

import asyncio
import math
import random
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import click

from loradock.client import AsyncClient, Usage
from loradock.errors import LoradockError
from loradock_cli.connection import Connection, client_command
from loradock_cli.flags import FiniteNumber
from loradock_cli.terminal import console, counted, print_json, progress_bar, say, table, text

_PERCENTILES = {"p50": 0.5, "p90": 0.9, "p99": 0.99, "max": 1.0}
_LATENCIES = {"first_token_ms": "First token", "between_tokens_ms": "Between tokens", "request_ms": "Whole request"}
_PROMPT_IDS = range(256)  # every model has these


@dataclass(frozen=True)
class Load:
    requests: int
    concurrency: int
    prompt_tokens: int
    max_tokens: int
    mix: str
    zipf_exponent: float
    base_share: float
    seed: int
    timeout: float


@dataclass(frozen=True)
class Timing:
    adapter: str | None
    first_token: float  # seconds from sending, like `total`
    total: float
    usage: Usage


@client_command("bench")
@click.option(
    "--adapter",
    "-a",
    "adapters",
    multiple=True,
    help="An adapter to call. Repeatable. Default: every stored adapter that generates text.",
)
@click.option(
    "--mix",
    type=click.Choice(["uniform", "zipf", "distinct", "identical"]),
    default="uniform",
    show_default=True,
    help="How each request picks its adapter: at random (uniform), at random and favouring the first ones (zipf), "
    "in turn (distinct), or always the first (identical).",
)
@click.option(
    "--zipf-exponent",
    type=FiniteNumber(0, 10),
    default=1.0,
    show_default=True,
    help="How strongly --mix zipf favours the first adapters.",
)
@click.option(
    "--base-share", type=FiniteNumber(0, 1), default=0.0, help="The fraction of requests that use no adapter."
)
@click.option("--requests", "-n", type=click.IntRange(1, 10**6), default=64, show_default=True, help="Requests in all.")
@click.option(
    "--concurrency", "-c", type=click.IntRange(1, 4096), default=16, show_default=True, help="Requests at once."
)
@click.option(
    "--prompt-tokens", type=click.IntRange(1, 10**6), default=128, show_default=True, help="Tokens in each prompt."
)
@click.option(
    "--max-tokens", type=click.IntRange(1, 10**6), default=64, show_default=True, help="Tokens in each answer."
)
@click.option("--seed", type=int, default=0, help="The seed for picking adapters.")
@click.option(
    "--timeout",
    type=FiniteNumber(0, min_open=True),
    default=600.0,
    show_default=True,
    help="The time limit for each request, in seconds.",
)
def bench(connection: Connection, adapters: Sequence[str], as_json: bool, **load: Any) -> None:
    """Measure a running server's throughput and latency.

    Prompts are random tokens, new in each run so that the prefix cache does not flatter the result. Every answer is
    greedy and exactly --max-tokens long. Exits with 1 if any request fails.
    """
    from rich.progress import MofNCompleteColumn, TimeRemainingColumn

    with progress_bar(MofNCompleteColumn(), TimeRemainingColumn()) as bar:
        task = bar.add_task("Measuring", total=load["requests"])
        report, failures = asyncio.run(_measure(connection, adapters, Load(**load), lambda: bar.advance(task)))
    if as_json:
        print_json(report)
    elif report["completed"]:
        _print(report)
    if failures:
        raise LoradockError(f"{len(failures)} of {load['requests']} requests failed. The first: {failures[0].message}")


def plan(adapters: Sequence[str], load: Load) -> list[str | None]:
    """Picks each request's adapter. None stands for the base model."""
    rng = random.Random(load.seed)
    if not adapters:
        return [None] * load.requests
    if load.mix in ("distinct", "identical"):
        chosen = [adapters[n % len(adapters) if load.mix == "distinct" else 0] for n in range(load.requests)]
    else:
        exponent = load.zipf_exponent if load.mix == "zipf" else 0
        chosen = rng.choices(adapters, [rank**-exponent for rank in range(1, len(adapters) + 1)], k=load.requests)
    return [None if rng.random() < load.base_share else adapter for adapter in chosen]


async def _measure(
    connection: Connection, adapters: Sequence[str], load: Load, advance: Callable[[], None]
) -> tuple[dict[str, Any], list[LoradockError]]:
    timings = []
    failures = []
    async with connection.async_client(retries=0) as client:  # a retry would hide a failure inside a latency
        server = (await client.status()).executor
        if not adapters and load.base_share < 1:
            adapters = await _text_generators(client, server.model_id)
        waiting = iter(plan(adapters, load))

        async def keep_one_open() -> None:
            for adapter in waiting:
                try:
                    timings.append(await _request(client, adapter, load))
                except LoradockError as error:
                    failures.append(error)
                advance()

        start = time.perf_counter()
        await asyncio.gather(*(keep_one_open() for _ in range(load.concurrency)))
        seconds = time.perf_counter() - start
    report = {"model_id": server.model_id, "device": server.device, "load": load, **summarise(timings, seconds)}
    return report | {"failed": len(failures), "failures": Counter(error.reason for error in failures)}, failures


async def _text_generators(client: AsyncClient, model_id: str) -> list[str]:
    stored = [adapter async for adapter in client.adapters(model_id=model_id)]
    names = [adapter.name for adapter in stored if adapter.current.task == "generate"]
    if len(names) < len(stored):
        say(f"Left out {counted(len(stored) - len(names), 'adapter')} that cannot generate text.", err=True, dim=True)
    return names


async def _request(client: AsyncClient, adapter: str | None, load: Load) -> Timing:
    prompt = random.choices(_PROMPT_IDS, k=load.prompt_tokens)
    start = time.perf_counter()
    first = 0.0
    usage = Usage(0, 0, 0)
    async for part in client.stream(
        prompt, adapter=adapter, max_tokens=load.max_tokens, temperature=0, ignore_eos=True, timeout=load.timeout
    ):
        if not first and part.token_ids:
            first = time.perf_counter() - start
        usage = part.usage or usage
    return Timing(adapter, first, time.perf_counter() - start, usage)


def summarise(timings: Sequence[Timing], seconds: float) -> dict[str, Any]:
    # A message may hold several tokens, so the time between tokens is each request's mean.
    gaps = [
        (one.total - one.first_token) / (one.usage.completion_tokens - 1)
        for one in timings
        if one.usage.completion_tokens > 1
    ]
    output = sum(one.usage.completion_tokens for one in timings)
    prompts = sum(one.usage.prompt_tokens for one in timings)
    return {
        "completed": len(timings),
        "adapters": len({one.adapter for one in timings} - {None}),
        "seconds": seconds,
        "output_tokens": output,
        "prompt_tokens": prompts,
        "cached_tokens": sum(one.usage.cached_tokens for one in timings),
        "accepted_tokens": sum(one.usage.accepted_tokens for one in timings),
        "requests_per_second": len(timings) / seconds,
        "output_tokens_per_second": output / seconds,
        "prompt_tokens_per_second": prompts / seconds,
        "first_token_ms": _percentiles([one.first_token for one in timings]),
        "between_tokens_ms": _percentiles(gaps),
        "request_ms": _percentiles([one.total for one in timings]),
    }


def _percentiles(seconds: list[float]) -> dict[str, float] | None:
    """Returns percentiles in milliseconds. They go by nearest rank, so each is a time that was measured."""
    if not seconds:
        return None
    seconds.sort()
    return {name: 1000 * seconds[math.ceil(fraction * len(seconds)) - 1] for name, fraction in _PERCENTILES.items()}


def _print(report: dict[str, Any]) -> None:
    load = report["load"]
    screen = console()
    count = report["adapters"]
    target = f"{counted(count, 'adapter')} ({load.mix})" if count else "the base model"
    facts = {
        "Server": f"{report['model_id']} on {report['device']}",
        "Load": f"{report['completed']:,} requests, {load.concurrency} at a time, to {target}",
        "Each": f"{load.prompt_tokens:,} tokens in, {load.max_tokens:,} out",
        "Time": f"{report['seconds']:.1f} s, {report['requests_per_second']:,.1f} requests/s",
        "Prompts": f"{report['prompt_tokens_per_second']:,.0f} tokens/s",
        "Output": text(f"{report['output_tokens_per_second']:,.0f} tokens/s", "bold cyan"),
    }
    if report["accepted_tokens"]:  # answers to random prompts often repeat themselves, which flatters the speed
        facts["Drafted"] = f"{report['accepted_tokens'] / report['output_tokens']:.0%} of the output"
    rows = [[title, *(f"{ms:,.1f}" for ms in report[key].values())] for key, title in _LATENCIES.items() if report[key]]
    screen.print(table(["", ""], facts.items()), "")
    screen.print(table(["Latency, ms", *(f">{name}" for name in _PERCENTILES)], rows))
