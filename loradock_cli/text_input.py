"""Reads text from a file or from standard input."""

import codecs
from typing import BinaryIO

from loradock.errors import InvalidArgument
from loradock.settings import MIB, format_bytes

_MAX_REQUEST = 4 * MIB  # gRPC's largest message


def read_text(file: BinaryIO, name: str, limit: int = _MAX_REQUEST, what: str = "a request") -> str:
    """Decodes UTF-8 or UTF-16 and normalises line ends, so the text is the same however the file was saved."""
    content = file.read(limit + 1)
    if len(content) > limit:
        raise InvalidArgument(f"{name} is longer than {what} may be ({format_bytes(limit)}).")
    try:
        text = content.decode("utf-16" if content[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise InvalidArgument(f"{name} is not UTF-8 or UTF-16 text (at byte {error.start}).") from error
    return text.replace("\r\n", "\n")
