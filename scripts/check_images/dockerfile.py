"""Reads a Dockerfile and its build context, as far as deploy/Dockerfile uses the language. The rest is refused."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path

_KEYWORDS = ("FROM", "ENV", "COPY", "RUN", "WORKDIR", "USER", "ENTRYPOINT", "CMD")
_FLAGS = {("COPY", "chmod"), ("RUN", "mount")}
_FLAG = re.compile(r"--([a-z]+)=(\S+)\s+")


@dataclass(frozen=True)
class Instruction:
    keyword: str
    flags: dict[str, str]
    text: str


@dataclass(frozen=True)
class Stage:
    parent: str  # an earlier stage, or an image
    instructions: list[Instruction] = field(default_factory=list)


def read_stages(dockerfile: str) -> dict[str, Stage]:
    stages: dict[str, Stage] = {}
    stage = None
    for instruction in _instructions(dockerfile):
        if instruction.keyword == "FROM":
            parent, _, name = instruction.text.partition(" AS ")
            stage = Stage(parent)
            stages[name] = stage
        elif stage:
            stage.instructions.append(instruction)
        else:
            raise ValueError(f"{instruction.keyword} comes before the first FROM")
    return stages


def _instructions(dockerfile: str) -> Iterator[Instruction]:
    lines = [line for line in dockerfile.split("\n") if line.strip() and not line.lstrip().startswith("#")]
    for line in "\n".join(lines).replace("\\\n", "").splitlines():
        keyword, _, text = line.partition(" ")
        if keyword not in _KEYWORDS:
            raise ValueError(f"the instruction {keyword!r} is not supported")
        flags = {}
        while flag := _FLAG.match(text):
            if (keyword, flag[1]) not in _FLAGS or flag[1] in flags:
                raise ValueError(f"this --{flag[1]} of {keyword} is not supported")
            flags[flag[1]] = flag[2]
            text = text[flag.end() :]
        yield Instruction(keyword, flags, text.strip())


def context_files(folder: Path) -> list[Path]:
    """The files that .dockerignore lets through, relative to `folder`."""
    lines = (folder / ".dockerignore").read_text().splitlines()
    rules = [line for line in lines if line and not line.startswith("#")]
    files = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    return sorted(path for path in files if not _is_ignored(path, rules))


def _is_ignored(path: Path, rules: list[str]) -> bool:
    """The last rule decides that matches the path, or a folder above it."""
    for rule in reversed(rules):
        if _matches(path.parts, rule.removeprefix("!").split("/")):
            return not rule.startswith("!")
    return False


def _matches(parts: tuple[str, ...], pattern: list[str]) -> bool:
    if not pattern:
        return True
    if pattern[0] == "**":
        return any(_matches(parts[skipped:], pattern[1:]) for skipped in range(len(parts)))
    return bool(parts) and fnmatchcase(parts[0], pattern[0]) and _matches(parts[1:], pattern[1:])
