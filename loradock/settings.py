"""Settings are frozen dataclasses; the command turns each field into a flag and a `LORADOCK_*` variable."""

import re
from dataclasses import MISSING, field
from typing import Any, NewType

Bytes = NewType("Bytes", int)  # given on the command line as, say, `512MiB`

KIB = 1 << 10
MIB = 1 << 20
GIB = 1 << 30
MIN_FREE_DISK = Bytes(256 * MIB)  # what scratch files leave to databases, logs and other programs
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12, "ki": KIB, "mi": MIB, "gi": GIB, "ti": 1 << 40}


def setting(help: str, default: Any = MISSING, *, minimum: float | None = None, maximum: float | None = None) -> Any:
    """Declares a field of a settings class. Its flag is required if it has no default, and repeatable if a tuple."""
    return field(default=default, metadata={"help": help, "minimum": minimum, "maximum": maximum})


def parse_bytes(text: str) -> Bytes:
    match = re.fullmatch(r"(\d{1,18}(?:\.\d+)?) ?((?:[kmgt]i?)?)b?", text.strip().lower())
    if not match:
        raise ValueError(f"{text!r} is not a size such as 1048576, 512MiB or 8GB")
    return Bytes(int(float(match[1]) * _UNITS[match[2]]))


def format_bytes(size: int) -> str:
    for unit, name in ((GIB, "GiB"), (MIB, "MiB"), (KIB, "KiB")):
        if size >= unit:
            return f"{size / unit:.1f}".removesuffix(".0") + f" {name}"
    return f"{size} B"
