"""Finds a base model's files, in a folder or on the Hugging Face hub."""

import json
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path
from typing import Any

from loradock.adapter_files import CONFIG_FILE
from loradock.errors import FailedPrecondition
from loradock.hub_errors import denied_access

CUSTOM_GENERATE = "custom_generate/generate.py"
_WEIGHTS = "model.safetensors"
_INDEX = "model.safetensors.index.json"
# All that transformers reads beside the weights. A star also matches a slash.
_SMALL_FILES = [
    "*config.json",
    "*token*.json",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "tekken.json",
    "tokenizer.model*",
    "tiktoken.model",
    "chat_template.json",
    "*.jinja",
    CUSTOM_GENERATE,  # only to warn of it
    _INDEX,
]
_HUB_TIMEOUT = 10  # seconds, as huggingface_hub gives its own requests


def default_model_id(source: str) -> str:
    """A folder's name, or a hub id without its revision."""
    return Path(source).absolute().name if Path(source).is_dir() else source.partition("@")[0]


@dataclass(frozen=True)
class ModelFiles:
    """`folder` holds the config and the tokenizer. Weights of a hub model are downloaded when first asked for."""

    folder: Path
    hub_id: str | None = None
    whole_on_hub: bool = False  # whether the repository has model.safetensors beside an index

    @classmethod
    def open(cls, source: str) -> "ModelFiles":
        """`source` is a folder, a hub id, or `ID@REVISION` with a branch, a tag or a commit."""
        if Path(source).is_dir():
            return cls(Path(source))
        hub_id, pinned, revision = source.partition("@")
        if pinned and hub_id and Path(hub_id).is_dir():
            raise FailedPrecondition(f"{hub_id!r} is a folder, and only a hub id takes a revision. Leave it out.")
        if source.startswith(("/", ".", "~")):
            raise FailedPrecondition(f"The model folder {source!r} does not exist.")
        if pinned and not revision:
            raise FailedPrecondition(f"{source!r} names no revision. Write a branch, a tag or a commit after the @.")
        folder = _download(hub_id, _SMALL_FILES, revision or None)
        whole_on_hub = (folder / _INDEX).is_file() and _exists(hub_id, folder.name, _WEIGHTS)
        return cls(folder, hub_id, whole_on_hub)

    @property
    def commit(self) -> str | None:
        """Of a hub model. Its snapshot's folder is named for it, so later downloads match the config that was read."""
        return self.folder.name if self.hub_id else None

    def config(self) -> dict[str, Any]:
        config = self.read_json("config.json")
        if not config and (self.folder / CONFIG_FILE).is_file():
            raise FailedPrecondition(
                f"{self} is an adapter. Give its base model as --model, and the adapter to `loradock upload`."
            )
        if not config:
            raise FailedPrecondition(f"{self} has no config.json, so it is not a transformers model.")
        return config

    def read_json(self, name: str) -> dict[str, Any]:
        """The object in one of the model's JSON files; empty if there is no such file."""
        try:
            content = json.loads((self.folder / name).read_bytes(), object_hook=_tagged_float)
        except FileNotFoundError:
            return {}
        except (OSError, ValueError) as error:
            raise FailedPrecondition(f"Cannot read {name} of {self}: {error}.") from error
        if not isinstance(content, dict):
            raise FailedPrecondition(f"{name} of {self} does not hold a JSON object.")
        return content

    def weight_names(self, tensor: str | None = None) -> list[str]:
        """All of the checkpoint's files, or only the one that may hold `tensor`."""
        chosen = self.read_json("config.json").get("transformers_weights")
        if chosen not in (None, _WEIGHTS, _INDEX):
            raise FailedPrecondition(
                f"config.json of {self} names {chosen!r} in transformers_weights, and loradock reads only {_WEIGHTS} "
                f"or {_INDEX}. Rename the file, and remove the key."
            )
        # Saving a model over an earlier one can leave both, and transformers then reads the whole file.
        if not chosen and (self.whole_on_hub or (self.folder / _WEIGHTS).is_file()):
            chosen = _WEIGHTS
        shards = None if chosen == _WEIGHTS else self.read_json(_INDEX).get("weight_map")
        if not shards:
            return [_WEIGHTS]
        return sorted({file for name, file in shards.items() if tensor in (None, name)})

    def weight_files(self, tensor: str | None = None) -> list[Path]:
        """Those of `weight_names`, downloaded if need be."""
        names = self.weight_names(tensor)
        missing = [name for name in names if not (self.folder / name).is_file()]
        if missing and self.hub_id:
            _download(self.hub_id, missing, self.commit)
        for name in missing:
            if not (self.folder / name).is_file():
                raise self._no_weights(name)
        return [self.folder / name for name in names]

    def read_range(self, name: str, start: int, count: int) -> bytes:
        """Bytes of a weight file. One that has not been downloaded stays on the hub."""
        try:
            with (self.folder / name).open("rb") as file:
                file.seek(start)
                data = file.read(count)
        except FileNotFoundError:
            if not self.hub_id:
                raise self._no_weights(name) from None
            data = _fetch_range(self.hub_id, self.commit, name, start, count)
        except OSError as error:
            raise FailedPrecondition(f"Cannot read {name} of {self}: {error}.") from error
        if len(data) != count:
            raise FailedPrecondition(f"{name} of {self} is cut short. Download the model again.")
        return data

    def _no_weights(self, name: str) -> FailedPrecondition:
        return FailedPrecondition(f"{self} has no {name}. loradock reads weights in safetensors form only.")

    def __str__(self) -> str:
        return f"the model {self.hub_id or self.folder}"


def _download(hub_id: str, patterns: list[str], revision: str | None) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(hub_id, revision=revision, allow_patterns=patterns))
    except Exception as error:  # the hub client raises its own errors, its HTTP library's and OSError
        what = f"its revision {revision!r}" if revision else "it"
        raise FailedPrecondition(
            f"{hub_id!r} is not a folder, and fetching {what} from the Hugging Face hub failed: {_cause(error)}"
        ) from error


def _exists(hub_id: str, commit: str, name: str) -> bool:
    from huggingface_hub import file_exists

    try:
        return file_exists(hub_id, name, revision=commit)
    except Exception:  # offline, where only what has been downloaded counts
        return False


def _fetch_range(hub_id: str, commit: str | None, name: str, start: int, count: int) -> bytes:
    from huggingface_hub import get_session, hf_hub_url
    from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

    url = hf_hub_url(hub_id, name, revision=commit)
    headers = build_hf_headers() | {"Range": f"bytes={start}-{start + count - 1}"}
    try:
        with get_session().stream("GET", url, headers=headers, timeout=_HUB_TIMEOUT) as response:
            if response.status_code == HTTPStatus.PARTIAL_CONTENT:  # a 200 would bring the whole file
                return response.read()
            if response.is_error:
                response.read()
                hf_raise_for_status(response)
            cause = f"it answered with status {response.status_code}"
    except Exception as error:  # as in `_download`
        cause = _cause(error)
    raise FailedPrecondition(f"Reading a part of {name} of {hub_id!r} from the Hugging Face hub failed: {cause}")


def _cause(error: Exception) -> str:
    return denied_access(error) or str(error).strip().partition("\n")[0]


def _tagged_float(value: dict[str, Any]) -> Any:
    """JSON has no infinity, so transformers writes `{"__float__": "Infinity"}`, as in Granite 4's config."""
    is_tag = len(value) == 1 and value.get("__float__") in ("Infinity", "-Infinity", "NaN")
    return float(value["__float__"]) if is_tag else value
