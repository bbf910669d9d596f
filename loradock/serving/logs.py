"""Logs one line for each event, as text or JSON. Fields go in `extra=`, and the call's tenant and id join them."""

import json
import logging
import re
import secrets
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

UNKNOWN_TENANT = "-"  # of a call without a valid key; no tenant can have this name

request_id: ContextVar[str] = ContextVar("request_id", default="")
tenant: ContextVar[str] = ContextVar("tenant", default="")

_OURS = ("loradock", "adapter_store", "gpu_executor", "loradock_gateway", "loradock_cli", "__main__")
_NOT_FIELDS = {*vars(logging.makeLogRecord({})), "message", "asctime"}
_PLAIN = re.compile(r"[\w.:/@+\[\]-]+", re.ASCII)
_REQUEST_ID = re.compile(r"[\w.:/+=-]{1,128}", re.ASCII)
_MAX_REFERENCE_LENGTH = 200  # of a valid one, with a name and a digest


@dataclass
class RequestSummary:
    """Collects what is known of a request to the model, for its line in the log, its error and its usage record."""

    adapter: str | None = None  # as the caller wrote it, until a version is chosen. It is empty for the base model
    version: int | None = None  # 0 for the base model
    prompt_tokens: int | None = None
    completion_tokens: int = 0
    cached_tokens: int = 0
    first_token_seconds: float | None = None
    split: tuple[int, ...] = ()  # the two versions between which a canary splits the name's requests

    def ask_for(self, adapter: str) -> None:
        self.adapter = adapter[:_MAX_REFERENCE_LENGTH]
        self.version = None if adapter else 0

    def fields(self) -> dict[str, Any]:
        """Returns the fields for the log, which are none if the call was no request to the model."""
        if self.adapter is None:
            return {}
        return {
            "adapter": self.adapter,
            "version": self.version,
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.completion_tokens,
            "first_token_seconds": self.first_token_seconds and round(self.first_token_seconds, 4),
        }


_summary: ContextVar[RequestSummary] = ContextVar("summary")


def summary() -> RequestSummary:
    """Returns the summary of this task's call. Outside a call, it returns one that nobody reads."""
    return _summary.get(None) or RequestSummary()


def begin_call(given_id: str) -> str:
    """Labels what this task logs from now on. Returns the request id: the caller's own, if that is well formed."""
    chosen = given_id if _REQUEST_ID.fullmatch(given_id) else secrets.token_hex(8)
    request_id.set(chosen)
    tenant.set(UNKNOWN_TENANT)
    _summary.set(RequestSummary())
    return chosen


def configure_logging(level: str, log_format: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(JsonFormatter() if log_format == "json" else TextFormatter())
    # Libraries stay at warning whatever the level: their debug lines hold headers and request bodies.
    logging.basicConfig(level=logging.ERROR if level == "error" else logging.WARNING, handlers=[handler], force=True)
    logging.captureWarnings(True)
    for package in _OURS:
        logging.getLogger(package).setLevel(level.upper())


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {"time": _time(record), "level": record.levelname.lower(), "message": record.getMessage()}
        line |= _fields(record)
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line, default=str)


class TextFormatter(logging.Formatter):
    """Escapes control characters, so that nothing a user sent can forge a line or drive a terminal."""

    def format(self, record: logging.LogRecord) -> str:
        words = [_time(record), f"{record.levelname.lower():7}", _escape(record.getMessage())]
        for name, value in _fields(record).items():
            text = "-" if value is None else str(value)
            words.append(f"{name}={text if _PLAIN.fullmatch(text) else json.dumps(text)}")
        trace = self.formatException(record.exc_info).split("\n") if record.exc_info else []
        return "\n    ".join([" ".join(words), *map(_escape, trace)])


def _time(record: logging.LogRecord) -> str:
    return datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def _fields(record: logging.LogRecord) -> dict[str, Any]:
    fields = {name: value for name, value in vars(record).items() if name not in _NOT_FIELDS}
    labels = {label.name: label.get() for label in (request_id, tenant) if label.get()}
    return labels | fields


def _escape(text: str) -> str:
    return text if text.isprintable() else repr(text)[1:-1]
