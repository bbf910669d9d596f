"""Describes an RPC as data, which either client can send: the request, how to read the reply, and whether to retry."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Generic, Literal, TypeAlias, TypeVar

from loradock.errors import InvalidArgument

T = TypeVar("T")
M = TypeVar("M")

Message: TypeAlias = Mapping[str, Any]  # {"role": "user", "content": "Hello"}
Metadata: TypeAlias = tuple[tuple[str, str], ...]


@dataclass(frozen=True)
class Call(Generic[T]):
    service: Literal["store", "executor", "health"]
    method: str
    request: Any  # a message, or a function that makes a stream of them for each attempt
    read: Callable[[Any], T]
    retry: bool = False  # safe to repeat after UNAVAILABLE
    timeout: float | Literal["default"] | None = "default"
    metadata: Metadata = ()


def build(cls: Callable[..., M], **values: Any) -> M:
    """Builds a protobuf message. If a field cannot hold its value, the error names that field."""
    values = {name: tuple(value) if hasattr(value, "__next__") else value for name, value in values.items()}
    with suppress(TypeError, ValueError, OverflowError):
        return cls(**values)
    message: Any = cls()
    for name, value in values.items():  # one at a time, which is several times slower
        try:
            message.MergeFrom(cls(**{name: value}))
        except UnicodeError as error:
            raise InvalidArgument(f"{name} is not valid Unicode text.", "BAD_REQUEST") from error
        except (TypeError, ValueError, OverflowError) as error:
            raise InvalidArgument(f"{name} is not valid: {error}.", "BAD_REQUEST") from error
    return message


def header(key: str, value: str, what: str) -> Metadata:
    """Returns one checked entry of metadata. The error leaves out the value, which may be a secret."""
    if not (value.isascii() and value.isprintable() and len(value) <= 1024):
        raise InvalidArgument(f"{what} must be at most 1,024 printable ASCII characters.", "BAD_REQUEST")
    return ((key, value),)


def as_list(texts: Sequence[str]) -> list[str]:
    """Returns the texts as a list. A single string becomes a list of one, and not a list of its characters."""
    return [texts] if isinstance(texts, str) else list(texts)
