"""What can be known of a GPU's speed without one: the host's work for each step, and an adapter's size in the pool."""

import gc
import statistics
import tempfile
import time
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest import mock

from benchmarks.idle import idle_runtime
from benchmarks.report import Row, finish
from benchmarks.workloads import Request, Setup, start_engine, without_gpu
from gpu_executor import wire
from gpu_executor.core.runner import startup
from gpu_executor.core.speculation.speculator import MAX_DRAFTS
from gpu_executor.protocol import AdapterKey, Cancel
from loradock.formats.device_adapter import DeviceAdapter, DeviceTarget
from loradock.model.families import describe
from testkit.engine import Answer, LocalEngine
from testkit.shapes import LLAMA_8B, random_adapter, write_config

RUNNING = 64
WAITING = 1000
TENANTS = 4
ANSWER_TOKENS = 1000
_DEFAULTS = {"prefix_cache": True, "speculation": True}


def start(
    folder: Path, setup: Setup, tenants: int = 1, is_predictable: bool = False, **settings: object
) -> LocalEngine:
    """Starts an engine with an adapter for each request. Those that never get a slot reuse the others' bytes."""
    with mock.patch.object(startup, "start_runtime", partial(idle_runtime, is_predictable=is_predictable)):
        engine = start_engine(write_config(folder, setup.config), setup, overlap=True, **(_DEFAULTS | settings))
    for number in range(RUNNING):
        engine.add_packed(number, random_adapter(engine.runtime.model, number))
    for number in range(RUNNING + WAITING):
        key = AdapterKey(f"tenant {number % tenants}", f"{number:064x}")
        engine.offers[number] = replace(engine.offers[number % RUNNING], key=key)
    return engine


def turn_times(engine: LocalEngine, setup: Setup, queued: Iterable[int] = (), **sampling: object) -> list[float]:
    """The CPU time of each decode step of 64 requests on 64 adapters: scheduling, packing, collecting and encoding
    the events. Meanwhile a request waits for each adapter in `queued`."""

    def submit(requests: list[Request]) -> list[Answer]:
        return [
            engine.submit(prompt, name, length, engine.offers[name].key.tenant, **sampling)
            for name, prompt, length in requests
        ]

    answers = submit(setup.batch(RUNNING, RUNNING, ANSWER_TOKENS))
    while not all(answer.tokens for answer in answers):
        engine.turn()
    waiting = submit(setup.requests(queued, setup.prompt, 1))
    while engine.inbox:
        engine.turn()
    gc.freeze()  # as the engine's process does
    times = []
    spent = 0.0
    while max(len(answer.tokens) for answer in answers) < ANSWER_TOKENS - 2 - MAX_DRAFTS:
        began, steps = time.thread_time(), engine.engine.counters.steps
        events = engine.engine.step([])
        wire.encode(events)
        spent += time.thread_time() - began
        if engine.engine.counters.steps > steps:  # a step with drafts takes two turns
            times.append(spent * 1e3)
            spent = 0.0
        for event in events:
            engine.receive(event)
    gc.unfreeze()
    assert not any(answer.started for answer in waiting)
    engine.inbox += [Cancel(answer.id) for answer in waiting]
    engine.run()
    assert all((answer.reason, len(answer.tokens)) == ("length", ANSWER_TOKENS) for answer in answers)
    return times


def step_row(name: str, times: list[float]) -> Row:
    remark = f"mean of {len(times)} steps; 99th percentile {statistics.quantiles(times, n=100)[-1]:.2f}"
    return Row(f"Host work for a step of 64 requests, {name}", statistics.mean(times), "ms", 1, remark=remark)


def rows(folder: Path) -> Iterator[Row]:
    setup = without_gpu()
    engine = start(folder, setup)
    yield step_row("greedy", turn_times(engine, setup))
    yield step_row("with a temperature and top-p", turn_times(engine, setup, temperature=0.7, top_p=0.9))
    resident = [number % RUNNING for number in range(WAITING)]
    yield step_row("1,000 waiting for rows", turn_times(engine, setup, resident))

    # Rows are free, every claim is overdue, and no slot drains during the measurement.
    engine = start(folder, setup, TENANTS, max_batch=2 * RUNNING, slot_wait=0, slot_drain=3600)
    absent = range(RUNNING, RUNNING + WAITING)
    yield step_row("1,000 of 4 tenants waiting for slots, on an adapter each", turn_times(engine, setup, absent))

    # Under a clock that counts turns, drafts seem to cost nothing, so each step has as many as fit.
    engine = start(folder, setup, is_predictable=True, seconds_per_turn=0.01)
    mean = statistics.mean(turn_times(engine, setup))
    tokens = engine.runner.limits.max_samples
    yield Row(f"The same with drafts, for {tokens} tokens", mean, "ms", remark=f"{mean * RUNNING / tokens:.2f} for 64")

    shape = describe(LLAMA_8B)
    for dtype in ("BF16", "F8_E4M3"):
        packed = random_adapter(shape, 0, dtype=dtype)
        size = sum(tensor.nbytes for tensor in packed.tensors.values())
        ratio = DeviceAdapter(packed, DeviceTarget(shape, "bfloat16", True, 16, shape.vocab_size)).size / size
        yield Row(f"Size in the pool of a rank-16 {dtype} adapter", ratio * 100, "% of packed", 110)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        finish(rows(Path(temporary)))
