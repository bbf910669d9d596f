"""The adapter store's speed and memory, each beside its target.

    python -m benchmarks.store [upload] [memory] [scale]

Real store processes on the folder back end, called over gRPC. Rows are checked before they are timed, and times
are medians. It needs 8 GB of free temporary disk. Exits 1 if a target is missed.
"""

import argparse
import hashlib
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import safetensors.numpy

from adapter_store.catalog.adapters import Catalog
from adapter_store.catalog.layout import Scope
from adapter_store.catalog.table import CACHE_SECONDS
from adapter_store.storage.folder import FolderBackend
from adapter_store.validation import pack
from benchmarks.report import Row, finish, seconds
from loradock.client import Client
from loradock.formats.packed import DTYPES, read_packed
from loradock.model.families import describe
from loradock.names import DEFAULT_TENANT
from loradock.rpc import open_channel
from loradock.v1.adapter_store_pb2 import PullAdapterRequest
from loradock.v1.adapter_store_pb2_grpc import AdapterStoreServiceStub
from testkit.shapes import LLAMA_8B, peft_key, write_config
from testkit.stack import Store

LINEAR = {name: module for name, module in describe(LLAMA_8B).modules.items() if module.kind == "linear"}
SCALE = 2.0
FEW, PAGE = 100, 100
SAME_COST = 1.25  # what two equal stores may differ by on a busy machine


def write_adapter(folder: Path, rank: int, dtype: str, modules: int = len(LINEAR)) -> dict[str, np.ndarray]:
    draw, tensors = np.random.default_rng(rank), {}
    for name, module in list(LINEAR.items())[:modules]:
        for factor, shape in (("A", (rank, module.in_features)), ("B", (module.out_features, rank))):
            tensors[peft_key(name, factor)] = (draw.standard_normal(shape, np.float32) * 0.02).astype(DTYPES[dtype])
    folder.mkdir()
    safetensors.numpy.save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": SCALE * rank}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return tensors


def check_stored(client: Client, name: str, tensors: dict[str, np.ndarray], tolerance: float, scratch: Path) -> None:
    """Every stored module must do to a random input what the uploaded factors do."""
    client.pull(name, scratch / "pulled")
    packed = read_packed((scratch / "pulled").read_bytes()).tensors
    for module, shape in LINEAR.items():
        x = np.random.default_rng(0).standard_normal((4, shape.in_features), np.float32)
        a, b = (tensors[peft_key(module, factor)].astype(np.float32) for factor in "AB")
        stored = {part: packed[f"{module}.{part}"].astype(np.float32) for part in ("a", "b", "scale")}
        expected, found = SCALE * (x @ a.T) @ b.T, (x @ stored["a"].T * stored["scale"]) @ stored["b"]
        assert np.linalg.norm(found - expected) <= tolerance * np.linalg.norm(expected), module
    (scratch / "pulled").unlink()


def timed(store: Store, calls: list[Callable[[], object]]) -> tuple[float, str]:
    """The median time, and the mean processor time of both sides, which other load on the machine hardly changes."""

    def processor() -> float:
        return sum(psutil.Process(store.pid).cpu_times()[:2]) + sum(os.times()[:4])

    before, median = processor(), statistics.median(map(seconds, calls))
    return median, f"{(processor() - before) / len(calls):.2f} s of CPU"


def upload(model: Path, scratch: Path, options: argparse.Namespace) -> Iterator[Row]:
    source, runs = scratch / "rank-16", range(options.repeats)
    tensors = write_adapter(source, 16, "BF16")
    size = f"{(source / 'adapter_model.safetensors').stat().st_size / 1e6:.0f} MB"
    with Store(model) as store, store.client() as client, open_channel(store.address) as channel:
        for kind, tolerance, target in (("bf16", 1e-5, 1.5), ("FP8", 0.08, 3)):
            send = partial(client.upload, source=source, fp8=kind == "FP8")
            send(kind)
            check_stored(client, kind, tensors, tolerance, scratch)
            median, remark = timed(store, [partial(send, f"{kind}-{n}") for n in runs])  # new names: no no-ops
            yield Row(f"Upload {size}, stored as {kind}", median, "s", target, remark=remark)

        def pull() -> Iterator[bytes]:
            replies = AdapterStoreServiceStub(channel).PullAdapter(PullAdapterRequest(adapter="bf16"))
            return (reply.chunk for reply in replies)

        version = client.resolve("bf16")
        assert f"sha256:{hashlib.sha256(b''.join(pull())).hexdigest()}" == version.digest
        median, remark = timed(store, [lambda: sum(map(len, pull())) for _ in runs])
        yield Row(f"Staged pull of {size}", version.size_bytes / 1e6 / median, "MB/s", at_least=500, remark=remark)

        words = [sys.executable, "-m", "loradock_cli", "list", "--address", store.address]
        command = partial(subprocess.check_output, words, text=True)
        assert version.digest[7:19] in command()
        median, remark = timed(store, [command for _ in runs])
        yield Row("`loradock list`, from start to exit", median, "s", 0.5, remark=remark)


def memory(model: Path, scratch: Path, options: argparse.Namespace) -> Iterator[Row]:
    source = scratch / "rank-192"
    tensors = write_adapter(source, 192, "F32")
    size = f"{(source / 'adapter_model.safetensors').stat().st_size / 1e9:.1f} GB"
    for kind, tolerance in (("bf16", 0.01), ("FP8", 0.08)):
        with Store(model) as store, store.client() as client:
            took = seconds(partial(client.upload, kind, source, fp8=kind == "FP8"))
            check_stored(client, kind, tensors, tolerance, scratch)
            peak = int(Path(f"/proc/{store.pid}/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
        yield Row(f"Store's peak memory, {size} stored as {kind}", peak / 1e6, "MB", 400, remark=f"upload {took:.0f} s")


class Unsynced(FolderBackend):
    """Fills a folder in seconds, without waiting for the disk after each write."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        with self._writer.use() as database:
            database.execute("PRAGMA synchronous = OFF")

    def put_blob(self, key: str, source: Path) -> None:
        """Resolving and listing read no blob."""


def fill(store: Store, model: Path, scratch: Path, count: int) -> list[str]:
    files = {path.name: path for path in (scratch / "small").iterdir()}
    verdict = pack(files, str(model), scratch / "packed")
    catalog, names = Catalog(Unsynced(store.folder / "data/adapters"), 1, None), [f"a{n:07}" for n in range(count)]
    for name in names:
        own = replace(verdict, digest=f"sha256:{hashlib.sha256(name.encode()).hexdigest()}")
        catalog.add(Scope(DEFAULT_TENANT, model.name), name, scratch / "packed", own)
    catalog.close()
    return names


def scale(model: Path, scratch: Path, options: argparse.Namespace) -> Iterator[Row]:
    write_adapter(scratch / "small", 16, "BF16", modules=1)
    with Store(model) as small, Store(model) as large, small.client() as few, large.client() as many:
        names = {few: fill(small, model, scratch, FEW), many: fill(large, model, scratch, options.adapters)}
        tokens = {}
        for client in names:
            pages = [client.list_page(page_size=PAGE)]
            while pages[-1].next_page_token:
                pages.append(client.list_page(page_size=PAGE, page_token=pages[-1].next_page_token))
            assert [adapter.name for page in pages for adapter in page.adapters] == names[client]
            assert client.resolve(names[client][-1]) == pages[-1].adapters[-1].current
            tokens[client] = ["", *(page.next_page_token for page in pages[:-1])]
        draw, times = random.Random(0), {(kind, client): [] for kind in ("resolve", "list") for client in names}
        for _ in range(options.repeats):
            time.sleep(CACHE_SECONDS)  # so that every resolve reads the back end
            for pair in zip(*(draw.sample(names[client], FEW) for client in names), strict=True):
                for client, name in zip(names, pair, strict=True):  # in turn, so that both meet the same noise
                    times["resolve", client].append(seconds(partial(client.resolve, name)))
            for client in list(names) * 20:
                page = partial(client.list_page, page_size=PAGE, page_token=draw.choice(tokens[client]))
                times["list", client].append(seconds(page))
    for kind, what in (("resolve", "Resolve a name"), ("list", f"List a page of {PAGE}")):
        little, much = (statistics.median(times[kind, client]) * 1000 for client in names)
        remark = f"{much:.2f} ms against {little:.2f} ms"
        yield Row(
            f"{what}, {options.adapters:,} adapters against {FEW}", much / little, "times", SAME_COST, remark=remark
        )


def main() -> None:
    parts = {part.__name__: part for part in (upload, memory, scale)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(parts)}; all by default")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--adapters", type=int, default=100_000, help="in the large store")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(parts):
        parser.error(f"there is no part {unknown.pop()!r}")

    def rows() -> Iterator[Row]:
        for name in options.parts or parts:
            with tempfile.TemporaryDirectory() as scratch:
                model = write_config(Path(scratch, "llama-8b"), LLAMA_8B)
                # A store takes no upload without a fingerprint, for which one tensor is enough.
                safetensors.numpy.save_file(
                    {"model.norm.weight": np.ones(4096, np.float32)}, model / "model.safetensors"
                )
                yield from parts[name](model, Path(scratch), options)

    finish(rows())


if __name__ == "__main__":
    main()
