"""Holds a request to gRPC's usual limit, except for its images.

Parsing can take fifty times a message's size, so a larger one is measured on the wire before it is parsed.
"""

import inspect
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import grpc
from google.protobuf.descriptor import Descriptor
from google.protobuf.message import DecodeError

from loradock.errors import ResourceExhausted
from loradock.rpc import MAX_REQUEST_BYTES, to_status
from loradock.settings import MIB, format_bytes

MAX_BYTES_BESIDE_IMAGES = 4 * MIB
_IMAGE_FIELD = "loradock.v1.ContentPart.image"
_MOST_FIELDS = 50_000  # more than the longest chat has
_SMALLEST_SEARCHED = 256  # bytes of a message; a smaller one counts whole
_VARINT, _LENGTH = 0, 2  # wire types
_FIXED_BYTES = {1: 8, 5: 4}


class RequestSizeLimit(grpc.aio.ServerInterceptor):
    def __init__(self) -> None:
        self._handlers: dict[str, Any] = {}  # by method

    async def intercept_service(self, continuation: Callable[[Any], Awaitable[Any]], details: Any) -> Any:
        if details.method not in self._handlers:
            if (handler := await continuation(details)) is None:
                return None
            self._handlers[details.method] = _limited(handler)
        return self._handlers[details.method]


def _limited(handler: Any) -> Any:
    """gRPC gives a deserialiser's error no status of ours, so a unary request is parsed within the handler."""
    if handler.request_deserializer is None:  # it takes bytes, and parses nothing
        return handler
    parse = partial(_parse, handler.request_deserializer)
    kind = "unary_stream" if handler.response_streaming else "unary_unary"
    behaviour = getattr(handler, kind)
    if not inspect.iscoroutinefunction(behaviour):
        return handler._replace(request_deserializer=parse)

    async def parse_and_run(data: bytes, context: Any) -> Any:
        try:
            request = parse(data)
        except ResourceExhausted as error:
            await context.abort_with_status(to_status(error))
        except DecodeError as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, f"The request is no valid message: {error}")
        return await behaviour(request, context)

    return handler._replace(request_deserializer=None, **{kind: parse_and_run})


def _parse(deserialize: Callable[[bytes], Any], data: bytes) -> Any:
    if len(data) > MAX_BYTES_BESIDE_IMAGES:
        images = count_image_bytes(data, deserialize(b"").DESCRIPTOR)
        if len(data) - images > MAX_BYTES_BESIDE_IMAGES:
            raise ResourceExhausted(
                f"The request has {format_bytes(len(data))}. The limit is {format_bytes(MAX_BYTES_BESIDE_IMAGES)}, "
                f"or {format_bytes(MAX_REQUEST_BYTES)} with images. Send less.",
                "REQUEST_TOO_LARGE",
            )
    return deserialize(data)


def count_image_bytes(data: bytes, descriptor: Descriptor) -> int:
    """Returns how many of a message's bytes are surely those of images. It stops early on a damaged or vast one."""
    found = 0
    messages = [(0, len(data), descriptor)]  # what is left to read of each that has been begun
    for _ in range(_MOST_FIELDS):
        if not messages:
            break
        position, end, descriptor = messages.pop()
        tag, position = _varint(data, position)
        length = _FIXED_BYTES.get(tag & 7, 0)
        if tag & 7 in (_VARINT, _LENGTH):
            value, position = _varint(data, position)
            length = value if tag & 7 == _LENGTH else 0
        elif not length:
            break
        if position + length > end:
            break
        if position + length < end:
            messages.append((position + length, end, descriptor))
        if length >= _SMALLEST_SEARCHED and tag < 1 << 31 and (field := descriptor.fields_by_number.get(tag >> 3)):
            if field.full_name == _IMAGE_FIELD:
                found += length
            elif field.message_type is not None:
                messages.append((position, position + length, field.message_type))
    return found


def _varint(data: bytes, position: int) -> tuple[int, int]:
    """Returns the number and the position after it, which is beyond the data if the number is damaged."""
    value = 0
    for index, byte in enumerate(data[position : position + 10]):
        value |= (byte & 0x7F) << (7 * index)
        if byte < 0x80:
            return value, position + index + 1
    return 0, len(data) + 1
