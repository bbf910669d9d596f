"""The KV pages of layers with a sliding window. A request holds a run of them, which moves on as it does.

Its list of them is as long as that of its other pages, and has NO_PAGE before and after the run.
"""

from array import array
from collections.abc import Sequence

from gpu_executor.core.runner.step import NO_PAGE, EngineLimits, first_page_in, pages_for, window_pages_for
from gpu_executor.core.scheduler.pages import Pages
from gpu_executor.core.scheduler.request import Request

_STEPS_AHEAD = 2  # a prompt's next chunk is scheduled before the last one is collected
_POOL_AHEAD = 0.25  # but one request takes at most this share of the pages for them


class Windows:
    def __init__(self, limits: EngineLimits) -> None:
        self.pages = Pages(limits.window_pages)
        self._window = limits.window
        ahead = min(_STEPS_AHEAD * pages_for(limits.max_step_tokens), int(_POOL_AHEAD * limits.window_pages))
        self._longest_run = min(window_pages_for(limits.window) + ahead, limits.window_pages)

    def first_page(self, position: int) -> int:
        return first_page_in(self._window, position)

    def first_run(self, request: Request, position: int) -> range:
        """Of a request that starts at this position."""
        first = self.first_page(position)
        return range(first, min(first + self._longest_run, pages_for(len(request.tokens))))

    def admit(self, request: Request, shared: Sequence[int]) -> None:
        """`shared` are the pages that start its run, and the others are available."""
        run = self.first_run(request, request.num_scheduled_tokens)
        pages = self.pages.take(len(run) - len(shared), shared)
        assert pages is not None
        request.window_run = run
        request.window_pages = array("i", [NO_PAGE]) * len(request.pages)
        request.window_pages[run.start : run.stop] = array("i", pages)

    def extend(self, request: Request, count: int) -> None:
        """So many pages are available."""
        run = request.window_run
        assert request.window_pages is not None
        request.window_pages[run.stop : run.stop + count] = array("i", self.pages.take(count) or ())
        request.window_run = range(run.start, run.stop + count)

    def slide(self, request: Request, num_computed_tokens: int) -> None:
        """Frees what no later token reads. A prompt takes as many again at once, so that it need not wait for them."""
        run = request.window_run
        first = max(self.first_page(num_computed_tokens), run.start)
        assert request.window_pages is not None
        self.pages.release(request.window_pages[run.start : first])
        request.window_pages[run.start : first] = array("i", [NO_PAGE]) * (first - run.start)
        request.window_run = range(first, run.stop)
        wanted = min(first + self._longest_run, len(request.pages)) - run.stop
        self.extend(request, max(min(wanted, self.pages.available), 0))

    def release(self, request: Request) -> None:
        self.pages.release(held_window_pages(request))
        request.window_pages = None
        request.window_run = range(0)


def held_window_pages(request: Request) -> Sequence[int]:
    run = request.window_run
    return request.window_pages[run.start : run.stop] if request.window_pages else ()
