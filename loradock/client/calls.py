"""An RPC as data: what to send, how to read the reply, whether to try again."""

from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, Literal, Protocol, TypeAlias, TypeVar

from loradock.client.results import Adapter, AdapterVersion, Generation, read
from loradock.errors import InvalidArgument
from loradock.v1 import executor_pb2 as executor

T = TypeVar("T")
M = TypeVar("M")

Message: TypeAlias = Mapping[str, Any]  # {"role": "user", "content": "Hello"}
Metadata: TypeAlias = tuple[tuple[str, str], ...]


@dataclass(frozen=True)
class Call(Generic[T]):
    service: Literal["store", "executor", "health"]
    method: str
    request: Any  # a message, or a function that makes a stream of them for each try
    read: Callable[[Any], T]
    retry: bool = False  # safe to repeat after UNAVAILABLE
    timeout: float | Literal["default"] | None = "default"
    metadata: Metadata = ()


class Blocking(Protocol):
    """What the body of a transfer may use of the client."""

    def _call(self, call: Call[T]) -> T: ...

    def _stream(self, call: Call[T]) -> Generator[T, None, None]: ...


def build(cls: Callable[..., M], **values: Any) -> M:
    """A protobuf message, or an error that names the value that it cannot hold."""
    message: Any = cls()
    for name, value in values.items():
        try:
            message.MergeFrom(cls(**{name: value}))
        except UnicodeError as error:
            raise InvalidArgument(f"{name} is not valid Unicode text.", "BAD_REQUEST") from error
        except (TypeError, ValueError, OverflowError) as error:
            raise InvalidArgument(f"{name} is not valid: {error}.", "BAD_REQUEST") from error
    return message


def header(key: str, value: str, what: str) -> Metadata:
    # The value may be a secret, so the message leaves it out.
    if not (value.isascii() and value.isprintable() and len(value) <= 1024):
        raise InvalidArgument(f"{what} must be at most 1,024 printable ASCII characters.", "BAD_REQUEST")
    return ((key, value),)


def streamed(call: Call[Generation]) -> Call[Generation]:
    return replace(call, method="GenerateStream", request=executor.GenerateStreamRequest(request=call.request))


def read_version(reply: Any) -> AdapterVersion:
    return read(AdapterVersion, reply.version)


def read_adapter(reply: Any) -> Adapter:
    return read(Adapter, reply.adapter)


def read_nothing(reply: Any) -> None:
    return None


def as_list(texts: Sequence[str]) -> list[str]:
    """Takes a single string as a list of one, and not as its characters."""
    return [texts] if isinstance(texts, str) else list(texts)
