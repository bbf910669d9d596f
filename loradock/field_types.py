"""Holds a dataclass that was filled from JSON to its annotations, so that a wrong value fails where it is read."""

import re
import sys
import types
import typing
from collections.abc import Callable
from dataclasses import is_dataclass
from functools import cache
from typing import Any, Literal, TypeVar

T = TypeVar("T")
_Test = Callable[[Any], bool]

_INT_LIMIT = 1 << 64  # of the API's widest integers; none that we store is negative
_SURROGATE = re.compile("[\ud800-\udfff]")  # JSON can spell half of a pair, which is no text


def checked(value: T) -> T:
    """Raises TypeError unless each field, at any depth, has its declared type."""
    kind: Any = type(value)
    if not _test_for(kind)(value):
        raise TypeError(f"a field of {kind.__name__} has a wrong type or is out of range")
    return value


@cache
def _test_for(kind: Any) -> _Test:
    if kind is Any:
        return lambda value: True
    if kind is int:
        return lambda value: type(value) is int and 0 <= value < _INT_LIMIT
    if kind is float:
        return lambda value: type(value) in (int, float) and abs(value) <= sys.float_info.max
    if kind is str:
        return lambda value: type(value) is str and (value.isascii() or not _SURROGATE.search(value))
    if is_dataclass(kind):
        hints = typing.get_type_hints(kind)
        fields = {name: _test_for(hints[name]) for name in kind.__dataclass_fields__ if not name.isupper()}
        return lambda value: type(value) is kind and all(test(getattr(value, name)) for name, test in fields.items())
    origin = typing.get_origin(kind)
    if origin is None:
        return lambda value: type(value) is kind
    return _generic_test(origin, typing.get_args(kind))


def _generic_test(origin: Any, arguments: tuple[Any, ...]) -> _Test:
    if origin is Literal:
        return lambda value: value in arguments
    tests = [_test_for(argument) for argument in arguments if argument is not ...]
    if origin in (types.UnionType, typing.Union):
        return lambda value: any(test(value) for test in tests)
    if origin is dict:
        key_test, item_test = tests
        return lambda value: type(value) is dict and all(map(key_test, value)) and all(map(item_test, value.values()))
    if len(tests) == 1:
        return lambda value: type(value) is origin and all(map(tests[0], value))
    return lambda value: (
        type(value) is origin and len(value) == len(tests) and all(map(lambda test, item: test(item), tests, value))
    )
