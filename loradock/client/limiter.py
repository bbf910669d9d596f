"""Keeps the calls of a comparison within the room that the executor has."""

import threading
import time
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from loradock.errors import ResourceExhausted

T = TypeVar("T")

# Seconds between the tries of a call that finds no room while no other call of the comparison is open.
_PAUSES = (0.02, 0.1, 0.5, 1, 2, 4, 8, 15, 30)


class Limiter(Generic[T]):
    """Makes calls for several threads, with no more calls open than the executor has had room for."""

    def __init__(self, call: Callable[..., T], limit: int) -> None:
        self._call = call
        self._limit = limit
        self._open = 0
        self._changed = threading.Condition()
        self._pauses = iter(_PAUSES)  # restarted after each answer

    def call(self, prompt: Any, **options: Any) -> T:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._open < self._limit)
                self._open += 1
            try:
                answer = self._call(prompt, **options)
                self._pauses = iter(_PAUSES)
                return answer
            except ResourceExhausted as error:
                if not (error.found_no_room and self._back_off()):
                    raise
            finally:
                with self._changed:
                    self._open -= 1
                    self._changed.notify()

    def _back_off(self) -> bool:
        """Lowers the limit after a refusal, or waits if that call was the only one. Returns whether to try again."""
        with self._changed:
            others = self._open - 1
            self._limit = max(min(self._limit, others), 1)
            pause = 0 if others else next(self._pauses, None)
        if pause:
            time.sleep(pause)
        return pause is not None
