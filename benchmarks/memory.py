"""The memory of `loradock serve` on a CPU, for a GPTQ checkpoint with random weights of Llama 3.1 8B's shape.

It adds up the server's processes ten times a second, from the start to the end of an answer. Pages of the checkpoint's
files are left out, since the system drops them when it needs the room.
"""

import re
import tempfile
import threading
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil
import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.report import Row, finish, seconds
from testkit.shapes import LLAMA_8B, write_config
from testkit.stack import Loradock

GROUP = 128
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "sym": False, "desc_act": False}
PROMPT, ANSWER = 128, 24


def write_checkpoint(folder: Path) -> Path:
    with torch.device("meta"):
        parameters = dict(AutoModelForCausalLM.from_config(AutoConfig.for_model(**LLAMA_8B)).named_parameters())
    tensors = {}
    for name, parameter in parameters.items():
        if not name.endswith("_proj.weight"):
            tensors[name] = torch.empty(parameter.shape, dtype=torch.half).uniform_(-0.03, 0.03).add_("norm" in name)
            continue
        module, (rows, columns) = name.removesuffix("weight"), parameter.shape
        tensors[f"{module}qweight"] = torch.randint(-(2**31), 2**31, (columns // 8, rows), dtype=torch.int32)
        tensors[f"{module}qzeros"] = torch.full((columns // GROUP, rows // 8), 0x76767676, dtype=torch.int32)
        tensors[f"{module}scales"] = torch.full((columns // GROUP, rows), 0.003, dtype=torch.half)
    write_config(folder, LLAMA_8B | {"dtype": "float16", "quantization_config": GPTQ})
    save_file(tensors, folder / "model.safetensors")
    return folder


def memory_below(process: psutil.Process) -> int:
    total = 0
    for child in process.children(recursive=True):
        with suppress(OSError):
            status = Path(f"/proc/{child.pid}/status").read_text()
            total += 1024 * sum(map(int, re.findall(r"Rss(?:Anon|Shmem):\s*(\d+)", status)))
    return total


def rows(folder: Path) -> Iterator[Row]:
    server = Loradock("serve", model=write_checkpoint(folder / "model"), device="cpu", data_dir="data")
    server.env = {}
    sizes, done = [0], threading.Event()

    def watch() -> None:
        while not done.wait(0.1):
            sizes.append(memory_below(psutil.Process()))

    threading.Thread(target=watch, daemon=True).start()
    yield Row("Starting", seconds(server.start), "s")
    with server, server.client() as client:
        first, whole = (
            seconds(partial(client.generate, [*range(length, length + PROMPT)], max_tokens=length, ignore_eos=True))
            for length in (1, ANSWER + 1)
        )
        done.set()
    yield Row(f"Prefill of {PROMPT} tokens", PROMPT / first, "tokens/s")
    yield Row("Decoding", ANSWER / (whole - first), "tokens/s")
    yield Row("Peak memory", max(sizes) / 1e9, "GB", at_most=7)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        finish(rows(Path(temporary)))
