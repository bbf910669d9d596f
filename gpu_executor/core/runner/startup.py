"""Starts an engine: plans the memory, loads the weights, and prepares the kernels and graphs."""

import logging
import mmap
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from gpu_executor.core.model.collectives import ALONE, Ranks
from gpu_executor.core.model.config import DecoderConfig, read_config
from gpu_executor.core.model.linear import Precision
from gpu_executor.core.model.loading.checkpoint import Checkpoint, RandomCheckpoint
from gpu_executor.core.model.loading.huge_pages import map_zeros
from gpu_executor.core.model.loading.quantization import FourBit
from gpu_executor.core.model.loading.weights import load_weights, open_checkpoint, weight_bytes
from gpu_executor.core.runner.caches import StatePool, new_caches, state_bytes
from gpu_executor.core.runner.faults import KernelFailure, KernelFault, crash_of
from gpu_executor.core.runner.graphs import cuda_capture
from gpu_executor.core.runner.hardware import Hardware, share_cores
from gpu_executor.core.runner.kernels import Kernels
from gpu_executor.core.runner.memory import ModelNeeds, plan_memory
from gpu_executor.core.runner.meter import MemoryMeter, release_memory
from gpu_executor.core.runner.pool import AdapterPool
from gpu_executor.core.runner.runtime import Runtime
from gpu_executor.core.runner.step import EngineLimits
from gpu_executor.core.runner.tower import Tower
from gpu_executor.core.runner.tower_plan import TowerPlan, plan_tower, plan_with_tower
from gpu_executor.core.runner.tuning_file import Tuned, TuningFile
from gpu_executor.protocol import ALL_KERNELS, StartupStage
from gpu_executor.settings import RuntimeSettings
from loradock.errors import FailedPrecondition
from loradock.model.families import describe
from loradock.model.shards import shard_of
from loradock.model.tying import vocabulary_tensors
from loradock.model_files import ModelFiles
from loradock.settings import GIB, format_bytes
from loradock_kernels.backends import TorchOps, TritonOps
from loradock_kernels.ops import Ops
from loradock_kernels.table import UNIT

log = logging.getLogger(__name__)

_MOST_IN_DRIVER = 2 * GIB  # for loaded kernels and NCCL's buffers


def start_runtime(
    settings: RuntimeSettings,
    host_cache: mmap.mmap,
    hardware: Hardware,
    ranks: Ranks = ALONE,
    on_stage: Callable[[StartupStage], None] = lambda stage: None,
    tuned: bool = True,
) -> Runtime:
    """Returns a runtime that is ready for its first step. With `tuned`, it takes what `loradock tune` has found."""
    files = ModelFiles.open(settings.model)
    config = read_config(files)
    whole = config.model
    device = hardware.device
    precision = _precision(settings, config, hardware)
    dtype = precision.dtype
    # All ranks make the same plan: for the largest shard, in the least memory.
    free = ranks.all_reduce_min(_free_memory(hardware) // (1 if hardware.gpu else ranks.on_this_machine), device)
    meter = MemoryMeter() if hardware.gpu else None

    def needs_of(tied: bool, checkpoint: Checkpoint | None = None) -> ModelNeeds:
        largest = shard_of(whole, 0, ranks.size)
        size = weight_bytes(replace(config, model=largest), precision, tied, checkpoint)
        return ModelNeeds(largest, config.max_positions, dtype.itemsize, size)

    # This refuses a model that cannot fit before its weights are downloaded.
    plan_memory(settings, needs_of(whole.declares_tied), hardware.gpu, free)
    if hardware.gpu:
        # Graphs cannot be captured on the default stream. Warm-up, capture and steps all use this one.
        torch.cuda.set_stream(torch.cuda.Stream())
    else:
        share_cores(ranks.on_this_machine)
    tuning_file = TuningFile.of(settings, hardware, config, dtype)
    winners = tuning_file.read() if tuned and ranks.rank == 0 else None
    kernels = _first_kernels(settings, hardware, precision, winners, ranks)

    on_stage(StartupStage.LOADING)
    checkpoint = RandomCheckpoint(device) if settings.random_weights else open_checkpoint(files, config)
    whole = describe(files.config(), checkpoint)  # now with the names that this checkpoint has
    model = shard_of(whole, ranks.rank, ranks.size)
    vocabulary = vocabulary_tensors(whole, checkpoint)
    needs = needs_of(vocabulary.tied, checkpoint)
    left = int(free * settings.gpu_memory_fraction) - needs.weight_bytes if hardware.gpu else None
    images = plan_tower(settings, files, whole, dtype.itemsize, left) if ranks.rank == 0 else TowerPlan()
    images = images._replace(reserved_bytes=ranks.all_reduce_max(images.reserved_bytes, device))
    limits, pool_bytes, images = plan_with_tower(settings, needs, images, hardware.gpu, free)
    weights = load_weights(checkpoint, model, vocabulary, precision, device)
    host = torch.frombuffer(host_cache, dtype=torch.uint8)
    tower_seconds = settings.step_seconds(hardware.gpu) / 2
    pinned = hardware.gpu and _pin(host, device)

    def allocate(limits: EngineLimits, pool_bytes: int, kernels: Kernels) -> Runtime:
        pool = AdapterPool(_zeros(pool_bytes, device), host, limits.max_slots, len(model.modules), dtype, hardware.fp8)
        kv_dtype = torch.float8_e4m3fn if settings.kv_cache_dtype == "fp8" else dtype
        states_size = limits.states * state_bytes(model.delta_nets)
        states = StatePool(model.delta_nets, limits.states, _zeros(states_size, device)) if states_size else None
        caches = new_caches(model, limits, kv_dtype, states, device)
        parts = (weights, limits, pool, caches, states, kernels)
        tower = Tower(images.checkpoint, pool, dtype, tower_seconds) if images.checkpoint else None
        return Runtime(
            settings, hardware, ranks, whole, model, *parts, tuning_file, pinned, on_stage, tower, images.refusal
        )

    if meter:
        # Graphs hold the caches' addresses, so they are measured on one page and one state before those are sized.
        one_page = replace(limits, kv_pages=1, window_pages=min(limits.window_pages, 1), states=min(limits.states, 1))
        kernels, graph_bytes = _rehearse(allocate(one_page, UNIT, kernels))
        release_memory()
        loaded = max(meter.growth(_MOST_IN_DRIVER) - needs.weight_bytes, 0)
        overhead = ranks.all_reduce_max(graph_bytes + loaded, device)
        limits, pool_bytes, images = plan_with_tower(settings, needs, images, True, free, overhead)
    runtime = allocate(limits, pool_bytes, kernels)
    if runtime.tower and settings.images == "on":
        runtime.tower.is_loaded(timeout=None)
    return runtime.prepared()


def _rehearse(runtime: Runtime) -> tuple[Kernels, int]:
    """Returns the kernels that compile, and the memory that their graphs will take."""
    sizes = [0]

    def measure(runtime: Runtime) -> None:
        sizes.append(runtime.runner.measure_graphs(cuda_capture(), MemoryMeter()))

    runtime.on_stage(StartupStage.COMPILING)
    return runtime.prepared(StartupStage.MEASURING, measure).kernels, sizes[-1]


def _first_kernels(
    settings: RuntimeSettings, hardware: Hardware, precision: Precision, tuned: Tuned | None, ranks: Ranks
) -> Kernels:
    """Returns the kernels to try first. All ranks take rank 0's tuned settings, which shape the inputs it sends."""
    ops: Ops = TritonOps() if hardware.triton else TorchOps()
    problem = "--kernels torch asks for it" if settings.kernels == "torch" else hardware.launcher_problem
    if not problem:
        try:
            ops = choose_ops(hardware, precision)
        except Exception as error:  # Numba's errors share no other class
            problem = crash_of("compiling the CPU's kernels", error)
    gathered = ranks.all_gather([problem, tuned], hardware.device)
    problem = next((problem for problem, _ in gathered if problem), None)
    if problem and settings.kernels == "triton":
        raise KernelFailure.of([KernelFault(ALL_KERNELS, problem)])
    kernels = Kernels(ops, hardware.chip, precision.dtype, tuned=gathered[0][1])
    return kernels.on_torch(problem) if problem else kernels


def _precision(settings: RuntimeSettings, config: DecoderConfig, hardware: Hardware) -> Precision:
    if settings.dtype != "auto":
        dtype = getattr(torch, settings.dtype)
    elif hardware.gpu:
        # Gemma's activations overflow float16, whatever a converted checkpoint says.
        half = config.dtype == torch.float16 and not config.model.model_type.startswith("gemma")
        dtype = torch.float16 if half else torch.bfloat16
    else:
        dtype = torch.float32  # most CPUs only emulate the 16-bit types
    quantize = settings.quantization == "fp8"
    for flag, value in (("--quantization", settings.quantization), ("--kv-cache-dtype", settings.kv_cache_dtype)):
        if value == "fp8" and not hardware.fp8:
            raise FailedPrecondition(f"{flag} fp8 needs compute capability 8.9, which the {hardware.name} lacks.")
    nf4_experts = settings.quantization == "nf4-experts"
    nf4 = settings.quantization == "nf4" or nf4_experts
    int8 = settings.quantization == "int8"
    panels = not hardware.triton and dtype == torch.float32
    if int8 and hardware.triton:
        raise FailedPrecondition("--quantization int8 is for CPUs. On a GPU, use fp8, nf4 or a 4-bit checkpoint.")
    if int8 and not panels:
        raise FailedPrecondition(f"--quantization int8 computes in float32. Leave out --dtype {settings.dtype}.")
    if ((nf4 or int8) and config.quantization) or (quantize and isinstance(config.quantization, FourBit)):
        raise FailedPrecondition(
            f"--quantization {settings.quantization} needs a 16-bit checkpoint, and this one is quantised already. "
            "Leave the flag out."
        )
    round_inputs = panels and settings.dtype == "auto"
    return Precision(
        dtype,
        keep_fp8=quantize or (hardware.fp8 and hardware.triton),  # torch only simulates it, slowly
        quantize=quantize,
        keep_four_bit=hardware.triton,
        nf4=nf4,
        nf4_experts=nf4_experts,
        panels=panels,
        int8=int8,
        int8_head=int8 or (nf4 and round_inputs),  # in 16 bits, a small model's head takes half of each step
        round_inputs=round_inputs,
    )


def choose_ops(hardware: Hardware, precision: Precision) -> Ops:
    if not precision.panels:
        return TritonOps() if hardware.triton else TorchOps()
    from loradock_kernels.cpu.ops import CpuOps  # late, since a GPU needs no Numba

    return CpuOps()


def _free_memory(hardware: Hardware) -> int:
    if hardware.gpu:
        release_memory()  # what an earlier engine of this process left behind counts as free
        return torch.cuda.mem_get_info()[0]
    available = int(re.findall(r"MemAvailable:\s*(\d+)", Path("/proc/meminfo").read_text())[0]) * 1024
    container = Path("/sys/fs/cgroup/memory.max")
    limit = container.read_text().strip() if container.exists() else ""
    return min(available, int(limit)) if limit.isdigit() else available


def _zeros(size: int, device: torch.device) -> Tensor:
    if device.type == "cpu":
        return map_zeros(size)
    return torch.zeros(size, dtype=torch.uint8, device=device)


def _pin(host: Tensor, device: torch.device) -> bool:
    """Returns whether CUDA took the host cache. Docker on WSL2, for one, refuses."""
    error = int(torch.cuda.cudart().cudaHostRegister(host.data_ptr(), len(host), 0))
    if error:
        with suppress(RuntimeError):  # CUDA keeps the error, and torch raises it after the next launch
            torch.ones(1, device=device)
        message = "CUDA could not pin the host cache of %s (error %d), so adapters load more slowly and hold up steps."
        log.warning(message, format_bytes(len(host)), error)
    return not error
