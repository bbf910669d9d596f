"""The reference workloads on the whole engine, for the 8B shape on a GPU. Targets are for an H100."""

import itertools
import statistics
import tempfile
import time
from collections.abc import Callable, Generator, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from benchmarks.report import Row, chart, finish, seconds
from benchmarks.workloads import REFERENCE, Setup, choose_setup, run_on, start_engine, timed, with_settings
from gpu_executor.core.model.loading.quantization import NF4_BLOCK
from gpu_executor.core.runner.hardware import find_hardware
from gpu_executor.protocol import Drop, Preload
from loradock_kernels.rope import LayerCache
from testkit.engine import LocalEngine
from testkit.shapes import random_adapter, write_config

# By requests and adapters. Without adapters, the target is vLLM's time without LoRA.
DECODE_TARGETS = {(1, 1): 6.5, (32, 8): 8.0, (32, 32): 8.8, (64, 64): 11.0, (1, 0): 6.3, (32, 0): 7.5, (64, 0): 8.4}
PREFILL_TARGET = 39_000


def prepare(folder: Path, setup: Setup, adapters: int, dtype: str) -> LocalEngine:
    """An engine that has passed its self-check, with adapters in its host cache."""
    engine = start_engine(write_config(folder, setup.config), setup)
    for number in range(adapters):
        engine.add_packed(number, random_adapter(engine.runtime.model, number, dtype=dtype))
    return engine


def self_check_row(engine: LocalEngine, what: str) -> Row:
    report = engine.report
    assert not report.left_out, report.left_out
    count = sum(comparison.count for comparison in report.comparisons.values())
    return Row(f"Self-check, {what}", report.seconds, "s", 10, remark=f"passed {count:,} comparisons")


def decode_row(engine: LocalEngine, setup: Setup, size: int, adapters: int) -> Row:
    what = f"Decode step, {size} requests, {adapters} adapters"
    step = setup.decode_ms(partial(run_on, engine), size, adapters)
    return Row(what, step, "ms", DECODE_TARGETS[size, adapters], floor=floor_ms(engine, setup, size, adapters))


def prefill_row(engine: LocalEngine, setup: Setup) -> Row:
    rate = setup.prefill_rate(partial(run_on, engine))
    return Row("Prefill, 32 prompts, 32 adapters", rate, "tokens/s", at_least=PREFILL_TARGET)


def long_prompt_row(engine: LocalEngine, setup: Setup) -> Row:
    times = [timed(partial(run_on, engine), setup.requests([0], setup.long_context, 1)) for _ in range(setup.repeats)]
    return Row(f"First token of {setup.long_context:,}, 1 adapter", statistics.median(times), "s", 1.3)


def synchronize(engine: LocalEngine) -> None:
    torch.get_device_module(engine.runtime.hardware.device).synchronize()


def bandwidth(engine: LocalEngine) -> float:
    """Bytes a second, counting both the reads and the writes of a large copy."""
    source = torch.ones(engine.runner.pool.size // 8, dtype=torch.uint8, device=engine.runtime.hardware.device)
    target = torch.empty_like(source)
    return 2 * len(source) / min(seconds(lambda: (target.copy_(source), synchronize(engine))) for _ in range(10))


def floor_ms(engine: LocalEngine, setup: Setup, size: int, adapters: int) -> float:
    """The time to read what a decode step must read: weights, keys and values, and adapters."""
    shape = engine.runtime.model
    wide = next(cache.k.itemsize for cache in engine.runner.caches if isinstance(cache, LayerCache))
    linear = {"none": wide, "fp8": 1, "nf4": 0.5 + wide / NF4_BLOCK}[engine.settings.quantization]
    per_value = {"linear": linear, "router": wide, "head": wide}
    weights = sum(m.in_features * m.out_features * per_value.get(m.kind, 0) for m in shape.modules.values())
    context = setup.prompt + (setup.short + setup.long) / 2
    kv = size * context * 2 * sum(block.kv_heads * block.head_dim for block in shape.attentions) * wide
    return (weights + kv + adapters * engine.offers[0].size) / bandwidth(engine) * 1e3


def empty_slots(engine: LocalEngine) -> None:
    engine.inbox += [Drop(key) for key in engine.engine.slots.pool.resident]
    engine.run()


def step_ms_while(engine: LocalEngine, setup: Setup, loading: bool) -> tuple[float, int]:
    """32 streams on 32 adapters, while others are loaded and dropped as fast as the engine takes them."""
    empty_slots(engine)
    answers = [engine.submit(prompt, name, length) for name, prompt, length in setup.batch(32, 32, setup.long)]
    while not all(answer.tokens for answer in answers):
        engine.turn()
    counters, slots = engine.engine.counters, engine.engine.slots.pool
    spare = [engine.offers[number].key for number in range(32, 48)]
    start, before = time.perf_counter(), replace(counters)
    while not any(answer.reason for answer in answers):
        if loading and not slots.is_copying and not engine.inbox:
            turn = counters.slot_loads % len(spare)
            engine.inbox += [Drop(spare[turn - 1]), Preload((spare[turn],))]
        engine.turn()
    took, steps, loads = time.perf_counter() - start, counters.steps - before.steps, counters.slot_loads
    engine.run()
    return took / max(steps, 1) * 1e3, loads - before.slot_loads


def sixteen_bit(folder: Path, setup: Setup) -> Generator[Row, None, float]:
    """Returns the tokens a second of its prefill."""
    engine = prepare(folder, setup, max(setup.churn_adapters()) + 1, "BF16")
    run = partial(run_on, engine)
    times = {}
    for size, adapters in DECODE_TARGETS:
        row = decode_row(engine, setup, size, adapters)
        times[size, adapters] = row.measured
        yield row
    sampled = setup.decode_ms(partial(run, temperature=0.7, top_p=0.9), 32, 32)
    yield Row("32 and 32, with temperature 0.7 and top-p 0.9", sampled - times[32, 32], "ms more", 0.3)
    with_long = setup.decode_ms(run, 32, 32, first_prompt=setup.long_context)
    yield Row(f"32 and 32, one at {setup.long_context:,} tokens", with_long - times[32, 32], "ms more", 2.0)
    times |= {(32, adapters): setup.decode_ms(run, 32, adapters) for adapters in (1, 4, 16)}
    if setup is REFERENCE:
        counts = sorted(adapters for size, adapters in times if size == 32)
        ours, floor = (
            [(n, ms(n)) for n in counts] for ms in (lambda n: times[32, n], partial(floor_ms, engine, setup, 32))
        )
        chart(
            "gpu-step-time",
            f"32 requests, 8B shape, {engine.runtime.hardware.name}",
            {"loradock": ours, "floor": floor},
        )

    yield (prefill := prefill_row(engine, setup))
    yield long_prompt_row(engine, setup)
    before = replace(engine.engine.counters)
    rate, after = setup.churn_rate(run), engine.engine.counters
    replayed = (after.graph_steps - before.graph_steps) / (after.steps - before.steps)
    yield Row("Churn", rate, "output tokens/s", at_least=4800, remark=f"{replayed:.0%} of steps from graphs")
    empty_slots(engine)
    yield Row("First token, adapter in host memory", setup.first_token_ms(run, range(9)), "ms", 14)
    yield Row("First token, adapter in a slot", setup.first_token_ms(run, range(9)), "ms", 10)

    (quiet, _), (busy, loads) = (step_ms_while(engine, setup, loading) for loading in (False, True))
    yield Row("Step stretched by loading", (busy / quiet - 1) * 100, "%", 10, remark=f"{loads} loads")
    empty_slots(engine)
    clear = partial(engine.runner.pool.clear, 0, 0, engine.offers[0].size)
    zeroing = statistics.median(seconds(lambda: (clear(), synchronize(engine))) for _ in range(20))
    yield Row("Zeroing a slot", zeroing * 1e3, "ms", remark="with its launch and the wait for it")
    engine.add_packed("wide", random_adapter(engine.runtime.model, 0, rank=256))
    run(setup.requests(["wide"], 4, 1))
    beside = setup.decode_ms(run, 32, 32)
    assert engine.offers["wide"].key in engine.engine.slots.pool.resident
    yield Row(
        "32 and 32, with a rank-256 adapter in the pool", beside, "ms", 8.8, remark=f"{times[32, 32]:.2f} without"
    )
    engine.close()
    return prefill.measured


def fp8_row(engine: LocalEngine, setup: Setup) -> Row:
    step = setup.decode_ms(partial(run_on, engine), 32, 32)
    return Row("32 and 32, FP8 base and adapters", step, "ms", 6.4, floor=floor_ms(engine, setup, 32, 32))


def four_bit_rows(engine: LocalEngine, setup: Setup, wide_prefill: float) -> Iterator[Row]:
    run = partial(run_on, engine)
    rate = setup.prefill_rate(run)
    remark = f"{rate:,.0f} tokens/s"
    yield Row("Prefill, NF4 base against 16 bits", 100 * rate / wide_prefill, "%", at_least=85, remark=remark)
    yield Row("32 and 32, NF4 base", setup.decode_ms(run, 32, 32), "ms", floor=floor_ms(engine, setup, 32, 32))
    # The target: reading 4.8 GB takes an H100 1.6 ms, and the kernel's 4.7 instructions for each weight 1.5 ms more.
    yield Row("1 and 1, NF4 base", setup.decode_ms(run, 1, 1), "ms", 3.5, floor=floor_ms(engine, setup, 1, 1))


def speculation_rows(engine: LocalEngine, setup: Setup) -> Iterator[Row]:
    """Random weights have no habits. A repeated request stands in for them, and sampled text for their absence."""
    scheduler = engine.engine.scheduler
    speculator = scheduler.speculator
    seeds = itertools.count()

    def gain(size: int, is_repeated: bool) -> float:
        batch = setup.requests(range(size), setup.short, setup.long)
        ratios = []
        for _ in range(setup.repeats + 2):
            run = partial(run_on, engine, temperature=2.0, seed=0 if is_repeated else next(seeds))
            scheduler.speculator = None
            without = timed(run, batch)
            scheduler.speculator = speculator
            ratios.append(without / timed(run, batch))
        return statistics.median(ratios[2:])

    for size, target in ((1, 2), (16, 1.1), (64, 1.1)):
        what = f"Speculation, {size} and {size}"
        yield Row(f"{what}, answers seen before", gain(size, True), "times as fast", at_least=target)
        yield Row(f"{what}, unpredictable text", gain(size, False), "times as fast", at_least=0.97)


def all_rows(folder: Path, setup: Setup) -> Iterator[Row]:
    wide_prefill = yield from sixteen_bit(folder, setup)
    engine = prepare(folder, with_settings(setup, speculation=True), 64, "BF16")
    yield from speculation_rows(engine, setup)
    engine.close()
    del engine  # the next one needs its memory
    if find_hardware(setup.settings["device"]).fp8:
        engine = prepare(folder, with_settings(setup, quantization="fp8"), 32, "F8_E4M3")
        yield self_check_row(engine, "FP8")
        yield fp8_row(engine, setup)
        engine.close()
        del engine
    else:
        print("This card cannot compute in FP8, so those rows are left out.")
    engine = prepare(folder, with_settings(setup, quantization="nf4"), 32, "BF16")
    yield self_check_row(engine, "NF4")
    yield from four_bit_rows(engine, setup, wide_prefill)
    engine.close()


def report(measure: Callable[[Path, Setup], Iterator[Row]]) -> None:
    """A rehearsal's rows have no targets."""
    setup = choose_setup()
    with tempfile.TemporaryDirectory() as folder:
        rows = measure(Path(folder), setup)
        finish(row if setup is REFERENCE else Row(row.what, row.measured, row.unit) for row in rows)


if __name__ == "__main__":
    report(all_rows)
