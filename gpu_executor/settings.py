"""Declares the engine's settings: the model, how the device's memory is divided, and how slots are given out."""

import math
from dataclasses import dataclass
from typing import Literal

from loradock.model.shards import MAX_RANKS
from loradock.settings import GIB, Bytes, setting

DeviceChoice = Literal["auto", "cuda", "cpu"]

_LOGIT_ALIGNMENT = 64  # a row then starts on a cache line, and is whole words of a token mask
_CPU_IMAGE_TOKENS = 2560  # a full HD screenshot has 2,040 on Qwen, whose tower's time grows with their square
_GPU_STEP_SECONDS = 60.0
_CPU_STEP_SECONDS = 600.0  # a full step of a large model takes minutes there


@dataclass(frozen=True, kw_only=True)
class RuntimeSettings:
    model: str = setting("The base model: a folder, a Hugging Face id or ID@REVISION.")
    device: DeviceChoice = setting(
        "Where the model runs. auto uses the GPU if there is one, and stops if that GPU is unusable.", "auto"
    )
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = setting(
        "The model's type. auto is the checkpoint's 16-bit type on a GPU (for Gemma always bfloat16). On a CPU it "
        "is float32, with 8-bit inputs to weights of int8 or 4 bits.",
        "auto",
    )
    quantization: Literal["none", "fp8", "int8", "nf4", "nf4-experts"] = setting(
        "Quantises a 16-bit checkpoint as it loads. fp8 is for GPUs, and int8 for CPUs. nf4 makes the base that QLoRA "
        "trains against. nf4-experts also quantises the experts.",
        "none",
    )
    kv_cache_dtype: Literal["auto", "fp8"] = setting(
        "The KV cache's type. auto follows --dtype. fp8 holds nearly twice the tokens, and changes answers a little.",
        "auto",
    )
    max_slots: int = setting("Adapters on the device at once.", 64, minimum=1, maximum=16384)
    max_batch: int = setting("Requests in one step.", 64, minimum=1, maximum=1024)
    max_step_tokens: int | None = setting(
        "Tokens in one step; longer prompts run in chunks. Default: 8192 on a GPU with room to spare, 512 on a CPU.",
        None,
        minimum=1,
        maximum=65536,
    )
    max_model_len: int | None = setting("Tokens of prompt plus answer. Default: the model's limit.", None, minimum=2)
    max_rank: int = setting("The highest rank of an adapter.", 256, minimum=1, maximum=4096)
    max_added_tokens: int = setting(
        "Tokens that an adapter may add to the vocabulary; rounded up a little.", 256, minimum=0, maximum=1 << 20
    )
    pool_size: Bytes | None = setting(
        "Device memory for adapters. Default: a quarter of what the weights leave on a GPU, 2GiB on a CPU.",
        None,
        minimum=1,
    )
    kv_cache_size: Bytes | None = setting(
        "Device memory for keys and values. Default: what is left on a GPU, 2GiB on a CPU.", None, minimum=1
    )
    state_cache_size: Bytes | None = setting(
        "Device memory for the recurrent states of Qwen3.5 and later, live and saved. Default: up to half of what "
        "the weights and adapters leave.",
        None,
        minimum=1,
    )
    prefix_cache: bool = setting("Reuse the keys, values and recurrent states of repeated prompt prefixes.", True)
    speculation: bool = setting(
        "Draft tokens and check several in one step, where that is measured to be faster.", True
    )
    images: Literal["auto", "on", "off"] = setting(
        "auto keeps room for a vision tower if there is enough, and loads it for the first image. on loads it at "
        "start. off refuses images.",
        "auto",
    )
    max_image_tokens: int | None = setting(
        "Tokens that one image may take. Default: 2560 on a CPU, and any number on a GPU.", None, minimum=1
    )
    image_cache_size: Bytes = setting("Host memory for the vision tower's outputs.", Bytes(GIB), minimum=0)
    gpu_memory_fraction: float = setting("The fraction of the GPU's free memory to use.", 0.92, minimum=0.01, maximum=1)
    kernels: Literal["auto", "triton", "torch"] = setting(
        "If a kernel fails at start, auto replaces it and triton stops. torch uses none of our kernels.", "auto"
    )
    tuning_dir: str | None = setting(
        "The folder of the files that `loradock tune` writes. Default: ~/.cache/loradock/tuning.", None
    )
    cuda_graphs: bool = setting("Replay steps from CUDA graphs, or on a CPU from recordings.", True)
    self_check: bool | None = setting(
        "Compare the kernels and graphs with a plain reference before serving. Default: on with a GPU.", None
    )
    random_weights: bool = setting("Make up the weights instead of reading them, for benchmarks.", False)
    tensor_parallel: int = setting(
        "Ranks that share the model: one process and one GPU each.", 1, minimum=1, maximum=MAX_RANKS
    )
    local_ranks: int | None = setting(
        "How many ranks run on this machine; `loradock rank` runs the others. Default: all.",
        None,
        minimum=1,
        maximum=MAX_RANKS,
    )
    rendezvous: str | None = setting(
        "HOST:PORT of this machine, on a private network, at which the other ranks join. Default: loopback.", None
    )
    join_timeout: float = setting("Seconds to wait for all ranks to join.", 600.0, minimum=1, maximum=86400)
    step_timeout: float | None = setting(
        "Seconds for which the engine or a rank may be silent before it counts as hung. Default: 60 on a GPU, 600 on a "
        "CPU.",
        None,
        minimum=1,
        maximum=86400,
    )

    @property
    def ranks_here(self) -> int:
        return self.local_ranks or self.tensor_parallel

    def step_seconds(self, gpu: bool) -> float:
        return self.step_timeout or (_GPU_STEP_SECONDS if gpu else _CPU_STEP_SECONDS)

    def image_tokens(self, gpu: bool) -> int | None:
        return self.max_image_tokens or (None if gpu else _CPU_IMAGE_TOKENS)

    def wants_self_check(self, gpu: bool) -> bool:
        return gpu if self.self_check is None else self.self_check

    def max_vocab_size(self, base_size: int) -> int:
        """Returns the width of every row of logits."""
        return math.ceil((base_size + self.max_added_tokens) / _LOGIT_ALIGNMENT) * _LOGIT_ALIGNMENT


@dataclass(frozen=True, kw_only=True)
class EngineSettings(RuntimeSettings):
    eviction: Literal["lru", "fifo"] = setting("Which idle adapter gives up its slot.", "lru")
    slot_wait: float = setting(
        "Seconds that a request waits for a slot before a busy one is closed to new requests.", 1.0, minimum=0
    )
    slot_drain: float = setting(
        "Seconds that a closed slot's requests get to finish before they are preempted.", 10.0, minimum=0.1
    )
