"""The reference workloads, for anything that can run a list of greedy requests."""

import random
import statistics
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from benchmarks.report import seconds
from loradock.settings import GIB, MIB
from testkit.engine import Answer, Driver, LocalEngine
from testkit.shapes import LLAMA_8B, TINY

_random = random.Random(0)


class Request(NamedTuple):
    adapter: Hashable | None
    prompt: list[int]
    max_tokens: int


Run = Callable[[Sequence[Request]], object]


@dataclass(frozen=True)
class Setup:
    config: dict[str, Any]
    settings: dict[str, Any]
    host_cache_size: int
    prompt: int = 512
    short: int = 16  # a decode step is the difference between a long and a short answer
    long: int = 144
    long_context: int = 32_768
    churn_requests: int = 384
    repeats: int = 3

    @property
    def steps(self) -> int:
        return self.long - self.short

    def requests(self, adapters: Iterable[Hashable | None], prompt: int, max_tokens: int) -> list[Request]:
        ids = range(self.config["vocab_size"])
        return [Request(adapter, _random.choices(ids, k=prompt), max_tokens) for adapter in adapters]

    def batch(self, size: int, adapters: int, max_tokens: int) -> list[Request]:
        return self.requests([n % adapters if adapters else None for n in range(size)], self.prompt, max_tokens)

    def decode_ms(self, run: Run, size: int, adapters: int, first_prompt: int | None = None) -> float:
        def time_for(max_tokens: int) -> float:
            batch = self.batch(size, adapters, max_tokens)
            if first_prompt:
                batch[:1] = self.requests([batch[0].adapter], first_prompt, max_tokens)
            return timed(run, batch)

        time_for(2)  # loads the adapters
        spans = [time_for(self.long) - time_for(self.short) for _ in range(self.repeats)]
        return statistics.median(spans) / self.steps * 1e3

    def prefill_rate(self, run: Run, adapters: int = 32) -> float:
        times = [timed(run, self.batch(32, adapters, 1)) for _ in range(self.repeats + 1)]
        return 32 * self.prompt / statistics.median(times[1:])

    def churn_adapters(self) -> list[int]:
        """Zipf(1) over 1,000 names, numbered by their first use. At full size that draws 171."""
        names = random.Random(1).choices(range(1000), [1 / rank for rank in range(1, 1001)], k=self.churn_requests)
        numbers: dict[int, int] = {}
        return [numbers.setdefault(name, len(numbers)) for name in names]

    def churn_rate(self, run: Run) -> float:
        times = [timed(run, self.requests(self.churn_adapters(), self.prompt // 2, self.steps)) for _ in range(2)]
        return self.churn_requests * self.steps / times[-1]

    def first_token_ms(self, run: Run, adapters: Iterable[Hashable]) -> float:
        return statistics.median(timed(run, self.requests([name], self.prompt // 4, 1)) for name in adapters) * 1e3


_LIMITS = {"max_batch": 64, "max_slots": 64, "max_step_tokens": 8192, "prefix_cache": False, "random_weights": True}
REFERENCE = Setup(
    LLAMA_8B | {"max_position_embeddings": 40_960},
    _LIMITS
    | {"device": "cuda", "dtype": "bfloat16", "pool_size": 8 * GIB, "kv_cache_size": 14 * GIB, "self_check": True},
    host_cache_size=18 * GIB,
)
# Takes every path of the GPU benchmarks on a CPU, to keep them working. Its times mean nothing.
REHEARSAL = Setup(
    TINY | {"num_hidden_layers": 2},
    _LIMITS
    | {"device": "cpu", "dtype": "float32", "pool_size": 64 * MIB, "kv_cache_size": 64 * MIB, "self_check": True},
    host_cache_size=64 * MIB,
    prompt=8,
    short=2,
    long=6,
    long_context=200,
    churn_requests=160,
    repeats=1,
)


def choose_setup() -> Setup:
    from gpu_executor.core.runner.hardware import find_hardware

    if find_hardware("auto").gpu:
        return REFERENCE
    print("There is no GPU, so this is a rehearsal on a tiny model. Its times mean nothing.")
    return REHEARSAL


def without_gpu() -> Setup:
    """The workloads at full size, for an engine that computes nothing and so needs only the vocabulary."""
    config = TINY | {"vocab_size": LLAMA_8B["vocab_size"]}
    return Setup(
        config, REHEARSAL.settings | {"kv_cache_size": 128 * MIB, "self_check": False}, host_cache_size=64 * MIB
    )


def with_settings(setup: Setup, **settings: Any) -> Setup:
    return replace(setup, settings=setup.settings | settings)


def timed(run: Run, requests: Sequence[Request]) -> float:
    return seconds(lambda: run(requests))


def run_on(engine: Driver, requests: Sequence[Request], **sampling: Any) -> list[Answer]:
    answers = [engine.submit(prompt, adapter, max_tokens, **sampling) for adapter, prompt, max_tokens in requests]
    engine.run()
    assert all(answer.reason == "length" for answer in answers), [answer.error for answer in answers if answer.error]
    return answers


def start_engine(model: object, setup: Setup, **options: Any) -> LocalEngine:
    return LocalEngine(
        model, **({"host_cache_size": setup.host_cache_size, "overlap": False} | setup.settings | options)
    )
