"""What saved recurrent states gain in a chat on a Qwen3.5, and what they cost prompts that share nothing."""

import random
import statistics
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.report import Row, finish, seconds
from benchmarks.workloads import REFERENCE, run_on, start_engine, timed, with_settings
from gpu_executor.core.runner.hardware import find_hardware
from loradock.settings import GIB
from testkit.engine import LocalEngine
from testkit.shapes import QWEN3_5_08B, QWEN3_5_9B, random_adapter, write_config

SYSTEM = 2000
TURNS = 10
QUESTION = 40
HEADER = 5  # of the assistant's turn. The template keeps three of its tokens, and drops the thinking
THINKING = 16
ANSWER = 24
UNSHARED = 256
ROUNDS = 9
ON_A_CPU = {"device": "cpu", "dtype": "float32", "max_step_tokens": None, "pool_size": GIB, "kv_cache_size": GIB}


def first_token(engine: LocalEngine, prompt: list[int], max_tokens: int) -> tuple[float, int, list[int]]:
    """Returns the seconds until it, the cached tokens, and the whole answer."""
    answer = engine.submit(prompt, 0, max_tokens, save_at=(len(prompt) - HEADER,))

    def wait() -> None:
        while not answer.tokens:
            engine.turn()

    waited = seconds(wait)
    engine.run()
    return waited, answer.started.cached_tokens, answer.tokens


def rows(folder: Path) -> Iterator[Row]:
    gpu = find_hardware("auto").gpu
    model = write_config(folder, QWEN3_5_9B if gpu else QWEN3_5_08B)
    setup = with_settings(REFERENCE, self_check=gpu, **({"pool_size": GIB} if gpu else ON_A_CPU | {"max_batch": 4}))
    saving, plain = engines = [start_engine(model, setup, host_cache_size=GIB, prefix_cache=on) for on in (True, False)]
    for engine in engines:
        engine.add_packed(0, random_adapter(engine.runtime.model, 0))
        engine.generate([1] * 64, 0)

    text = partial(random.Random(0).choices, range(10_000))
    history = text(k=SYSTEM)
    header = text(k=HEADER)
    turns = []
    for _ in range(TURNS):
        prompt = history + text(k=QUESTION) + header
        waited, cached, answer = first_token(saving, prompt, THINKING + ANSWER)
        turns.append((prompt, waited, cached))
        history = prompt[:-2] + answer[THINKING:]
    prompts, waits, cached_tokens = zip(*turns[1:], strict=True)
    yield Row("Cached prompt tokens of turns 2 to 10", 100 * sum(cached_tokens) / sum(map(len, prompts)), "%", None, 90)
    with_states = statistics.mean(waits)
    without = statistics.mean(first_token(plain, prompt, 1)[0] for prompt in prompts[::4])  # it grows evenly
    remark = f"{with_states * 1e3:,.0f} ms against {without * 1e3:,.0f} ms"
    yield Row("Their first token comes sooner", without / with_states, "times", at_least=10, remark=remark)

    ratios = []
    for number in range(ROUNDS):
        requests = setup.requests([0] * (32 if gpu else 2), UNSHARED, 4)
        times = {engine: timed(partial(run_on, engine), requests) for engine in engines[:: (-1) ** number]}
        ratios.append(times[saving] / times[plain])
    loss = 100 * (statistics.median(ratios) - 1)
    yield Row(f"Time lost by prompts of {UNSHARED} tokens that share nothing", loss, "%", 3, remark=f"{ROUNDS} rounds")
    for engine in engines:
        engine.close()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        finish(rows(Path(temporary)))
