"""Slot loads in a fleet behind HAProxy: routing by adapter against round robin.

    python -m benchmarks.affinity

Both runs send the same Zipf mix to newly started executors, so first loads count too. Which slots load depends on
routing alone, so the model is tiny and runs on the CPU. Exits 1 if affinity needs more than half the loads.
"""

import argparse
import random
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from transformers.utils.logging import disable_progress_bar

from loradock.client import Client, ExecutorStatus
from testkit.models import make_adapter, make_model
from testkit.services import Haproxy
from testkit.stack import Executor, Store, eventually

TARGET = 0.5


def run(
    options: argparse.Namespace, model: Path, store: Store, mix: list[str], *, round_robin: bool
) -> list[ExecutorStatus]:
    with ExitStack() as cleanup, ThreadPoolExecutor(options.concurrency) as threads:
        executors = [Executor(model, store.address, max_slots=options.slots) for _ in range(options.executors)]
        for executor in executors:
            cleanup.callback(executor.close)
        list(threads.map(Executor.start, executors))
        addresses = [executor.address for executor in executors]
        proxy = cleanup.enter_context(Haproxy(addresses, [store.address], round_robin=round_robin))
        client = cleanup.enter_context(Client(proxy.address))

        def generate(name: str) -> None:
            client.generate([5, 6, 7], adapter=name, max_tokens=options.tokens, ignore_eos=True, timeout=120)

        list(threads.map(generate, mix))
        clients = [cleanup.enter_context(executor.client()) for executor in executors]

        def settled() -> list[ExecutorStatus] | None:
            statuses = [client.status().executor for client in clients]
            return statuses if sum(map(served, statuses)) >= len(mix) else None

        return eventually(settled)


def served(status: ExecutorStatus) -> int:
    return status.slot_hits + status.slot_misses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--executors", type=int, default=3)
    parser.add_argument("--slots", type=int, default=32, help="of each executor")
    parser.add_argument("--adapters", type=int, default=96)
    parser.add_argument("--zipf", type=float, default=1.0, help="the exponent")
    parser.add_argument("--requests", type=int, default=3000)
    parser.add_argument("--concurrency", type=int, default=24)
    parser.add_argument("--tokens", type=int, default=4, help="in each answer")
    options = parser.parse_args()
    disable_progress_bar()

    names = [f"adapter-{n}" for n in range(options.adapters)]
    weights = [rank**-options.zipf for rank in range(1, len(names) + 1)]
    mix = random.Random(0).choices(names, weights, k=options.requests)
    with tempfile.TemporaryDirectory() as folder:
        model = make_model(Path(folder, "model"))
        with Store(model) as store, store.client() as client:
            for n, name in enumerate(names):
                client.upload(name, make_adapter(Path(folder, name), model, seed=n))
            print(", ".join(f"{key} {value}" for key, value in vars(options).items()))
            print("| routing | slot loads | slot hit rate | requests per executor |\n|---|---|---|---|", flush=True)
            loads = {}
            for routing in ("round robin", "affinity"):
                statuses = run(options, model, store, mix, round_robin=routing == "round robin")
                loads[routing] = sum(status.slot_loads for status in statuses)
                hit_rate = sum(status.slot_hits for status in statuses) / len(mix)
                shares = ", ".join(str(served(status)) for status in statuses)
                print(f"| {routing} | {loads[routing]} | {hit_rate:.0%} | {shares} |", flush=True)
    ratio = loads["affinity"] / loads["round robin"]
    print(f"Affinity needs {ratio:.2f} of round robin's slot loads; the target is at most {TARGET}.")
    sys.exit(ratio > TARGET)


if __name__ == "__main__":
    main()
