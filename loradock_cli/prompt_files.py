"""Reads many prompts from a file or from standard input, one on each line."""

import io
import json
import sys
from itertools import islice
from typing import Any, TypeAlias

from loradock.client import Message
from loradock.errors import InvalidArgument
from loradock.names import quote
from loradock.settings import MIB
from loradock_cli.text_input import read_text

Prompt: TypeAlias = str | list[int] | list[Message]

_MAX_FILE_SIZE = 64 * MIB


def has_piped_input() -> bool:
    return bool(sys.stdin) and not sys.stdin.isatty()


def source_name(path: str) -> str:
    return "Standard input" if path == "-" else quote(path, 300)


def read_source(path: str) -> str:
    """Returns the text of a file, or for `-` of standard input."""
    if path == "-":
        return read_text(sys.stdin.buffer, source_name(path), _MAX_FILE_SIZE, "a file of prompts")
    try:
        with open(path, "rb") as file:
            return read_text(file, source_name(path), _MAX_FILE_SIZE, "a file of prompts")
    except OSError as error:
        raise InvalidArgument(f"Cannot read {source_name(path)}: {error.strerror}.") from None


def read_prompts(path: str, jsonl: bool, limit: int) -> dict[int, Prompt]:
    """Returns the prompts by their line numbers. It skips blank lines."""
    source = source_name(path)
    jsonl |= path.lower().endswith((".jsonl", ".ndjson"))
    numbered = enumerate(io.StringIO(read_source(path)), 1)
    lines = dict(islice(((number, line.removesuffix("\n")) for number, line in numbered if line.strip()), limit + 1))
    if not lines:
        raise InvalidArgument(f"{source} has no prompts.")
    if len(lines) > limit:
        raise InvalidArgument(f"{source} has more than {limit:,} prompts. Split it.", "OUT_OF_RANGE")
    return {number: _from_json(line, f"{source}, line {number}") if jsonl else line for number, line in lines.items()}


def _from_json(line: str, place: str) -> Prompt:
    try:
        value = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise InvalidArgument(f"{place} is not JSON: {error}.") from None
    match value:
        case str(prompt) | {"prompt": str(prompt)}:
            return prompt
        case {"messages": [_, *_] as messages} | {"prompt": [_, *_] as messages} if _are_all(dict, messages):
            return list(messages)
        case {"prompt_ids": [_, *_] as ids} if _are_all(int, ids):
            return list(ids)
    raise InvalidArgument(f"{place} must be a string, or an object with `prompt`, `messages` or `prompt_ids`.")


def _are_all(kind: type, items: Any) -> bool:
    return all(type(item) is kind for item in items)


def as_chat(prompt: Prompt, system: str | None) -> list[Message]:
    """Makes a user's message of a text, and puts the system message, if there is one, first."""
    messages: list[Any] = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if isinstance(messages[0], int):
        raise InvalidArgument("Token ids cannot go through the chat template. Leave out --chat and --system.")
    return messages if system is None else [{"role": "system", "content": system}, *messages]


def prompt_text(prompt: Any) -> str:
    """Returns what stands for a prompt in a table: its text, its ids, or a chat's last message."""
    if isinstance(prompt, str):
        return prompt
    if not isinstance(prompt[-1], dict):
        return ",".join(map(str, prompt))
    content = prompt[-1].get("content") or ""
    return " ".join(part.get("text", "[image]") for part in content) if isinstance(content, list) else str(content)
