"""The asyncio client: the blocking client's methods, awaited. Make it on the event loop that will use it."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Any, Self, TypeVar

import grpc

from loradock.client.base import LARGEST_PAGE, Attempts, BaseClient
from loradock.client.blocking import Client
from loradock.client.calls import Call, streamed
from loradock.client.declaring import Function, implement
from loradock.client.methods import Methods
from loradock.client.results import Adapter
from loradock.client.streams import AsyncStream
from loradock.rpc import open_aio_channel

T = TypeVar("T")

_INLINE_BYTES = 16 << 10  # reading this much of log-probabilities takes several milliseconds


class AsyncClient(Methods, BaseClient):
    _open = open_aio_channel

    async def adapters(
        self, *, model_id: str | None = None, labels: Sequence[str] = (), include_staged: bool = False
    ) -> AsyncIterator[Adapter]:
        """Every name with its current version, fetched a page at a time. The arguments are those of `list_page`."""
        token = ""
        while True:
            page = await self.list_page(
                model_id=model_id,
                page_size=LARGEST_PAGE,
                page_token=token,
                labels=labels,
                include_staged=include_staged,
            )
            for adapter in page.adapters:
                yield adapter
            if not (token := page.next_page_token):
                return

    async def close(self) -> None:
        """Cancels whatever is in flight."""
        for channel in self._all_channels():
            await channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def _call(self, call: Call[T]) -> T:
        attempts = self._prepare(call)
        while True:
            try:
                async with self._route(call, attempts) as method:
                    return await _read(call, await method(attempts.request(), **attempts.options()))
            except grpc.RpcError as failure:
                await asyncio.sleep(attempts.pause_after(failure))

    async def _stream(self, call: Call[T]) -> AsyncGenerator[T, None]:
        attempts = self._prepare(call)
        while True:
            async with self._route(call, attempts) as method:
                replies = method(attempts.request(), **attempts.options())
                try:
                    while (reply := await replies.read()) is not grpc.aio.EOF:
                        attempts.began()
                        yield await _read(call, reply)
                    return
                except grpc.RpcError as failure:
                    await asyncio.sleep(attempts.pause_after(failure))
                finally:
                    replies.cancel()

    @asynccontextmanager
    async def _route(self, call: Call[Any], attempts: Attempts) -> AsyncIterator[Any]:
        """The stub's method for one try."""
        if not attempts.on_detour:
            yield self._method(call)
            return
        detour = self._open_detour(call)
        try:
            yield self._method(call, detour)
        finally:
            self._detours.discard(detour)
            await detour.close()


async def _read(call: Call[T], reply: Any) -> T:
    if reply.ByteSize() <= _INLINE_BYTES:
        return call.read(reply)
    return await asyncio.to_thread(call.read, reply)


def _unary(body: Function) -> Function:
    async def method(self: AsyncClient, /, *args: Any, **kwargs: Any) -> Any:
        return await self._call(body(self, *args, **kwargs))

    return method


def _streaming(body: Function) -> Function:
    def method(self: AsyncClient, /, *args: Any, **kwargs: Any) -> AsyncStream:
        return AsyncStream(self._stream(streamed(body(self, *args, **kwargs))))

    return method


def _transfer(body: Function) -> Function:
    """Transfers read, hash and write files, which must stay off the event loop."""

    async def method(self: AsyncClient, /, *args: Any, **kwargs: Any) -> Any:
        # Cancelling the task closes this client, which ends the thread's call.
        addresses = self._addresses["executor"], self._addresses["store"]
        with Client(*addresses, self._api_key, self._security, timeout=self._timeout, retries=self._retries) as client:
            alike = client.with_request_id(self._request_id).with_key_check(self._key_check)
            return await asyncio.to_thread(body, alike, *args, **kwargs)

    return method


implement(AsyncClient, {"unary": _unary, "streaming": _streaming, "transfer": _transfer})
