"""Where a text model lies in a checkpoint that may hold more, such as a vision tower."""

from collections.abc import Container, Mapping
from dataclasses import dataclass
from typing import Any

from loradock.errors import FailedPrecondition

_NESTED_KEY = "text_config"
_TIED_KEY = "tie_word_embeddings"


@dataclass(frozen=True)
class Packaging:
    nested: bool = False  # whether config.json has the text model's settings under `text_config`
    roots: tuple[str, ...] = ("model.",)  # all but the head lies under one of these. The first is the usual one
    towers: tuple[str, ...] = ()  # the modules that read images, as adapters name them
    left_out: tuple[str, ...] = ()  # how the names of those tensors start that no text needs

    def text_settings(self, written: Mapping[str, Any]) -> Mapping[str, Any]:
        if not self.nested:
            return written
        inner = written.get(_NESTED_KEY) or {}
        if not isinstance(inner, dict):
            raise FailedPrecondition(f"config.json: {_NESTED_KEY} must be an object, not {inner!r}.")
        # The head is the outer model's, and so is the word on tying it.
        return inner | {_TIED_KEY: written[_TIED_KEY]} if _TIED_KEY in written else inner

    def outer_settings(self, written: Mapping[str, Any]) -> dict[str, Any]:
        """Those that are not the text model's."""
        if not self.nested:
            return {}
        return {key: value for key, value in written.items() if key not in (_NESTED_KEY, _TIED_KEY, "model_type")}

    def root_in(self, checkpoint: Container[str]) -> str:
        usual, *others = self.roots
        return next((root for root in others if f"{root}norm.weight" in checkpoint), usual)
