"""From settings to a runner that is ready for its first step."""

import gc
import math
import mmap
import os
import re
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from gpu_executor.models.checkpoint import Checkpoint, RandomCheckpoint
from gpu_executor.models.collectives import ALONE, Ranks
from gpu_executor.models.config import DecoderConfig, read_config
from gpu_executor.models.decoder import Decoder
from gpu_executor.models.four_bit_checkpoint import FourBitCheckpoint
from gpu_executor.models.placing import Precision
from gpu_executor.models.quantization import FourBit
from gpu_executor.models.weights import load_weights, weight_bytes
from gpu_executor.runtime.graphs import cuda_capture
from gpu_executor.runtime.hardware import Hardware, share_cores
from gpu_executor.runtime.memory import ModelNeeds, plan_memory
from gpu_executor.runtime.pool import AdapterPool
from gpu_executor.runtime.runner import Runner
from gpu_executor.runtime.sampler import Sampler
from gpu_executor.runtime.settings import RuntimeSettings
from gpu_executor.runtime.states import StatePool, state_bytes
from gpu_executor.runtime.step import EngineLimits
from loradock.errors import FailedPrecondition
from loradock.model.description import Attention, Model
from loradock.model.families import describe
from loradock.model.shares import share_of
from loradock.model.tying import vocabulary_tensors
from loradock.model_files import ModelFiles
from loradock.settings import format_bytes
from loradock_kernels.backends import TritonOps, TwinOps
from loradock_kernels.ops import Ops
from loradock_kernels.rope import LayerCache
from loradock_kernels.sequences import LayerState
from loradock_kernels.table import RANK_BLOCK
from loradock_kernels.tuning import PAGE_TOKENS


@dataclass(frozen=True)
class Runtime:
    runner: Runner
    hardware: Hardware
    ops: Ops
    shape: Model  # this rank's share
    dtype: str
    whole: Model
    ranks: Ranks = ALONE


def start_runtime(
    settings: RuntimeSettings, host_cache: mmap.mmap, hardware: Hardware, ranks: Ranks = ALONE
) -> Runtime:
    files = ModelFiles.open(settings.model)
    config = read_config(files)
    whole = config.shape
    device = hardware.device
    precision = _precision(settings, config, hardware)
    dtype = precision.dtype
    # All ranks make the same plan: for the largest share, in the least memory.
    free = ranks.least(_free_memory(hardware) // (1 if hardware.gpu else ranks.on_this_machine), device)

    def plan(tied: bool, checkpoint: Checkpoint | None = None) -> tuple[EngineLimits, int]:
        largest = share_of(whole, 0, ranks.size)
        size = weight_bytes(replace(config, shape=largest), precision, tied, checkpoint)
        needs = ModelNeeds(largest, config.max_positions, dtype.itemsize, size)
        return plan_memory(settings, needs, hardware.gpu, free)

    plan(whole.declares_tied)  # refuses a model that cannot fit before its weights are downloaded
    checkpoint = RandomCheckpoint(device) if settings.random_weights else open_checkpoint(files, config)
    whole = describe(files.config(), checkpoint)  # now with the names that this checkpoint has
    shape = share_of(whole, ranks.rank, ranks.size)
    vocabulary = vocabulary_tensors(whole, checkpoint)
    limits, pool_bytes = plan(vocabulary.tied, checkpoint)

    if hardware.triton:
        os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")  # Triton 3.10 stops fusing multiply-adds by default
    if hardware.gpu:
        # Graphs cannot be captured on the default stream. Warm-up, capture and steps all use this one.
        torch.cuda.set_stream(torch.cuda.Stream())
    else:
        share_cores(ranks.on_this_machine)

    ops = choose_ops(hardware, precision)
    weights = load_weights(checkpoint, shape, vocabulary, precision, device)
    max_vocab_size = settings.max_vocab_size(shape.vocab_size)
    decoder = Decoder(shape, weights, ops, limits.max_model_len, max_vocab_size, ranks)
    if hardware.gpu:
        torch.cuda.empty_cache()

    host = torch.frombuffer(host_cache, dtype=torch.uint8)
    if hardware.gpu:
        _pin(host)
    pool = AdapterPool(_zeros(pool_bytes, device), host, limits.max_slots, len(shape.modules), dtype, hardware.fp8)
    kv_dtype = torch.float8_e4m3fn if settings.kv_cache_dtype == "fp8" else dtype
    caches, states = _new_caches(shape, limits, kv_dtype, device)
    sampler = Sampler(ops, limits.max_batch, max_vocab_size, device)
    max_rank = math.ceil(settings.max_rank / RANK_BLOCK) * RANK_BLOCK
    runner = Runner(decoder, sampler, pool, caches, states, shape, limits, max_rank, hardware.async_mma)
    if hardware.gpu:
        runner.prepare(cuda_capture() if settings.cuda_graphs else None)
    return Runtime(runner, hardware, ops, shape, str(dtype).removeprefix("torch."), whole, ranks)


def open_checkpoint(files: ModelFiles, config: DecoderConfig) -> Checkpoint:
    stored = config.quantization
    if isinstance(stored, FourBit):
        return FourBitCheckpoint(files.weight_files(), stored)
    return Checkpoint(files.weight_files(), stored.block if stored else None)


def _precision(settings: RuntimeSettings, config: DecoderConfig, hardware: Hardware) -> Precision:
    if settings.dtype != "auto":
        dtype = getattr(torch, settings.dtype)
    elif hardware.gpu:
        dtype = torch.float16 if config.dtype == torch.float16 else torch.bfloat16
    else:
        dtype = torch.float32  # most CPUs only emulate the 16-bit types
    quantize = settings.quantization == "fp8"
    for flag, value in (("--quantization", settings.quantization), ("--kv-cache-dtype", settings.kv_cache_dtype)):
        if value == "fp8" and not hardware.fp8:
            raise FailedPrecondition(f"{flag} fp8 needs compute capability 8.9, which the {hardware.name} lacks.")
    nf4 = settings.quantization == "nf4"
    if (nf4 and config.quantization) or (quantize and isinstance(config.quantization, FourBit)):
        raise FailedPrecondition(
            f"--quantization {settings.quantization} needs a 16-bit checkpoint, and this one is quantised already. "
            "Leave the flag out."
        )
    # The twins only simulate FP8, slowly, so they do so only when asked. Four bits give the same answers widened.
    keep_fp8 = quantize or (hardware.fp8 and hardware.triton)
    panels = not hardware.triton and dtype == torch.float32
    return Precision(dtype, keep_fp8, quantize, keep_four_bit=hardware.triton, nf4=nf4, panels=panels)


def choose_ops(hardware: Hardware, precision: Precision) -> Ops:
    if not precision.panels:
        return TritonOps() if hardware.triton else TwinOps()
    from loradock_kernels.cpu.ops import CpuOps  # which compiles, or loads what was compiled

    return CpuOps()


def _new_caches(
    shape: Model, limits: EngineLimits, kv_dtype: torch.dtype, device: torch.device
) -> tuple[list[LayerCache | LayerState], StatePool | None]:
    states = None
    if blocks := shape.delta_nets:
        states = StatePool(blocks, limits.max_batch, _zeros(limits.max_batch * state_bytes(blocks), device))
    layer_states = iter(states.layers if states else ())
    caches: list[LayerCache | LayerState] = []
    for layer in shape.layers:
        mixer = layer.mixer
        if not isinstance(mixer, Attention):
            caches.append(next(layer_states))
        elif mixer.kv_layer is not None:
            caches.append(caches[mixer.kv_layer])
        else:
            pages = limits.window_pages if limits.slides(mixer.window) else limits.kv_pages
            caches.append(_new_cache(mixer, pages, kv_dtype, device))
    return caches, states


def _new_cache(attention: Attention, pages: int, dtype: torch.dtype, device: torch.device) -> LayerCache:
    heads = (pages * PAGE_TOKENS, attention.kv_heads)
    tensors = [torch.empty((*heads, attention.head_dim), dtype=dtype, device=device) for _ in "kv"]
    if dtype == torch.float8_e4m3fn:
        tensors += [torch.empty(heads, device=device) for _ in "kv"]
    return LayerCache(*tensors)


def _free_memory(hardware: Hardware) -> int:
    if hardware.gpu:
        # What an earlier engine of this process left behind counts as free. Its graphs must not die during a capture.
        gc.collect()
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info()[0]
    available = int(re.findall(r"MemAvailable:\s*(\d+)", Path("/proc/meminfo").read_text())[0]) * 1024
    container = Path("/sys/fs/cgroup/memory.max")
    limit = container.read_text().strip() if container.exists() else ""
    return min(available, int(limit)) if limit.isdigit() else available


def _zeros(size: int, device: torch.device) -> Tensor:
    if device.type == "cpu":  # the system hands out zero pages as they are first touched
        return torch.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE), dtype=torch.uint8)
    return torch.zeros(size, dtype=torch.uint8, device=device)


def _pin(host: Tensor) -> None:
    if error := int(torch.cuda.cudart().cudaHostRegister(host.data_ptr(), len(host), 0)):
        raise FailedPrecondition(
            f"CUDA could not pin the host cache of {format_bytes(len(host))} (error {error}). Lower --host-cache-size."
        )
