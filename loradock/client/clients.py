"""The two clients. Each joins the declared methods to a transport."""

import asyncio
import inspect
import sys
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from typing import Any

from loradock.client.declaring import Function, Kind, Method
from loradock.client.download_methods import DownloadMethods
from loradock.client.executor_methods import ExecutorMethods
from loradock.client.results import Adapter, AdapterPage, AsyncStream, Stream
from loradock.client.scoring_methods import ScoringMethods
from loradock.client.store_methods import StoreMethods
from loradock.client.transport import AsyncTransport, BlockingTransport
from loradock.client.upload_methods import UploadMethods
from loradock.errors import InvalidArgument

_LARGEST_PAGE = 1000  # the most names that the store lists in one call


class _Paging:
    """Steps through the pages of a listing, and makes the store read few names beyond the limit."""

    def __init__(self, limit: int | None) -> None:
        if limit is not None and limit < 1:
            raise InvalidArgument(f"limit must be at least 1, not {limit}.", "OUT_OF_RANGE")
        self._left = limit or sys.maxsize
        self.size = min(self._left, _LARGEST_PAGE)
        self.token = ""
        self.done = False

    def take(self, page: AdapterPage) -> tuple[Adapter, ...]:
        taken = page.adapters[: self._left]
        self._left -= len(taken)
        self.size = min(2 * self.size, _LARGEST_PAGE)  # if few names match, small pages would take many calls
        self.token = page.next_page_token
        self.done = not (self.token and self._left)
        return taken


class Client(ExecutorMethods, ScoringMethods, StoreMethods, UploadMethods, DownloadMethods, BlockingTransport):
    """The blocking client. Threads may share one instance."""

    def adapters(
        self,
        *,
        model_id: str | None = None,
        labels: Sequence[str] = (),
        include_staged: bool = False,
        prefix: str = "",
        limit: int | None = None,
    ) -> Iterator[Adapter]:
        """Yields at most `limit` adapters with their current versions. The other arguments are those of `list_page`."""
        paging = _Paging(limit)
        while not paging.done:
            page = self.list_page(
                model_id=model_id,
                page_size=paging.size,
                page_token=paging.token,
                prefix=prefix,
                labels=labels,
                include_staged=include_staged,
            )
            yield from paging.take(page)


class AsyncClient(ExecutorMethods, ScoringMethods, StoreMethods, UploadMethods, DownloadMethods, AsyncTransport):
    """The asyncio client, whose methods are those of `Client`, awaited. Make it on the event loop that will use it."""

    async def adapters(
        self,
        *,
        model_id: str | None = None,
        labels: Sequence[str] = (),
        include_staged: bool = False,
        prefix: str = "",
        limit: int | None = None,
    ) -> AsyncIterator[Adapter]:
        """Yields at most `limit` adapters with their current versions. The other arguments are those of `list_page`."""
        paging = _Paging(limit)
        while not paging.done:
            page = await self.list_page(
                model_id=model_id,
                page_size=paging.size,
                page_token=paging.token,
                prefix=prefix,
                labels=labels,
                include_staged=include_staged,
            )
            for adapter in paging.take(page):
                yield adapter


def _blocking_method(kind: Kind, body: Function) -> Function:
    def unary(self: Client, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(body(self, *args, **kwargs))

    def streaming(self: Client, /, *args: Any, **kwargs: Any) -> Stream:
        return Stream(self._stream(body(self, *args, **kwargs)))

    def blocking(self: Client, /, *args: Any, **kwargs: Any) -> Any:
        return body(self, *args, **kwargs)

    methods: Mapping[Kind, Function] = {"unary": unary, "streaming": streaming, "blocking": blocking}
    return methods[kind]


def _async_method(kind: Kind, body: Function) -> Function:
    async def unary(self: AsyncClient, /, *args: Any, **kwargs: Any) -> Any:
        return await self._call(body(self, *args, **kwargs))

    def streaming(self: AsyncClient, /, *args: Any, **kwargs: Any) -> AsyncStream:
        return AsyncStream(self._stream(body(self, *args, **kwargs)))

    async def blocking(self: AsyncClient, /, *args: Any, **kwargs: Any) -> Any:
        # Reading, hashing and writing files must stay off the event loop, so the body runs in a thread on a blocking
        # client. Cancelling the task closes that client, which ends the thread's call.
        addresses = self._addresses["executor"], self._addresses["store"]
        with Client(*addresses, self._api_key, self._security, timeout=self._timeout, retries=self._retries) as client:
            same_caller = client.with_request_id(self._request_id).with_key_check(self._key_check)
            return await asyncio.to_thread(body, same_caller, *args, **kwargs)

    methods: Mapping[Kind, Function] = {"unary": unary, "streaming": streaming, "blocking": blocking}
    return methods[kind]


def _implement(client_class: type, make_method: Callable[[Kind, Function], Function]) -> None:
    """Gives the class a function for each declaration that it inherits, with the declared signature and docstring."""
    for name, method in inspect.getmembers(client_class, lambda member: isinstance(member, Method)):
        function: Any = make_method(method.kind, method.body)
        result = function.__annotations__["return"] if method.kind == "streaming" else method.result
        function.__name__ = name
        function.__qualname__ = f"{client_class.__name__}.{name}"
        function.__doc__ = method.doc
        function.__signature__ = inspect.signature(method.body).replace(return_annotation=result)
        function.__annotations__ = method.body.__annotations__ | {"return": result}
        setattr(client_class, name, function)


_implement(Client, _blocking_method)
_implement(AsyncClient, _async_method)
