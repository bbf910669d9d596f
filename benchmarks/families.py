"""Runs `loradock check` on two layers of every family at its real widths, several at once on one card.

Each check's report stays beside the charts, as FAMILY.json with its log.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.report import OUT, Row, finish
from gpu_executor.core.runner.hardware import find_hardware
from testkit import shapes

AT_ONCE = int(os.environ.get("WORKERS") or 8)  # each takes up to 8 GB of the card
SECONDS = 280  # for all checks together, so that a hung one leaves the later benchmarks their time
# The step is just long enough for cuDNN, and the batch for the vector kernels.
LIMITS = ("--max-step-tokens=2112", "--max-batch=24", "--max-rank=64", "--pool-size=1GiB", "--kv-cache-size=1GiB")
FP8 = ("--quantization=fp8", "--kv-cache-dtype=fp8")
# torch's own allocator hides a stray access inside its large blocks, and graphs cannot run without it.
SANITIZER = ("compute-sanitizer", "--error-exitcode=1", "--report-api-errors=no", "--log-file")
UNCACHED = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}


class Case(NamedTuple):
    config: dict[str, Any]
    flags: tuple[str, ...] = ()
    sanitized: bool = False


_MIXTURE = {"num_local_experts": 8, "num_experts_per_tok": 2}
CASES = {
    "sanitized": Case(shapes.SMOLLM2_135M, ("--no-cuda-graphs", "--max-step-tokens=576"), sanitized=True),
    "llama": Case(shapes.LLAMA_8B | {"max_position_embeddings": 131072}),
    "llama-fp8": Case(shapes.LLAMA_8B, FP8),
    "llama-nf4": Case(shapes.LLAMA_8B, ("--quantization=nf4",)),
    "qwen3_moe": Case(shapes.QWEN3_30B_A3B),
    "qwen3_5": Case(shapes.QWEN3_5_9B | shapes.BOTH_MIXERS),
    "qwen3_5_moe": Case(shapes.QWEN3_5_35B_A3B | shapes.BOTH_MIXERS),
    "gemma3": Case(shapes.GEMMA3_27B | shapes.BOTH_WINDOWS),
    "gemma4": Case(shapes.GEMMA4_26B_A4B),
    "gpt_oss-nf4": Case(shapes.GPT_OSS_20B, ("--quantization=nf4-experts",)),
    "qwen3": Case(shapes.QWEN3_32B),
    "qwen2": Case(shapes.LLAMA_8B | {"model_type": "qwen2"}, ("--dtype=float16",)),
    "mistral": Case(shapes.LLAMA_8B | {"model_type": "mistral", "sliding_window": 4096}),
    "mixtral-fp8": Case(shapes.LLAMA_8B | _MIXTURE | {"model_type": "mixtral"}, FP8),
    "ministral3": Case(shapes.MINISTRAL3_8B),
    "phi4": Case(shapes.PHI4_MINI_4B),
    "granite": Case(shapes.LLAMA_8B | {"model_type": "granite", "residual_multiplier": 0.22}),
    "granitemoe": Case(shapes.LLAMA_8B | _MIXTURE | {"model_type": "granitemoe", "intermediate_size": 512}),
}
REHEARSAL = {"tiny": Case(shapes.TINY, ("--max-step-tokens=32", "--max-batch=2"))}


def check(name: str, case: Case, deadline: float) -> Row:
    sanitizer = [*SANITIZER, str(OUT / f"{name}.sanitizer.log")] if case.sanitized else []
    if sanitizer and not shutil.which(sanitizer[0]):
        return Row(f"Self-check, {name}", 1, "failures", 0, remark=f"{sanitizer[0]} is not on PATH")
    with tempfile.TemporaryDirectory() as folder, (OUT / f"{name}.log").open("w") as log:
        model = shapes.write_config(Path(folder), case.config | {"num_hidden_layers": 2})
        arguments = ["check", f"--model={model}", "--random-weights", "--json", *LIMITS, *case.flags]
        limit = ["timeout", "--signal=KILL", f"{max(deadline - time.monotonic(), 0.1):.1f}"]  # it ends the children too
        command = [*limit, *sanitizer, sys.executable, "-m", "loradock_cli", *arguments]
        environment = os.environ | (UNCACHED if sanitizer else {})
        done = subprocess.run(command, env=environment, stdout=subprocess.PIPE, stderr=log)
    (OUT / f"{name}.json").write_bytes(done.stdout)
    try:
        report = json.loads(done.stdout)
    except ValueError:
        return Row(f"Self-check, {name}", 1, "failures", 0, remark=f"it crashed or ran out of time: see {log.name}")
    remark = "; ".join(report["mismatches"]) or report["failure"] or f"passed in {report['seconds']:.1f} s"
    if report["passed"] and done.returncode:
        remark = f"the sanitizer found errors: see {sanitizer[-1]}"
    return Row(
        f"Self-check, {name}", max(len(report["mismatches"]), bool(done.returncode)), "failures", 0, remark=remark
    )


def rows() -> Iterator[Row]:
    hardware = find_hardware("auto")
    cases = CASES if hardware.gpu else REHEARSAL
    cases = {name: case for name, case in cases.items() if hardware.fp8 or case.flags != FP8}
    OUT.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(AT_ONCE) as threads:
        yield from threads.map(partial(check, deadline=time.monotonic() + SECONDS), cases, cases.values())


if __name__ == "__main__":
    finish(rows())
