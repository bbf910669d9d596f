"""For a short loan of a card: the self-check and the headline rows of `engine`, in 16 bits and in FP8."""

import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from benchmarks.engine import decode_row, fp8, prefill_row, prepare, report, self_check_row
from benchmarks.report import Row
from benchmarks.workloads import Setup


def headlines(folder: Path, setup: Setup) -> Iterator[Row]:
    setup = replace(setup, host_cache_size=setup.host_cache_size // 4)  # for 32 adapters; pinning memory is slow
    start = time.perf_counter()
    engine = prepare(folder, setup, 32, "BF16")
    yield Row("Start, with compiling and making up adapters", time.perf_counter() - start, "s")
    yield self_check_row(engine, "16 bits")
    yield decode_row(engine, setup, 1, 1)
    yield decode_row(engine, setup, 32, 32)
    yield prefill_row(engine, setup)
    engine.close()
    del engine  # the next one needs its memory
    yield from fp8(folder, setup)


if __name__ == "__main__":
    report(headlines)
