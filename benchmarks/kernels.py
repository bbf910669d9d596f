"""The milliseconds that adapters add to a step of the 8B shape, by mix, rank and type.

Steps go straight to the runner, with contexts so short that attention costs next to nothing.
"""

import random
import statistics
import tempfile
from array import array
from collections.abc import Sequence
from pathlib import Path

import torch

from benchmarks.engine import empty_slots, synchronize
from benchmarks.report import seconds
from benchmarks.workloads import Setup, choose_setup, start_engine, with_settings
from gpu_executor.core.runner.step import Chunk, Step, pages_for
from gpu_executor.protocol import Sampling
from loradock_kernels.table import NO_SLOT
from testkit.engine import LocalEngine
from testkit.shapes import random_adapter, write_config

RANKS = (8, 32, 64, 128, 16)  # 16 comes last, and stays in the slots for the profile
MIXES = {
    "1 token": [0],
    "32 identical": [0] * 32,
    "32 Zipf": random.Random(0).choices(range(32), [1 / rank for rank in range(1, 33)], k=32),
    # Untuned, the last that takes the tile kernels, and the first that takes the vector kernels.
    "32 on 24": [n % 24 for n in range(32)],
    "32 on 25": [n % 25 for n in range(32)],
    "32 distinct": list(range(32)),
}


def step_of(slots: Sequence[int], tokens: int) -> Step:
    pages = pages_for(tokens)
    chunks = [
        Chunk(slot, row, 0, range(row, row + tokens), array("i", range(row * pages, (row + 1) * pages)), Sampling(1))
        for row, slot in enumerate(slots)
    ]
    return Step(sorted(chunks), extras=False)


def step_ms(engine: LocalEngine, setup: Setup, slots: Sequence[int], tokens: int = 1) -> float:
    step, count = step_of(slots, tokens), setup.short if tokens == 1 else 2

    def run() -> None:
        for _ in range(count):
            engine.runner.sample(engine.runner.forward(step))
        synchronize(engine)

    run()
    return statistics.median(seconds(run) for _ in range(setup.repeats)) / count * 1e3


def added_ms(engine: LocalEngine, setup: Setup, slots: Sequence[int], tokens: int = 1) -> float:
    return step_ms(engine, setup, slots, tokens) - step_ms(engine, setup, [NO_SLOT] * len(slots), tokens)


def print_profile(engine: LocalEngine) -> None:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(10):
            engine.runner.sample(engine.runner.forward(step_of(MIXES["32 distinct"], 1)))
        synchronize(engine)
    print("\n| Kernel, 32 distinct, rank 16 | Launches a step | ms a step |\n|---|---|---|")
    for kernel in sorted(profile.key_averages(), key=lambda kernel: -kernel.device_time_total)[:12]:
        print(f"| {kernel.key[:60]} | {kernel.count / 10:g} | {kernel.device_time_total / 1e4:.3f} |")


def fill_slots(engine: LocalEngine, name: object) -> None:
    """32 copies of one adapter. Each has addresses of its own, so no cache helps."""
    empty_slots(engine)
    offer = engine.offers[name]
    for slot in range(32):
        engine.runner.pool.load(slot, slot * offer.size, offer.size, offer.offset)
    synchronize(engine)


def start(setup: Setup) -> LocalEngine:
    with tempfile.TemporaryDirectory() as folder:
        return start_engine(write_config(Path(folder), setup.config), setup)


def use(engine: LocalEngine, rank: int, dtype: str) -> None:
    engine.add_packed((rank, dtype), random_adapter(engine.runtime.model, 0, rank, dtype))
    fill_slots(engine, (rank, dtype))


def print_mixes(setup: Setup) -> None:
    engine = start(setup)
    print(f"| Rank, type | {' | '.join(MIXES)} | prefill, 16 prompts |\n{'|---' * (len(MIXES) + 2)}|")
    for rank in RANKS:
        for dtype in ("F8_E4M3", "BF16"):
            use(engine, rank, dtype)
            cells = [added_ms(engine, setup, slots) for slots in MIXES.values()]
            cells.append(added_ms(engine, setup, range(16), setup.prompt))
            print(f"| {rank}, {dtype} | {' | '.join(f'{cell:.2f}' for cell in cells)} |", flush=True)
    if engine.runtime.hardware.gpu:
        print_profile(engine)
    engine.close()


def main() -> None:
    setup = choose_setup()
    sizes = {"pool_size": 3 * setup.settings["pool_size"], "kv_cache_size": setup.settings["kv_cache_size"] // 3}
    print_mixes(with_settings(setup, **sizes))


if __name__ == "__main__":
    main()
