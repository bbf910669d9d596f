"""The first token of five Activated LoRAs that are asked about one long text, beside that of five plain ones."""

import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.report import Row, finish
from benchmarks.workloads import REFERENCE, Request, run_on, start_engine, timed, with_settings
from gpu_executor.core.runner.hardware import find_hardware
from gpu_executor.protocol import Preload
from loradock.settings import GIB
from testkit.shapes import SMOLLM2_135M, random_adapter, write_config

ADAPTERS = range(5)
INVOCATION = 4
REPEATS = 3
ON_A_CPU = {"device": "cpu", "dtype": "float32", "max_step_tokens": None, "pool_size": GIB, "kv_cache_size": GIB}


def rows(folder: Path) -> Iterator[Row]:
    gpu = find_hardware("auto").gpu
    setup = with_settings(REFERENCE, prefix_cache=True, self_check=gpu, **({} if gpu else ON_A_CPU))
    length = 8192 if gpu else 1024
    config = setup.config if gpu else SMOLLM2_135M
    engine = start_engine(write_config(folder, config), setup, host_cache_size=GIB)
    for number in ADAPTERS:
        engine.add_packed(number, random_adapter(engine.runtime.model, number))
    engine.inbox.append(Preload(tuple(offer.key for offer in engine.offers.values())))
    engine.run()
    texts = ([n] * length for n in range(100))

    def first_tokens_ms(adapter_from: int, base_first: bool) -> float:
        """Until all five have theirs."""
        text = next(texts)
        if base_first:
            run_on(engine, [Request(None, text, 1)])
        requests = [Request(number, text + [number] * INVOCATION, 1) for number in ADAPTERS]
        return timed(lambda batch: run_on(engine, batch, adapter_from=adapter_from), requests) * 1e3

    for what, adapter_from, base_first in (
        ("plain adapters, after the base has read it", 0, True),
        ("Activated LoRAs, with nothing cached", length, False),
        ("Activated LoRAs, after the base has read it", length, True),
    ):
        median = statistics.median(first_tokens_ms(adapter_from, base_first) for _ in range(REPEATS))
        yield Row(f"First tokens over {length:,} tokens: five {what}", median, "ms")
    engine.close()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        finish(rows(Path(temporary)))
