"""The errors that cross a process boundary. Each class is one gRPC status code."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar


@dataclass(frozen=True)
class Problem:
    """One thing wrong with an upload: the tensor or key, a constant such as `DORA`, and the cause and way out."""

    place: str
    reason: str
    message: str


class LoradockError(Exception):
    """An error whose message is written for the user.

    `reason` is a constant from a small fixed set, such as `QUEUE_FULL`: programs match on it and metrics count it.
    `metadata` has the `adapter`, `version`, tokens and `first_token_seconds` of a request, where they are known.
    """

    code: ClassVar[str] = "UNKNOWN"

    def __init__(self, message: str, reason: str = "", problems: Sequence[Problem] = ()) -> None:
        super().__init__(message)
        self.message = message
        self.reason = reason or self.code
        self.problems = tuple(problems)
        self.metadata: dict[str, str] = {}


class InvalidArgument(LoradockError):
    code = "INVALID_ARGUMENT"


class NotFound(LoradockError):
    code = "NOT_FOUND"


class FailedPrecondition(LoradockError):
    code = "FAILED_PRECONDITION"


class ResourceExhausted(LoradockError):
    code = "RESOURCE_EXHAUSTED"

    @property
    def found_no_room(self) -> bool:
        """Whether an executor turned the call away before beginning it, because too many others were open."""
        return self.reason in ("TENANT_LIMIT", "QUEUE_FULL")


class Unavailable(LoradockError):
    code = "UNAVAILABLE"


class DeadlineExceeded(LoradockError):
    code = "DEADLINE_EXCEEDED"


class Cancelled(LoradockError):
    code = "CANCELLED"


class DataLoss(LoradockError):
    code = "DATA_LOSS"


class Unauthenticated(LoradockError):
    code = "UNAUTHENTICATED"


class PermissionDenied(LoradockError):
    code = "PERMISSION_DENIED"


class Unimplemented(LoradockError):
    code = "UNIMPLEMENTED"


class Internal(LoradockError):
    code = "INTERNAL"


def error_class(code: str) -> type[LoradockError]:
    """The class for the name of a gRPC status code."""
    return next((cls for cls in LoradockError.__subclasses__() if cls.code == code), LoradockError)
