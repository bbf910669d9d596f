"""Encodes a result's numbers as the caller asked: as JSON's own, or packed in base64."""

import struct
from base64 import b64encode
from collections.abc import Sequence
from dataclasses import dataclass

from loradock_gateway.parsing import invalid

_TYPE_CODES = {"float32": "f", "float16": "e"}
_BYTE_ORDERS = {"native": "=", "little": "<", "big": ">"}


@dataclass(frozen=True)
class VectorFormat:
    encoding_format: str = "float"
    embed_dtype: str = "float32"
    endianness: str = "native"

    def vector(self, values: Sequence[float]) -> Sequence[float] | str:
        return values if self.encoding_format == "float" else b64encode(self._packed(values)).decode()

    def matrix(self, rows: Sequence[Sequence[float]]) -> Sequence[Sequence[float]] | str:
        """Encodes a token classifier's rows. In base64, they follow one another."""
        return rows if self.encoding_format == "float" else b64encode(b"".join(map(self._packed, rows))).decode()

    def _packed(self, values: Sequence[float]) -> bytes:
        try:
            return struct.pack(f"{_BYTE_ORDERS[self.endianness]}{len(values)}{_TYPE_CODES[self.embed_dtype]}", *values)
        except OverflowError:
            raise invalid("embed_dtype", f"A result is too large for {self.embed_dtype}. Ask for float32.") from None
