"""Reads a safetensors file in bounded memory.

The safetensors library will not do for uploads. Of two tensors with one key it silently keeps one, it parses headers
of 100 MB before any limit of ours applies, and it cannot give FP8 to numpy.
"""

import json
import math
import mmap
import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.lib.array_utils import byte_bounds

from adapter_store.reading.findings import Refusal
from loradock.adapter_files import WEIGHTS_FILE
from loradock.formats.packed import DTYPES
from loradock.names import quote
from loradock.settings import MIB, format_bytes

FLOATS = ("F32", "F16", "BF16", "F8_E4M3")
BLOCK_VALUES = 1 << 21  # 8 MiB in fp32: a few such temporaries are all that packing holds
_WINDOW = 32 * MIB  # how much of the mapped file may count as this process's memory
_OTHER_FILES = {
    b"version https://git-lfs": ("LFS_POINTER", "this is a Git LFS pointer, not the weights. Run `git lfs pull`."),
    b"PK\x03\x04": ("PICKLE", "this is a zip or a PyTorch pickle. Name it adapter_model.bin for `loradock upload`."),
}


@dataclass(frozen=True, eq=False)
class Tensor:
    name: str
    dtype: str
    shape: tuple[int, ...]
    # A view of the file, to slice and transpose and then pass to `TensorFile.read`. Empty unless dtype is in FLOATS.
    values: np.ndarray
    module_path: str = ""  # of one expert's slice of a stack: the path by which the config's patterns know the stack


class TensorFile:
    def __init__(self, path: Path, max_header_size: int, max_tensors: int) -> None:
        with path.open("rb") as file:
            header = _read_header(file, max_header_size, max_tensors)
            start = file.tell()
            self._map = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self._touched: tuple[int, int] | None = None
        data = np.frombuffer(self._map, np.uint8)[start:]
        self.tensors = {name: _tensor(name, header[name], data) for name in sorted(header)}
        end = 0
        for first, last in sorted(spec["data_offsets"] for spec in header.values()):
            if first != end:
                raise _damaged("its tensors overlap or leave gaps")
            end = last
        if end != len(data):
            raise _damaged(f"{len(data) - end} bytes follow its last tensor")

    def read(self, view: np.ndarray) -> np.ndarray:
        """Returns a contiguous copy of a view.

        A column of a large matrix spans all of it, so it goes piece by piece.
        """
        bits = view.view(f"u{view.itemsize}")
        copy = np.empty(bits.shape, bits.dtype)
        axis = int(np.argmax(bits.strides))
        step = max(1, _WINDOW // 2 // bits.strides[axis])
        for start in range(0, bits.shape[axis], step):
            piece = (slice(None),) * axis + (slice(start, start + step),)
            self._touch(*byte_bounds(bits[piece]))
            copy[piece] = bits[piece]
        return copy.view(view.dtype)

    def blocks(self, view: np.ndarray) -> Iterator[np.ndarray]:
        """Yields copies of a view's rows, a few at a time."""
        step = max(1, BLOCK_VALUES // math.prod(view.shape[1:]))
        for start in range(0, len(view), step):
            yield self.read(view[start : start + step])

    def absmax(self, tensor: Tensor) -> float:
        """Returns the largest magnitude, or NaN if there is one. Without their sign, floats sort like their bits."""
        bits = tensor.values.view(f"u{tensor.values.itemsize}").ravel()
        unsigned = np.iinfo(bits.dtype).max >> 1
        largest = max(np.bitwise_and(block, unsigned, out=block).max() for block in self.blocks(bits))
        return float(np.array(largest, bits.dtype).view(tensor.values.dtype))

    def equal(self, one: np.ndarray, other: np.ndarray) -> bool:
        return one.shape == other.shape and all(
            np.array_equal(x.astype(np.float32), y.astype(np.float32))
            for x, y in zip(self.blocks(one), self.blocks(other), strict=True)
        )

    def _touch(self, low: int, high: int) -> None:
        if self._touched:
            span = min(low, self._touched[0]), max(high, self._touched[1])
            if span[1] - span[0] <= _WINDOW:
                low, high = span
            else:
                self._map.madvise(mmap.MADV_DONTNEED)
        self._touched = low, high


def _read_header(file: BinaryIO, max_header_size: int, max_tensors: int) -> dict[str, Any]:
    size = os.fstat(file.fileno()).st_size
    start = file.read(32)
    length = int.from_bytes(start[:8], "little")
    if size < 10 or length > size - 8:
        for magic, (reason, message) in _OTHER_FILES.items():
            if start.startswith(magic):
                raise Refusal(WEIGHTS_FILE, reason, message)
    if length > max_header_size and start[8:9] == b"{":
        raise Refusal(
            WEIGHTS_FILE,
            "HEADER_LIMIT",
            f"its header of {format_bytes(length)} is over the limit of {format_bytes(max_header_size)} "
            "(the store's --max-header-size).",
        )
    if size < 10 or length > min(size - 8, max_header_size):
        raise _damaged("it is cut short, or is not a safetensors file")
    file.seek(8)
    text = file.read(length)
    too_many = Refusal(WEIGHTS_FILE, "TENSOR_LIMIT", f"it has over {max_tensors} tensors (the store's --max-tensors).")
    # A tensor is one object and two lists. Counted first, because parsed brackets take 25 times their size.
    if text.count(b"{") + text.count(b"[") > 3 * max_tensors + 10_000:
        raise too_many
    try:
        header = json.loads(text.decode(), object_pairs_hook=_unique)
    except (ValueError, RecursionError):
        header = None
    if not isinstance(header, dict):
        raise _damaged("its header is not a JSON object")
    header.pop("__metadata__", None)
    if len(header) > max_tensors:
        raise too_many
    return header


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    unique = dict(pairs)
    if len(unique) != len(pairs):
        raise _damaged(f"its header has the key {quote(Counter(key for key, _ in pairs).most_common(1)[0][0])} twice")
    return unique


def _tensor(name: str, spec: Any, data: np.ndarray) -> Tensor:
    match spec:
        case {"dtype": str(dtype), "shape": [*shape], "data_offsets": [start, end]} if len(shape) <= 8 and all(
            type(number) is int and 0 <= number < 1 << 63 for number in (*shape, start, end)
        ):
            if not start <= end <= len(data):
                raise _damaged(f"it ends before {quote(name)} does")
            if dtype not in FLOATS or 0 in shape:
                return Tensor(name, dtype, tuple(shape), np.empty(0))
            if end - start == math.prod(shape) * DTYPES[dtype].itemsize:
                return Tensor(name, dtype, tuple(shape), data[start:end].view(DTYPES[dtype]).reshape(shape))
    raise _damaged(f"the type, shape and offsets of {quote(name)} do not agree")


def _damaged(cause: str) -> Refusal:
    return Refusal(WEIGHTS_FILE, "BAD_FILE", f"{cause}. Save or download it again.")
