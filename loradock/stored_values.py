"""Reads a few of a checkpoint's values. Of a file that is on the hub and not here, only those bytes are fetched."""

import json
import math
import operator
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from loradock.errors import FailedPrecondition
from loradock.formats.packed import DTYPES
from loradock.model_files import ModelFiles
from loradock.settings import MIB

UNQUANTIZED = ("F32", "F16", "BF16")
READERS = 16  # threads for many small reads, which wait for a disk or the hub
_MAX_HEADER_SIZE = 100 * MIB  # that of the safetensors library
_MAX_OFFSET = 1 << 62


@dataclass(frozen=True)
class StoredTensor:
    file: str
    dtype: str
    shape: tuple[int, ...]
    start: int  # its bytes in the file
    end: int

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def list_tensors(files: ModelFiles, pool: Executor) -> dict[str, StoredTensor]:
    headers = pool.map(partial(_read_header, files), files.weight_names())
    return {name: tensor for header in headers for name, tensor in header.items()}


def _read_header(files: ModelFiles, file: str) -> dict[str, StoredTensor]:
    length = int.from_bytes(files.read_range(file, 0, 8), "little")
    damaged = FailedPrecondition(f"{file} of {files} is not a safetensors file. Download the model again.")
    if not 0 < length <= _MAX_HEADER_SIZE:
        raise damaged
    try:
        header = json.loads(files.read_range(file, 8, length))
        header.pop("__metadata__", None)
        return {name: _stored_tensor(file, spec, 8 + length) for name, spec in header.items()}
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise damaged from error


def _stored_tensor(file: str, spec: dict[str, Any], data_start: int) -> StoredTensor:
    dtype = spec["dtype"]
    start, end = map(operator.index, spec["data_offsets"])
    shape = tuple(map(operator.index, spec["shape"]))
    fits = dtype not in DTYPES or end - start == math.prod(shape) * DTYPES[dtype].itemsize
    if not fits or not 0 <= start <= end < _MAX_OFFSET:
        raise ValueError("its type, shape and offsets do not agree")
    return StoredTensor(file, dtype, shape, data_start + start, data_start + end)


def read_values(files: ModelFiles, tensor: StoredTensor, first: int, count: int) -> np.ndarray:
    """A run of an unquantised tensor's values, counted row by row, in fp32."""
    dtype = DTYPES[tensor.dtype]
    data = files.read_range(tensor.file, tensor.start + first * dtype.itemsize, count * dtype.itemsize)
    return np.frombuffer(data, dtype).astype(np.float32)
