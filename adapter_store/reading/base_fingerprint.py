"""Keeps a base model's fingerprint, so that an upload pays only for a look at the files' dates."""

import logging
import threading
import time
from collections.abc import Callable

from loradock.errors import FailedPrecondition
from loradock.fingerprint import fingerprint
from loradock.model_files import ModelFiles

log = logging.getLogger(__name__)

RETRY_SECONDS = 60  # so that a hub that is down delays one upload a minute, and not each


class BaseFingerprint:
    """In memory only, and taken anew when a folder's weights are replaced."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._lock = threading.Lock()
        self._value = ""
        self._stamps: set[tuple[str, int, int, int]] | None = None
        self._retry_at = 0.0

    def read(self, files: ModelFiles) -> str:
        """Empty if the weights cannot be read."""
        with self._lock:
            stamps = _stamps(files)
            worth_retrying = not self._value and self._clock() >= self._retry_at
            if stamps != self._stamps or worth_retrying:
                self._value = _fingerprint_or_nothing(files)
                self._stamps = stamps
                self._retry_at = self._clock() + RETRY_SECONDS
            return self._value


def _fingerprint_or_nothing(files: ModelFiles) -> str:
    try:
        return fingerprint(files)
    except FailedPrecondition as error:
        log.warning("the base model has no fingerprint", extra={"cause": error.message})
        return ""


def _stamps(files: ModelFiles) -> set[tuple[str, int, int, int]]:
    """What changes when a weight file does. A commit on the hub never changes."""
    if files.hub_id:
        return set()
    stamps = set()
    for path in files.folder.glob("*.safetensors*"):
        try:
            status = path.stat()
        except OSError:  # a broken link, or a file that is being replaced
            continue
        stamps.add((path.name, status.st_ino, status.st_size, status.st_ctime_ns))
    return stamps
