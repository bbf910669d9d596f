"""Sends a reply as server-sent events, and keeps its connection alive while the request waits."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, aclosing

from fastapi.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from loradock.client import Generation
from loradock.errors import LoradockError
from loradock_gateway.calls import NumberedPart
from loradock_gateway.errors import REFUSAL, api_error
from loradock_gateway.replies import Reply
from loradock_gateway.sizes import size_of, written

# A stream is never silent for twice this long. Proxies commonly hang up after 30 or 60 seconds.
KEEP_ALIVE_SECONDS = 5.0
COMMENT = ": keep-alive\n\n"


class EventStream(StreamingResponse):
    """Holds its headers back until the first part or keep-alive, so that an early refusal is an HTTP status.

    It reads the parts inside `admission`, and sends keep-alives while it waits to enter that too.
    """

    def __init__(
        self,
        parts: AsyncGenerator[NumberedPart, None],
        reply: Reply,
        admission: AbstractAsyncContextManager[None],
        keep_alive: str = COMMENT,
        before_ending: Callable[[], Awaitable[None]] | None = None,
    ) -> None:
        super().__init__((), headers={"cache-control": "no-cache"}, media_type="text/event-stream")
        self._parts = parts
        self._reply = reply
        self._admission = admission
        self._keep_alive = keep_alive
        self._before_ending = before_ending
        self._has_begun = False
        self._is_silent = True  # since the keep-alive task last looked
        self._sending = asyncio.Lock()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        keeping_alive = asyncio.create_task(self._send_keep_alives(send))
        try:
            await self._send_events(send)
        except LoradockError as error:
            failure = api_error(error, scope)
            if self._has_begun:
                scope[REFUSAL] = failure.code
                await self._send(send, "".join(self._reply.failure(failure)), is_last=True)
            else:
                keeping_alive.cancel()
                await failure.response()(scope, receive, send)
        finally:
            keeping_alive.cancel()

    async def _send_events(self, send: Send) -> None:
        async with self._admission, aclosing(self._parts):
            async for number, part in self._parts:
                await self._send(send, await self._events(number, part))
        if self._before_ending:
            await self._before_ending()
        await self._send(send, "".join(self._reply.ending()), is_last=True)

    async def _events(self, number: int, part: Generation) -> str:
        return await written(size_of(part), lambda: "".join(self._reply.events(number, part)))

    async def _send_keep_alives(self, send: Send) -> None:
        while True:
            await asyncio.sleep(KEEP_ALIVE_SECONDS)
            if self._is_silent and not self._sending.locked():
                await self._send(send, self._keep_alive)
            self._is_silent = True

    async def _send(self, send: Send, text: str, is_last: bool = False) -> None:
        async with self._sending:
            if not self._has_begun:
                self._has_begun = True
                await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            if text or is_last:
                self._is_silent = False
                await send({"type": "http.response.body", "body": text.encode(), "more_body": not is_last})
