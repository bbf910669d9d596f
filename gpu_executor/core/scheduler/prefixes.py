"""Which full KV pages a request need not compute: those of the prefix cache, and those of its prompt's other samples.

Without the prefix cache, the samples of one prompt still publish its pages, under hashes that only they can make.
A sample that starts after the others have ended finds them so, and no waiting request ever holds a page.

A model with a recurrent state shares none: pages are no use without the state at their end, which nobody has saved.
With a sliding window, a prefix also needs the window's pages at its end.
"""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

from gpu_executor.core.runner.step import NO_PAGE
from gpu_executor.core.scheduler.pages import Pages, extend_hashes
from gpu_executor.core.scheduler.request import Request
from gpu_executor.core.scheduler.windows import Windows
from loradock_kernels.tuning import PAGE_TOKENS


class Prefix(NamedTuple):
    pages: list[int]
    num_published: int  # the others are written by a step that is not collected yet
    window_pages: Sequence[int] = ()  # those that the next token reads


class Prefixes:
    def __init__(self, pages: Pages, windows: Windows | None, prefix_cache: bool, shareable: bool = True) -> None:
        self._windows = windows
        self._shareable = shareable
        self._pages = pages
        self._prefix_cache = prefix_cache
        self._samples: dict[int, list[Request]] = {}  # those that hold pages, by prompt id
        self._activated: list[Request] = []  # likewise, those of Activated LoRAs

    def find(self, request: Request) -> Prefix:
        if not self._shareable:
            return Prefix([], 0)
        if request.prompt_logprobs is not None:  # scoring needs the logits of every position
            return Prefix([], 0)
        reusable = self._cacheable_pages(request, len(request.tokens) - 1)  # the last token must run, for its logits
        self._hash(request, reusable)
        cached = self._from_cache(request.page_hashes[:reusable])
        found = [cached, self._from_other_sample(request), *self._from_other_activated(request)]
        return max(found, key=lambda prefix: len(prefix.pages))

    def hold(self, request: Request) -> None:
        """The request has got its pages."""
        if request.adapter_from:
            self._activated.append(request)
        if request.prompt_id is not None:
            self._samples.setdefault(request.prompt_id, []).append(request)

    def release(self, request: Request) -> None:
        if request.adapter_from:
            self._activated.remove(request)
        if request.prompt_id is None:
            return
        samples = self._samples[request.prompt_id]
        samples.remove(request)
        if not samples:
            del self._samples[request.prompt_id]

    def publish(self, request: Request, num_computed_tokens: int) -> None:
        full = self._cacheable_pages(request, num_computed_tokens)
        self._hash(request, full)
        for index in range(request.num_published_pages, full):
            self._pages.publish(request.pages[index], request.page_hashes[index])
            if self._windows and request.window_pages and index in request.window_run:
                self._windows.pages.publish(request.window_pages[index], request.page_hashes[index])
        request.num_published_pages = num_computed_tokens // PAGE_TOKENS

    def withdraw(self, request: Request) -> None:
        """Its keys and values may be damaged, so no other request gets them."""
        self._pages.withdraw(request.pages)
        if self._windows:
            found = map(self._windows.pages.find, request.page_hashes)
            self._windows.pages.withdraw([page for page in found if page is not None])

    def _from_cache(self, hashes: Sequence[bytes]) -> Prefix:
        pages = self._pages.match(hashes)
        if self._windows is None:
            return Prefix(pages, len(pages))
        found = [self._windows.pages.find(digest) for digest in hashes[: len(pages)]]
        window_pages = [NO_PAGE if page is None else page for page in found]
        length = 0
        after_gap = 0
        for end, page in enumerate(window_pages, 1):
            if page == NO_PAGE:
                after_gap = end
            elif after_gap <= self._windows.first_page(end * PAGE_TOKENS):
                length = end
        return Prefix(pages[:length], length, window_pages[self._windows.first_page(length * PAGE_TOKENS) : length])

    def _from_other_sample(self, request: Request) -> Prefix:
        if request.prompt_id not in self._samples:
            return Prefix([], 0)
        source = max(self._samples[request.prompt_id], key=lambda sample: sample.num_scheduled_tokens)
        tokens = min(request.prompt_length, len(request.tokens) - 1)
        return self._from_running(source, request, tokens // PAGE_TOKENS)

    def _from_other_activated(self, request: Request) -> Iterator[Prefix]:
        """Several Activated LoRAs are often asked about one text at once, before any of it is cached."""
        of_base = request.page_hashes[: request.adapter_from // PAGE_TOKENS]
        for source in self._activated if of_base else ():
            length = min(len(of_base), len(source.page_hashes))
            # A hash covers all before it, so the pages that agree come first.
            common = bisect_left(range(length), True, key=partial(_differ, of_base, source.page_hashes))
            yield self._from_running(source, request, common)

    def _from_running(self, source: Request, request: Request, common: int) -> Prefix:
        """Pages that the very same step writes will do: each layer stores all keys and values before it attends."""
        length = min(source.num_scheduled_tokens // PAGE_TOKENS, common)
        window_pages: Sequence[int] = ()
        if self._windows and source.window_pages:
            window_pages = source.window_pages[self._windows.first_page(length * PAGE_TOKENS) : length]
        if NO_PAGE in window_pages or source.rope_offset != request.rope_offset:
            return Prefix([], 0)
        return Prefix(source.pages[:length].tolist(), 0, window_pages)

    def _cacheable_pages(self, request: Request, tokens: int) -> int:
        if not self._shareable:
            return 0
        if self._prefix_cache and request.cache_answer:
            return tokens // PAGE_TOKENS
        if self._prefix_cache or request.prompt_id is not None:
            return min(tokens, request.prompt_length) // PAGE_TOKENS
        return 0

    def _hash(self, request: Request, count: int) -> None:
        """The pages before an Activated LoRA's invocation get the hashes that they have for the base."""
        if len(request.page_hashes) >= count:
            return
        scope = (request.tenant.name, None if self._prefix_cache else request.prompt_id, request.rope_offset)
        of_base = min(request.adapter_from // PAGE_TOKENS, count)
        extend_hashes(request.page_hashes, repr((scope, None, 0)).encode(), request.tokens, of_base)
        salt = repr((scope, request.adapter, request.adapter_from)).encode()
        extend_hashes(request.page_hashes, salt, request.tokens, count)


def _differ(one: Sequence[bytes], other: Sequence[bytes], page: int) -> bool:
    return one[page] != other[page]
