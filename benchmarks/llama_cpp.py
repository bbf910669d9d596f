"""Beside llama.cpp's server on the same CPU: SmolLM2-135M-Instruct with rank-16 adapters on all projections.

Build the peer first, with scripts/build_llama_cpp.sh. Both servers stay up and take turns, so only the ratios count.
"""

import json
import os
import statistics
import tempfile
import urllib.request
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import snapshot_download
from tokenizers import Tokenizer

from benchmarks.gguf_files import Converter
from benchmarks.report import Row, finish
from benchmarks.workloads import Request, Setup, timed
from loradock.client import Client
from testkit.models import make_adapter
from testkit.programs import TOOLS
from testkit.services import Server
from testkit.stack import Loradock

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PEER = Path(os.environ.get("LLAMA_SERVER") or TOOLS / "llama.cpp/build/bin/llama-server")
ADAPTERS = 16
REPEATS = 5
CORES = len(os.sched_getaffinity(0))
PROMPTS = Setup({"vocab_size": 40_000}, {}, 0)

Ask = Callable[[Request], Sequence[int]]
_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Workload(NamedTuple):
    name: str
    requests: int
    adapters: int
    prompt: int
    answer: int
    target: float


WORKLOADS = (
    Workload("1 request, no adapter", 1, 0, 32, 64, 0.8),
    Workload("1 request, 1 adapter", 1, 1, 32, 64, 0.8),
    Workload("16 requests, no adapter", 16, 0, 32, 32, 1.0),
    Workload("16 requests, 1 adapter", 16, 1, 32, 32, 1.0),
    Workload("16 requests, 16 adapters", 16, 16, 32, 32, 2.0),
    Workload("Prefill of 1,024 tokens, 1 adapter", 1, 1, 1024, 1, 1.0),
)


class LlamaServer(Server):
    def __init__(self, base: Path, adapters: list[Path], tokenizer: Tokenizer) -> None:
        super().__init__()
        self._files = ["--model", str(base), "--lora", ",".join(map(str, adapters))]
        # It fails a request whose text is not UTF-8, so the tokens that are part of a character are ruled out.
        pieces = tokenizer.decode_batch([[token] for token in range(tokenizer.get_vocab_size())])
        self._ruled_out = [[token, False] for token, piece in enumerate(pieces) if "\N{REPLACEMENT CHARACTER}" in piece]

    def command(self) -> list[str]:
        sizes = f"--threads {CORES} --parallel 16 --ctx-size 20480 --cache-ram 0"
        return [str(PEER), *self._files, *f"{sizes} --offline --host 127.0.0.1 --port {self.port}".split()]

    def ready(self) -> bool:
        try:
            return bool(self.ask(Request(None, [1], 1)))
        except OSError:
            return False

    def ask(self, request: Request) -> list[int]:
        body = {
            "prompt": request.prompt,
            "n_predict": request.max_tokens,
            "lora": [{"id": number, "scale": int(number == request.adapter)} for number in range(ADAPTERS)],
            "temperature": 0,
            "top_k": 1,
            "logit_bias": self._ruled_out,
            "ignore_eos": True,
            "cache_prompt": False,
            "return_tokens": True,
        }
        with _direct.open(f"http://{self.address}/completion", json.dumps(body).encode(), 600) as reply:
            return json.load(reply)["tokens"]


def ask_loradock(client: Client, request: Request) -> list[int]:
    adapter = None if request.adapter is None else f"a{request.adapter}"
    options = {"max_tokens": request.max_tokens, "temperature": 0, "ignore_eos": True}
    return list(client.generate(request.prompt, adapter=adapter, **options).token_ids)


def run_at_once(ask: Ask, requests: Sequence[Request]) -> None:
    with ThreadPoolExecutor(len(requests)) as threads:
        assert [len(tokens) for tokens in threads.map(ask, requests)] == [one.max_tokens for one in requests]


def compare(workload: Workload, ours: Ask, theirs: Ask) -> Row:
    adapters = [n % workload.adapters if workload.adapters else None for n in range(workload.requests)]
    rounds = []
    for _ in range(REPEATS):
        batch = PROMPTS.requests(adapters, workload.prompt, workload.answer)
        rounds.append([timed(partial(run_at_once, ask), batch) for ask in (ours, theirs)])
    tokens = workload.requests * (workload.prompt if workload.answer == 1 else workload.answer)
    own, peer = (tokens / statistics.median(times) for times in zip(*rounds, strict=True))
    remark = f"{own:.1f} against {peer:.1f} tokens/s"
    return Row(workload.name, own / peer, "times llama.cpp", at_least=workload.target, remark=remark)


def rows(folder: Path) -> Iterator[Row]:
    model = Path(snapshot_download(MODEL, allow_patterns=["*.json", "model.safetensors"]))
    tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
    converter = Converter(model)
    adapters = [make_adapter(folder / f"a{n}", model, seed=n, std=0.05) for n in range(ADAPTERS)]
    peer = LlamaServer(converter.write_base(folder / "base.gguf"), [*map(converter.write_adapter, adapters)], tokenizer)
    server = Loradock("serve", model=MODEL, device="cpu", data_dir="data")
    server.env = {}
    with peer, server, server.client() as client:
        for adapter in adapters:
            client.upload(adapter.name, adapter)
        ours = partial(ask_loradock, client)
        checks = [Request(n, tokenizer.encode("The harbour was").ids, 4) for n in range(ADAPTERS)]
        answers = [tuple(ours(request)) for request in checks]
        agreeing = sum(answer == tuple(peer.ask(request)) for answer, request in zip(answers, checks, strict=True))
        # f16 rounding may tip a near tie.
        assert agreeing >= ADAPTERS - 3 and len(set(answers)) > 3, "the two do not compute the same"
        for workload in WORKLOADS:
            yield compare(workload, ours, peer.ask)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        finish(rows(Path(temporary)))
