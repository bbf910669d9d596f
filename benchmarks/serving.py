"""The reference workloads through gRPC and HTTP with streamed text, against the same engine called directly.

Without a GPU, the engine is the idle one that takes as long as an H100 at the targets. Client, gateway, front and
engine are separate processes either way.
"""

import asyncio
import json
import multiprocessing
import os
import sys
import tempfile
from collections.abc import Callable, Coroutine, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import closing, nullcontext
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from transformers import PreTrainedTokenizerFast

from benchmarks.idle import paced_runtime
from benchmarks.report import Row, finish, seconds
from benchmarks.workloads import REFERENCE, Request, Run, Setup, run_on, start_engine, timed, with_settings, without_gpu
from gpu_executor.core.runner import startup
from loradock.client import AsyncClient, Generation
from loradock.model.families import describe
from testkit.services import free_port
from testkit.shapes import random_adapter, write_config, write_peft
from testkit.stack import Serve

ON_GPU = torch.cuda.is_available()


class IdleServe(Serve):
    def command(self) -> list[str]:
        return ["benchmarks.idle" if word == "loradock_cli" else word for word in super().command()]


def rates(setup: Setup, run: Run) -> dict[str, float]:
    """Output tokens a second, prompts included."""
    if setup.settings["max_batch"] == 256:
        batches = {"256 streams, 64 adapters": partial(setup.requests, [*range(64)] * 4, setup.prompt // 4, 256)}
    else:
        batches = {f"{n} streams, {n} adapters": partial(setup.batch, n, n, setup.long) for n in (1, 32, 64)}
    found = {}
    for name, batch in batches.items():
        run([request._replace(max_tokens=1) for request in batch()])
        times = sorted(timed(run, batch()) for _ in range(setup.repeats))
        found[name] = sum(request.max_tokens for request in batch()) / times[len(times) // 2]
    return found if len(found) == 1 else found | {"churn": setup.churn_rate(run)}


def direct_rates(model: Path, setup: Setup, adapters: int) -> dict[str, float]:
    with nullcontext() if ON_GPU else mock.patch.object(startup, "start_runtime", paced_runtime):
        engine = start_engine(model, setup)
    for number in range(adapters):
        engine.add_packed(number, random_adapter(engine.runtime.model, number))
    return rates(setup, partial(run_on, engine))


async def stream_all(client: AsyncClient, requests: Sequence[Request]) -> None:
    async def stream(request: Request) -> None:
        options = {"max_tokens": request.max_tokens, "temperature": 0, "ignore_eos": True}
        parts = [part async for part in client.stream(request.prompt, adapter=f"a{request.adapter}", **options)]
        answer = Generation.join(parts)
        assert len(answer.token_ids) == request.max_tokens
        assert answer.text.split() == [f"w{token}" for token in answer.token_ids]

    await asyncio.gather(*map(stream, requests))


async def stream_all_over_http(port: int, replies: list[tuple[Request, bytes]], requests: Sequence[Request]) -> None:
    """Streams completions over bare sockets, into `replies`. They are parsed later, since that is the client's time."""

    async def stream(request: Request) -> None:
        options = {"max_tokens": request.max_tokens, "temperature": 0, "ignore_eos": True, "stream": True}
        body = json.dumps({"model": f"a{request.adapter}", "prompt": request.prompt, **options})
        head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\nContent-Length: {len(body)}"
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        with closing(writer):
            writer.write(f"{head}\r\nContent-Type: application/json\r\n\r\n{body}".encode())
            replies.append((request, await reader.read()))

    await asyncio.gather(*map(stream, requests))


def check_http_replies(replies: list[tuple[Request, bytes]]) -> None:
    for request, reply in replies:
        # The gateway never splits an event between HTTP chunks.
        lines = [line.removeprefix(b"data: ") for line in reply.splitlines() if line.startswith(b"data: ")]
        assert lines[-1:] == [b"[DONE]"], reply[-500:]
        events = json.loads(b"[%b]" % b",".join(lines[:-1]))
        text = "".join(choice["text"] for event in events for choice in event["choices"])
        assert len(text.split()) == request.max_tokens


def blocking(loop: asyncio.Runner, stream: Callable[[Sequence[Request]], Coroutine[Any, Any, None]]) -> Run:
    return lambda requests: loop.run(stream(requests))


def write_model(folder: Path, setup: Setup) -> Path:
    words = Tokenizer(WordLevel({f"w{n}": n for n in range(setup.config["vocab_size"])}, "w0"))
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(write_config(folder, setup.config))
    return folder


def rows(folder: Path) -> Iterator[Row]:
    setup = REFERENCE if ON_GPU else without_gpu()
    model, shape = write_model(folder / "model", setup), describe(setup.config)
    adapters = max(setup.churn_adapters()) + 1
    unused = range(adapters, adapters + 5)

    def upload(server: Serve, number: int) -> None:
        with tempfile.TemporaryDirectory() as source, server.client() as client:
            client.upload(f"a{number}", write_peft(Path(source), random_adapter(shape, number)))

    for max_batch in (64, 256):
        sized = with_settings(setup, max_batch=max_batch)
        # In a process that ends, so that the server finds the GPU empty and Triton's cache warm.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            direct = process.submit(direct_rates, model, sized, adapters if max_batch == 64 else 64).result()
        flags = sized.settings | {"host_cache_size": setup.host_cache_size, "data_dir": folder / "data"}
        flags["http_port"] = free_port()
        server = (Serve if ON_GPU else IdleServe)(model, **flags)
        server.env["PYTHONPATH"] = os.pathsep.join(sys.path)  # it runs in a folder of its own
        if ON_GPU and max_batch == 64:
            cold = Serve(model, **flags)
            cold.env = server.env | {"TRITON_CACHE_DIR": str(folder / "empty-cache")}
            with closing(cold):
                yield Row("Ready, with no Triton cache", seconds(cold.start), "s", 60)
        ready = seconds(server.start)
        with server, ThreadPoolExecutor(4) as threads, asyncio.Runner() as loop:
            if max_batch == 64:
                list(threads.map(partial(upload, server), range(unused.stop)))
            client = AsyncClient(server.address)
            replies: list[tuple[Request, bytes]] = []
            runs = {
                "gRPC": blocking(loop, partial(stream_all, client)),
                "HTTP": blocking(loop, partial(stream_all_over_http, flags["http_port"], replies)),
            }
            for protocol, run in runs.items():
                found = rates(sized, run)
                check_http_replies(replies)
                for name, rate in found.items():
                    remark = f"{rate:,.0f} of {direct[name]:,.0f} tokens/s"
                    yield Row(f"Through {protocol}: {name}", rate / direct[name] * 100, "%", at_least=95, remark=remark)
            if ON_GPU and max_batch == 64:
                yield Row("Ready, with a warm Triton cache", ready, "s", 30)
                yield Row("First token, adapter in the store", setup.first_token_ms(runs["gRPC"], unused), "ms", 150)
            loop.run(client.close())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        finish(rows(Path(temporary)))
