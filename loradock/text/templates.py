"""Renders chat templates, in the dialect of Jinja that transformers defines.

It does not call transformers, which the store lacks and which would take each sandbox seconds to import.
"""

import json
from collections.abc import Mapping
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from loradock.text.finished_loops import break_finished_loops

_COMPILED_TEMPLATES = 128


def check_syntax(template: str) -> None:
    _compile(template)


def syntax_tree(template: str) -> nodes.Template:
    return _ENVIRONMENT.parse(template)


def render(template: str, variables: Mapping[str, Any], max_length: int) -> str | None:
    """Returns the text, or None if it has over `max_length` characters. A template may raise anything."""
    pieces = []
    length = 0
    for piece in _compile(template).generate(variables):
        length += len(piece)
        if length > max_length:
            return None
        pieces.append(piece)
    return "".join(pieces)


class _GenerationTag(Extension):
    """Accepts `{% generation %}`, which marks what a trainer learns from and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Replaces Jinja's own filter, which escapes HTML and sorts the keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


_ENVIRONMENT = ImmutableSandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
)
_ENVIRONMENT.filters["tojson"] = _to_json
_ENVIRONMENT.globals["raise_exception"] = _refuse
_ENVIRONMENT.globals["strftime_now"] = lambda format: datetime.now().strftime(format)


@lru_cache(_COMPILED_TEMPLATES)
def _compile(template: str) -> Template:
    return _ENVIRONMENT.from_string(break_finished_loops(syntax_tree(template)))
