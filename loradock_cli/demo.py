"""`loradock demo`: the whole stack in this process, one prompt through three adapters at once, and a classifier."""

import asyncio
import os
import signal
import time
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, get_args

import click

from adapter_store.settings import StoreSettings
from gpu_executor.front.service.settings import ExecutorSettings
from gpu_executor.settings import DeviceChoice
from loradock.errors import FailedPrecondition
from loradock.serving.keys import new_secret
from loradock.serving.settings import ServerSettings
from loradock.settings import MIB, Bytes, format_bytes
from loradock_cli.extras import require
from loradock_cli.servers import embedded
from loradock_cli.terminal import console, print_rows, progress_bar, say, text

if TYPE_CHECKING:
    from rich.table import Table

    from loradock.client import AsyncClient

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_ADAPTERS = ("pirate", "json", "shouting")
_FP8_ADAPTER = "pirate"
_CLASSIFIER = "router"
_TICKETS = (  # it was not trained on these
    "You took the money from my card twice.",
    "The app freezes when I open the settings.",
    "My parcel still has not come.",
    "I cannot sign in any more.",
)
_BASE = "base model"
_COLOURS = ("default", "yellow", "cyan", "magenta")
_PIPED_WIDTH = 100


@click.command()
@click.argument("prompt", default="What is the capital of France?")
@click.option(
    "--max-tokens", type=click.IntRange(1, 1024), default=64, show_default=True, help="The longest answer, in tokens."
)
@click.option(
    "--device",
    type=click.Choice(get_args(DeviceChoice)),
    default="auto",
    envvar="LORADOCK_DEVICE",
    show_default=True,
    help="Where the model runs. auto uses the GPU if there is one.",
)
def demo(prompt: str, max_tokens: int, device: DeviceChoice) -> None:
    """Stream one prompt through three adapters, side by side, then classify with a fourth.

    It starts a server on a small model (a 270 MB download, once), and leaves nothing running.
    """
    require("store", "executor")
    from loradock.serving.logs import configure_logging

    configure_logging("error", "text")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")  # they would fight ours for the line
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts out ignoring it
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))  # to clean up as after Ctrl-C
    with TemporaryDirectory(prefix="loradock-demo-") as folder:
        asyncio.run(_run(_adapters_folder(), Path(folder), prompt, max_tokens, device))


def _adapters_folder() -> Path:
    """Finds the demo's adapters, which are inside this package in a wheel and under examples/ in a checkout."""
    package = Path(__file__).parent
    for folder in (package / "demo_adapters", package.parent / "examples" / "adapters"):
        if folder.is_dir():
            return folder
    raise FailedPrecondition("This install lacks the demo's adapters. Run the demo from a checkout or a wheel.")


async def _run(adapters: Path, data_dir: Path, prompt: str, max_tokens: int, device: DeviceChoice) -> None:
    from rich.progress import TimeElapsedColumn

    from loradock.client import AsyncClient
    from loradock.serving.server import Server

    small = Bytes(256 * MIB)  # so that the demo fits a laptop or a container
    executor = ExecutorSettings(
        model=MODEL,
        device=device,
        self_check=True,
        max_batch=4,
        max_slots=4,
        max_model_len=2048,
        pool_size=small,
        kv_cache_size=small,
        host_cache_size=Bytes(32 * MIB),
    )
    key = new_secret()  # other users of the machine can reach the port
    server = Server(ServerSettings(port=0, api_key=key))
    try:
        with progress_bar(TimeElapsedColumn()) as bar:
            bar.add_task(f"Starting and checking {MODEL}", total=None)
            await server.start(embedded(server, StoreSettings(model=(MODEL,), data_dir=data_dir), executor))
        async with AsyncClient(server.address, api_key=key) as client:
            status = (await client.status()).executor
            say(f"Serving {MODEL} on {status.device}" + ", which passed the self-check" * status.self_check_passed)
            for one in status.replaced_kernels:
                say(f"Replaced {one.kernel} by {one.by}: {one.reason}.")
            for name in (*_ADAPTERS, _CLASSIFIER):
                version = (await client.upload(name, adapters / name, fp8=name == _FP8_ADAPTER)).version
                say(
                    f"Uploaded {name}: rank {max(version.ranks)}, {format_bytes(version.size_bytes)} of {version.dtype}"
                )
            await _compare(client, prompt, max_tokens)
            await _route_tickets(client)
    finally:
        await server.stop()


async def _compare(client: "AsyncClient", prompt: str, max_tokens: int) -> None:
    from rich.live import Live

    screen = console()
    answers = dict.fromkeys((_BASE, *_ADAPTERS), "")
    screen.width = screen.width if screen.is_terminal else _PIPED_WIDTH

    async def stream(name: str) -> int:
        count = 0
        chat = [{"role": "user", "content": prompt}]
        adapter = None if name == _BASE else name
        async for part in client.stream(chat, adapter=adapter, temperature=0, max_tokens=max_tokens):
            answers[name] += part.text + "…" * (part.finish_reason == "length")
            count += len(part.token_ids)
        return count

    say(f"\n> {prompt}", bold=True)
    start = time.perf_counter()
    # When piped, Live draws only the last frame.
    with Live(console=screen, get_renderable=lambda: _columns(answers), refresh_per_second=12):
        counts = await asyncio.gather(*map(stream, answers))
    if not screen.is_terminal:
        say("")
    say(f"{sum(counts)} tokens in {time.perf_counter() - start:.1f} s, all four answers in one batch.", dim=True)


async def _route_tickets(client: "AsyncClient") -> None:
    result = await client.classify(_TICKETS, adapter=_CLASSIFIER)
    say(f"\nThe same base model also classifies. The adapter {_CLASSIFIER} picks a team for each ticket:", bold=True)
    likeliest = (f"{max(probabilities):.0%}" for probabilities in result.probabilities)
    print_rows(["Ticket", "Team", ">Probability"], zip(_TICKETS, result.label, likeliest, strict=True))


def _columns(answers: Mapping[str, str]) -> "Table":
    from rich import box
    from rich.table import Table

    columns = Table(box=box.ROUNDED, expand=True, border_style="dim")
    for name, colour in zip(answers, _COLOURS, strict=True):
        columns.add_column(
            name + " (FP8)" * (name == _FP8_ADAPTER), header_style=f"bold {colour}", ratio=1, overflow="fold"
        )
    columns.add_row(*(text(answer, colour) for answer, colour in zip(answers.values(), _COLOURS, strict=True)))
    return columns
