"""Rewrites the formats and patterns that pydantic and Zod write, and that llguidance lacks, as plain patterns."""

import regex

from gpu_executor.front.structure.schemas import Schema

_OWN_FORMATS = ("date", "date-time", "time", "duration", "email", "hostname", "ipv4", "ipv6", "uri", "uuid")
# From OpenAPI and pydantic. They say how a program stores a value, and not how it is written.
_STORAGE_FORMATS = ("int32", "int64", "float", "double", "password", "binary", "path", "file-path", "directory-path")
_UNIONS = {"ipvanyaddress": ("ipv4", "ipv6"), "multi-host-uri": ("uri",)}

_HEX = "[0-9a-fA-F]"
_BASE64 = "(?:{0}{{4}})*(?:{0}{{2}}==|{0}{{3}}=)?"
_LEAP_YEAR = r"(?:\d\d(?:0[48]|[2468][048]|[13579][26])|(?:0[48]|[2468][048]|[13579][26])00)"
_YEAR = r"(?:[1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"
_DAY = r"(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1\d|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
_DATE = f"(?:{_YEAR}-{_DAY}|{_LEAP_YEAR}-02-29)"
_WHOLE_TEXTS = {
    **{f"uuid{n}": f"{_HEX}{{8}}-{_HEX}{{4}}-{n}{_HEX}{{3}}-[89abAB]{_HEX}{{3}}-{_HEX}{{12}}" for n in range(1, 9)},
    "base64": _BASE64.format("[A-Za-z0-9+/]"),
    "byte": _BASE64.format("[A-Za-z0-9+/]"),
    "base64url": _BASE64.format("[A-Za-z0-9_-]"),
    "jwt": r"[\w-]+\.[\w-]+\.[\w-]*",
    "fraction": r"-?\d+(?:/[1-9]\d*)?",
}
# llguidance has these formats for values, but keys can only be held to a pattern.
KEY_PATTERNS = {"uuid": f"^{_HEX}{{8}}(?:-{_HEX}{{4}}){{3}}-{_HEX}{{12}}$", "date": f"^{_DATE}$"}

_SECONDS = r"\d+(?:[.,]\d+)?S"
_TIME_SPAN = rf"T(?:\d+H(?:\d+M)?(?:{_SECONDS})?|\d+M(?:{_SECONDS})?|{_SECONDS})"
_DATE_SPAN = r"(?:\d+Y(?:\d+M)?(?:\d+D)?|\d+M(?:\d+D)?|\d+D)"
# Patterns with look-ahead as those libraries write them, each with one that has none and matches the same texts.
_EQUIVALENTS = {
    r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)(\d+Y)?(\d+M)?(\d+D)?(T(?=\d)(\d+H)?(\d+M)?(\d+([.,]\d+)?S)?)?)$": (
        rf"^P(?:\d+W|{_DATE_SPAN}(?:{_TIME_SPAN})?|{_TIME_SPAN})$"
    ),
    r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$": (
        r"^(?:[\w'+-]+\.)*[\w'+-]*[\w+-]@(?:[A-Za-z0-9][A-Za-z0-9-]*\.)+[A-Za-z]{2,}$"
    ),
    r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$": r"^[+-]?(?:\d+\.?\d*|\.\d+)$",
}
_LEADING_LOOK_AHEAD = regex.compile(r"\^\(\?=((?:\\.|\[(?:\\.|[^\]\\])*+\]|\((?1)\)|[^()\[\\])*+)\)", regex.DOTALL)
_ANY_CHARACTER = regex.compile(r"\\.(*SKIP)(*FAIL)|\[\^\]", regex.DOTALL)  # as only JavaScript writes it


def rewrite_string_rules(part: Schema) -> None:
    """Changes one part of a schema in place. An unknown format is left for llguidance to refuse."""
    _rewrite_format(part)
    if isinstance(part.get("pattern"), str):
        pattern = _ANY_CHARACTER.sub(r"[\\s\\S]", _EQUIVALENTS.get(part["pattern"], part["pattern"]))
        conditions = []
        while found := _LEADING_LOOK_AHEAD.match(pattern):
            conditions.append(f"^(?:{found[1]})")
            pattern = "^" + pattern[found.end() :]
        part["pattern"] = pattern
        for condition in conditions:
            _add_pattern(part, condition)


def _rewrite_format(part: Schema) -> None:
    others = part["allOf"] if isinstance(part.get("allOf"), list) else []
    has_pattern = any(isinstance(each, dict) and "pattern" in each for each in (part, *others))
    name = part.get("format", None if has_pattern or part.get("contentEncoding") != "base64" else "base64")
    if not isinstance(name, str):
        return
    # Zod names each of its checks as a format, and its pattern is that check.
    is_spelled_out = has_pattern and (name not in _OWN_FORMATS or name in ("duration", "hostname"))
    if name in _STORAGE_FORMATS or is_spelled_out:
        del part["format"]
    elif name in _WHOLE_TEXTS:
        part.pop("format", None)
        _add_pattern(part, f"^{_WHOLE_TEXTS[name]}$")
    elif name in _UNIONS and "anyOf" not in part:
        del part["format"]
        part["anyOf"] = [{"format": each} for each in _UNIONS[name]]
    elif name in ("date", "date-time") and not has_pattern:  # llguidance's own take 29 February in any year
        _add_pattern(part, f"^{_DATE}")


def _add_pattern(part: Schema, pattern: str) -> None:
    if "pattern" not in part:
        part["pattern"] = pattern
    elif isinstance(part.setdefault("allOf", []), list):
        part["allOf"].append({"pattern": pattern})
