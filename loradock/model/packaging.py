"""Where a text model lies in a checkpoint that may hold more, such as a vision tower."""

from collections.abc import Container, Mapping
from dataclasses import dataclass
from typing import Any

from loradock.errors import FailedPrecondition

_NESTED_KEY = "text_config"
_TIED_KEY = "tie_word_embeddings"
# Where LLaVA and its heirs put the text model. Their head lies beside it, and not at the top.
LLAVA_ROOT = "language_model.model."


def head_weight(root: str) -> str:
    return "language_model.lm_head.weight" if root == LLAVA_ROOT else "lm_head.weight"


@dataclass(frozen=True)
class Packaging:
    nested: bool = False  # whether config.json has the text model's settings under `text_config`
    roots: tuple[str, ...] = ("model.",)  # all but the head lies under one of these. The first is the usual one
    towers: tuple[str, ...] = ()  # the modules that read images, as adapters name them
    left_out: tuple[str, ...] = ()  # how the names of those tensors start that no text needs
    tied: bool | None = None  # what the outer model assumes where its config does not say; None asks the text model's
    text_module: str = "language_model"  # where transformers keeps a nested text model

    def text_settings(self, written: Mapping[str, Any]) -> Mapping[str, Any]:
        if not self.nested:
            return written
        inner = written.get(_NESTED_KEY) or {}
        if not isinstance(inner, dict):
            raise FailedPrecondition(f"config.json: {_NESTED_KEY} must be an object, not {inner!r}.")
        # The head is the outer model's, and so is the word on tying it.
        tied = written.get(_TIED_KEY, self.tied)
        return inner if tied is None else inner | {_TIED_KEY: tied}

    def outer_settings(self, written: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the settings that are not the text model's."""
        if not self.nested:
            return {}
        return {key: value for key, value in written.items() if key not in (_NESTED_KEY, _TIED_KEY, "model_type")}

    def root_in(self, checkpoint: Container[str]) -> str:
        usual, *others = self.roots
        return next((root for root in others if f"{root}norm.weight" in checkpoint), usual)


def beside_towers(*towers: str) -> Packaging:
    """Returns the packaging of a text model that goes by LLaVA's names or transformers 5's, or is saved by itself."""
    left_out = tuple(f"{root}{tower}." for root in ("", "model.") for tower in towers)
    return Packaging(roots=("model.", "model.language_model.", LLAVA_ROOT), towers=towers, left_out=left_out, tied=True)
