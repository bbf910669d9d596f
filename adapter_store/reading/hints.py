"""Signs that an adapter was trained on another base, tokenizer or chat template than it will be served with."""

import filecmp
import hashlib
import json
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from adapter_store.reading.base_model import BaseModel
from loradock.adapter_files import TOKENIZER_FILES
from loradock.names import quote
from loradock.settings import MIB

# About twice Llama 3's tokenizer.json, the largest among the served architectures. They bound what parsing takes.
_MAX_SIZE = 36 * MIB
_MAX_VALUES = 1_500_000


def warnings(base_hint: str, files: Mapping[str, Path], base: BaseModel) -> Iterator[str]:
    ours = {
        name.rpartition("/")[2].lower() for name in (base.id, base.files.hub_id or base.files.folder.resolve().name)
    }
    if base_hint and not ours & {*re.split(r"[/\\]|--", base_hint.lower()), base_hint.rpartition("/")[2].lower()}:
        yield f"The adapter was trained on {quote(base_hint)}, and will be served on {quote(base.id)}."
    base_files = {name: path for name in TOKENIZER_FILES if (path := base.files.folder / name).is_file()}
    readers: dict[str, Callable[[Mapping[str, Path]], object]] = {"tokenizer": _tokenizer, "chat template": _template}
    if all(name in base_files and filecmp.cmp(files[name], base_files[name], False) for name in files):
        return
    for what, read in readers.items():
        try:
            if (theirs := read(files)) and theirs != read(base_files):
                yield f"The folder's {what} differs from the base model's, which is the one that requests will use."
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            yield f"The folder's {what} could not be compared with the base model's: it is damaged or too large."


def _tokenizer(files: Mapping[str, Path]) -> bytes | None:
    """A hash of the tokens and their ids. The rest of the file changes with the release that saved it."""
    if "tokenizer.json" not in files:
        return None
    content = json.loads(_text(files["tokenizer.json"]))
    vocabulary = content["model"]["vocab"]
    ids = vocabulary if isinstance(vocabulary, dict) else {entry[0]: n for n, entry in enumerate(vocabulary)}
    ids |= {token["content"]: token["id"] for token in content.get("added_tokens") or ()}
    return hashlib.sha256(json.dumps(ids, sort_keys=True).encode()).digest()


def _template(files: Mapping[str, Path]) -> str:
    template = None
    if "chat_template.jinja" in files:
        template = _text(files["chat_template.jinja"])
    elif "tokenizer_config.json" in files:
        template = json.loads(_text(files["tokenizer_config.json"])).get("chat_template")
    if isinstance(template, list):
        template = {named["name"]: named["template"] for named in template}.get("default")
    return (template or "").replace("\r\n", "\n").strip()


def _text(path: Path) -> str:
    with path.open("rb") as file:
        data = file.read(_MAX_SIZE + 1)
    if len(data) > _MAX_SIZE or data.count(b",") > _MAX_VALUES or data.count(b"[") + data.count(b"{") > _MAX_VALUES / 2:
        raise ValueError("too large")
    return data.decode(json.detect_encoding(data))
