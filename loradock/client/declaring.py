"""How one declaration in methods.py becomes a method of each client, for Python and for type checkers."""

import inspect
from collections.abc import Callable, Coroutine, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Concatenate, Generic, Literal, ParamSpec, TypeVar, get_args, overload

from loradock.client.calls import Call
from loradock.client.results import Generation
from loradock.client.streams import AsyncStream, Stream

if TYPE_CHECKING:
    from loradock.client.aio import AsyncClient
    from loradock.client.blocking import Client

P = ParamSpec("P")
T = TypeVar("T")
BlockingResult = TypeVar("BlockingResult")
AsyncResult = TypeVar("AsyncResult")

Kind = Literal["unary", "streaming", "transfer"]
Function = Callable[..., Any]


@dataclass(frozen=True)
class Method(Generic[P, BlockingResult, AsyncResult]):
    """A declaration. Each client hides it behind a plain function, whose type `__get__` tells to type checkers."""

    kind: Kind
    body: Function
    doc: str | None
    result: Any = None  # what a caller gets, where that is the same for both clients

    if TYPE_CHECKING:

        @overload
        def __get__(self, client: Client, owner: Any) -> Callable[P, BlockingResult]: ...
        @overload
        def __get__(self, client: AsyncClient, owner: Any) -> Callable[P, AsyncResult]: ...
        @overload
        def __get__(self, client: None, owner: type[Client]) -> Callable[Concatenate[Client, P], BlockingResult]: ...
        @overload
        def __get__(
            self, client: None, owner: type[AsyncClient]
        ) -> Callable[Concatenate[AsyncClient, P], AsyncResult]: ...
        def __get__(self, client: Any, owner: Any) -> Any: ...


def unary(body: Callable[Concatenate[Any, P], Call[T]]) -> Method[P, T, Coroutine[Any, Any, T]]:
    """The body describes a call, which the client then makes."""
    [result] = get_args(inspect.signature(body).return_annotation)
    return Method("unary", body, body.__doc__, None if result is type(None) else result)


def streaming(whole: Method[P, Generation, Any], doc: str) -> Method[P, Stream, AsyncStream]:
    """Takes the arguments of `whole`, and yields its answer in parts."""
    return Method("streaming", whole.body, doc)


def transfer(body: Callable[Concatenate[Any, P], T]) -> Method[P, T, Coroutine[Any, Any, T]]:
    """The body reads or writes files and makes its own calls, always on a blocking client."""
    return Method("transfer", body, body.__doc__, inspect.signature(body).return_annotation)


def implement(client_class: type, wrappers: Mapping[Kind, Callable[[Function], Function]]) -> None:
    """Gives the class a function for each declaration that it inherits, with the declared signature and docstring."""
    for name, method in inspect.getmembers(client_class, lambda member: isinstance(member, Method)):
        function: Any = wrappers[method.kind](method.body)
        result = function.__annotations__["return"] if method.kind == "streaming" else method.result
        function.__name__ = name
        function.__qualname__ = f"{client_class.__name__}.{name}"
        function.__doc__ = method.doc
        function.__signature__ = inspect.signature(method.body).replace(return_annotation=result)
        function.__annotations__ = method.body.__annotations__ | {"return": result}
        setattr(client_class, name, function)
