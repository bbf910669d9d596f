"""Encodes what ranks say to each other outside of collectives. A frame is a kind, some integers and some bytes.

Each other rank has two connections to rank 0. `orders` carries what it must do, in order. `lifeline` carries all that
must not hold up a step: adapters for a rank on another machine, and signs of life in both directions.
Nothing that arrives is unpickled, because these connections have no keys.
"""

import json
import socket
import struct
from collections.abc import Sequence
from enum import IntEnum
from typing import Any, NamedTuple

from gpu_executor.core.model.batch import ImageRun
from gpu_executor.core.runner.shapes import Launch, ScoredRun, StepShape, Variant
from loradock.errors import DataLoss
from loradock.settings import GIB, KIB

HEARTBEAT_SECONDS = 0.25
SMALL = 64 * KIB  # the limit of every frame but a step
LARGEST = GIB  # a step's page tables take 4 bytes for 16 tokens

_HEADER = struct.Struct("<BII")  # the kind, the count of integers, and the count of bytes
_INTEGER_BYTES = 8


class FrameKind(IntEnum):
    HELLO = 1  # from a rank on another machine: JSON of its release, its rank and the connection's name
    WELCOME = 2  # JSON of the settings
    FAILED = 3  # the reason, in either direction
    STEP = 4
    LOAD = 5  # these three: the arguments of `SlotMemory`, for this rank's shard
    CLEAR = 6
    MOVE = 7
    CLEAR_STATE = 8  # its index
    ADAPTER = 9  # its place in the rank's host cache, and its size; so many bytes follow the frame
    ALIVE = 10  # from another rank that is ready, with how many of its loads have finished
    STOP = 11  # rank 0 has ended as it should
    COPY_PAGE = 12  # the source and the target


class Frame(NamedTuple):
    kind: FrameKind
    numbers: Sequence[int] = ()
    data: bytes | bytearray = b""

    @classmethod
    def of_json(cls, kind: FrameKind, value: dict[str, Any]) -> "Frame":
        return cls(kind, (), json.dumps(value).encode())

    @classmethod
    def failure(cls, reason: str) -> "Frame":
        return cls(FrameKind.FAILED, (), reason.encode(errors="replace")[:SMALL])

    def encode(self) -> bytes:
        numbers = struct.pack(f"<{len(self.numbers)}q", *self.numbers)
        return b"".join((_HEADER.pack(self.kind, len(self.numbers), len(self.data)), numbers, self.data))

    def text(self) -> str:
        return self.data.decode(errors="replace")

    def json(self) -> dict[str, Any]:
        try:
            value = json.loads(self.data)
        except (ValueError, RecursionError):
            value = None
        if not isinstance(value, dict):
            raise DataLoss("A rank sent something other than a JSON object.")
        return value


def receive(connection: socket.socket, limit: int = SMALL) -> Frame:
    """Returns the next frame.

    Raises ConnectionError at the connection's end, and DataLoss for anything but a frame of at most `limit` bytes.
    """
    kind, count, size = _HEADER.unpack(_read(connection, _HEADER.size))
    if not min(FrameKind) <= kind <= max(FrameKind) or count * _INTEGER_BYTES + size > limit:
        raise DataLoss("The other end of a connection between ranks is not a rank of this release of loradock.")
    numbers = struct.unpack(f"<{count}q", _read(connection, count * _INTEGER_BYTES))
    return Frame(FrameKind(kind), numbers, _read(connection, size))


def read_into(connection: socket.socket, target: memoryview) -> None:
    while len(target):
        if not (count := connection.recv_into(target)):
            raise ConnectionError("the connection was closed")
        target = target[count:]


def step_frame(launch: Launch) -> Frame:
    tokens, samples, decode, variant = launch.shape
    flags = (launch.replayed, launch.all_hidden_states)
    scored = [number for run in launch.scored for number in run]
    images = [number for run in launch.image_runs for number in run]
    numbers = (tokens, samples, decode, *variant, *flags, len(scored), *scored, *images)
    return Frame(FrameKind.STEP, numbers, launch.inputs)


def launch_in(frame: Frame) -> Launch:
    tokens, samples, decode, adapters, vectors, extras, experts, replayed, all_hidden_states, *rest = frame.numbers
    shape = StepShape(tokens, samples, bool(decode), Variant(adapters, bool(vectors), bool(extras), bool(experts)))
    count, *rest = rest
    scored = [ScoredRun(*run) for run in _in_groups(rest[:count], len(ScoredRun._fields))]
    images = tuple(ImageRun(*run) for run in _in_groups(rest[count:], len(ImageRun._fields)))
    return Launch(shape, bool(replayed), bool(all_hidden_states), scored, bytearray(frame.data), images)


def _in_groups(numbers: Sequence[int], size: int) -> list[Sequence[int]]:
    return [numbers[start : start + size] for start in range(0, len(numbers), size)]


def _read(connection: socket.socket, size: int) -> bytearray:
    data = bytearray(size)
    read_into(connection, memoryview(data))
    return data
