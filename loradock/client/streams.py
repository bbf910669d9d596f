"""What `stream` returns, from each client."""

from collections.abc import AsyncGenerator, AsyncIterator, Generator, Iterator
from typing import Self

from loradock.client.results import Generation


class Stream(Iterator[Generation]):
    """An answer's parts, as they come. Closing it, or leaving its `with` block, cancels the request."""

    def __init__(self, parts: Generator[Generation, None, None]) -> None:
        self._parts = parts

    def __next__(self) -> Generation:
        return next(self._parts)

    def close(self) -> None:
        self._parts.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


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
