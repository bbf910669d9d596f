"""Holds the front's commands on their way to the engine, which reads only so much of them between two steps.

Prompts are the only large ones. They wait here until the socket has room, and tenants take turns. So any other command
waits behind one prompt at most, and a new prompt behind one of each other tenant.
"""

import asyncio
from collections.abc import Iterator

from gpu_executor import wire
from gpu_executor.protocol import Cancel, Command, Submit
from loradock.serving.fairness import RoundRobin

_TOKENS_AT_ONCE = 16_384  # about a quarter of what the socket holds


class Outbox:
    def __init__(self, writer: asyncio.StreamWriter) -> None:
        self._writer = writer
        self._others: list[Command] = []
        self._submits: dict[int, Submit] = {}  # by request id
        self._turns: RoundRobin[int] = RoundRobin()  # of the same ids
        self._has_prompts = asyncio.Event()
        writer.transport.set_write_buffer_limits(high=0)

    def send(self, command: Command) -> None:
        """Queues the command. A request that is cancelled while it waits here never reaches the engine, nor `Ended`."""
        if isinstance(command, Submit):
            self._submits[command.request_id] = command
            self._turns.add(command.tenant, command.request_id)
            self._has_prompts.set()
        elif isinstance(command, Cancel) and command.request_id in self._submits:
            del self._submits[command.request_id]
            self._turns.discard(command.request_id)
        else:
            if not self._others:  # those of one turn of the event loop travel together
                asyncio.get_running_loop().call_soon(self._flush)
            self._others.append(command)

    async def keep_sending(self) -> None:
        """Writes the waiting prompts whenever the socket has room, until the engine is gone."""
        while True:
            await self._has_prompts.wait()
            try:
                await self._writer.drain()
            except ConnectionError:
                return
            self._others += self._next_prompts()
            self._flush()
            if not self._submits:
                self._has_prompts.clear()
            await asyncio.sleep(0)

    def _next_prompts(self) -> Iterator[Submit]:
        """Takes the next few prompts. The samples of one stay together, so that it is encoded once."""
        tokens = 0
        while tokens < _TOKENS_AT_ONCE and (request_id := self._turns.peek()) is not None:
            first = self._submits[request_id]
            prompt = first.prompt
            tokens += sum(map(len, (prompt, first.sampling.allowed_token_ids, *first.sampling.banned_sequences)))
            while (submit := self._submits.get(request_id)) and submit.prompt is prompt:
                self._turns.take(request_id)
                yield self._submits.pop(request_id)
                request_id += 1  # a prompt's samples are numbered in a row

    def _flush(self) -> None:
        commands = self._others
        self._others = []
        if commands and not self._writer.is_closing():
            self._writer.write(wire.encode(commands))
