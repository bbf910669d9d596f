"""Many requests over many adapters and few slots, with uploads, cancels and every fault mixed in.

    python -m benchmarks.soak

The store and an executor run as processes of their own, on real S3 and Redis, with a tiny model on the CPU. The
requests come in five rounds. A restart would hide a leak, so the faults that end a process all fall in the first
round. The second is the warm-up, and memory and open files after each later round are compared with its end.

Exits 1 unless every answer is what transformers with PEFT gives for that request alone, every request ends, only
faults that may fail a request do, and no process grows by more than 5%.
"""

import argparse
import itertools
import random
import shutil
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path

import torch
from peft import set_peft_model_state_dict
from safetensors.torch import load_file
from transformers.utils.logging import disable_progress_bar

from loradock.client import Generation
from loradock.errors import DeadlineExceeded, LoradockError, NotFound, Unavailable
from tests.support.faults import FATAL, PASSING, Fault, Site
from tests.support.models import Reference, make_adapter, make_model
from tests.support.stack import eventually
from tests.support.traffic import is_idle, variant

ROUNDS = 5
MAX_GROWTH = 0.05
LOGPROB_TOLERANCE = 1e-3
TIE = 1e-5  # two tokens this close in the reference may swap places by float32's rounding
PATIENCE = 120  # seconds after which a request counts as never ending
FAMILIES = [{"r": 16}, {"r": 32}, {"r": 12}, {"r": 16, "target_modules": ["q_proj", "down_proj"]}]
PINNED = "adapter-0"


@dataclass
class Request:
    adapter: str | None
    prompt: tuple[int, ...]
    max_tokens: int
    how: str  # whole, stream, cancel (after the first part) or deadline (of a few milliseconds)
    upload: bool  # its adapter is replaced, or deleted and uploaded anew, at the same time
    oldest: int = 0  # the content that its adapter had when it began
    began: float = 0.0
    ended: float = 0.0
    parts: list[Generation] = field(default_factory=list)
    error: LoradockError | None = None


def plan(count: int, adapters: int) -> list[Request]:
    """A Zipf mix of adapters and the base, in which each adapter comes at least once."""
    draw = random.Random(0)
    names = [f"adapter-{n}" for n in range(adapters)]
    weights = [0.4, *(1 / rank for rank in range(1, adapters + 1))]
    mix = names + draw.choices([None, *names], weights, k=count - adapters)
    draw.shuffle(mix)
    prompts = [tuple(draw.randrange(256) for _ in range(length)) for length in (1, 5, 15, 16, 17, 40, 70, 130)]
    hows = draw.choices(["whole", "stream", "cancel", "deadline"], [45, 45, 5, 5], k=count)
    return [
        Request(
            name,
            draw.choice(prompts),
            200 if how in ("cancel", "deadline") else draw.randint(1, 12),
            how,
            upload=name not in (None, PINNED) and draw.random() < 0.025,
        )
        for name, how in zip(mix, hows, strict=True)
    ]


class Soak:
    """Every upload has a content of its own, numbered in order: a variant of one of the families."""

    def __init__(self, site: Site, model: Path, folder: Path) -> None:
        self.site, self.folder = site, folder
        self.families = [make_adapter(folder / f"f{n}", model, seed=n, **one) for n, one in enumerate(FAMILIES)]
        self.contents: dict[str, tuple[str, int]] = {}  # name and number, by digest
        self.faults: list[tuple[Fault, float, float]] = []
        self.deletions: list[tuple[str, float, float]] = []
        self._numbers = itertools.count()
        self._current: dict[str | None, int] = {}
        self._healthy = threading.Event()
        self._healthy.set()

    def content(self, number: int) -> Path:
        flips, family = divmod(number, len(FAMILIES))
        return variant(self.families[family], self.folder / str(number), flips)

    def upload(self, name: str, may_delete: bool = False) -> None:
        client, number, began = self.site.client, next(self._numbers), time.monotonic()
        folder, deleting = self.content(number), may_delete and number % 5 == 0

        def stored() -> bool:
            with suppress(Unavailable):
                if deleting:
                    with suppress(NotFound):
                        client.delete(name)
                self.contents[client.upload(name, folder, timeout=PATIENCE).version.digest] = name, number
                return True
            self._healthy.wait(2)
            return False

        eventually(stored, PATIENCE)
        self._current[name] = number
        if deleting:
            self.deletions.append((name, began, time.monotonic()))
        shutil.rmtree(folder)

    def send(self, request: Request) -> None:
        client = self.site.client
        options = {"adapter": request.adapter, "max_tokens": request.max_tokens, "temperature": 0, "ignore_eos": True}
        options["timeout"] = random.uniform(0.001, 0.1) if request.how == "deadline" else PATIENCE
        request.oldest, request.began = self._current.get(request.adapter, 0), time.monotonic()
        try:
            if request.how == "whole":
                request.parts.append(client.generate(request.prompt, **options))
            else:
                with client.stream(request.prompt, **options) as stream:
                    request.parts.extend(itertools.islice(stream, 1 if request.how == "cancel" else None))
        except LoradockError as error:
            request.error = type(error)(error.message, error.reason)  # without the call that its traceback holds
        request.ended = time.monotonic()
        if isinstance(request.error, Unavailable):  # or an outage would use up all the requests
            self._healthy.wait(2)

    def run_round(self, requests: list[Request], faults: list[Fault], concurrency: int) -> None:
        with ThreadPoolExecutor(concurrency) as senders, ThreadPoolExecutor(1) as uploader:

            def work(request: Request) -> None:
                if request.upload:
                    uploads.append(uploader.submit(self.upload, request.adapter, may_delete=True))
                self.send(request)

            uploads: list = []
            sent = [senders.submit(work, request) for request in requests]
            try:
                for n, fault in enumerate(faults):
                    sent[len(sent) * (2 * n + 1) // (2 * len(faults) + 2)].result()
                    if sent[-1].done():
                        sys.exit(f"The requests ran out before the fault '{fault.name}'. Raise --requests.")
                    began = time.monotonic()
                    self._healthy.clear()
                    fault.strike(self.site)
                    self._healthy.set()
                    self.faults.append((fault, began, time.monotonic()))
            except BaseException:
                senders.shutdown(cancel_futures=True)
                raise
            for future in itertools.chain(sent, uploads):
                future.result()
        eventually(lambda: is_idle(self.site.client) and not self.site.executor.metrics()["loradock_open_requests"])

    def faults_during(self, request: Request) -> list[Fault]:
        return [fault for fault, began, ended in self.faults if began <= request.ended and request.began <= ended]

    def ending(self, request: Request) -> str:
        """Begins with BAD if the request should not have ended so."""
        error = request.error
        if error is None:
            return "cancelled" if request.how == "cancel" else "completed"
        if isinstance(error, DeadlineExceeded):
            return "cancelled by its deadline" if request.how == "deadline" else "BAD: never ended"
        if isinstance(error, NotFound) and any(
            name == request.adapter and began <= request.ended and request.began <= ended
            for name, began, ended in self.deletions
        ):
            return "NOT_FOUND while its adapter was deleted"
        exposed = ("all",) if request.adapter in (None, PINNED) else ("all", "cold")
        if isinstance(error, Unavailable) and any(fault.may_fail in exposed for fault in self.faults_during(request)):
            return "UNAVAILABLE during an outage"
        return f"BAD: {error.code} during {[fault.name for fault in self.faults_during(request)]}: {error.message}"

    def verdicts(self, requests: list[Request], model: Path) -> Counter[str]:
        """Judges all that was received, whole answers or not."""
        verdicts: Counter[str] = Counter()
        by_content: dict[int | None, list[tuple[Request, Generation]]] = {}
        for request in (request for request in requests if request.parts):
            answer = Generation.join(request.parts)
            name, number = self.contents.get(answer.adapter_digest, (None, None))
            by_content.setdefault(number, []).append((request, answer))
            if name != request.adapter:
                verdicts["BAD: from another adapter"] += 1
            elif name and number < request.oldest and not answer.adapter_stale:
                verdicts["BAD: from a replaced version, and not marked as stale"] += 1
            elif name and number < request.oldest and not any(f.may_fail for f in self.faults_during(request)):
                verdicts["BAD: from a replaced version"] += 1
            if self.ending(request) == "completed" and len(answer.token_ids) != request.max_tokens:
                verdicts["BAD: cut short"] += 1
        base, references = Reference(model), [Reference(model, family) for family in self.families]
        for number, answers in by_content.items():
            reference = base
            if number is not None:
                reference, folder = references[number % len(FAMILIES)], self.content(number)
                set_peft_model_state_dict(reference.model, load_file(folder / "adapter_model.safetensors"))
                shutil.rmtree(folder)
            verdicts.update(compare(reference, request.prompt, answer) for request, answer in answers)
        return verdicts


def compare(reference: Reference, prompt: tuple[int, ...], answer: Generation) -> str:
    expected = reference.logprobs([*prompt, *answer.token_ids[:-1]])[len(prompt) - 1 :]
    chosen = expected.gather(1, torch.tensor(answer.token_ids)[:, None])[:, 0]
    gap = (expected.max(-1).values - chosen).max()
    if gap <= TIE and (torch.tensor(answer.logprobs) - chosen).abs().max() <= LOGPROB_TOLERANCE:
        return "equal to the reference" if gap == 0 else f"equal but for a tie within {TIE:g}"
    return "BAD: unlike the reference"


def report_growth(samples: list[dict[str, float]]) -> bool:
    """The first sample is the warm-up's. Returns whether all stayed flat."""
    print("\n| | after warm-up | after each later round | most growth |\n|---|---|---|---|")
    growth = {name: max(sample[name] for sample in samples[1:]) / first - 1 for name, first in samples[0].items()}
    for name, first in samples[0].items():
        later = ", ".join(f"{sample[name]:.4g}" for sample in samples[1:])
        print(f"| {name} | {first:.4g} | {later} | {growth[name]:.1%} |")
    return max(growth.values()) <= MAX_GROWTH


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--requests", type=int, default=20_000)
    parser.add_argument("--adapters", type=int, default=1000)
    parser.add_argument("--slots", type=int, default=8)
    parser.add_argument("--concurrency", type=int, default=24)
    options = parser.parse_args()
    if not 0 < options.adapters <= options.requests or options.slots < 2:
        parser.error("--adapters must be from 1 to --requests, and --slots at least 2")
    print(", ".join(f"{key} {value}" for key, value in vars(options).items()), flush=True)
    torch.set_num_threads(1)
    disable_progress_bar()
    requests, samples = plan(options.requests, options.adapters), []
    with tempfile.TemporaryDirectory() as folder, ExitStack() as servers:
        model = make_model(Path(folder, "model"), num_hidden_layers=1)
        # The caches hold a small part of the adapters and prompts, so they are full by the end of the warm-up.
        sizes = {"pool_size": "768KiB", "host_cache_size": "8MiB", "kv_cache_size": "1MiB"}
        soak = Soak(site := Site(servers, model, max_slots=options.slots, **sizes), model, Path(folder))
        with ThreadPoolExecutor(4) as threads:
            list(threads.map(soak.upload, (f"adapter-{n}" for n in range(options.adapters))))
        site.client.pin(PINNED)
        for n in range(ROUNDS):
            soak.run_round(requests[n::ROUNDS], PASSING if n else FATAL, options.concurrency)
            samples.append(site.footprint())
            if n == 0:
                site.fill_connection_pool(soak.upload)
            bad = [ending for ending in map(soak.ending, requests[n::ROUNDS]) if ending.startswith("BAD")]
            print(f"round {n + 1} of {ROUNDS}: {len(bad)} bad endings", *set(bad), sep="\n  ", flush=True)
        status = site.client.status().executor
        servers.close()
        print(f"\n{len(soak.contents)} uploads, {len(soak.deletions)} deletions. Since the executor's last start:")
        print(f"{status.host_cache_misses} pulls, {status.slot_loads} slot loads, {status.preemptions} preemptions.")
        tallies = {"Faults": Counter(fault.name for fault, _, _ in soak.faults)}
        tallies |= {"Requests": Counter(map(soak.ending, requests)), "Answers": soak.verdicts(requests, model)}
    for title, tally in tallies.items():
        print(f"\n{title}", *(f"{count:7}  {name}" for name, count in tally.most_common()), sep="\n")
    flat = report_growth(samples[1:])
    passed = flat and not any(name.startswith("BAD") for tally in tallies.values() for name in tally)
    print("\nPassed." if passed else "\nFAILED.")
    sys.exit(not passed)


if __name__ == "__main__":
    main()
