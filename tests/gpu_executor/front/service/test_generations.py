"""Engine events in, reply messages out."""

import asyncio
from contextlib import ExitStack

import pytest
from prometheus_client import CollectorRegistry

from gpu_executor.front.service.generations import Generations
from gpu_executor.front.service.metrics import Metrics
from gpu_executor.front.service.requests import CheckedRequest
from gpu_executor.protocol import Cancel, Ended, Sampling, Tokens
from loradock.errors import Internal, ResourceExhausted

BACKLOG = 50


@pytest.fixture
def sent():
    return []


@pytest.fixture
def generations(sent):
    return Generations(sent.append, Metrics(CollectorRegistry()), BACKLOG)


def run(generations, samples=1):
    return generations.submit(CheckedRequest([1], [Sampling(max_tokens=1000)] * samples), "default", None, 0.0, True)


def step(generations, request_ids, token_id):
    generations.on_tokens(Tokens(request_ids, [token_id] * len(request_ids), [-1.0] * len(request_ids), {}))


async def read_into(messages, generation):
    while generation.open_samples:
        messages.append(list((await generation.next_message()).choices[0].token_ids))


async def settle():
    for _ in range(5):
        await asyncio.sleep(0)


async def test_busy_streams_get_tokens_together_but_their_first_and_last_at_once(generations, monkeypatch):
    clock = [1000.0]
    monkeypatch.setattr("time.monotonic", lambda: clock[0])  # the event loop's clock too
    ids, received = list(range(256)), [[] for _ in range(256)]
    with ExitStack() as stack:
        readers = [asyncio.create_task(read_into(one, stack.enter_context(run(generations)))) for one in received]
        await settle()
        for token_id in range(5):
            step(generations, ids[:-1] if token_id == 0 else ids, token_id)
            await settle()
        assert received == [[[0], [1]]] * 255 + [[[1]]]
        clock[0] += 0.1  # with no further step, as when the requests are preempted
        await settle()
        assert [messages[-1] for messages in received] == [[2, 3, 4]] * 256
        step(generations, ids, 5)
        for request_id in ids:
            generations.on_ended(Ended(request_id, "length"))
        await settle()
        assert all(reader.done() for reader in readers)
        assert [messages[-1] for messages in received] == [[5]] * 256


async def test_a_reader_that_falls_behind_loses_only_its_own_request(generations, sent):
    with run(generations) as stalled, run(generations) as prompt:
        for token_id in range(BACKLOG + 5):
            step(generations, [0, 1], token_id)
            assert (await prompt.next_message()).choices[0].token_ids == [token_id]
        assert sent[2:] == [Cancel(0)]
        with pytest.raises(ResourceExhausted, match="--max-backlog"):
            await stalled.next_message()
    assert sent[2:] == [Cancel(0), Cancel(1)]


async def test_one_samples_failure_ends_the_request_and_cancels_the_others_once(generations, sent):
    with run(generations, samples=3) as generation:
        generations.on_ended(Ended(0, "length"))
        generations.on_ended(Ended(1, "error", Internal("Not finite.")))
        step(generations, [2], 7)  # it was in flight
        with pytest.raises(Internal, match="Not finite"):
            await generation.next_message()
    assert sent[3:] == [Cancel(2)]


async def test_only_the_samples_of_one_request_share_a_prompt(generations, sent):
    with run(generations, samples=2), run(generations), run(generations, samples=2):
        assert [submit.prompt_id for submit in sent] == [0, 0, None, 3, 3]
