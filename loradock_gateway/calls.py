"""Runs a request's prompts as concurrent calls of the client."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from loradock.client import AsyncClient, Generation
from loradock.errors import Unavailable
from loradock_gateway.parsing import Json

SAMPLES_AT_ONCE = 64  # what one request may put in the executor's queue through `n`

NumberedPart = tuple[int, Generation]  # with its prompt's place in the list


def generate_all(
    client: AsyncClient, prompts: list[Any], arguments: Json, stream: bool
) -> AsyncGenerator[NumberedPart, None]:
    """The parts, or else the whole answers, as they come. One failure, or closing this, cancels every call."""
    calls = [_call(client, number, prompt, arguments, stream) for number, prompt in enumerate(prompts)]
    if len(calls) == 1:
        return calls[0]
    at_once = max(SAMPLES_AT_ONCE // arguments["n"], 1)
    return _of_one_version(_merge(calls, at_once))


async def _call(
    client: AsyncClient, number: int, prompt: Any, arguments: Json, stream: bool
) -> AsyncGenerator[NumberedPart, None]:
    if not stream:
        yield number, await client.generate(prompt, **arguments)
        return
    async with client.stream(prompt, **arguments) as parts:
        async for part in parts:
            yield number, part


async def _merge(calls: list[AsyncGenerator[NumberedPart, None]], at_once: int) -> AsyncGenerator[NumberedPart, None]:
    unstarted = iter(calls)
    # Bounded, so that a caller who stops reading holds up the calls. None says that a worker has ended.
    results: asyncio.Queue[NumberedPart | Exception | None] = asyncio.Queue(at_once)

    async def work() -> None:
        try:
            for call in unstarted:
                async with aclosing(call):
                    async for part in call:
                        await results.put(part)
        except Exception as error:
            await results.put(error)
        else:
            await results.put(None)

    workers = []
    try:
        for _ in calls[:at_once]:
            workers.append(asyncio.create_task(work()))
            await asyncio.sleep(0)  # each call copies the shared arguments, so other requests get a turn in between
        for _ in workers:
            while (result := await results.get()) is not None:
                if isinstance(result, Exception):
                    raise result
                yield result
    finally:
        for worker in workers:
            worker.cancel()
        await asyncio.wait(workers)


async def _of_one_version(parts: AsyncGenerator[NumberedPart, None]) -> AsyncGenerator[NumberedPart, None]:
    """Each call resolves the adapter's name anew, but a reply has one fingerprint."""
    digests = set()
    async with aclosing(parts):
        async for number, part in parts:
            if part.adapter_digest:
                digests.add(part.adapter_digest)
            if len(digests) > 1:
                message = "The adapter was replaced while these prompts ran. Try again, or ask for NAME@VERSION."
                raise Unavailable(message, "ADAPTER_CHANGED")
            yield number, part
