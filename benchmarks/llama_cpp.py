"""Beside llama.cpp's server on the same CPU, for three models at three widths, with adapters of rank 16.

    python -m benchmarks.llama_cpp [MODEL or WIDTH]...

Build the peer first, with scripts/build_llama_cpp.sh. Both servers stay up and take turns, so only the ratios count.
The converted files take 14 GB, and stay in the output folder for the next run.
"""

import json
import math
import shutil
import statistics
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from huggingface_hub import snapshot_download
from safetensors.torch import save_file
from tokenizers import Tokenizer
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.gguf_files import Converter
from benchmarks.llama_server import LlamaServer, quantize
from benchmarks.report import OUT, Row, finish, seconds
from benchmarks.workloads import Request, Setup
from gpu_executor.core.model.loading.huge_pages import map_zeros
from loradock.client import Client
from loradock.model.description import Model
from loradock.model.families import describe
from loradock.model.parts import Matrix
from loradock.settings import GIB
from testkit.shapes import LLAMA_1B, random_adapter, write_config, write_peft
from testkit.stack import Loradock

MODELS = {
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "llama-1b": None,  # random weights
    "granite": "ibm-granite/granite-3.1-1b-a400m-instruct",
}
ADAPTERS = 16
RANK = 16
MOST_ROUNDS = 7
ROUNDS_SECONDS = 25  # after which a workload starts no further round
PROMPT = 32
PROMPTS = Setup({"vocab_size": 40_000}, {}, 0)

Ask = Callable[[Request], Sequence[int]]


class Width(NamedTuple):
    quantization: str  # ours
    projection_bytes: float  # for each weight, as is the next
    head_bytes: float


WIDTHS = {
    "f16": Width("none", 2, 2),
    "Q8_0": Width("int8", 17 / 16, 17 / 16),
    "Q4_K_M": Width("nf4-experts", 9 / 16, 17 / 16),
}


def measure_bandwidth() -> float:
    """Returns the bytes that all cores read in a second, at the best of five sums over a GiB in huge pages."""
    values = map_zeros(GIB).view(torch.float32).fill_(1)
    return GIB / min(seconds(values.sum) for _ in range(5))


def step_bytes(model: Model, width: Width, requests: int) -> float:
    """Returns the bytes of weights and fp32 adapters that a decode step reads, if tokens choose experts at random."""
    total = model.vocab_size * model.hidden_size * width.head_bytes
    for matrix in model.weights.values():
        if isinstance(matrix, Matrix) and matrix.kind == "linear":
            total += math.prod(matrix.shape) * width.projection_bytes
            total += requests * sum(RANK * (part.in_features + part.out_features) * 4 for part in matrix.parts)
    for block in model.expert_layers.values():
        chosen = 1 - (1 - block.per_token / block.count) ** requests
        total += chosen * (math.prod(block.gate_up.shape) + math.prod(block.down.shape)) * width.projection_bytes
    return total


def download(name: str) -> Path:
    return Path(snapshot_download(name, allow_patterns=["*.json", "model.safetensors"]))


def write_random_model(folder: Path) -> None:
    """It takes SmolLM2's tokenizer, which has only the first of its tokens."""
    write_config(folder, LLAMA_1B | {"eos_token_id": 2, "dtype": "bfloat16"})
    with torch.device("meta"):
        parameters = dict(AutoModelForCausalLM.from_config(AutoConfig.for_model(**LLAMA_1B)).named_parameters())
    torch.manual_seed(0)
    weights = {
        name: torch.normal(float("norm" in name), 0.02, one.shape).bfloat16() for name, one in parameters.items()
    }
    save_file(weights, folder / "model.safetensors")
    shutil.copy(download(MODELS["smollm2"]) / "tokenizer.json", folder)


def kept(path: Path, write: Callable[[Path], object]) -> Path:
    """Writes the file or folder, unless an earlier run has finished it."""
    if not path.exists():
        unfinished = path.with_name(f"unfinished-{path.name}")
        write(unfinished)
        unfinished.rename(path)
    return path


def write_adapter(folder: Path, model: Model, seed: int) -> Path:
    """It changes all projections but no expert, and is strong enough to change a trained model's answers."""
    packed = random_adapter(model, seed, RANK)
    entries = tuple(replace(one, scale=4 * one.scale) for one in packed.entries if one.kind == "lora")
    return write_peft(folder, replace(packed, entries=entries))


def ask_loradock(client: Client, request: Request, **sampling: float) -> list[int]:
    options = {"max_tokens": request.max_tokens, "temperature": 0, "ignore_eos": True} | sampling
    return list(client.generate(request.prompt, adapter=f"a{request.adapter}", **options).token_ids)


def take_turns(runs: Sequence[tuple[Ask, int]], requests: int, prompt: int) -> list[float]:
    """Returns the median seconds of each run, which is a server and the length of its answers."""

    def run(ask: Ask, answer: int) -> float:
        batch = PROMPTS.requests(range(requests), prompt, answer)
        lengths: list[int] = []
        with ThreadPoolExecutor(requests) as threads:
            taken = seconds(lambda: lengths.extend(map(len, threads.map(ask, batch))))
        assert lengths == [answer] * requests
        return taken

    rounds: list[list[float]] = []
    while len(rounds) < MOST_ROUNDS and sum(map(sum, rounds)) < ROUNDS_SECONDS:
        rounds.append([run(*one) for one in runs])
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def compare(label: str, ours: Ask, theirs: Ask, bytes_of: Callable[[int], float], bandwidth: float) -> Iterator[Row]:
    def against_peer(name: str, tokens: int, own: float, peer: float, target: float, more: str = "") -> Row:
        remark = f"{tokens / own:.1f} against {tokens / peer:.1f} tokens/s{more}"
        return Row(f"{label}, {name}", peer / own, "times llama.cpp", at_least=target, remark=remark)

    def share(requests: int, steps: int, taken: float) -> str:
        return f"; decoding reads at {bytes_of(requests) * steps / taken / bandwidth:.0%} of the bandwidth"

    sampling = partial(ours, temperature=0.8, top_p=0.9)
    first, own, sampled, peer = take_turns([(ours, 1), (ours, 64), (sampling, 64), (theirs, 64)], 1, PROMPT)
    yield against_peer("1 request, 1 adapter", 64, own, peer, 1.1, share(1, 63, own - first))
    yield Row(f"{label}, with temperature and top-p", own / sampled, "of greedy's speed", at_least=0.95)
    first, own, peer = take_turns([(ours, 1), (ours, 32), (theirs, 32)], ADAPTERS, PROMPT)
    yield against_peer("16 requests, 16 adapters", ADAPTERS * 32, own, peer, 3, share(ADAPTERS, 31, own - first))
    yield against_peer("prefill of 1,024", 1024, *take_turns([(ours, 1), (theirs, 1)], 1, 1024), 1.3)


def check_agreement(ours: Ask, theirs: Ask, tokenizer: Tokenizer, is_quantized: bool) -> None:
    """Loads every adapter on both sides. In 16 bits, the answers must be the same but for a few near ties."""
    checks = [Request(n, tokenizer.encode("The harbour was").ids, 3) for n in range(ADAPTERS)]
    answers = [tuple(ours(request)) for request in checks]
    agreeing = sum(answer == tuple(theirs(request)) for answer, request in zip(answers, checks, strict=True))
    assert len(set(answers)) > 3, "the adapters change too little to show that they are applied"
    assert is_quantized or agreeing >= ADAPTERS - 3, f"only {agreeing} answers are the same"


def model_rows(name: str, widths: Sequence[str], bandwidth: float) -> Iterator[Row]:
    folder = (OUT / "llama_cpp" / name).absolute()
    folder.mkdir(parents=True, exist_ok=True)
    hub_id = MODELS[name]
    files = download(hub_id) if hub_id else kept(folder / "model", write_random_model)
    model = describe(json.loads((files / "config.json").read_text()))
    tokenizer = Tokenizer.from_file(str(files / "tokenizer.json"))
    converter = Converter(files)
    adapters = [write_adapter(folder / f"a{n}", model, n) for n in range(ADAPTERS)]
    converted = [*map(converter.write_adapter, adapters)]
    wide = kept(folder / "f16.gguf", converter.write_base)
    for width in widths:
        peer = LlamaServer(kept(folder / f"{width}.gguf", partial(quantize, wide, width=width)), converted, tokenizer)
        quantization = WIDTHS[width].quantization
        flags = {"device": "cpu", "data_dir": "data", "quantization": quantization, "speculation": False}
        server = Loradock("serve", model=files, **flags)
        server.env = {}
        with peer, server, server.client() as client:
            for adapter in adapters:
                client.upload(adapter.name, adapter)
            ours = partial(ask_loradock, client)
            check_agreement(ours, peer.ask, tokenizer, quantization != "none")
            yield from compare(f"{name}, {width}", ours, peer.ask, partial(step_bytes, model, WIDTHS[width]), bandwidth)


def rows(wanted: Sequence[str]) -> Iterator[Row]:
    if unknown := set(wanted) - {*MODELS, *WIDTHS}:
        sys.exit(f"{', '.join(unknown)} is none of {', '.join([*MODELS, *WIDTHS])}.")
    models, widths = ([name for name in names if name in wanted] or [*names] for names in (MODELS, WIDTHS))
    bandwidth = measure_bandwidth()
    yield Row("The memory's bandwidth", bandwidth / 1e9, "GB/s")
    for name in models:
        yield from model_rows(name, widths, bandwidth)


if __name__ == "__main__":
    finish(rows(sys.argv[1:]))
