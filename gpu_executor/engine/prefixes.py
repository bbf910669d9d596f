"""Which full KV pages a request need not compute: those of the prefix cache, and those of its prompt's other samples.

Without the prefix cache, the samples of one prompt still publish its pages, under hashes that only they can make.
A sample that starts after the others have ended finds them so, and no waiting request ever holds a page.

A model with a recurrent state shares none: pages are no use without the state at their end, which nobody has saved.
"""

from typing import NamedTuple

from gpu_executor.engine.pages import Pages, extend_hashes
from gpu_executor.engine.request import Request
from loradock_kernels.tuning import PAGE_TOKENS


class Prefix(NamedTuple):
    pages: list[int]
    num_published: int  # the others are written by a step that is not collected yet


class Prefixes:
    def __init__(self, pages: Pages, prefix_cache: bool, shareable: bool = True) -> None:
        self._shareable = shareable
        self._pages = pages
        self._prefix_cache = prefix_cache
        self._samples: dict[int, list[Request]] = {}  # those that hold pages, by prompt id

    def find(self, request: Request) -> Prefix:
        if not self._shareable:
            return Prefix([], 0)
        if request.prompt_logprobs is not None:  # scoring needs the logits of every position
            return Prefix([], 0)
        reusable = self._cacheable_pages(request, len(request.tokens) - 1)  # the last token must run, for its logits
        self._hash(request, reusable)
        cached = self._pages.match(request.page_hashes[:reusable])
        shared = self._from_other_sample(request)
        if len(shared) > len(cached):
            return Prefix(shared, 0)
        return Prefix(cached, len(cached))

    def hold(self, request: Request) -> None:
        """The request has got its pages."""
        if request.prompt_id is not None:
            self._samples.setdefault(request.prompt_id, []).append(request)

    def release(self, request: Request) -> None:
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
        request.num_published_pages = num_computed_tokens // PAGE_TOKENS

    def _from_other_sample(self, request: Request) -> list[int]:
        """Pages that the very same step writes will do: each layer stores all keys and values before it attends."""
        if request.prompt_id not in self._samples:
            return []
        source = max(self._samples[request.prompt_id], key=lambda sample: sample.num_scheduled_tokens)
        tokens = min(source.num_scheduled_tokens, request.prompt_length, len(request.tokens) - 1)
        return source.pages[: tokens // PAGE_TOKENS].tolist()

    def _cacheable_pages(self, request: Request, tokens: int) -> int:
        if not self._shareable:
            return 0
        if self._prefix_cache and request.cache_answer:
            return tokens // PAGE_TOKENS
        if self._prefix_cache or request.prompt_id is not None:
            return min(tokens, request.prompt_length) // PAGE_TOKENS
        return 0

    def _hash(self, request: Request, count: int) -> None:
        if len(request.page_hashes) >= count:
            return
        scope = None if self._prefix_cache else request.prompt_id
        salt = repr((request.tenant.name, request.adapter, scope)).encode()
        extend_hashes(request.page_hashes, salt, request.tokens, count)
