"""Reads and writes the packed format, the one form in which adapters are stored and pulled. See docs/storage.md.

A packed adapter is a safetensors file whose metadata key `loradock` holds, as JSON, the format version and a list of
entries. An entry's tensors are named `MODULE.PART`, with MODULE a key of `Model.modules`:

    kind     parts                                              meaning
    lora     a [R, in], b [R, out], scale [R], bias [out]?      y += ((x @ a.T) * scale) @ b + bias
    experts  a [E, R, in], b [E, R, out], scale [E, R], bias?   the same for each expert; never FP8
    rows     ids [n], rows [n, hidden]                          replaces these rows of the embedding or the head
    norm     weight [width]                                     replaces the norm's weight
    dense    weight [out, in], bias [out]?                      a layer of the task head; always F32
    tensor   values [as in the checkpoint]                      replaces a tensor of the vision tower

R is the rank, filled with zeros to a multiple of 16. `a` and `b` share one type: BF16, F16 or F8_E4M3. `scale` (alpha/r
times any quantisation scales) and `bias` (already times alpha/r) are F32. `ids` is I32, strictly ascending. `rows`,
`weight` and `values` are BF16, F16 or F32. The embedding and the head may have both `rows` and `lora`.

Format 2 is format 1 with a text profile, whose bytes are the first tensor. Where that has a `vocab_size`, it is the
width of the embedding's `a` and of the head's `b` and `bias`, and the bound of `ids`. An adapter without a profile is
written as format 1.

Format 3 is format 2 with `dense` entries. They come last, and their MODULE is `task_head.N` for the N-th layer of the
profile's task head. An adapter without them is written as format 1 or 2.

Format 4 is format 3 with entries for the vision tower and its connector. They are `lora`, never FP8, and then `tensor`,
and come before any `dense`. Their MODULE is `tower.` and then transformers 5's path of the module or tensor below its
inner model. A convolution's `a` is flattened. An adapter without such entries is written in an earlier format.
"""

import json
import math
import mmap
import struct
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

import ml_dtypes
import numpy as np

from loradock.errors import DataLoss, FailedPrecondition
from loradock.field_types import checked
from loradock.model.parts import TOWER

FORMAT_VERSION = 4
PROFILE_TENSOR = "text_profile"
RANK_MULTIPLE = 16  # the narrowest matrix that tensor cores multiply
E4M3_MAX = 448.0

DTYPES: dict[str, np.dtype[Any]] = {
    "F32": np.dtype(np.float32),
    "F16": np.dtype(np.float16),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
    "I32": np.dtype(np.int32),
    "U8": np.dtype(np.uint8),
}


def padded_rank(rank: int) -> int:
    return math.ceil(rank / RANK_MULTIPLE) * RANK_MULTIPLE


@dataclass(frozen=True)
class Entry:
    module: str
    kind: Literal["lora", "experts", "rows", "norm", "dense", "tensor"]
    rank: int = 0  # before padding
    scale: float = 1.0  # alpha/r, for people; the `scale` tensor is what is applied


@dataclass(frozen=True)
class TensorSpec:
    name: str
    dtype: str
    shape: tuple[int, ...]

    @property
    def size_bytes(self) -> int:
        return math.prod(self.shape) * DTYPES[self.dtype].itemsize


@dataclass(frozen=True)
class PackedAdapter:
    entries: tuple[Entry, ...]
    tensors: dict[str, np.ndarray]
    profile: bytes = b""  # see `TextProfile.decode`


def encode_header(entries: Sequence[Entry], tensors: Sequence[TensorSpec]) -> bytes:
    """Returns the start of a packed file. The tensors' bytes follow in this order, so a writer needs one at a time."""
    has_profile = bool(tensors) and tensors[0].name == PROFILE_TENSOR
    version = 3 if any(entry.kind == "dense" for entry in entries) else 2 if has_profile else 1
    if any(entry.module.startswith(TOWER) for entry in entries):
        version = 4
    description = {"version": version, "entries": [asdict(entry) for entry in entries]}
    header: dict[str, Any] = {"__metadata__": {"loradock": json.dumps(description, separators=(",", ":"))}}
    end = 0
    for tensor in tensors:
        start = end
        end += tensor.size_bytes
        header[tensor.name] = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": (start, end)}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return struct.pack("<Q", len(text)) + text


def read_packed(data: bytes | bytearray | memoryview) -> PackedAdapter:
    """Opens a packed file. The tensors are views of `data`."""
    try:
        (length,) = struct.unpack_from("<Q", data)
        header = json.loads(bytes(data[8 : 8 + length]))
        description = json.loads(header.pop("__metadata__")["loradock"])
        if description["version"] not in range(1, FORMAT_VERSION + 1):
            raise FailedPrecondition(
                f"The adapter is packed in format {description['version']!r}, and this release reads up to format "
                f"{FORMAT_VERSION}. Upgrade loradock.",
                "NEWER_FORMAT",
            )
        body = memoryview(data)[8 + length :]
        tensors = {name: _tensor(body, spec) for name, spec in header.items()}
        profile = tensors.pop(PROFILE_TENSOR).tobytes() if description["version"] > 1 else b""
        return PackedAdapter(tuple(checked(Entry(**entry)) for entry in description["entries"]), tensors, profile)
    except (struct.error, ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise DataLoss(f"The file is not a packed adapter: {error!r}.") from error


def _tensor(body: memoryview, spec: dict[str, Any]) -> np.ndarray:
    start, end = spec["data_offsets"]
    if not 0 <= start <= end <= len(body):
        raise ValueError("a tensor lies outside the file")
    return np.frombuffer(body[start:end], DTYPES[spec["dtype"]]).reshape(spec["shape"])


def map_packed(path: Path) -> PackedAdapter:
    """Maps and reads a packed file, which stays mapped for as long as any of the tensors lives."""
    with path.open("rb") as file:
        return read_packed(memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)))
