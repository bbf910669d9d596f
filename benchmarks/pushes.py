"""What a trainer that pushes its weights to a running server waits for, and what that leaves behind.

    python -m benchmarks.pushes [latency] [many]

`latency` pushes 85 MB to the demo's model. `many` pushes 5,000 times to one name of a tiny model, and asks each version
for a token. Both use a real `loradock serve` on the folder back end. Exits 1 if a target is missed.
"""

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import psutil
import torch

from benchmarks.report import Row, finish
from loradock.client import Client
from loradock.model.families import describe
from loradock.model_files import ModelFiles
from testkit.models import make_model
from testkit.shapes import peft_key
from testkit.stack import Serve

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RANK = 144  # on all projections of the first LAYERS, that is 85 MB of bf16
LAYERS = 29
TIMED_PUSHES = 15
PUSHES = 5000
WINDOW = 500
KEEP = 3
FLAT = 1.25  # what two equal stretches may differ by on a busy machine
PROMPT = "The capital of France is"


def random_tensors(model: str, rank: int, layers: int) -> dict[str, torch.Tensor]:
    tensors = {}
    for name, module in describe(ModelFiles.open(model).config()).modules.items():
        if module.kind == "linear" and int(name.split(".")[1]) < layers:
            tensors[peft_key(name, "A")] = (0.01 * torch.randn(rank, module.in_features)).bfloat16()
            tensors[peft_key(name, "B")] = (0.01 * torch.randn(module.out_features, rank)).bfloat16()
    return tensors


def push(client: Client, tensors: dict[str, torch.Tensor], rank: int) -> tuple[float, float]:
    """Changes the weights. Returns the seconds until the upload has returned, and until the first token."""
    next(iter(tensors.values())).normal_(std=0.01)
    start = time.perf_counter()
    upload = client.upload_tensors("policy", tensors, {"peft_type": "LORA", "r": rank}, keep=KEEP)
    uploaded = time.perf_counter()
    answer = client.generate(PROMPT, adapter="policy", max_tokens=1)
    answered = time.perf_counter()
    assert not upload.unchanged and answer.adapter_digest == upload.version.digest
    return uploaded - start, answered - start


def latency() -> Iterator[Row]:
    tensors = random_tensors(MODEL, RANK, LAYERS)
    size = sum(tensor.nbytes for tensor in tensors.values())
    defaults = dict.fromkeys(["pool_size", "kv_cache_size", "host_cache_size"])
    server = Serve(MODEL, **defaults)
    server.env = {"OMP_NUM_THREADS": str(len(os.sched_getaffinity(0)))}
    with server, server.client() as client:
        client.generate(PROMPT, max_tokens=1)
        uploads, totals = zip(*(push(client, tensors, RANK) for _ in range(TIMED_PUSHES)), strict=True)
    yield Row(f"`upload_tensors` of {size / 1e6:.0f} MB", statistics.median(uploads), "s")
    remark = f"first push {totals[0]:.2f} s, slowest {max(totals):.2f} s"
    yield Row("From that call to the new version's first token", statistics.median(totals), "s", 1, remark=remark)


@dataclass(frozen=True)
class Footprint:
    milliseconds: float
    memory: float
    disk: float


def many() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as scratch:
        model = str(make_model(Path(scratch) / "model"))
        tensors = random_tensors(model, 16, 2)
        # The prefix cache keeps pages until the KV cache is full, so that is made small enough to fill early.
        with Serve(model, kv_cache_size="2MiB") as server, server.client() as client:
            _, early, *_, late = (stretch(server, client, tensors) for _ in range(PUSHES // WINDOW))
            assert [version.version for version in client.get("policy").versions] == [PUSHES - 2, PUSHES - 1, PUSHES]
            records = (server.folder / "data/adapters/objects.sqlite").stat().st_size
    for what, field, unit in (
        ("A push and its first token", "milliseconds", "ms"),
        ("Memory of the server and its engine", "memory", "MB"),
        ("Disk", "disk", "MB"),
    ):
        before = getattr(early, field)
        remark = f"{before:.3g} {unit} after {2 * WINDOW:,}"
        yield Row(f"{what}, after {PUSHES:,} pushes", getattr(late, field), unit, FLAT * before, remark=remark)
    yield Row("Of that disk, manifests and usage records", records / 1e6, "MB")


def stretch(server: Serve, client: Client, tensors: dict[str, torch.Tensor]) -> Footprint:
    times = [push(client, tensors, 16)[1] for _ in range(WINDOW)]
    time.sleep(3)  # until the executor has heard of the last removals
    processes = [psutil.Process(server.pid), server.engine()]
    files = [path for path in (server.folder / "data").rglob("*") if path.is_file()]
    return Footprint(
        milliseconds=1000 * statistics.median(times),
        memory=sum(process.memory_info().rss for process in processes) / 1e6,
        disk=sum(path.stat().st_size for path in files) / 1e6,
    )


def main() -> None:
    parts = {"latency": latency, "many": many}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART")
    names = parser.parse_args().parts or list(parts)
    if unknown := set(names) - parts.keys():
        parser.error(f"there is no part {min(unknown)!r}")
    finish(chain.from_iterable(parts[name]() for name in names))


if __name__ == "__main__":
    main()
