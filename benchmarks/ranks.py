"""A model on several ranks: what sending a step costs rank 0, the 70B shape on paper, and with GPUs its steps."""

import math
import statistics
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from benchmarks.report import Row, finish
from benchmarks.workloads import REFERENCE, REHEARSAL, run_on, start_engine, with_settings
from gpu_executor.core.model.config import read_config
from gpu_executor.core.model.linear import Precision
from gpu_executor.core.model.loading.weights import weight_bytes
from gpu_executor.core.runner.memory import ModelNeeds, plan_memory
from gpu_executor.core.runner.shapes import Launch
from gpu_executor.settings import RuntimeSettings
from loradock.formats.device_adapter import DeviceAdapterMaker, DeviceTarget
from loradock.model.shards import shard_of
from loradock.model_files import ModelFiles
from loradock.settings import GIB
from testkit.shapes import LLAMA_70B, TINY, random_adapter, write_config

COUNTS = (2, 4, 8)
REQUESTS = 64
H100_FREE = int(78.6 * GIB)
H100_BYTES_PER_MS = 3.0e9


def sending_row(folder: Path, ranks: int) -> Row:
    """Real rank processes on a tiny model. A step's inputs are as large as any model's: they hold no activations."""
    config = TINY | {"num_attention_heads": 8}
    engine = start_engine(write_config(folder, config), with_settings(REHEARSAL, tensor_parallel=ranks))
    times = []
    send = engine.runner.announce

    def timed(launch: Launch) -> None:
        began = time.thread_time()
        send(launch)
        if launch.shape.decode and launch.shape.tokens == REQUESTS:
            times.append((time.thread_time() - began) * 1e3)

    engine.runner.announce = timed
    run_on(engine, REHEARSAL.requests([None] * REQUESTS, REFERENCE.prompt, 200))
    engine.close()
    remark = f"mean of {len(times)} steps; 99th percentile {statistics.quantiles(times, n=100)[-1]:.3f}"
    return Row(
        f"Sending a step of {REQUESTS} requests, {ranks} ranks", statistics.mean(times), "ms", 0.2, remark=remark
    )


def planned_row(folder: Path, ranks: int) -> Row:
    """By the memory plan with no other flags, for bf16 on 80 GB cards."""
    config = read_config(ModelFiles(write_config(folder, LLAMA_70B | {"max_position_embeddings": 131072})))
    share = shard_of(config.model, 0, ranks)
    size = weight_bytes(replace(config, model=share), Precision(torch.bfloat16, False, False), tied=False)
    needs = ModelNeeds(share, config.max_positions, 2, size)
    limits, pool = plan_memory(RuntimeSettings(model="70B"), needs, gpu=True, free=H100_FREE, overhead=GIB)
    target = DeviceTarget(config.model, "bfloat16", True, 16, config.model.vocab_size)
    adapter = DeviceAdapterMaker(target, ranks)(random_adapter(config.model, 0)).size // ranks
    read = size - 2 * math.prod(share.embedding.shape)
    remark = (
        f"{limits.max_step_tokens:,} tokens a step; KV for {limits.kv_pages * 16:,} tokens; {pool // adapter} rank-16 "
        f"adapters of {adapter / 1e6:.0f} MB; {read / H100_BYTES_PER_MS:.1f} ms to read the weights"
    )
    return Row(f"The 70B shape's weights on each of {ranks} cards, by the plan", size / GIB, "GiB", remark=remark)


def gpu_rows(folder: Path, ranks: int) -> Iterator[Row]:
    """The 8B shape, so that the figures stand beside those of `engine`."""
    engine = start_engine(write_config(folder, REFERENCE.config), with_settings(REFERENCE, tensor_parallel=ranks))
    for number in range(32):
        engine.add_packed(number, random_adapter(engine.runtime.whole, number))
    run = partial(run_on, engine)
    for size, adapters in ((1, 1), (32, 0), (32, 32)):
        what = f"Decode step on {ranks} GPUs, {size} requests, {adapters} adapters"
        yield Row(what, REFERENCE.decode_ms(run, size, adapters), "ms")
    yield Row(f"Prefill on {ranks} GPUs", REFERENCE.prefill_rate(run), "tokens/s")
    engine.close()


def rows(folder: Path) -> Iterator[Row]:
    yield from (planned_row(folder, ranks) for ranks in COUNTS)
    yield from (sending_row(folder, ranks) for ranks in COUNTS)
    # A process joins NCCL once, so there is one count: choose it with CUDA_VISIBLE_DEVICES.
    if possible := [ranks for ranks in COUNTS if ranks <= torch.cuda.device_count()]:
        yield from gpu_rows(folder, possible[-1])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        finish(rows(Path(temporary)))
