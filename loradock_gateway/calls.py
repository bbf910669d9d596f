"""Runs a request's prompts as concurrent calls of the client."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from functools import partial
from typing import Any

from loradock.client import AsyncClient, Generation
from loradock.errors import ResourceExhausted, Unavailable
from loradock_gateway.parsing import Json
from loradock_gateway.request_log import logged

SAMPLES_AT_ONCE = 64  # what one request may put in the executor's queue through `n`
MAX_WAIT_SECONDS = 60.0  # for room, once a list of prompts has begun and its tenant's other requests have taken it all

_FIRST_PAUSE = 0.02
_LONGEST_PAUSE = 1.0

NumberedPart = tuple[int, Generation]  # with its prompt's place in the list
_Call = Callable[[], AsyncGenerator[NumberedPart, None]]


def generate_all(
    client: AsyncClient, prompts: list[Any], arguments: Json, stream: bool
) -> AsyncGenerator[NumberedPart, None]:
    """Yields the parts, or else the whole answers, as they come. One failure, or closing this, cancels every call."""
    calls: list[_Call] = [partial(_call, client, n, prompt, arguments, stream) for n, prompt in enumerate(prompts)]
    if len(calls) == 1:
        parts = calls[0]()
    else:
        parts = _of_one_version(_Batch(calls, max(SAMPLES_AT_ONCE // arguments["n"], 1)).parts())
    return logged(arguments.get("adapter"), parts)


async def _call(
    client: AsyncClient, number: int, prompt: Any, arguments: Json, stream: bool
) -> AsyncGenerator[NumberedPart, None]:
    if not stream:
        yield number, await client.generate(prompt, **arguments)
        return
    async with client.stream(prompt, **arguments) as parts:
        async for part in parts:
            yield number, part


class _Batch:
    """Keeps as many calls open as the executor has room for. Each worker makes one call after another.

    A worker whose call finds no room puts it back and ends. After each round of calls without that, one is added again.
    """

    def __init__(self, calls: list[_Call], at_once: int) -> None:
        self._unstarted = deque(calls)
        self._at_once = at_once
        # Bounded, so that a caller who stops reading holds up the calls. None says that a worker has ended.
        self._results: asyncio.Queue[NumberedPart | Exception | None] = asyncio.Queue(at_once)
        self._tasks: list[asyncio.Task[None]] = []
        self._working = 0
        self._has_begun = False
        self._ended_in_a_row = 0

    async def parts(self) -> AsyncGenerator[NumberedPart, None]:
        try:
            first_round = min(self._at_once, len(self._unstarted))
            for _ in range(first_round):
                self._add_worker()
                await asyncio.sleep(0)  # each call copies the shared arguments, so other requests get a turn in between
            for _ in self._tasks:  # which may grow meanwhile
                while (result := await self._results.get()) is not None:
                    if isinstance(result, Exception):
                        raise result
                    yield result
        finally:
            for task in self._tasks:
                task.cancel()
            await asyncio.wait(self._tasks)

    def _add_worker(self) -> None:
        self._working += 1
        self._tasks.append(asyncio.create_task(self._work()))

    async def _work(self) -> None:
        try:
            while self._unstarted and await self._make(self._unstarted.popleft()):
                self._ended_in_a_row += 1
                if self._ended_in_a_row > self._working and self._working < self._at_once and self._unstarted:
                    self._ended_in_a_row = 0
                    self._add_worker()
        except Exception as error:
            await self._results.put(error)
        else:
            self._working -= 1
            await self._results.put(None)

    async def _make(self, call: _Call) -> bool:
        """Returns False if the call found no room, and is left to the other workers."""
        deadline = time.monotonic() + MAX_WAIT_SECONDS
        pause = _FIRST_PAUSE
        while True:
            try:
                async with aclosing(call()) as parts:
                    async for part in parts:
                        self._has_begun = True
                        await self._results.put(part)
                return True
            except ResourceExhausted as error:
                if not error.found_no_room:
                    raise
                self._ended_in_a_row = 0
                if self._working > 1:
                    self._unstarted.appendleft(call)
                    return False
                if not self._has_begun or time.monotonic() > deadline:
                    raise
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)


async def _of_one_version(parts: AsyncGenerator[NumberedPart, None]) -> AsyncGenerator[NumberedPart, None]:
    """Fails if the parts are of two versions. Each call resolves the name anew, but a reply has one fingerprint."""
    digests = set()
    async with aclosing(parts):
        async for number, part in parts:
            if part.adapter_digest:
                digests.add(part.adapter_digest)
            if len(digests) > 1:
                message = "The adapter was replaced while these prompts ran. Try again, or ask for NAME@VERSION."
                raise Unavailable(message, "ADAPTER_CHANGED")
            yield number, part
