"""Runs llama.cpp's server and its quantiser, as scripts/build_llama_cpp.sh builds them."""

import json
import os
import subprocess
import urllib.request
from collections.abc import Sequence
from pathlib import Path

from tokenizers import Tokenizer

from benchmarks.workloads import Request
from testkit.programs import TOOLS
from testkit.services import Server

PEER = Path(os.environ.get("LLAMA_SERVER") or TOOLS / "llama.cpp/build/bin/llama-server")
CORES = len(os.sched_getaffinity(0))

_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def quantize(source: Path, target: Path, width: str) -> None:
    subprocess.run(
        [PEER.with_name("llama-quantize"), source, target, width, str(CORES)], check=True, capture_output=True
    )


class LlamaServer(Server):
    def __init__(self, base: Path, adapters: list[Path], tokenizer: Tokenizer, flags: Sequence[str] = ()) -> None:
        super().__init__()
        self._flags = ["--model", str(base), *(["--lora", ",".join(map(str, adapters))] if adapters else []), *flags]
        self._adapters = len(adapters)
        # It fails a request whose text is not UTF-8, so the tokens that are part of a character are ruled out.
        pieces = tokenizer.decode_batch([[token] for token in range(tokenizer.get_vocab_size())])
        self._ruled_out = [[token, False] for token, piece in enumerate(pieces) if "\N{REPLACEMENT CHARACTER}" in piece]

    def command(self) -> list[str]:
        sizes = f"--threads {CORES} --parallel 16 --ctx-size 20480 --cache-ram 0"
        return [str(PEER), *self._flags, *f"{sizes} --offline --host 127.0.0.1 --port {self.port}".split()]

    def ready(self) -> bool:
        try:
            return bool(self.ask(Request(None, [1], 1)))
        except OSError:
            return False

    def ask(self, request: Request) -> list[int]:
        body = {
            "prompt": request.prompt,
            "n_predict": request.max_tokens,
            "lora": [{"id": number, "scale": int(number == request.adapter)} for number in range(self._adapters)],
            "temperature": 0,
            "top_k": 1,
            "logit_bias": self._ruled_out,
            "ignore_eos": True,
            "cache_prompt": False,
            "return_tokens": True,
        }
        with _direct.open(f"http://{self.address}/completion", json.dumps(body).encode(), 600) as reply:
            return json.load(reply)["tokens"]
