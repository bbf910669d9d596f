"""Starts the real runtime for a GPU that is not there: `python -m tests.support.compile_check CAPABILITY CASE`.

With `--disassemble`, it also counts each kernel's instructions.

Tensors live on torch's meta device, which holds no values, so any read of one on the host fails. Each launch goes
through Triton's own compiler and launcher to a stand-in driver, which checks its arguments. Prints JSON: the machine
code of what was compiled at start, and the names of what was compiled afterwards, under traffic.
"""

import json
import mmap
import sys
import tempfile
from array import array
from dataclasses import replace
from pathlib import Path
from unittest import mock

import torch

from gpu_executor.core.model.collectives import Ranks
from gpu_executor.core.model.loading.checkpoint import RandomCheckpoint
from gpu_executor.core.model.loading.stored_codes import StoredCodes
from gpu_executor.core.runner import startup
from gpu_executor.core.runner.faults import KernelFault
from gpu_executor.core.runner.hardware import Hardware
from gpu_executor.core.runner.step import Chunk, History, Score, StateRoute, Step
from gpu_executor.protocol import Sampling
from gpu_executor.settings import RuntimeSettings
from loradock.settings import GIB
from loradock_kernels.code_tables import E2M1, INT4
from loradock_kernels.matmul import Matrices
from loradock_kernels.names import CUDNN_ATTENTION, SCALED_MM, WIDENED_FOUR_BIT
from testkit.shapes import (
    BOTH_MIXERS,
    BOTH_WINDOWS,
    GEMMA3_27B,
    GEMMA4_26B_A4B,
    GEMMA4_31B,
    GEMMA4_E2B,
    GPT_OSS_20B,
    LLAMA_8B,
    LLAMA_70B,
    MINISTRAL3_8B,
    PHI4_MINI_4B,
    QWEN3_5_27B,
    QWEN3_5_35B_A3B,
    QWEN3_30B_A3B,
    SMOLLM2_135M,
    write_config,
)
from tests.support.launcher import absent_gpu
from tests.support.machine_code import describe

FP8 = {"quantization": "fp8", "kv_cache_dtype": "fp8"}
SHARING = {
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
}
CASES = {
    "dense": (LLAMA_8B, {}),
    "dense-fp16": (LLAMA_8B | {"model_type": "mistral"}, {"dtype": "float16"}),
    "dense-fp32": (LLAMA_8B, {"dtype": "float32"}),
    "dense-fp8": (LLAMA_8B, FP8),
    "dense-blocks": (LLAMA_8B, {}),
    "dense-nf4": (LLAMA_8B, {"quantization": "nf4"}),
    "dense-nf4-fp32": (LLAMA_8B, {"quantization": "nf4", "dtype": "float32"}),
    "dense-act-order": (LLAMA_8B, {"dtype": "float16"}),
    "dense-nvfp4": (LLAMA_8B, {}),
    "70b-fp8": (LLAMA_70B, {"quantization": "fp8"}),
    "70b-ranks": (LLAMA_70B, {"tensor_parallel": 8}),
    "experts-ranks": (QWEN3_30B_A3B, FP8 | {"tensor_parallel": 4}),
    "demo": (SMOLLM2_135M, {}),
    "experts": (QWEN3_30B_A3B, {}),
    "experts-fp8": (QWEN3_30B_A3B, FP8),
    "experts-blocks": (QWEN3_30B_A3B, {}),
    "hybrid": (QWEN3_5_27B | BOTH_MIXERS, {}),
    "hybrid-fp8": (QWEN3_5_27B | BOTH_MIXERS, FP8),
    "hybrid-experts": (QWEN3_5_35B_A3B | BOTH_MIXERS, {}),
    "experts-act-order": (QWEN3_30B_A3B, {"dtype": "float16"}),
    "gemma3": (GEMMA3_27B | BOTH_WINDOWS, {}),
    "gemma4": (GEMMA4_31B, {}),
    "gemma4-fp8": (GEMMA4_31B, FP8),
    "gemma4-small": (GEMMA4_E2B | SHARING, {}),
    "gemma4-experts": (GEMMA4_26B_A4B, {}),
    "gpt_oss-mxfp4": (GPT_OSS_20B, {}),
    "ministral3": (MINISTRAL3_8B, {}),
    "phi4": (PHI4_MINI_4B, {}),
    "odd-widths": (
        LLAMA_8B | {"model_type": "qwen2", "hidden_size": 672, "num_attention_heads": 7, "num_key_value_heads": 1},
        {},
    ),
}


class BlockCheckpoint(RandomCheckpoint):
    def matrices(self, name, *shape):
        if "_proj" not in name:
            return super().matrices(name, *shape)
        weight = torch.empty((1, *shape), dtype=torch.float8_e4m3fn, device="meta")
        return Matrices(weight, torch.empty((1, shape[1] // 128, shape[0]), device="meta"), 128)


class ActOrderCheckpoint(RandomCheckpoint):
    def matrices(self, name, *shape):
        if "_proj" not in name:
            return super().matrices(name, *shape)
        stored = made_up_codes(INT4, 128, *shape)
        return replace(stored, zeros=stored.scales, order=torch.arange(stored.columns).flip(0))


class Nvfp4Checkpoint(RandomCheckpoint):
    def matrices(self, name, *shape):
        return made_up_codes(E2M1, 16, *shape) if "_proj" in name else super().matrices(name, *shape)


class Mxfp4Checkpoint(RandomCheckpoint):
    def matrices(self, name, *shape):
        return made_up_codes(E2M1, 32, *shape) if ".experts." in name else super().matrices(name, *shape)


def made_up_codes(table, span, rows, columns):
    codes = torch.empty((rows, columns), dtype=torch.uint8, device="meta")
    scales = torch.empty((rows, columns // span), device="meta")
    return StoredCodes(columns, lambda piece, device: codes[piece], table, span, scales)


CHECKPOINTS = {
    "blocks": BlockCheckpoint,
    "act-order": ActOrderCheckpoint,
    "nvfp4": Nvfp4Checkpoint,
    "mxfp4": Mxfp4Checkpoint,
}


class AbsentRanks(Ranks):
    def all_reduce(self, tensor):
        pass

    def broadcast(self, tensor):
        pass

    def all_reduce_min(self, value, device):
        return value

    def all_gather(self, value, device):
        return [value]


def traffic(runner, has_experts):
    """Steps of every kind and of awkward sizes, with no graphs to pad them."""
    pages = array("i", range(512))
    everything = Sampling(1, temperature=0.7, top_k=5, repetition_penalty=1.2, top_logprobs=3)
    samplings = [Sampling(1), everything, Sampling(1, temperature=1, top_p=0.9), Sampling(1, presence_penalty=1)]
    mixes = [[1] * n for n in (1, 3, 17, 64)] + [[2], [1, 1, 129], [513], [1] * 63 + [2001], [4097]]
    adapters = [([-1], False), ([-1, 0, 5], False), (range(64), False), (range(64), True)]
    for number, lengths in enumerate(mixes):
        for turn, (slots, extras) in enumerate(adapters):
            sampling = samplings[(number + turn) % len(samplings)]
            chunks = []
            for row, length in enumerate(lengths):
                targets = [7] * min(length - 1, 130) if sampling.top_k else ()
                slot = slots[row % len(slots)]
                chunks.append(
                    Chunk(
                        slot,
                        row,
                        2500 if length > 2000 else 3,
                        [7] * length,
                        pages,
                        sampling,
                        History([1], []),
                        pages,
                        states=StateRoute(row, row),
                        readout=Score(targets) if targets else None,
                    )
                )
            runner.sample(runner.forward(Step(sorted(chunks), extras, experts=has_experts and slots[0] == 0)))
    for count, drafts in ((1, 1), (3, 6), (64, 2)):
        chunks = [
            Chunk(row, row, 3, [7], pages, samplings[row % 4], None, pages, states=StateRoute(row, row))
            for row in range(count)
        ]
        runner.sample(runner.forward(Step([chunk.with_drafts([7] * drafts) for chunk in chunks], extras=count == 3)))


def main(capability, case, disassemble):
    config, settings = CASES[case]
    hardware = Hardware.card(torch.device("meta"), "absent", divmod(capability, 10))
    libraries = {CUDNN_ATTENTION, *hardware.libraries, *[SCALED_MM] * (capability == 90)}  # as with torch's CUDA build
    hardware = replace(hardware, libraries=frozenset(libraries))
    with (
        tempfile.TemporaryDirectory() as folder,
        absent_gpu(capability) as gpu,
        mock.patch.object(torch, "get_device_module", lambda device: torch.cpu),
        mock.patch.object(startup, "_free_memory", lambda hardware: 80 * GIB),
        mock.patch.object(startup, "RandomCheckpoint", CHECKPOINTS.get(case.partition("-")[2], RandomCheckpoint)),
        mock.patch("gpu_executor.core.runner.sampler.download", lambda tensor: tensor),
        mock.patch("gpu_executor.core.runner.readouts.download", lambda tensor: tensor),
        # Sizes between these compile nothing new, or the traffic would show it.
        mock.patch("gpu_executor.core.runner.graphs._DECODE_SIZES", (1,)),
        mock.patch("gpu_executor.core.runner.graphs._MIXED_SIZES", (32, 128, 2048)),
    ):
        write_config(Path(folder), config if "layer_types" in config else config | {"num_hidden_layers": 2})
        options = {"dtype": "bfloat16", "random_weights": True, "max_step_tokens": 8192} | settings
        size = settings.get("tensor_parallel", 1)
        ranks = AbsentRanks(0, size, group="absent" if size > 1 else None)
        runtime = startup.start_runtime(RuntimeSettings(model=folder, **options), mmap.mmap(-1, 4096), hardware, ranks)
        runtime.runner.prepare(None)
        # Where a library fails, our own kernel takes its place.
        own = runtime.kernels.after([KernelFault(name, "") for name in (*libraries, WIDENED_FOUR_BIT)])
        runtime.runner.with_settings_of(own).prepare(None)
        at_start = {kernel.hash: kernel for kernel, _ in gpu.launches}
        traffic(runtime.runner, bool(runtime.model.expert_layers))
    afterwards = {kernel.name for kernel, _ in gpu.launches if kernel.hash not in at_start}
    print(json.dumps({"at_start": describe([*at_start.values()], disassemble), "afterwards": [*afterwards]}))


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2], "--disassemble" in sys.argv)
