"""Many streams through the shipped HAProxy config, to a gRPC server that sends as much as the test asks for."""

import asyncio

import grpc
import pytest
from grpc_health.v1 import health, health_pb2_grpc

from loradock.client import AsyncClient
from loradock.rpc import SERVER_OPTIONS
from loradock.v1 import executor_pb2 as pb
from loradock.v1.executor_pb2_grpc import ExecutorServiceServicer, add_ExecutorServiceServicer_to_server
from testkit.services import Haproxy

STREAMS = 256
FLOOD = "x" * 65536
PATIENCE = 60  # seconds after which a stream counts as stuck


def reply(text):
    return pb.GenerateStreamResponse(choices=[pb.Choice(text=text)])


class Talker(ExecutorServiceServicer):
    """Echoes a prompt twice, the second time after `go`. The prompt "flood" fills every buffer on its way first."""

    def __init__(self):
        self.go = asyncio.Event()
        self.blocked = asyncio.Event()
        self.flooded = 0

    async def GenerateStream(self, request, context):
        prompt = request.request.prompt
        await context.write(reply(prompt))
        while prompt == "flood" and not self.blocked.is_set():
            writing = asyncio.ensure_future(context.write(reply(FLOOD)))
            self.flooded += 1
            if not (await asyncio.wait([writing], timeout=1))[0]:
                self.blocked.set()
            await writing
        await self.go.wait()
        await context.write(reply(prompt))


@pytest.fixture
async def site():
    talker = Talker()
    server = grpc.aio.server(options=SERVER_OPTIONS)
    add_ExecutorServiceServicer_to_server(talker, server)
    health_pb2_grpc.add_HealthServicer_to_server(health.aio.HealthServicer(), server)
    address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    await server.start()
    with Haproxy([address], []) as proxy:
        yield talker, proxy
    await server.stop(0)


async def next_texts(streams):
    async with asyncio.timeout(PATIENCE):
        return [part.text for part in await asyncio.gather(*map(anext, streams))]


async def test_a_stalled_reader_holds_up_no_stream_of_its_own_channel_or_another(site):
    talker, proxy = site
    async with AsyncClient(proxy.address) as client, AsyncClient(proxy.address) as neighbour:
        stalled = client.stream("flood")
        await anext(stalled)
        prompts = [str(n) for n in range(STREAMS - 1)]
        streams = [client.stream(prompt) for prompt in prompts] + [neighbour.stream("neighbour")]
        assert await next_texts(streams) == [*prompts, "neighbour"]  # so all are open at once

        await talker.blocked.wait()
        talker.go.set()
        assert await next_texts(streams) == [*prompts, "neighbour"]
        assert await next_texts([client.stream("late"), neighbour.stream("late")]) == ["late", "late"]

        assert [part.text async for part in stalled] == [FLOOD] * talker.flooded + ["flood"]
