"""Reads an upload's text files within bounds, and turns whatever is wrong with one into a refusal by its name."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from adapter_store.reading.findings import Refusal
from loradock.names import quote
from loradock.settings import MIB, format_bytes

WAY_OUT = "Or upload with --base-text, which keeps the base's text handling."
# Room for Gemma's tokenizer.json, the largest among the served families. They bound what parsing takes.
MAX_FILE_SIZE = 36 * MIB
MAX_VALUES = 1_500_000


def too_large(place: str, cause: str) -> Refusal:
    return Refusal(place, "TEXT_LIMIT", f"{cause}. Make it smaller. {WAY_OUT}")


@contextmanager
def reading(name: str) -> Iterator[None]:
    """Turns errors into a refusal of the file. It has no schema, so its reader may meet any type in any place."""
    try:
        yield
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
        raise Refusal(
            name,
            "BAD_TEXT_FILE",
            f"it is not as transformers saves it ({quote(cause, 200)[1:-1]}). Save it again. {WAY_OUT}",
        ) from None


def read_text(files: Mapping[str, Path], name: str) -> str:
    with files[name].open("rb") as file:
        data = file.read(MAX_FILE_SIZE + 1)
    if len(data) > MAX_FILE_SIZE:
        raise too_large(name, f"it is over the limit of {format_bytes(MAX_FILE_SIZE)}")
    if data.startswith(b"version https://git-lfs"):
        raise Refusal(name, "LFS_POINTER", "it is a Git LFS pointer. Run `git lfs pull` in its repository.")
    with reading(name):
        return data.decode(json.detect_encoding(data))


def read_object(files: Mapping[str, Path], name: str) -> dict[str, Any]:
    """Returns the file's JSON object, which is empty if there is no such file."""
    if name not in files:
        return {}
    text = read_text(files, name)
    containers = text.count("[") + text.count("{")
    if text.count(",") > MAX_VALUES or containers > MAX_VALUES / 2:
        raise too_large(name, f"it holds over {MAX_VALUES:,} values, or over half as many lists and objects")
    with reading(name):
        return expect(json.loads(text), dict)


def expect(value: Any, kind: type) -> Any:
    if type(value) is not kind:
        raise TypeError(f"expected {kind.__name__}, found {type(value).__name__}")
    return value
