"""Greedy requests that are checked against transformers with PEFT, alone or as streams that run behind a test."""

import functools
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import torch
from safetensors.torch import load_file, save_file

from loradock.client import Generation
from testkit.models import Reference
from testkit.stack import eventually

PROMPT = tuple(range(40, 60))

reference = functools.cache(Reference)


def ask(client, adapter=None, prompt=PROMPT, **options):
    options = {"max_tokens": 12, "temperature": 0, "ignore_eos": True, "timeout": 120} | options
    return client.generate(prompt, adapter=adapter, **options)


def open_stream(client, adapter=None, **options):
    options = {"max_tokens": 1000, "temperature": 0, "ignore_eos": True, "timeout": 240} | options
    return client.stream(PROMPT, adapter=adapter, **options)


def resident(client):
    """The names in the executor's slots, next victim first."""
    return [slot.name for slot in client.status().executor.slots if not slot.loading]


def is_idle(client):
    status = client.status().executor
    return not (status.running_requests or status.queued_requests or status.kv_used_pages)


def check(answer, base, adapter=None, prompt=PROMPT):
    """Unlike `assert_greedy`, this allows for near ties, which long answers run into."""
    assert answer.token_ids
    expected = reference(base, adapter).logprobs([*prompt, *answer.token_ids[:-1]])[len(prompt) - 1 :]
    chosen = expected.gather(1, torch.tensor(answer.token_ids)[:, None])[:, 0]
    torch.testing.assert_close(chosen, expected.max(-1).values, atol=1e-4, rtol=0)
    torch.testing.assert_close(torch.tensor(answer.logprobs), chosen, atol=1e-3, rtol=0)


def variant(source, folder, number):
    """A copy of an adapter with a digest and answers of its own: `number`'s bits flip the signs of B's columns."""
    shutil.copytree(source, folder, dirs_exist_ok=True)
    tensors = load_file(source / "adapter_model.safetensors")
    for name, tensor in tensors.items():
        if "lora_B" in name:
            tensor *= torch.tensor([-1.0 if number >> bit & 1 else 1.0 for bit in range(tensor.shape[1])])
    save_file(tensors, folder / "adapter_model.safetensors")
    return folder


@contextmanager
def streams_running(client, base, adapters):
    """Streams from each of `adapters` (name or None to folder or None) without a pause, from before the block until
    after it. None of the streams may fail, and all must be right. Yields a function that waits for more of them."""
    stop, answers = threading.Event(), {name: [] for name in adapters}

    def run(name):
        while not stop.is_set():
            answers[name].append(Generation.join(open_stream(client, name, max_tokens=48)))

    def wait_for_more():
        counts = {name: len(done) for name, done in answers.items()}
        # Two each, so that one began after the call.
        eventually(lambda: any(r.done() for r in runs) or all(len(answers[n]) >= c + 2 for n, c in counts.items()))

    with ThreadPoolExecutor(len(adapters)) as threads:
        runs = [threads.submit(run, name) for name in adapters]
        try:
            wait_for_more()
            yield wait_for_more
            wait_for_more()
        finally:
            stop.set()
    for one in runs:
        one.result()
    for name, done in answers.items():
        for answer in {answer.token_ids: answer for answer in done}.values():
            check(answer, base, adapters[name])
