"""Many requests over many adapters and few slots, with uploads, releases, cancels and every fault mixed in.

    python -m benchmarks.soak

The store and an executor of two ranks run as processes of their own, on real S3 and Redis, with a tiny model on the
CPU. Two tenants send the requests, in five rounds. A restart would hide a leak, so the faults that end a process all
fall in the first round. The second is the warm-up, and memory and open files after each later round are compared with
its end.

Exits 1 unless every answer is what transformers with PEFT gives for that request alone, every request ends, only
faults that may fail a request do, and no process grows by more than 5%.
"""

import argparse
import itertools
import random
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TypeVar

import torch
from transformers.utils.logging import disable_progress_bar

from benchmarks.soak_plan import PINNED, SCHEMA, History, Name, Request, names, plan
from benchmarks.soak_verdicts import Contents, ending, verdicts
from loradock.errors import LoradockError, NotFound, Unavailable
from testkit.faults import FATAL, PASSING, TENANTS, Fault, Site
from testkit.models import make_model
from testkit.stack import eventually
from testkit.traffic import is_idle

ROUNDS = 5
MAX_GROWTH = 0.05
PATIENCE = 120  # seconds after which a request counts as never ending
LOG_TAIL = 20_000  # characters
STAGE_SECONDS = 0.2  # for which a version is only staged, and then a canary

Result = TypeVar("Result")


class Soak:
    def __init__(self, site: Site, contents: Contents) -> None:
        self.site = site
        self.history = History()
        self._contents = contents
        self._numbers = itertools.count()
        self._current: dict[Name, int] = {}
        self._healthy = threading.Event()
        self._healthy.set()

    def upload(self, name: Name, replacing: bool = False) -> None:
        """Of five replacements, one follows a delete, and one is staged and tried as a canary first."""
        client = self.site.clients[name.tenant]
        number = next(self._numbers)
        began = time.monotonic()
        folder = self._contents.write(number)
        deleting = replacing and number % 5 == 0
        staging = replacing and number % 5 == 1
        if deleting:
            with suppress(NotFound):
                self._persist(lambda: client.delete(name.adapter))
        version = self._persist(
            lambda: client.upload(name.adapter, folder, promote=not staging, timeout=PATIENCE)
        ).version
        self.history.contents[version.digest] = name, number
        if staging:
            reference = f"{name.adapter}@{version.version}"
            time.sleep(STAGE_SECONDS)
            self.history.staged_until[number] = time.monotonic()
            self._persist(lambda: client.set_canary(reference, 0.5))
            time.sleep(STAGE_SECONDS)
            self._persist(lambda: client.promote(reference))
        self._current[name] = number
        if deleting:
            self.history.deletions.append((name, began, time.monotonic()))
        shutil.rmtree(folder)

    def send(self, request: Request) -> None:
        client = self.site.clients[request.name.tenant]
        prompt = [{"role": "user", "content": request.prompt}] if isinstance(request.prompt, str) else request.prompt
        options = {"adapter": request.name.adapter, "max_tokens": request.max_tokens, "temperature": 0}
        options |= {"json_schema": SCHEMA} if request.constrained else {"ignore_eos": True}
        options["timeout"] = random.uniform(0.001, 0.1) if request.how == "deadline" else PATIENCE
        request.oldest = self._current.get(request.name, 0)
        request.began = time.monotonic()
        try:
            if request.how == "whole":
                request.parts.append(client.generate(prompt, **options))
            else:
                with client.stream(prompt, **options) as stream:
                    request.parts.extend(itertools.islice(stream, 1 if request.how == "cancel" else None))
        except LoradockError as error:
            request.error = type(error)(error.message, error.reason)  # without the call that its traceback holds
        request.ended = time.monotonic()
        if isinstance(request.error, Unavailable):  # or an outage would use up all the requests
            self._healthy.wait(PATIENCE / 10)

    def run_round(self, requests: list[Request], faults: list[Fault], concurrency: int) -> None:
        with ThreadPoolExecutor(concurrency) as senders, ThreadPoolExecutor(1) as uploader:

            def work(request: Request) -> None:
                if request.upload:
                    uploads.append(uploader.submit(self.upload, request.name, replacing=True))
                self.send(request)

            uploads: list[Future[None]] = []
            sent = [senders.submit(work, request) for request in requests]
            try:
                for n, fault in enumerate(faults):
                    sent[len(sent) * (2 * n + 1) // (2 * len(faults) + 2)].result()
                    if sent[-1].done():
                        sys.exit(f"The requests ran out before the fault '{fault.name}'. Raise --requests.")
                    self._strike(fault)
            except BaseException:
                senders.shutdown(cancel_futures=True)
                raise
            for future in itertools.chain(sent, uploads):
                future.result()
        eventually(lambda: is_idle(self.site.client) and not self.site.executor.metrics()["loradock_open_requests"])

    def _strike(self, fault: Fault) -> None:
        began = time.monotonic()
        self._healthy.clear()
        try:
            fault.strike(self.site)
        except AssertionError as error:
            logs = {"executor": self.site.executor.log, "store": self.site.store.log}
            error.add_note(f"The fault was '{fault.name}'.")
            for name, log in logs.items():
                error.add_note(f"The end of the {name}'s log:\n{log[-LOG_TAIL:]}")
            raise
        self._healthy.set()
        self.history.faults.append((fault, began, time.monotonic()))

    def _persist(self, call: Callable[[], Result]) -> Result:
        """Tries again for as long as an outage may last."""
        deadline = time.monotonic() + PATIENCE
        while time.monotonic() < deadline:
            with suppress(Unavailable):
                return call()
            self._healthy.wait(2)
        return call()


def report_growth(samples: list[dict[str, float]]) -> bool:
    """The first sample is the warm-up's. Returns whether all stayed flat."""
    print("\n| | after warm-up | after each later round | most growth |\n|---|---|---|---|")
    growth = {name: max(sample[name] for sample in samples[1:]) / first - 1 for name, first in samples[0].items()}
    for name, first in samples[0].items():
        later = ", ".join(f"{sample[name]:.4g}" for sample in samples[1:])
        print(f"| {name} | {first:.4g} | {later} | {growth[name]:.1%} |")
    return max(growth.values()) <= MAX_GROWTH


def read_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--requests", type=int, default=20_000)
    parser.add_argument("--adapters", type=int, default=1000)
    parser.add_argument("--slots", type=int, default=8)
    parser.add_argument("--concurrency", type=int, default=24)
    parser.add_argument("--load", type=int, default=0, help="Processes that keep a core busy meanwhile.")
    options = parser.parse_args()
    if not 0 < options.adapters <= options.requests or options.slots < 3:
        parser.error("--adapters must be from 1 to --requests, and --slots at least 3")
    return options


def run_rounds(soak: Soak, requests: list[Request], options: argparse.Namespace) -> list[dict[str, float]]:
    """Returns the site's footprint after each."""
    site = soak.site
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(soak.upload, names(options.adapters)))
    site.clients[PINNED.tenant].pin(PINNED.adapter)
    samples = []
    for n in range(ROUNDS):
        soak.run_round(requests[n::ROUNDS], PASSING if n else FATAL, options.concurrency)
        samples.append(site.footprint())
        if n == 0:
            site.fill_connection_pool(lambda adapter: soak.upload(Name(TENANTS[0], adapter)))
        endings = [ending(request, soak.history) for request in requests[n::ROUNDS]]
        bad = [one for one in endings if one.startswith("BAD")]
        print(f"round {n + 1} of {ROUNDS}: {len(bad)} bad endings", *set(bad), sep="\n  ", flush=True)
    return samples


def main() -> None:
    options = read_options()
    print(", ".join(f"{key} {value}" for key, value in vars(options).items()), flush=True)
    torch.set_num_threads(1)
    disable_progress_bar()
    requests = plan(options.requests, options.adapters)
    with tempfile.TemporaryDirectory() as folder, ExitStack() as servers:
        for _ in range(options.load):
            servers.callback(subprocess.Popen([sys.executable, "-c", "while True: pass"]).kill)
        contents = Contents(make_model(Path(folder, "model"), num_hidden_layers=1), Path(folder))
        # The caches hold a small part of the adapters and prompts, so they are full by the end of the warm-up.
        sizes = {"pool_size": "640KiB", "host_cache_size": "8MiB", "kv_cache_size": "512KiB"}
        soak = Soak(Site(servers, contents.model, max_slots=options.slots, tensor_parallel=2, **sizes), contents)
        samples = run_rounds(soak, requests, options)
        status = soak.site.status()
        servers.close()
        history = soak.history
        canaries = len(history.staged_until)
        print(f"\n{len(history.contents)} uploads, {canaries} canaries, {len(history.deletions)} deletes.")
        print(f"Since the executor's last start: {status.host_cache_misses} pulls, {status.slot_loads} slot loads.")
        tallies = {
            "Faults": Counter(fault.name for fault, _, _ in history.faults),
            "Requests": Counter(ending(request, history) for request in requests),
            "Answers": verdicts(requests, history, contents),
        }
    for title, tally in tallies.items():
        print(f"\n{title}", *(f"{count:7}  {name}" for name, count in tally.most_common()), sep="\n")
    flat = report_growth(samples[1:])
    passed = flat and not any(name.startswith("BAD") for tally in tallies.values() for name in tally)
    print("\nPassed." if passed else "\nFAILED.")
    sys.exit(not passed)


if __name__ == "__main__":
    main()
