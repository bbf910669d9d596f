"""Starts the real runtime for a GPU that is not there: `python -m tests.support.compile_check CAPABILITY CASE`.

Tensors live on torch's meta device, which holds no values, so any read of one on the host fails. Each launch goes
through Triton's own specialisation and compiler, and stops short of running. Prints JSON: what was compiled at start,
and what was compiled afterwards, under traffic.
"""

import json
import mmap
import sys
import tempfile
from array import array
from pathlib import Path
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from gpu_executor.models.checkpoint import RandomCheckpoint
from gpu_executor.runtime import startup
from gpu_executor.runtime.settings import RuntimeSettings
from gpu_executor.runtime.step import Chunk, History, Sampling, Step
from loradock.settings import GIB
from loradock_kernels.matmul import Matrices
from tests.support.shapes import LLAMA_8B, QWEN3_30B_A3B, write_config

CASES = {
    "dense": (LLAMA_8B, {"dtype": "bfloat16"}),
    "dense-fp16": (LLAMA_8B | {"model_type": "mistral"}, {"dtype": "float16"}),
    "dense-fp32": (LLAMA_8B, {"dtype": "float32"}),
    "dense-fp8": (LLAMA_8B, {"dtype": "bfloat16", "quantization": "fp8"}),
    "experts": (QWEN3_30B_A3B, {"dtype": "bfloat16"}),
    "experts-blocks": (QWEN3_30B_A3B, {"dtype": "bfloat16"}),
    "odd-widths": (
        LLAMA_8B | {"model_type": "qwen2", "hidden_size": 672, "num_attention_heads": 7, "num_key_value_heads": 1},
        {"dtype": "bfloat16"},
    ),
}


class BlockCheckpoint(RandomCheckpoint):
    def matrices(self, name, *shape):
        if "_proj" not in name:
            return super().matrices(name, *shape)
        weight = torch.empty((1, *shape), dtype=torch.float8_e4m3fn, device="meta")
        return Matrices(weight, torch.empty((1, shape[1] // 128, shape[0]), device="meta"), 128)


class AbsentGpu:
    def __init__(self, capability):
        self.get_current_target = lambda: GPUTarget("cuda", capability, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def traffic(runner):
    """Steps of every kind and of awkward sizes, with no graphs to pad them."""
    pages = array("i", range(512))
    everything = Sampling(1, temperature=0.7, top_k=5, repetition_penalty=1.2, top_logprobs=3)
    mixes = [[1] * n for n in (1, 3, 16, 17, 33, 64)] + [[2], [17], [1, 1, 129], [513], [1] * 63 + [2001], [4097]]
    for lengths in mixes:
        for slots, extras in (([-1], False), ([-1, 0, 5], False), ([1, 2], True)):
            for sampling in (Sampling(1), everything):
                chunks = []
                for row, length in enumerate(lengths):
                    history, targets = (History([1], []), [7] * min(length - 1, 130)) if sampling.top_k else (None, ())
                    chunks.append(
                        Chunk(slots[row % len(slots)], row, 3, [7] * length, pages, sampling, history, targets)
                    )
                runner.launch(Step(sorted(chunks), extras))


def main(capability, case):
    config, settings = CASES[case]
    compiled = {}
    run = triton.JITFunction.run

    def compile_only(self, *args, grid, warmup, **kwargs):
        assert all(0 < size <= limit for size, limit in zip(grid, (2**31 - 1, 65535, 65535), strict=False)), grid
        kernel = run(self, *args, grid=grid, warmup=True, **kwargs)
        compiled[kernel.hash] = {"name": kernel.name, "shared": kernel.metadata.shared}

    triton.runtime.driver.set_active(AbsentGpu(capability))
    hardware = startup.Hardware(torch.device("meta"), "absent", triton=True, fp8=capability >= 89)
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(triton.JITFunction, "run", compile_only),
        mock.patch.object(torch, "get_device_module", lambda device: torch.cpu),
        mock.patch.object(startup, "_free_memory", lambda hardware: 80 * GIB),
        mock.patch.object(startup, "RandomCheckpoint", BlockCheckpoint if "blocks" in case else RandomCheckpoint),
        mock.patch("gpu_executor.runtime.runner.download", lambda tensor: tensor),
        mock.patch("gpu_executor.runtime.sampler.download", lambda tensor: tensor),
    ):
        write_config(Path(folder), config | {"num_hidden_layers": 2})
        settings = RuntimeSettings(model=folder, random_weights=True, max_step_tokens=8192, **settings)
        runner = startup.start_runtime(settings, mmap.mmap(-1, 4096), hardware).runner
        runner.prepare(None)
        at_start = len(compiled)
        traffic(runner)
    kernels = list(compiled.values())
    print(json.dumps({"at_start": kernels[:at_start], "afterwards": kernels[at_start:]}))


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
