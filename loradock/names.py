"""What names and references may look like. Names become parts of S3 keys, paths and metadata, so they are narrow."""

import re
from dataclasses import dataclass

from loradock.errors import InvalidArgument

DEFAULT_TENANT = "default"
ADAPTER_METADATA = "loradock-adapter"
REQUEST_ID_METADATA = "x-request-id"

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,127}")
_DIGEST = re.compile(r"sha256:[0-9a-f]{64}")
_VERSION = re.compile(r"[1-9][0-9]{0,8}")


def quote(text: str, limit: int = 120) -> str:
    """A user's text as it may stand in a message: short, and with control characters escaped."""
    return repr(text if len(text) <= limit else text[:limit] + "…")


def check_name(name: str, what: str = "adapter") -> str:
    if not _NAME.fullmatch(name):
        bare, _, fixed = name.partition("@")
        if what == "adapter" and _NAME.fullmatch(bare) and (_VERSION.fullmatch(fixed) or _DIGEST.fullmatch(fixed)):
            raise InvalidArgument(
                f"{quote(name)} is one version, but this acts on a name with all its versions, as in {quote(bare)}.",
                "BAD_NAME",
            )
        raise InvalidArgument(
            f"{quote(name)} is not a valid {what} name. Use 1 to 128 ASCII letters, digits, '.', '_' and '-', "
            "starting with a letter or digit.",
            "BAD_NAME",
        )
    return name


@dataclass(frozen=True)
class Reference:
    """`NAME`, `NAME@3`, `NAME@sha256:…` or `sha256:…`."""

    name: str | None
    version: int | None = None
    digest: str | None = None

    @classmethod
    def parse(cls, text: str) -> "Reference":
        if _DIGEST.fullmatch(text):
            return cls(None, digest=text)
        name, at, fixed = text.partition("@")
        if not text.startswith("sha256:"):
            check_name(name)
            if not at:
                return cls(name)
            if _VERSION.fullmatch(fixed):
                return cls(name, version=int(fixed))
            if _DIGEST.fullmatch(fixed):
                return cls(name, digest=fixed)
        raise InvalidArgument(
            f"{quote(text)} does not name an adapter. Use NAME, NAME@VERSION with versions counting from 1, "
            "or a whole digest (sha256: and 64 hexadecimal digits).",
            "BAD_NAME",
        )
