"""Finds the end of a JSON object that comes in pieces."""

import re

_JSON_SYNTAX = re.compile(r'[{}"\\]')


class JsonObject:
    """Follows an object's braces across pieces of text."""

    def __init__(self) -> None:
        self._depth = 0
        self._in_string = False
        self._escaped_at = -1  # from the start of the next piece

    def find_end(self, piece: str) -> int | None:
        for match in _JSON_SYNTAX.finditer(piece):
            if match.start() == self._escaped_at:
                continue
            if match[0] == "\\":
                self._escaped_at = match.end()
            elif match[0] == '"':
                self._in_string = not self._in_string
            elif not self._in_string:
                self._depth += 1 if match[0] == "{" else -1
                if self._depth == 0:
                    return match.end()
        self._escaped_at -= len(piece)
        return None
