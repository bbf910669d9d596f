"""For a short loan of a card: the headline rows of `engine`, in 16 bits, FP8 and four bits.

Each engine is timed first and checked afterwards, so that a kernel that fails costs no figure.
"""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from benchmarks.engine import (
    decode_row,
    empty_slots,
    four_bit_rows,
    fp8_row,
    long_prompt_row,
    prefill_row,
    prepare,
    report,
    self_check_row,
)
from benchmarks.report import Row
from benchmarks.workloads import Setup, with_settings
from gpu_executor.core.runner.hardware import find_hardware
from gpu_executor.core.self_check.report import Mismatch, Report
from gpu_executor.core.self_check.run import self_check
from testkit.engine import LocalEngine


def check_and_close(engine: LocalEngine, what: str) -> Iterator[Row]:
    empty_slots(engine)
    engine.report = Report({})
    try:
        self_check(engine.runtime, engine.host_cache, engine.report)
        yield self_check_row(engine, what)
    except Mismatch as mismatch:
        yield Row(f"Self-check, {what}", len(mismatch.faults), "failures", 0, remark=str(mismatch))
    for one in engine.runtime.kernels.replacements:
        yield Row(f"Timed with {one.by} in place of {one.kernel}", 1, "failures", 0, remark=one.reason)
    engine.close()


def headlines(folder: Path, setup: Setup) -> Iterator[Row]:
    setup = replace(setup, host_cache_size=setup.host_cache_size // 4)  # for 32 adapters; pinning memory is slow
    setup = with_settings(setup, kernels="auto", self_check=False)
    engine = prepare(folder, setup, 32, "BF16")
    yield decode_row(engine, setup, 1, 1)
    yield decode_row(engine, setup, 32, 32)
    yield (prefill := prefill_row(engine, setup))
    yield long_prompt_row(engine, setup)
    yield from check_and_close(engine, "16 bits")
    del engine  # the next one needs its memory
    engine = prepare(folder, with_settings(setup, quantization="nf4"), 32, "BF16")
    yield from four_bit_rows(engine, setup, prefill.measured)
    yield from check_and_close(engine, "NF4")
    del engine
    if find_hardware(setup.settings["device"]).fp8:
        engine = prepare(folder, with_settings(setup, quantization="fp8"), 32, "F8_E4M3")
        yield fp8_row(engine, setup)
        yield from check_and_close(engine, "FP8")


if __name__ == "__main__":
    report(headlines)
