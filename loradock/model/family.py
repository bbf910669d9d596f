"""What a family of models is, and the config.json that it reads."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from loradock.errors import FailedPrecondition
from loradock.model.description import Model


class Config:
    """A config.json over its family's defaults.

    A bad size is refused at once. Any other bad value leaves names and shapes alone, which are all that the store
    needs, so it is noted in `problems` for the executor to refuse.
    """

    def __init__(self, written: Mapping[str, Any], defaults: Mapping[str, Any]) -> None:
        self.written = written
        self.defaults = defaults
        self.problems: list[str] = []
        self.read: set[str] = set()

    def get(self, key: str) -> Any:
        self.read.add(key)
        return self.written.get(key, self.defaults.get(key))

    def note(self, problem: str) -> None:
        if problem not in self.problems:
            self.problems.append(problem)

    def size(self, key: str, if_null: int | None = None) -> int:
        value = self.get(key)
        if value is None:
            value = if_null
        if type(value) is not int or value <= 0:
            raise FailedPrecondition(f"config.json: {key} must be a positive integer, not {value!r}.")
        return value

    def flag(self, key: str) -> bool:
        return bool(self.get(key))

    def integer(self, key: str) -> int:
        return self._checked(key, self.get(key), (int,), "an integer") or 0

    def number(self, key: str) -> float:
        return self.as_number(key, self.get(key))

    def as_number(self, key: str, value: Any) -> float:
        return float(self._checked(key, value, (int, float), "a number") or 0)

    def items(self, key: str) -> list[Any]:
        return self._checked(key, self.get(key) or [], (list,), "a list") or []

    def table(self, key: str) -> dict[str, Any]:
        return self._checked(key, self.get(key) or {}, (dict,), "an object") or {}

    def _checked(self, key: str, value: Any, types: tuple[type, ...], expected: str) -> Any:
        """The value, or None if it has another type."""
        if type(value) in types:
            return value
        self.note(f"{key} must be {expected}, not {value!r}.")
        return None


@dataclass(frozen=True)
class Family:
    """Each file in `families/` holds one, as FAMILY."""

    model_type: str
    class_name: str
    defaults: Mapping[str, Any]  # what transformers fills in for the keys that a config.json omits
    describe: Callable[[Config], Model]
