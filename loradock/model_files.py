"""Finds a base model's files, in a folder or on the Hugging Face hub."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from loradock.errors import FailedPrecondition

_WEIGHTS = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_SMALL_FILES = ["*config.json", "*token*.json", "vocab.json", "merges.txt", "tokenizer.model", "*.jinja", _INDEX]


def default_model_id(source: str) -> str:
    """A folder's name, or a hub id as it is."""
    return Path(source).absolute().name if Path(source).is_dir() else source


@dataclass(frozen=True)
class ModelFiles:
    """`folder` holds the config and the tokenizer. Weights of a hub model are downloaded when first asked for."""

    folder: Path
    hub_id: str | None = None

    @classmethod
    def open(cls, source: str) -> "ModelFiles":
        if Path(source).is_dir():
            return cls(Path(source))
        if source.startswith(("/", ".", "~")):
            raise FailedPrecondition(f"The model folder {source!r} does not exist.")
        return cls(_download(source, _SMALL_FILES), source)

    def config(self) -> dict[str, Any]:
        config = self.read_json("config.json")
        if not config:
            raise FailedPrecondition(f"{self} has no config.json, so it is not a transformers model.")
        return config

    def read_json(self, name: str) -> dict[str, Any]:
        """The object in one of the model's JSON files; empty if there is no such file."""
        try:
            content = json.loads((self.folder / name).read_bytes())
        except FileNotFoundError:
            return {}
        except (OSError, ValueError) as error:
            raise FailedPrecondition(f"Cannot read {name} of {self}: {error}.") from error
        if not isinstance(content, dict):
            raise FailedPrecondition(f"{name} of {self} does not hold a JSON object.")
        return content

    def weight_files(self, tensor: str | None = None) -> list[Path]:
        """All of the checkpoint's files, or only the one that may hold `tensor`."""
        shards = self.read_json(_INDEX).get("weight_map") or {tensor: _WEIGHTS}
        names = sorted({file for name, file in shards.items() if tensor in (None, name)})
        missing = [name for name in names if not (self.folder / name).is_file()]
        if missing and self.hub_id:
            # The snapshot's folder is named for its commit, so the weights match the config that was read.
            _download(self.hub_id, missing, revision=self.folder.name)
        for name in missing:
            if not (self.folder / name).is_file():
                raise FailedPrecondition(f"{self} has no {name}. loradock reads weights in safetensors form only.")
        return [self.folder / name for name in names]

    def __str__(self) -> str:
        return f"the model {self.hub_id or self.folder}"


def _download(hub_id: str, patterns: list[str], revision: str | None = None) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(hub_id, revision=revision, allow_patterns=patterns))
    except Exception as error:  # the hub client raises its own errors, its HTTP library's and OSError
        cause = str(error).strip().partition("\n")[0]
        raise FailedPrecondition(
            f"{hub_id!r} is not a folder, and fetching it from the Hugging Face hub failed: {cause}"
        ) from error
