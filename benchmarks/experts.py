"""What adapters on all experts cost, for the shape of Qwen3-30B-A3B on a GPU: 32 requests on 8 adapters."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks.engine import prepare, report
from benchmarks.report import Row
from benchmarks.workloads import REFERENCE, Setup, run_on, with_settings
from loradock.settings import GIB
from testkit.shapes import QWEN3_30B_A3B

ADAPTERS = 8  # of 1.7 GB each, beside 61 GB of weights
TARGET = 90


def with_experts(setup: Setup) -> Setup:
    if setup is not REFERENCE:
        experts = {"model_type": "qwen3_moe", "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
        return replace(setup, config=setup.config | experts | {"head_dim": 16})
    setup = replace(setup, config=QWEN3_30B_A3B, host_cache_size=13 * GIB)
    return with_settings(setup, pool_size=13 * GIB, kv_cache_size=3 * GIB, gpu_memory_fraction=0.99)


def rows(folder: Path, setup: Setup) -> Iterator[Row]:
    setup = with_experts(setup)
    run = partial(run_on, prepare(folder, setup, ADAPTERS, "BF16"))
    base = setup.decode_ms(run, 32, 0)
    adapted = setup.decode_ms(run, 32, ADAPTERS)
    remark = f"{adapted:.2f} ms against {base:.2f}"
    yield Row("Decode, speed against no adapters", 100 * base / adapted, "%", at_least=TARGET, remark=remark)
    base = setup.first_token_ms(run, [None] * 9)
    adapted = setup.first_token_ms(run, [0] * 9)
    yield Row("First token, with an adapter", adapted, "ms", remark=f"{base:.2f} without")
    base = setup.prefill_rate(run, 0)
    adapted = setup.prefill_rate(run, ADAPTERS)
    remark = f"{adapted:,.0f} tokens/s against {base:,.0f}"
    yield Row("Prefill, speed against no adapters", 100 * adapted / base, "%", at_least=TARGET, remark=remark)


if __name__ == "__main__":
    report(rows)
