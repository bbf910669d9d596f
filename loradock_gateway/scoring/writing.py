"""Writes a reply of up to millions of numbers in small steps, so that it holds up no stream."""

import asyncio
import json
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any

from fastapi import Response
from fastapi.responses import StreamingResponse

from loradock_gateway.parsing import Json
from loradock_gateway.sizes import written

ITEM_SIZE = 16  # an item's other fields take about as long to write as this many numbers
_CHUNK_BYTES = 1 << 20  # copying it to the socket takes under a millisecond
_encode = json.JSONEncoder(allow_nan=False, separators=(",", ":")).encode


async def json_in_chunks(size: int, reply: Callable[[], Json]) -> Response:
    """Makes and sends a reply that has about `size` numbers. A large one is made in a thread."""
    chunks = await written(size, lambda: list(_chunks(reply())))
    if len(chunks) == 1:
        return Response(chunks[0], media_type="application/json")
    headers = {"content-length": str(sum(map(len, chunks)))}
    return StreamingResponse(_in_turns(chunks), headers=headers, media_type="application/json")


def _chunks(reply: Json) -> Iterator[bytes]:
    chunk = bytearray()
    for piece in _pieces(reply):
        if len(chunk) >= _CHUNK_BYTES:
            yield bytes(chunk)
            chunk.clear()
        chunk += piece.encode()
    yield bytes(chunk)


def _pieces(value: Any) -> Iterator[str]:
    """Yields JSON with at most one vector in a piece, since no other thread runs while a piece is encoded."""
    if isinstance(value, dict) and value:
        for number, (name, field) in enumerate(value.items()):
            yield f"{',' if number else '{'}{_encode(name)}:"
            yield from _pieces(field)
        yield "}"
    elif isinstance(value, list | tuple) and value and isinstance(value[0], dict | list | tuple):
        for number, item in enumerate(value):
            yield "," if number else "["
            yield from _pieces(item)
        yield "]"
    else:
        yield _encode(value)


async def _in_turns(chunks: list[bytes]) -> AsyncIterator[bytes]:
    chunks.reverse()
    while chunks:
        yield chunks.pop()
        await asyncio.sleep(0)  # sending does not wait while the caller keeps up
