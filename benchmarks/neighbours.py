"""What one tenant's load adds to another tenant's first token and rollback.

    python -m benchmarks.neighbours [chats] [vocabularies] [listing] [prompts] [--cpu-engine]

A real `loradock serve` has SmolLM2's tokenizer and Gemma 4's template. Its engine is the idle one that takes as long as
an H100 at the targets. `--cpu-engine` runs a tiny model instead, whose steps grow much longer with each request.

The busy tenant keeps one call open, from a process of its own. The quiet tenant calls on a fixed schedule, and each
call's time counts from when it was due, so a stall shows in every call that it delays. Idle and busy stretches
alternate.

The target is twice the idle median, and it assumes a free core beside those that the load keeps busy.
"""

import argparse
import json
import multiprocessing
import os
import sqlite3
import statistics
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from itertools import count
from multiprocessing.connection import Connection
from pathlib import Path

import psutil

from benchmarks.report import Row, finish
from loradock.client import Client
from loradock.errors import DeadlineExceeded

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
TENANT_REQUESTS = 16
VOCABULARIES = 5
NAMES = 300
VERSIONS = 100
CHAT = [{"role": "assistant" if n % 2 else "user", "content": "Go on, please. " * 20} for n in range(1001)]
ROUNDS = 3
CALLS = 20  # of each kind, in each stretch
PERIOD = 0.2  # seconds between two calls of one kind
TARGET = 2


@dataclass(frozen=True)
class BusyTenant:
    address: str
    gateway: str
    key: str


def chats(client: Client, tenant: BusyTenant, number: int) -> None:
    """The chat is tokenised and not run, which leaves the engine out of it. Every other caller leaves early."""
    client.tokenize(CHAT)
    with Client(tenant.address, api_key=tenant.key, timeout=0.05) as impatient, suppress(DeadlineExceeded):
        impatient.tokenize(CHAT)


def vocabularies(client: Client, tenant: BusyTenant, number: int) -> None:
    client.generate("A few words", adapter=f"own{number % VOCABULARIES}", max_tokens=1)


def listing(client: Client, tenant: BusyTenant, number: int) -> None:
    assert len(list(client.adapters())) >= NAMES


def prompts(client: Client, tenant: BusyTenant, number: int) -> None:
    body = {"model": "base", "prompt": ["A few words"] * (TENANT_REQUESTS + 1), "max_tokens": 50, "ignore_eos": True}
    headers = {"Authorization": f"Bearer {tenant.key}"}
    request = urllib.request.Request(f"{tenant.gateway}/v1/completions", json.dumps(body).encode(), headers)
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
        assert len(json.load(reply)["choices"]) == TENANT_REQUESTS + 1


LOADS = {
    "chats": (chats, "chats of 1,001 messages"),
    "vocabularies": (vocabularies, f"{VOCABULARIES} adapters with their own vocabularies"),
    "listing": (listing, f"listings of {NAMES} names with {VERSIONS} versions each"),
    "prompts": (prompts, f"lists of {TENANT_REQUESTS + 1} prompts under a limit of {TENANT_REQUESTS}"),
}


def keep_busy(name: str, tenant: BusyTenant, pipe: Connection) -> None:
    """Repeats a load's call from one message until the next, and then answers with the number of calls."""
    call, _ = LOADS[name]
    with Client(tenant.address, api_key=tenant.key, timeout=300) as client:
        for number in range(VOCABULARIES if call is vocabularies else 1):
            call(client, tenant, number)
        pipe.send(0)
        while pipe.recv():
            for number in count():
                call(client, tenant, number)
                if pipe.poll():
                    break
            pipe.recv()
            pipe.send(number + 1)


@contextmanager
def load_process(name: str, tenant: BusyTenant) -> Iterator[Connection]:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=keep_busy, args=(name, tenant, theirs), daemon=True)
    process.start()
    theirs.close()  # so that a load that fails ends the benchmark
    ours.recv()
    yield ours
    ours.send(False)
    process.join()


def stretch(client: Client, first_tokens: list[float], rollbacks: list[float]) -> None:
    """Adds the quiet tenant's times, in milliseconds."""

    def timed(due: float, call: Callable[[], object]) -> float:
        time.sleep(max(due - time.perf_counter(), 0))
        call()
        return 1000 * (time.perf_counter() - due)

    start = time.perf_counter()
    for number in range(CALLS):
        due = start + number * PERIOD
        first_tokens.append(timed(due, lambda: client.generate(CHAT[:1], adapter="chat", max_tokens=1)))
        rollbacks.append(timed(due + PERIOD / 2, lambda: client.rollback("bot")))
        client.promote("bot@2")


def compare(name: str, quiet: Client, tenant: BusyTenant) -> Iterator[Row]:
    idle: tuple[list[float], list[float]] = ([], [])
    busy: tuple[list[float], list[float]] = ([], [])
    calls = 0
    free_cores = []
    with load_process(name, tenant) as load:
        for _ in range(ROUNDS):
            time.sleep(0.5)  # what the load has abandoned ends
            stretch(quiet, *idle)
            load.send(True)
            psutil.cpu_percent()
            stretch(quiet, *busy)
            free_cores.append(psutil.cpu_count() * (1 - psutil.cpu_percent() / 100))
            load.send(True)
            calls += load.recv()
    for what, alone, beside in zip(("First token", "Rollback"), idle, busy, strict=True):
        remark = (
            f"median {statistics.median(beside):.1f} ms against {statistics.median(alone):.1f}, 95th percentile "
            f"{percentile_95(beside):.1f} against {percentile_95(alone):.1f}; {calls} calls of the load, "
            f"{statistics.mean(free_cores):.1f} cores free"
        )
        ratio = statistics.median(beside) / statistics.median(alone)
        yield Row(f"{what} beside {LOADS[name][1]}", ratio, "times idle", TARGET, remark=remark)


def percentile_95(values: list[float]) -> float:
    return statistics.quantiles(values, n=20)[-1]


@contextmanager
def installation(folder: Path, cpu_engine: bool) -> Iterator[tuple[Client, BusyTenant]]:
    """Its imports are slow, and the load's process needs none of them."""
    from importlib.metadata import distribution

    import torch
    from transformers import AutoTokenizer

    from benchmarks.serving import IdleServe
    from loradock.serving.keys import add_key
    from testkit.clients import Gateway
    from testkit.models import make_adapter, make_model
    from testkit.shapes import peft_key
    from testkit.stack import Serve

    def push(client: Client, name: str) -> None:
        shapes = {"A": (4, 64), "B": (64, 4)}
        tensors = {peft_key("layers.0.q_proj", part): torch.randn(shape) for part, shape in shapes.items()}
        client.upload_tensors(name, tensors, {"peft_type": "LORA", "r": 4})

    tokenizer = AutoTokenizer.from_pretrained(TOKENIZER)
    tokenizer.chat_template = distribution("trl").locate_file("trl/chat_templates/gemma4_v10.jinja").read_text()
    model = make_model(folder / "model", vocab_size=len(tokenizer), max_position_embeddings=131_072)
    tokenizer.save_pretrained(model)
    keys = {tenant: add_key(folder / "keys.json", tenant, ["admin"])[1] for tenant in ("quiet", "busy")}
    flags = {"model_id": "base", "keys_file": folder / "keys.json", "max_tenant_requests": TENANT_REQUESTS}
    server = (Serve if cpu_engine else IdleServe)(model, data_dir=folder / "data", **flags)
    server.env["PYTHONPATH"] = os.pathsep.join(sys.path)  # it runs in a folder of its own
    with ExitStack() as stack:
        stack.enter_context(server)
        gateway = stack.enter_context(Gateway(server.address))
        quiet, busy = (stack.enter_context(server.client(api_key=key, timeout=300)) for key in keys.values())
        for name in ("chat", "bot", "bot"):
            push(quiet, name)
        for _ in range(VERSIONS):
            push(busy, "seed")
        copy_name(folder / "data/adapters/objects.sqlite", "seed", NAMES - 1)
        adapter = make_adapter(folder / "own", model)
        words = json.loads((model / "tokenizer.json").read_text())
        for number in range(VOCABULARIES):
            words["model"]["merges"].pop()
            (adapter / "tokenizer.json").write_text(json.dumps(words))
            busy.upload(f"own{number}", adapter)
        stretch(quiet, [], [])
        yield quiet, BusyTenant(server.address, gateway.url, keys["busy"])


def copy_name(database: Path, name: str, copies: int) -> None:
    """Gives a listing as much to read as 30,000 uploads would, which take minutes."""
    with closing(sqlite3.connect(database, timeout=30)) as connection, connection:
        rows = connection.execute("SELECT * FROM objects").fetchall()
        own = [row for row in rows if f"/manifests/{name}." in row[0] or f"/names/{name}!" in row[0]]
        copied = [(key.replace(f"/{name}", f"/copy{n}"), *rest) for n in range(copies) for key, *rest in own]
        connection.executemany("INSERT INTO objects VALUES (?, ?, ?)", copied)


def rows(names: list[str], cpu_engine: bool) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder, installation(Path(folder), cpu_engine) as (quiet, tenant):
        for name in names:
            yield from compare(name, quiet, tenant)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("loads", nargs="*", metavar="LOAD")
    parser.add_argument("--cpu-engine", action="store_true")
    arguments = parser.parse_args()
    names = arguments.loads or list(LOADS)
    if unknown := set(names) - LOADS.keys():
        parser.error(f"there is no load {min(unknown)!r}")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    finish(rows(names, arguments.cpu_engine))


if __name__ == "__main__":
    main()
