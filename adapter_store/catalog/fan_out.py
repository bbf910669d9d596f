"""Makes many small requests side by side, since each may be a round trip to S3."""

import contextvars
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

WIDTH = 16  # requests at once for one caller


class FanOut:
    """Runs a call on many items.

    Each caller works through its own and free threads help, so none waits for another's.
    """

    def __init__(self, width: int = WIDTH) -> None:
        self._width = width
        self._helpers = ThreadPoolExecutor(2 * width, "store-fan-out")

    def each(self, call: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
        """Returns the results in the items' order. After an error no further item is begun."""
        left = deque(enumerate(items))
        results: dict[int, Result] = {}

        def take() -> tuple[int, Item] | None:
            with suppress(IndexError):
                return left.popleft()
            return None

        def work() -> None:
            try:
                while taken := take():
                    results[taken[0]] = call(taken[1])
            finally:
                left.clear()

        # The context has the tenant and the request id for the helpers' logs.
        count = min(len(left), self._width) - 1
        helpers = [self._helpers.submit(contextvars.copy_context().run, work) for _ in range(count)]
        try:
            work()
        finally:
            begun = [helper for helper in helpers if not helper.cancel()]
            wait(begun)
        for helper in begun:
            helper.result()
        return [results[index] for index in range(len(results))]

    def close(self) -> None:
        self._helpers.shutdown(wait=False, cancel_futures=True)
