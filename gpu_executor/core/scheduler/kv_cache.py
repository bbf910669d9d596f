"""Gives requests their KV pages, of either kind, and takes them back."""

from array import array

from gpu_executor.core.runner.step import EngineLimits, pages_for
from gpu_executor.core.scheduler.pages import Pages
from gpu_executor.core.scheduler.prefixes import Prefix, Prefixes
from gpu_executor.core.scheduler.request import Request
from gpu_executor.core.scheduler.shares import Shortage, full_pages
from gpu_executor.core.scheduler.windows import Windows, held_window_pages
from loradock_kernels.tuning import PAGE_TOKENS


class KvCache:
    def __init__(self, limits: EngineLimits, prefix_cache: bool, shareable: bool) -> None:
        self.pages = Pages(limits.kv_pages)
        self.windows = Windows(limits) if limits.window else None
        self.prefixes = Prefixes(self.pages, self.windows, prefix_cache, shareable)
        self._all_layers_slide = limits.all_layers_slide

    @property
    def used(self) -> int:
        pools = [] if self._all_layers_slide else [self.pages]
        pools += [self.windows.pages] if self.windows else []
        return sum(pool.count - pool.available for pool in pools)

    def shortage(self, request: Request, prefix: Prefix, spare: int) -> Shortage | None:
        """What is missing for the request to start, and leave `spare` pages of each kind."""
        needed = self.pages.cost(pages_for(len(request.tokens)) - len(prefix.pages), prefix.pages)
        if (missing := needed + spare - self.pages.available) > 0:
            return Shortage(self.pages, full_pages, needed, missing)
        if self.windows is None:
            return None
        pool = self.windows.pages
        run = self.windows.first_run(request, len(prefix.pages) * PAGE_TOKENS)
        needed = pool.cost(len(run) - len(prefix.window_pages), prefix.window_pages)
        if (missing := needed + spare - pool.available) > 0:
            return Shortage(pool, held_window_pages, needed, missing)
        return None

    def admit(self, request: Request, prefix: Prefix) -> None:
        """There is no shortage."""
        available = self.pages.available
        pages = self.pages.take(pages_for(len(request.tokens)) - len(prefix.pages), prefix.pages)
        assert pages is not None
        request.tenant.num_pages += available - self.pages.available
        request.pages = array("i", pages)
        request.num_published_pages = prefix.num_published
        request.num_scheduled_tokens = len(prefix.pages) * PAGE_TOKENS
        if self.windows:
            self.windows.admit(request, prefix.window_pages)
        self.prefixes.hold(request)

    def capacity(self, request: Request) -> int:
        """Its first position that has no page yet."""
        return (request.window_run.stop if self.windows else len(request.pages)) * PAGE_TOKENS

    def can_grow(self, request: Request) -> bool:
        if self.windows and not self.windows.pages.available:
            return False
        return self.pages.available > 0 or not self._lacks_full_page(request)

    def grow(self, request: Request) -> None:
        """Raises its capacity by a page."""
        if self._lacks_full_page(request):
            request.pages.extend(self.pages.take(1) or ())
            request.tenant.num_pages += 1
        if self.windows:
            self.windows.extend(request, 1)

    def advance(self, request: Request, num_computed_tokens: int) -> None:
        """The request has filled another page."""
        self.prefixes.publish(request, num_computed_tokens)
        if self.windows:
            self.windows.slide(request, num_computed_tokens)

    def release(self, request: Request) -> None:
        self.prefixes.release(request)
        request.tenant.num_pages -= self.pages.release(request.pages)
        request.pages = array("i")
        if self.windows:
            self.windows.release(request)

    def _lacks_full_page(self, request: Request) -> bool:
        return self.capacity(request) == len(request.pages) * PAGE_TOKENS
