"""However many long prompts wait, any other command, or another tenant's prompt, is read within a few steps."""

import asyncio
import socket

import pytest

from gpu_executor import wire
from gpu_executor.front.service.outbox import Outbox
from gpu_executor.protocol import Cancel, Sampling, Submit

LONG = 131_072


@pytest.fixture
async def ends():
    """The front's outbox, and a function that reads as the engine does between two steps."""
    ours, theirs = socket.socketpair()
    _, writer = await asyncio.open_unix_connection(sock=ours)
    outbox = Outbox(writer)
    link = wire.Link(theirs)
    sending = asyncio.create_task(outbox.keep_sending())

    async def step():
        for _ in range(10):
            await asyncio.sleep(0)
        return link.receive(0)

    yield outbox, step
    sending.cancel()
    writer.transport.abort()
    theirs.close()


def submit(request_id, tenant, prompt):
    return Submit(request_id, tenant, None, prompt, Sampling(1))


async def steps_until(step, command):
    for count in range(1, 1000):
        if command in await step():
            return count


@pytest.mark.parametrize("length", [LONG, 2000])
async def test_a_burst_delays_a_cancellation_and_another_tenant_by_a_few_steps(length, ends):
    outbox, step = ends
    prompt = list(range(length))
    for request_id in range(40 * LONG // length):
        outbox.send(submit(request_id, "greedy", prompt.copy()))
    await step()
    for command in (Cancel(0), submit(-1, "modest", [1, 2])):
        outbox.send(command)
        assert await steps_until(step, command) <= 8


async def test_each_request_arrives_once_in_its_tenants_order_unless_it_is_cancelled_first(ends):
    outbox, step = ends
    shared = list(range(LONG))
    for request_id in range(12):
        outbox.send(submit(request_id, f"tenant {request_id // 6}", shared if request_id < 6 else shared.copy()))
    outbox.send(Cancel(8))
    arrived = [command for _ in range(40) for command in await step()]
    assert [command.request_id for command in arrived] == [0, 1, 2, 3, 4, 5, 6, 7, 9, 10, 11]
    assert all(sample.prompt is arrived[0].prompt for sample in arrived[:6])
