"""Turns a model's own `response_template`, as transformers defines it, into regions."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from gpu_executor.front.structure.regions import MARKER, THINKING, Delimiter, Notation, Region, RegionKind, Thinking
from loradock.errors import InvalidArgument
from loradock.text.response_template import check_tenant_template

_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
_LITERAL = re.compile(r"(?:\\\W|[^\\.^$*+?{}\[\]|()])+")
_ESCAPE = re.compile(r"\\(\W)")
_NAMED_CALL = {"name": "{name}", "arguments": "{content}"}
_TAG_PATTERNS = {
    Notation.TRIMMED_XML: r"<parameter=(?P<key>[^>\n]+)>\s*(?P<value>.*?)\s*</parameter>",
    Notation.GLM: r"<arg_key>(?P<key>[^<]+)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>",
}


@dataclass(frozen=True)
class OwnFormat:
    regions: tuple[Region, ...]  # other than that of `thinking`
    thinking: Thinking | None
    markers: frozenset[str]


def read_response_template(template: Mapping[str, Any], trusted: bool) -> OwnFormat:
    from transformers.utils.chat_parsing.response_templates import load_response_template

    try:
        if not trusted:
            check_tenant_template(template)
        return _own_format(load_response_template(template))
    except Exception as error:  # the loader checks few types, so a bad template raises anything
        message = f"The model's response_template cannot be used: {str(error)[:300]}"
        raise InvalidArgument(message, "BAD_RESPONSE_TEMPLATE") from error


def _own_format(template: Any) -> OwnFormat:
    regions = []
    thinking = None
    markers: set[str] = set()
    for name, field in template.fields.items():
        if field.open_re is None:
            if name != "content":
                raise ValueError(f"the field {name!r} has no opening. Only `content` may lack one.")
        elif name in _REASONING_FIELDS:
            thinking = _thinking(field)
            if thinking is None:
                regions.append(_region(RegionKind.REASONING, field))
        elif name == "tool_calls":
            regions.append(_region(RegionKind.CALLS, field))
        elif name == "content":
            regions.append(_region(RegionKind.TEXT, field))
        else:
            continue  # the API has no place for it, so it stays in the text
        if field.open_re is not None:
            markers.update(_markers(field))
    if template.implicit is None:  # such a model opens its turn again between regions
        regions.append(Region(RegionKind.PUNCTUATION, _delimiter(template.start_anchor_re)))
        markers.update(MARKER.findall(_unescaped(template.start_anchor_re.pattern)))
    return OwnFormat(tuple(regions), thinking, frozenset(markers))


def _thinking(field: Any) -> Thinking | None:
    if field.close_re is None:
        return None
    closing = _trimmed(field.close_re.pattern)
    # Many templates find reasoning by looking ahead for its end, which would hold back the whole stream.
    for thinking in THINKING:
        if thinking.closing in _unescaped(closing):
            return thinking
    opening = _trimmed(field.open_re.pattern)
    if _LITERAL.fullmatch(opening) and _LITERAL.fullmatch(closing):
        return Thinking(_unescaped(opening), _unescaped(closing))
    return None


def _region(kind: RegionKind, field: Any) -> Region:
    from transformers.utils.chat_parsing.content_parsers import process_field

    return Region(
        kind,
        opening=_delimiter(field.open_re),
        closing=None if field.close_re is None else _delimiter(field.close_re),
        read=lambda body, groups: process_field(body, field, groups),
        content=field.content,
        content_args=field.content_args,
        notation=_notation(field) if kind is RegionKind.CALLS else None,
    )


def _notation(field: Any) -> Notation | None:
    """Returns the notation of a field that reads calls as the published templates do. Other calls do not stream."""
    is_named = "name" in field.open_re.groupindex
    if field.transform != {"type": "function", "function": _NAMED_CALL if is_named else "{content}"}:
        return None
    if field.content == "json" and not field.content_args:
        return Notation.JSON
    for notation, pattern in _TAG_PATTERNS.items():
        if is_named and field.content_args == {"tag_pattern": pattern, "value_parser": {"name": "text"}}:
            return notation
    return None


def _delimiter(compiled: Any) -> Delimiter:
    pattern = _trimmed(compiled.pattern)
    return Delimiter.of(pattern, can_grow=not _LITERAL.fullmatch(pattern))


def _trimmed(pattern: str) -> str:
    """Drops a pattern's whitespace and end anchor. The parser sees to those, and waiting for them would delay it."""
    return pattern.removeprefix(r"\s*").removesuffix("|$").removesuffix(r"\s*") or pattern


def _markers(field: Any) -> Iterator[str]:
    texts = [compiled.pattern for compiled in (field.open_re, field.close_re) if compiled is not None]
    texts.append(json.dumps(field.content_args, ensure_ascii=False).replace("\\\\", "\\"))
    for text in texts:
        yield from MARKER.findall(_unescaped(text))


def _unescaped(pattern: str) -> str:
    return _ESCAPE.sub(r"\1", pattern)
