"""The blocking client. One instance may be shared between threads."""

import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self, TypeVar

import grpc

from loradock.client.base import LARGEST_PAGE, Attempts, BaseClient
from loradock.client.calls import Call, streamed
from loradock.client.declaring import Function, implement
from loradock.client.methods import Methods
from loradock.client.results import Adapter
from loradock.client.streams import Stream
from loradock.rpc import open_channel

T = TypeVar("T")


class Client(Methods, BaseClient):
    _open = open_channel

    def adapters(
        self, *, model_id: str | None = None, labels: Sequence[str] = (), include_staged: bool = False
    ) -> Iterator[Adapter]:
        """Every name with its current version, fetched a page at a time. The arguments are those of `list_page`."""
        token = ""
        while True:
            page = self.list_page(
                model_id=model_id,
                page_size=LARGEST_PAGE,
                page_token=token,
                labels=labels,
                include_staged=include_staged,
            )
            yield from page.adapters
            if not (token := page.next_page_token):
                return

    def close(self) -> None:
        """Cancels whatever is in flight."""
        for channel in self._all_channels():
            channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _call(self, call: Call[T]) -> T:
        attempts = self._prepare(call)
        while True:
            try:
                with self._route(call, attempts) as method:
                    return call.read(method(attempts.request(), **attempts.options()))
            except grpc.RpcError as failure:
                time.sleep(attempts.pause_after(failure))

    def _stream(self, call: Call[T]) -> Generator[T, None, None]:
        attempts = self._prepare(call)
        while True:
            with self._route(call, attempts) as method:
                replies = method(attempts.request(), **attempts.options())
                try:
                    for reply in replies:
                        attempts.began()
                        yield call.read(reply)
                    return
                except grpc.RpcError as failure:
                    time.sleep(attempts.pause_after(failure))
                finally:
                    replies.cancel()

    @contextmanager
    def _route(self, call: Call[Any], attempts: Attempts) -> Iterator[Any]:
        """The stub's method for one try."""
        if not attempts.on_detour:
            yield self._method(call)
            return
        detour = self._open_detour(call)
        try:
            yield self._method(call, detour)
        finally:
            self._detours.discard(detour)
            detour.close()


def _unary(body: Function) -> Function:
    def method(self: Client, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(body(self, *args, **kwargs))

    return method


def _streaming(body: Function) -> Function:
    def method(self: Client, /, *args: Any, **kwargs: Any) -> Stream:
        return Stream(self._stream(streamed(body(self, *args, **kwargs))))

    return method


def _transfer(body: Function) -> Function:
    def method(self: Client, /, *args: Any, **kwargs: Any) -> Any:
        return body(self, *args, **kwargs)

    return method


implement(Client, {"unary": _unary, "streaming": _streaming, "transfer": _transfer})
