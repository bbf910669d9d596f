"""Takes the text profile from the start of a packed file, so that the weights need not be read."""

import json
import struct
from collections.abc import Iterator

from loradock.formats.packed import PROFILE_TENSOR
from loradock.formats.profile import MAX_PROFILE_SIZE, profile_digest
from loradock.settings import MIB

_LENGTH = struct.Struct("<Q")
_MAX_HEADER_SIZE = 100 * MIB  # safetensors' own limit


def leading_profile(chunks: Iterator[bytes], digest: str) -> bytes | None:
    """None unless the file starts with a profile of that digest."""
    start = bytearray()

    def first(count: int) -> bytearray:
        while len(start) < count and (chunk := next(chunks, b"")):
            start.extend(chunk)
        return start[:count]

    try:
        (length,) = _LENGTH.unpack(first(_LENGTH.size))
        if length > _MAX_HEADER_SIZE:
            return None
        header_end = _LENGTH.size + length
        (size,) = json.loads(first(header_end)[_LENGTH.size :])[PROFILE_TENSOR]["shape"]
        profile = bytes(first(header_end + min(size, MAX_PROFILE_SIZE))[header_end:])
    except (struct.error, ValueError, LookupError, TypeError, RecursionError):
        return None
    return profile if profile_digest(profile) == digest else None
