"""What a family of models is, and the config.json that it reads."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from loradock.errors import FailedPrecondition
from loradock.model.description import Model, Vision
from loradock.model.packaging import Packaging


class Config:
    """A config.json over its family's defaults.

    A bad size is refused at once. Any other bad value leaves names and shapes alone, which are all that the store
    needs, so it is noted in `problems` for the executor to refuse.
    """

    def __init__(self, written: Mapping[str, Any], defaults: Mapping[str, Any], root: str = "model.") -> None:
        self.written = written
        self.defaults = defaults
        self.root = root  # in the checkpoint, all but the head lies under this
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

    def optional_size(self, key: str) -> int:
        """Returns a size, or 0 for a part that the model lacks."""
        return self.size(key) if self.get(key) else 0

    def flag(self, key: str) -> bool:
        return bool(self.get(key))

    def integer(self, key: str) -> int:
        return self._checked(key, self.get(key), (int,), "an integer") or 0

    def number(self, key: str) -> float:
        return self.as_number(key, self.get(key))

    def as_number(self, key: str, value: Any) -> float:
        return float(self._checked(key, value, (int, float), "a number") or 0)

    def as_count(self, key: str, value: Any) -> int:
        number = self.as_number(key, value)
        if not 1 <= number < math.inf:
            self.note(f"{key} must be at least 1, not {value!r}.")
            return 1
        return int(number)

    def items(self, key: str) -> list[Any]:
        return self._checked(key, self.get(key) or [], (list,), "a list") or []

    def table(self, key: str) -> dict[str, Any]:
        return self.as_table(key, self.get(key))

    def as_table(self, key: str, value: Any) -> dict[str, Any]:
        return self._checked(key, value or {}, (dict,), "an object") or {}

    @contextmanager
    def overridden(self, settings: Mapping[str, Any]) -> Iterator[None]:
        """Lays a layer's own settings over the config's for the length of the block."""
        written = self.written
        self.written = {**written, **settings}
        try:
            yield
        finally:
            self.written = written

    def _checked(self, key: str, value: Any, types: tuple[type, ...], expected: str) -> Any:
        """Returns the value, or None if it has another type."""
        if type(value) in types:
            return value
        self.note(f"{key} must be {expected}, not {value!r}.")
        return None


VisionDescriber = Callable[[Config, Config], Vision | None]


@dataclass(frozen=True)
class Family:
    """Describes the models of one `model_type`. Each file in `families/` holds one, as FAMILY."""

    model_type: str
    class_name: str
    defaults: Mapping[str, Any]  # what transformers fills in for the keys that a config.json omits
    describe: Callable[[Config], Model]
    packaging: Packaging = field(default_factory=Packaging)
    # Of a vision checkpoint that can hold other text models too: those, by the `model_type` in its `text_config`.
    text_models: Mapping[str, "Family"] = field(default_factory=dict)
    # Of a checkpoint whose images are served. It takes the outer settings and the text model's.
    describe_vision: VisionDescriber | None = None

    def inside(
        self, model_type: str, class_name: str, vision: VisionDescriber | None, root: str = "model.language_model."
    ) -> "Family":
        """Returns the family of vision checkpoints that have this one as their text model."""
        roots = tuple(dict.fromkeys((root, *self.packaging.roots)))
        packaging = replace(self.packaging, nested=True, roots=roots)
        return replace(self, model_type=model_type, class_name=class_name, packaging=packaging, describe_vision=vision)

    def for_config(self, written: Mapping[str, Any]) -> "Family":
        """Returns the family with the defaults and the description of the text model that this config.json names."""
        named = self.packaging.text_settings(written).get("model_type")
        if not self.text_models or named is None:
            return self
        if (text := self.text_models.get(str(named))) is None:
            raise FailedPrecondition(
                f"config.json: text_config.model_type {named!r} is not supported, only {' or '.join(self.text_models)}."
            )
        return replace(self, defaults=text.defaults, describe=text.describe)
