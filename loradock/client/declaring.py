"""Decorators that declare a method once for both clients.

To add a method, write it in one of the `*_methods.py` files under `@unary`, and return a `Call` that names the RPC,
the request and the reader of the reply. `clients.py` turns each declaration into a blocking and an asyncio method.
"""

import inspect
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from functools import wraps
from typing import TYPE_CHECKING, Any, Concatenate, Generic, Literal, ParamSpec, TypeVar, get_args, overload

from loradock.client.calls import Call
from loradock.client.results import AsyncStream, Generation, Stream
from loradock.client.transport import AsyncTransport, BlockingTransport

P = ParamSpec("P")
T = TypeVar("T")
BlockingResult = TypeVar("BlockingResult")
AsyncResult = TypeVar("AsyncResult")

Kind = Literal["unary", "streaming", "blocking"]
Function = Callable[..., Any]


@dataclass(frozen=True)
class Method(Generic[P, BlockingResult, AsyncResult]):
    """A declared method. Each client replaces it with a plain function, whose type `__get__` gives to type checkers."""

    kind: Kind
    body: Function
    doc: str | None
    result: Any = None  # what a caller gets, where that is the same for both clients

    if TYPE_CHECKING:

        @overload
        def __get__(self, client: BlockingTransport, owner: Any) -> Callable[P, BlockingResult]: ...
        @overload
        def __get__(self, client: AsyncTransport, owner: Any) -> Callable[P, AsyncResult]: ...
        @overload
        def __get__(
            self, client: None, owner: type[BlockingTransport]
        ) -> Callable[Concatenate[BlockingTransport, P], BlockingResult]: ...
        @overload
        def __get__(
            self, client: None, owner: type[AsyncTransport]
        ) -> Callable[Concatenate[AsyncTransport, P], AsyncResult]: ...
        def __get__(self, client: Any, owner: Any) -> Any: ...


def unary(body: Callable[Concatenate[Any, P], Call[T]]) -> Method[P, T, Coroutine[Any, Any, T]]:
    """Declares a method that makes one RPC. The body returns the `Call`, and the client sends it."""
    [result] = get_args(inspect.signature(body).return_annotation)
    return Method("unary", body, body.__doc__, None if result is type(None) else result)


def streaming(
    whole: Method[P, Generation, Any], as_stream: Callable[[Call[Generation]], Call[Generation]], doc: str
) -> Method[P, Stream, AsyncStream]:
    """Declares a streaming method with the arguments of `whole`. `as_stream` converts the call that `whole` builds."""

    @wraps(whole.body)
    def body(*args: Any, **kwargs: Any) -> Call[Generation]:
        return as_stream(whole.body(*args, **kwargs))

    return Method("streaming", body, doc)


def blocking(body: Callable[Concatenate[Any, P], T]) -> Method[P, T, Coroutine[Any, Any, T]]:
    """Declares a method that uses files or makes several RPCs. The body always runs on a blocking client."""
    return Method("blocking", body, body.__doc__, inspect.signature(body).return_annotation)
