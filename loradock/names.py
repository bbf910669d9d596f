"""What names and references may look like. Names become parts of S3 keys, paths and metadata, so they are narrow."""

import re
from dataclasses import dataclass

from loradock.errors import InvalidArgument

DEFAULT_TENANT = "default"
ADAPTER_METADATA = "loradock-adapter"
REQUEST_ID_METADATA = "x-request-id"
KEY_CHECK_METADATA = "loradock-key-check"  # a server without keys refuses a call that has it
BUILT_IN_ALIASES = ("current", "latest", "canary")

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,127}")
_ADAPTER_NAME = re.compile(r"(?=.{1,128}$)[A-Za-z0-9][A-Za-z0-9._-]*(/[A-Za-z0-9][A-Za-z0-9._-]*)*")
_ALIAS = re.compile(r"[A-Za-z][A-Za-z0-9._-]{0,63}")
_DIGEST = re.compile(r"sha256:[0-9a-f]{64}")
_VERSION = re.compile(r"[1-9][0-9]{0,8}")


def quote(text: str, limit: int = 120) -> str:
    """A user's text as it may stand in a message: short, and with control characters escaped."""
    return repr(text if len(text) <= limit else text[:limit] + "…")


def check_name(name: str, what: str = "adapter") -> str:
    """Only an adapter's name may have slashes."""
    is_adapter = what == "adapter"
    if (_ADAPTER_NAME if is_adapter else _NAME).fullmatch(name):
        return name
    bare, _, fixed = name.partition("@")
    is_fixed = any(form.fullmatch(fixed) for form in (_VERSION, _DIGEST, _ALIAS))
    if is_adapter and is_fixed and _ADAPTER_NAME.fullmatch(bare):
        raise InvalidArgument(
            f"{quote(name)} is one version, but this acts on a name with all its versions, as in {quote(bare)}.",
            "BAD_NAME",
        )
    slashes = " A '/' may join several such parts." if is_adapter else ""
    raise InvalidArgument(
        f"{quote(name)} is not a valid {what} name. Use 1 to 128 ASCII letters, digits, '.', '_' and '-', "
        f"starting with a letter or digit.{slashes}",
        "BAD_NAME",
    )


def check_alias(alias: str) -> str:
    """For one that is to be set or removed."""
    if alias in BUILT_IN_ALIASES:
        raise InvalidArgument(f"The alias {quote(alias)} is built in. Choose another.", "BAD_ALIAS")
    if not _ALIAS.fullmatch(alias):
        raise InvalidArgument(
            f"{quote(alias)} is not a valid alias. Use 1 to 64 ASCII letters, digits, '.', '_' and '-', starting "
            "with a letter.",
            "BAD_ALIAS",
        )
    return alias


@dataclass(frozen=True)
class Reference:
    """`NAME`, `NAME@3`, `NAME@ALIAS`, `NAME@sha256:…` or `sha256:…`."""

    name: str | None
    version: int | None = None
    digest: str | None = None
    alias: str | None = None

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
            if _ALIAS.fullmatch(fixed):
                return cls(name, alias=fixed)
        raise InvalidArgument(
            f"{quote(text)} does not name an adapter. Use NAME, NAME@VERSION with versions counting from 1, "
            "NAME@ALIAS, or a whole digest (sha256: and 64 hexadecimal digits).",
            "BAD_NAME",
        )

    @property
    def is_fixed(self) -> bool:
        """Whether it can never come to mean other content."""
        return bool(self.version or self.digest)

    @property
    def is_bare(self) -> bool:
        return not (self.is_fixed or self.alias)

    def __str__(self) -> str:
        return "@".join(str(part) for part in (self.name, self.version, self.digest, self.alias) if part)
