"""A stream that waits. Here the keep-alive interval is next to nothing, and each wait lasts until one has been sent."""

import asyncio
from contextlib import nullcontext

import pytest

from loradock.client import Choice, Generation
from loradock.errors import NotFound
from loradock_gateway import streams
from loradock_gateway.replies import CompletionReply
from loradock_gateway.requests import CompletionBody

WAIT = object()
PART = Generation((Choice(0, "Hi", (), (), (), None, ()),), None, "", 0, ())


async def sent_for(*steps):
    """The status, and the kind of each piece of the body."""
    sent = []
    kept_alive = asyncio.Event()

    async def parts():
        for step in steps:
            if step is WAIT:
                kept_alive.clear()
                await kept_alive.wait()
            elif isinstance(step, Exception):
                raise step
            else:
                yield 0, step

    async def send(message):
        sent.append(message.get("status") or message["body"].decode())
        if sent[-1] == ": keep-alive\n\n":
            kept_alive.set()

    reply = CompletionReply(CompletionBody(model="a", prompt="x", stream=True))
    tasks = asyncio.all_tasks()
    await streams.EventStream(parts(), reply, nullcontext())({"type": "http", "path": "/v1/completions"}, None, send)
    await asyncio.sleep(0)
    assert asyncio.all_tasks() == tasks
    kinds = ("keep-alive", "Hi", "[DONE]", "model_not_found")
    return [sent[0], *(kind for text in sent[1:] for kind in kinds if kind in text)]


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ([PART], [200, "Hi", "[DONE]"]),
        ([WAIT, PART, WAIT, PART], [200, "keep-alive", "Hi", "keep-alive", "Hi", "[DONE]"]),
        ([NotFound("No such adapter.")], [404, "model_not_found"]),
        ([WAIT, NotFound("No such adapter.")], [200, "keep-alive", "model_not_found"]),
    ],
)
async def test_a_wait_sends_the_headers_and_a_refusal_before_it_is_a_status(monkeypatch, steps, expected):
    monkeypatch.setattr(streams, "KEEP_ALIVE_SECONDS", 0.001)
    assert await sent_for(*steps) == expected
