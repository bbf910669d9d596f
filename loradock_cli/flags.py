"""Turns the fields of settings classes into `--flags` and `LORADOCK_*` variables, and their values back."""

import math
from collections.abc import Mapping
from dataclasses import MISSING, Field, fields
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, TypeVar, Union, get_args, get_origin

import click

from loradock.names import quote
from loradock.settings import Bytes, format_bytes, parse_bytes

T = TypeVar("T")


class Size(click.ParamType):
    name = "size"

    def __init__(self, minimum: float | None = 1) -> None:
        self._minimum = int(minimum or 0)

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> int:
        try:
            size = parse_bytes(str(value))
        except ValueError as error:
            self.fail(str(error), param, ctx)
        if size < self._minimum:
            self.fail(f"the minimum is {format_bytes(self._minimum)}", param, ctx)
        return size


class FiniteNumber(click.FloatRange):
    name = "number"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        number = super().convert(value, param, ctx)
        if not math.isfinite(number):  # NaN is in every range
            self.fail(f"{value!r} is not a finite number", param, ctx)
        return number


class _Repeated(click.types.StringParamType):
    envvar_list_splitter = ","  # not spaces, which paths have


def read_labels(context: click.Context, option: click.Parameter, pairs: tuple[str, ...]) -> dict[str, str]:
    for pair in pairs:
        if "=" not in pair:
            raise click.BadParameter(f"write a label as KEY=VALUE, not {quote(pair)}")
    return dict(pair.split("=", 1) for pair in pairs)


def read_token_ids(context: click.Context, option: click.Parameter, value: str | None) -> list[int] | None:
    try:
        return None if value is None else [int(word) for word in value.replace(",", " ").split()]
    except ValueError:
        raise click.BadParameter("give whole numbers, as in 1,2,3") from None


def options(*classes: Any) -> list[click.Parameter]:
    """Returns an option for each field of the classes. If two fields have the same name, the first is used."""
    found: dict[str, click.Parameter] = {}
    for cls in classes:
        for field in fields(cls):
            found.setdefault(field.name, _option(field))
    return list(found.values())


def settings(cls: type[T], values: Mapping[str, Any]) -> T:
    return cls(**{field.name: values[field.name] for field in fields(cls)})  # type: ignore[arg-type]


def flag_of(name: str) -> str:
    """Returns the flag of the field with this name."""
    return "--" + name.replace("_", "-")


def _option(field: Field[Any]) -> click.Option:
    kind: Any = field.type
    if get_origin(kind) in (Union, UnionType):
        kind = next(member for member in get_args(kind) if member is not NoneType)
    flag = flag_of(field.name)
    default: dict[str, Any] = {"required": True} if field.default is MISSING else {"default": field.default}
    if kind is Bytes and default.get("default"):
        shown = format_bytes(default["default"]).replace(" ", "")
        default["default"] = shown if parse_bytes(shown) == field.default else field.default
    return click.Option(
        [f"{flag}/--no{flag[1:]}" if kind is bool else flag],
        type=_type(kind, field.metadata["minimum"], field.metadata["maximum"]),
        multiple=get_origin(kind) is tuple,
        envvar=f"LORADOCK_{field.name.upper()}",
        help=field.metadata["help"],
        show_default=True,
        metavar="INTEGER" if kind is int else None,
        **default,
    )


def _type(kind: Any, minimum: Any, maximum: Any) -> Any:
    if get_origin(kind) is Literal:
        return click.Choice(get_args(kind))
    if get_origin(kind) is tuple:
        return _Repeated()
    return {
        bool: click.BOOL,
        str: click.STRING,
        int: click.IntRange(minimum, maximum),
        float: FiniteNumber(minimum, maximum),
        Bytes: Size(minimum),
        Path: click.Path(path_type=Path, readable=False),
    }[kind]
