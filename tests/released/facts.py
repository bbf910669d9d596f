"""Reads, writes and compares the files in records/."""

import json
from pathlib import Path

FOLDER = Path(__file__).parent / "records"


def read(name):
    return json.loads((FOLDER / f"{name}.json").read_text())


def write(name, facts):
    """One fact a line, so that a diff shows which changed."""
    lines = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in facts.items()]
    (FOLDER / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def broken_promises(recorded, present):
    """A line for each recorded fact that is gone or different. Facts that are new break nothing."""
    broken = []
    for key, value in recorded.items():
        if key not in present:
            broken.append(f"{key}: removed")
        elif present[key] != value:
            broken.append(f"{key}: was {value!r}, is {present[key]!r}")
    return broken
