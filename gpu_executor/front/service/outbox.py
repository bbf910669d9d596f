"""The front's commands on their way to the engine, which reads only so much of them between two steps.

Prompts are the only large ones. They wait here until the socket has room, and tenants take turns. So any other command
waits behind one prompt at most, and a new prompt behind one of each other tenant.
"""

import asyncio
from collections import OrderedDict
from collections.abc import Iterator

from gpu_executor import wire
from gpu_executor.protocol import Cancel, Command, Submit

_TOKENS_AT_ONCE = 16_384  # about a quarter of what the socket holds


class Outbox:
    def __init__(self, writer: asyncio.StreamWriter) -> None:
        self._writer = writer
        self._others: list[Command] = []
        self._lines: OrderedDict[str, OrderedDict[int, Submit]] = OrderedDict()  # the next tenant comes first
        self._tenants: dict[int, str] = {}  # of the requests in those
        self._has_prompts = asyncio.Event()
        writer.transport.set_write_buffer_limits(high=0)

    def send(self, command: Command) -> None:
        """A request that is cancelled while it waits here never reaches the engine, and gets no `Ended`."""
        if isinstance(command, Submit):
            self._lines.setdefault(command.tenant, OrderedDict())[command.request_id] = command
            self._tenants[command.request_id] = command.tenant
            self._has_prompts.set()
        elif isinstance(command, Cancel) and command.request_id in self._tenants:
            self._take(command.request_id)
        else:
            if not self._others:  # those of one turn of the event loop travel together
                asyncio.get_running_loop().call_soon(self._flush)
            self._others.append(command)

    async def keep_sending(self) -> None:
        """Until the engine is gone."""
        while True:
            await self._has_prompts.wait()
            try:
                await self._writer.drain()
            except ConnectionError:
                return
            self._others += self._next_prompts()
            self._flush()
            if not self._lines:
                self._has_prompts.clear()
            await asyncio.sleep(0)

    def _next_prompts(self) -> Iterator[Submit]:
        """The samples of one prompt stay together, so that it is sent once."""
        tokens = 0
        while self._lines and tokens < _TOKENS_AT_ONCE:
            tenant, line = next(iter(self._lines.items()))
            self._lines.move_to_end(tenant)
            prompt = next(iter(line.values())).prompt
            tokens += len(prompt)
            while line and (first := next(iter(line.values()))).prompt is prompt:
                yield self._take(first.request_id)

    def _take(self, request_id: int) -> Submit:
        tenant = self._tenants.pop(request_id)
        submit = self._lines[tenant].pop(request_id)
        if not self._lines[tenant]:
            del self._lines[tenant]
        return submit

    def _flush(self) -> None:
        commands = self._others
        self._others = []
        if commands and not self._writer.is_closing():
            self._writer.write(wire.encode(commands))
