"""An adapter's labels: what they may look like, and how a listing selects by them."""

import re
from collections.abc import Collection, Mapping

from loradock.errors import InvalidArgument
from loradock.names import quote

MAX_LABELS = 32  # of one name
_MAX_VALUE_BYTES = 128  # with MAX_LABELS, a page of the usual 100 names stays well within one gRPC message
_KEY = re.compile(r"[A-Za-z0-9][A-Za-z0-9._/-]{0,62}")


def check_labels(labels: Mapping[str, str]) -> dict[str, str]:
    _check_count(labels)
    for key, value in labels.items():
        _check_key(key)
        if not value.isprintable() or len(value.encode()) > _MAX_VALUE_BYTES:
            raise InvalidArgument(
                f"The label {key} is {quote(value)}. Use printable text of at most {_MAX_VALUE_BYTES} bytes.",
                "BAD_LABEL",
            )
    return dict(labels)


def check_keys(keys: Collection[str]) -> tuple[str, ...]:
    _check_count(keys)
    return tuple(map(_check_key, keys))


def check_selectors(selectors: Collection[str]) -> tuple[str, ...]:
    """Each is `KEY=VALUE`, or `KEY` for any value."""
    check_keys([selector.partition("=")[0] for selector in selectors])
    return tuple(selectors)


def is_selected(labels: Mapping[str, str], selectors: Collection[str]) -> bool:
    offered = {*labels, *(f"{key}={value}" for key, value in labels.items())}
    return offered.issuperset(selectors)


def _check_key(key: str) -> str:
    if not _KEY.fullmatch(key):
        raise InvalidArgument(
            f"{quote(key)} is not a valid key of a label. Use 1 to 63 ASCII letters, digits, '.', '_', '/' and '-', "
            "starting with a letter or digit.",
            "BAD_LABEL",
        )
    return key


def _check_count(labels: Collection[str]) -> None:
    if len(labels) > MAX_LABELS:
        raise InvalidArgument(f"An adapter has at most {MAX_LABELS} labels, not {len(labels)}.", "BAD_LABEL")
