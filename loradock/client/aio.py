"""The asyncio client: the blocking client's methods, awaited. Make it on the event loop that will use it."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Coroutine
from functools import wraps
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

import grpc

from loradock.client import calls
from loradock.client.base import LARGEST_PAGE, BaseClient
from loradock.client.blocking import Client
from loradock.client.calls import Call
from loradock.client.results import Adapter, Generation
from loradock.rpc import open_aio_channel

P = ParamSpec("P")
T = TypeVar("T")


class AsyncStream(AsyncIterator[Generation]):
    """An answer's parts, as they come. Closing it, or leaving its `async with` block, cancels the request."""

    def __init__(self, parts: AsyncGenerator[Generation, None]) -> None:
        self._parts = parts

    async def __anext__(self) -> Generation:
        return await anext(self._parts)

    async def aclose(self) -> None:
        await self._parts.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()


def _unary(describe: Callable[P, Call[T]]) -> Callable[Concatenate["AsyncClient", P], Coroutine[Any, Any, T]]:
    @wraps(describe, assigned=("__name__", "__doc__"))
    async def method(self: "AsyncClient", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await self._call(describe(*args, **kwargs))

    return method


def _streaming(describe: Callable[P, Call[Generation]]) -> Callable[Concatenate["AsyncClient", P], AsyncStream]:
    def stream(self: "AsyncClient", /, *args: P.args, **kwargs: P.kwargs) -> AsyncStream:
        """Like `generate`, but yields the answer in parts. The request is sent when the first is asked for."""
        return AsyncStream(self._stream(calls.streamed(describe(*args, **kwargs))))

    return stream


def _in_thread(
    transfer: Callable[Concatenate[Client, P], T],
) -> Callable[Concatenate["AsyncClient", P], Coroutine[Any, Any, T]]:
    """Transfers read, hash and write files, which must stay off the event loop."""

    @wraps(transfer, assigned=("__name__", "__doc__"))
    async def method(self: "AsyncClient", /, *args: P.args, **kwargs: P.kwargs) -> T:
        # Cancelling the task closes this client, which ends the thread's call.
        with Client(self._addresses["store"], None, self._api_key, self._security, retries=self._retries) as client:
            return await asyncio.to_thread(transfer, client, *args, **kwargs)

    return method


class AsyncClient(BaseClient):
    _open = open_aio_channel

    generate = _unary(calls.generate)
    stream = _streaming(calls.generate)
    status = _unary(calls.status)
    ready = _unary(calls.ready)
    pin = _unary(calls.pin)
    unpin = _unary(calls.unpin)
    resolve = _unary(calls.resolve)
    get = _unary(calls.get)
    list_page = _unary(calls.list_page)
    rollback = _unary(calls.rollback)
    delete = _unary(calls.delete)
    gc = _unary(calls.gc)
    models = _unary(calls.models)
    upload = _in_thread(Client.upload)
    pull = _in_thread(Client.pull)

    async def adapters(self, *, model_id: str | None = None) -> AsyncIterator[Adapter]:
        """Every name with its current version, fetched a page at a time."""
        token = ""
        while True:
            page = await self.list_page(model_id=model_id, page_size=LARGEST_PAGE, page_token=token)
            for adapter in page.adapters:
                yield adapter
            if not (token := page.next_page_token):
                return

    async def close(self) -> None:
        """Cancels whatever is in flight."""
        for channel in self._channels.values():
            await channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def _call(self, call: Call[T]) -> T:
        method, attempts = self._prepare(call)
        while True:
            try:
                return call.read(await method(call.request, **attempts.options()))
            except grpc.RpcError as failure:
                await asyncio.sleep(attempts.pause_after(failure))

    async def _stream(self, call: Call[T]) -> AsyncGenerator[T, None]:
        method, attempts = self._prepare(call)
        while True:
            replies = method(call.request, **attempts.options())
            try:
                while (reply := await replies.read()) is not grpc.aio.EOF:
                    attempts.began()
                    yield call.read(reply)
                return
            except grpc.RpcError as failure:
                await asyncio.sleep(attempts.pause_after(failure))
            finally:
                replies.cancel()
