"""What can be known of a GPU's speed without one: the host's work for each step, and an adapter's size in the pool."""

import gc
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

from benchmarks.idle import idle_runtime
from benchmarks.report import Row, finish
from benchmarks.workloads import Setup, start_engine, without_gpu
from gpu_executor.adapters.image import Image
from gpu_executor.engine import wire
from gpu_executor.runtime import startup
from loradock.model.families import describe
from tests.support.engine import LocalEngine
from tests.support.shapes import LLAMA_8B, random_adapter, write_config


def turn_times(engine: LocalEngine, setup: Setup, **sampling: object) -> list[float]:
    """Each decode step of 64 requests on 64 adapters: scheduling, packing, collecting and encoding the events."""
    answers = [engine.submit(prompt, name, length, **sampling) for name, prompt, length in setup.batch(64, 64, 1000)]
    while not all(answer.tokens for answer in answers):
        engine.turn()
    times = []
    while not any(answer.reason for answer in answers):
        start = time.perf_counter()
        events = engine.engine.turn([])
        wire.encode(events)
        times.append((time.perf_counter() - start) * 1e3)
        for event in events:
            engine.receive(event)
    engine.run()
    assert all((answer.reason, len(answer.tokens)) == ("length", 1000) for answer in answers)
    return times


def rows(folder: Path) -> Iterator[Row]:
    setup = without_gpu()
    with mock.patch.object(startup, "start_runtime", idle_runtime):
        engine = start_engine(write_config(folder, setup.config), setup, overlap=True, prefix_cache=True)
    for number in range(64):
        engine.add_packed(number, random_adapter(engine.runtime.shape, number))
    gc.freeze()  # as the engine's process does
    for name, sampling in (("greedy", {}), ("with a temperature and top-p", {"temperature": 0.7, "top_p": 0.9})):
        times = turn_times(engine, setup, **sampling)
        remark = f"mean of {len(times)} steps; 99th percentile {statistics.quantiles(times, n=100)[-1]:.2f}"
        yield Row(f"Host work for a step of 64 requests, {name}", statistics.mean(times), "ms", 1, remark=remark)
    gc.unfreeze()

    shape = describe(LLAMA_8B)
    for dtype in ("BF16", "F8_E4M3"):
        packed = random_adapter(shape, 0, dtype=dtype)
        size = sum(tensor.nbytes for tensor in packed.tensors.values())
        ratio = Image(packed, shape, "bfloat16", fp8=True, max_rank=16).size / size
        yield Row(f"Size in the pool of a rank-16 {dtype} adapter", ratio * 100, "% of packed", 110)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        finish(rows(Path(temporary)))
