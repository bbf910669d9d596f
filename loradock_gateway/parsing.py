"""Parses and checks a body's bytes. A field is served or refused by name, and never ignored.

Streams share the interpreter with this, so no body may cost much more than reading it once. Hence the rules for every
shape: a list is an `Items`, which stops at its first bad item; a union has a discriminator, so that only one
alternative is tried; and a dictionary is an `Entries`, or is passed on unread.
"""

import json
from collections.abc import Callable, Mapping
from functools import cache
from itertools import accumulate
from typing import Annotated, Any, ClassVar, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, Tag, ValidationError, model_validator
from pydantic_core import PydanticCustomError

from loradock.names import quote
from loradock.serving.lanes import Lane
from loradock_gateway.errors import ApiError

MAX_ITEMS = 4096  # as many as the executor takes messages
MAX_CONTAINERS = 32_768  # eight for each of those messages
MAX_DEPTH = 128  # well within what Python's own JSON writer can nest
_ALL_BUT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
_INLINE_BYTES = 64 * 1024  # up to a few milliseconds of work
# It has few threads, because each busy one takes time with the interpreter from the streams.
_parser = Lane("parse", 2, max_per_tenant=1)

T = TypeVar("T")
Json = dict[str, Any]


def _few_entries(value: Any) -> Any:
    if isinstance(value, dict) and len(value) > MAX_ITEMS:
        raise PydanticCustomError("too_long", f"Give at most {MAX_ITEMS} entries")
    return value


Count = Annotated[int, Field(ge=0, lt=2**32)]
Positive = Annotated[int, Field(ge=1, lt=2**32)]
Items = Annotated[list[T], Field(fail_fast=True, max_length=MAX_ITEMS)]
Entries = Annotated[dict[str, T], BeforeValidator(_few_entries)]
TokenIds = Annotated[list[Count], Field(fail_fast=True)]  # the executor knows how many fit
JsonObject = dict[Any, Any]  # passed on unread


async def parsed(size: int, parse: Callable[[], T]) -> T:
    """Parses `size` bytes. If they are many, it does so in a thread, where tenants take turns."""
    return parse() if size <= _INLINE_BYTES else await _parser.start(parse)


def alternative(name: str) -> Tag:
    """Names one alternative of a union, in a way that keeps it out of an error's `param`."""
    return Tag(f"[{name}]")


class Shape(BaseModel):
    """Describes a JSON object. Null never asks for anything, so it counts as left out."""

    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)

    LABELS: ClassVar[set[str]] = set()  # fields with no bearing on the answer
    NEUTRAL: ClassVar[Mapping[str, list[Any]]] = {}  # what we cannot do, with the values that ask for nothing
    NULLABLE: ClassVar[set[str]] = set()  # fields whose null differs from their default

    @classmethod
    async def read(cls, content: bytes) -> Self:
        return await parsed(len(content), lambda: cls.parse(content))

    @classmethod
    def parse(cls, content: bytes) -> Self:
        try:
            return cls.model_validate(_read_object(content))
        except ValidationError as error:
            raise _refusal(error) from error

    @model_validator(mode="before")
    @classmethod
    def _keep_what_matters(cls, fields: Any) -> Any:
        """Keeps the known fields, and the first unknown one that asks for something: one is enough to refuse."""
        if not isinstance(fields, dict):
            return fields
        known = _names(cls)
        kept = {}
        has_unknown = False
        for name, value in _few_entries(fields).items():
            if value is None and name not in cls.NULLABLE:
                continue
            if name in known:
                kept[name] = value
            elif not (has_unknown or name in cls.LABELS or value in cls.NEUTRAL.get(name, [])):
                kept[name] = value
                has_unknown = True
        return kept


@cache
def _names(shape: type[Shape]) -> set[str]:
    return {field.alias or name for name, field in shape.model_fields.items()}


def invalid(param: str, message: str) -> ApiError:
    return ApiError(400, message, "invalid_value", param)


def unsupported(param: str, why: str = "loradock cannot do what it asks for; leave it out.") -> ApiError:
    return ApiError(400, f"Unsupported parameter: {quote(param)}. {why}", "unsupported_parameter", param[:120])


def _read_object(content: bytes) -> Json:
    _check_nesting(content)
    try:
        body = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise ApiError(400, f"The body is not JSON: {error}.", "invalid_json") from error
    if not isinstance(body, dict):
        raise ApiError(400, "The body must be a JSON object.", "invalid_json")
    return body


def _check_nesting(content: bytes) -> None:
    """Checks the nesting before the body is parsed: a million empty arrays would take Python a second to make."""
    without_escapes = content.replace(b"\\\\", b"").replace(b'\\"', b"")
    between_strings = without_escapes.split(b'"')[::2]
    brackets = b"".join(between_strings).translate(None, delete=_ALL_BUT_BRACKETS)
    if len(brackets) > 2 * MAX_CONTAINERS:
        raise ApiError(400, f"The body has more than {MAX_CONTAINERS:,} objects and arrays.", "invalid_json")
    depths = accumulate(1 if bracket in b"[{" else -1 for bracket in brackets)
    if max(depths, default=0) > MAX_DEPTH:
        raise ApiError(400, f"The body is nested more than {MAX_DEPTH} deep.", "invalid_json")


def _refusal(error: ValidationError) -> ApiError:
    problems = error.errors(include_input=False)
    # An unknown field of the body may be a misspelling of the one that is missing.
    unknown = [one for one in problems if one["type"] == "extra_forbidden" and len(one["loc"]) == 1]
    problem = (unknown or problems)[0]
    steps = [step for step in problem["loc"] if isinstance(step, int) or not step.startswith("[")]
    param = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in steps).lstrip(".")[:120]
    if problem["type"] == "extra_forbidden":
        return unsupported(param)
    code = "missing_required_parameter" if problem["type"] == "missing" else "invalid_value"
    return ApiError(400, f"{param or 'The body'}: {problem['msg']}.", code, param or None)
