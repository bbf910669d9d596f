"""Looks a module up in `rank_pattern` or `alpha_pattern`. The keys are the uploader's regexes, so time is bounded."""

import math
import re
import time
from collections.abc import Callable, Mapping

import regex

from adapter_store.reading.findings import Refusal
from loradock.names import quote

_MAX_LENGTH = 1000
_MAX_REPEATS = 100  # the regex library unrolls counted repeats as it compiles, which no timeout covers


class Patterns:
    """Matches one upload's patterns, which share `seconds` of processor time."""

    def __init__(self, seconds: float) -> None:
        self._seconds = self._left = seconds
        self._deadline = 0.0
        self._matchers: dict[str, Callable[[str], object]] = {}

    def look_up(self, place: str, table: Mapping[str, float], path: str, default: float) -> float:
        """Returns the value of the first key for which `(.*\\.)?(key)$` matches the module's path, as PEFT does."""
        if not table:
            return default
        self._deadline = time.thread_time() + self._left
        try:
            self._time_left()
            for key, value in table.items():
                if key not in self._matchers:
                    self._time_left()
                    self._matchers[key] = self._compile(place, key)
                if self._matchers[key](path):
                    return value
            return default
        except (TimeoutError, MemoryError):
            self._deadline = 0
            raise Refusal(
                place,
                "REGEX_LIMIT",
                f"matching its keys takes over {self._seconds:g} s (the store's --regex-timeout). Simplify them.",
            ) from None
        finally:
            self._left = self._deadline - time.thread_time()

    def _time_left(self) -> float:
        left = self._deadline - time.thread_time()
        if left <= 0:
            raise TimeoutError
        return left

    def _compile(self, place: str, key: str) -> Callable[[str], object]:
        repeats = (max(1, int(count[:9])) for count in re.findall(r"\{0*([0-9]+)", key))
        # Verbose mode could hide a count from the line above.
        if len(key) > _MAX_LENGTH or math.prod(repeats) > _MAX_REPEATS or re.search(r"\(\?[\w-]*x", key):
            raise Refusal(
                place,
                "REGEX_LIMIT",
                f"{quote(key)} is too large a pattern. The limits are {_MAX_LENGTH} characters and {_MAX_REPEATS} "
                "counted repeats, without the x flag.",
            )
        if re.fullmatch(r"[\w.]+", key):
            # EVA lists every module by its path. Such a key has a fixed length, so one quick look is enough.
            plain = re.compile(rf"(?:^|\.){key}$")
            return lambda path: plain.search(path, max(0, len(path) - len(key) - 1))
        try:
            pattern = regex.compile(rf"(.*\.)?({key})$", cache_pattern=False)
        except Exception as error:  # the parser lets several built-in errors through
            raise Refusal(place, "BAD_CONFIG", f"{quote(key)} is not a regular expression. Correct it.") from error
        return lambda path: pattern.match(path, timeout=self._time_left(), concurrent=True)
