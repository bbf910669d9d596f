"""Names KV pages and recurrent states by all that they depend on, so that only the right requests find them.

A hash covers the tenant, the salt, the adapter's digest and all tokens and images so far. The pages before an Activated
LoRA's invocation get the hashes that they have for the base model. Without the prefix cache, requests with a prompt id
still have hashes for their prompt, which only they can make. So has an answer that others may not reuse.
"""

import hashlib
from array import array
from bisect import bisect_left
from collections.abc import Sequence
from functools import lru_cache, partial

from gpu_executor.core.scheduler.request import Request
from loradock_kernels.tuning import PAGE_TOKENS


class PageHasher:
    def __init__(self, prefix_cache: bool) -> None:
        self._prefix_cache = prefix_cache

    def num_cacheable_tokens(self, request: Request) -> int:
        if self._prefix_cache:
            return request.max_cached_tokens
        return 0 if request.prompt_id is None else min(request.prompt_length, request.max_cached_tokens)

    def hash_pages(self, request: Request, num_tokens: int) -> int:
        """Hashes those full pages of the request's first tokens that may be cached, and returns how many they are."""
        count = min(num_tokens, self.num_cacheable_tokens(request)) // PAGE_TOKENS
        page_hashes = request.kv.page_hashes
        for page in range(len(page_hashes), count):
            page_hashes.append(self.hash_up_to(request, (page + 1) * PAGE_TOKENS))
        return count

    def hash_up_to(self, request: Request, end: int) -> bytes:
        """Returns the hash of a page that ends, full or not, before position `end`. Those before it are hashed."""
        page = (end - 1) // PAGE_TOKENS
        owner = None if self._prefix_cache else request.prompt_id
        if end > request.prompt_length and not request.cache_answer:
            owner = request.id
        adapter = (request.adapter, request.adapter_from) if end > request.adapter_from else (None, 0)
        scope = _digest(request.tenant.name, request.cache_salt, owner, request.rope_offset, adapter)
        before = request.kv.page_hashes[page - 1] if page else b""
        if request.images:
            images = tuple((image.start, image.key) for image in request.images.within(page * PAGE_TOKENS, end))
            scope = _digest(scope, images) if images else scope
        return hashlib.sha256(before + scope + array("i", request.tokens[page * PAGE_TOKENS : end])).digest()


@lru_cache(maxsize=2)  # so that a long cache salt is not read again for each page, also between images
def _digest(*scope: object) -> bytes:
    return hashlib.sha256(repr(scope).encode()).digest()


def num_common_pages(page_hashes: Sequence[bytes], source: Request) -> int:
    """Returns how many of these first pages the running request has too, and has scheduled."""
    theirs = source.kv.page_hashes
    limit = min(len(page_hashes), len(theirs), source.num_scheduled_tokens // PAGE_TOKENS)
    # A hash covers all pages before it, so the pages that agree come first.
    return bisect_left(range(limit), True, key=partial(_differ, page_hashes, theirs))


def _differ(one: Sequence[bytes], other: Sequence[bytes], page: int) -> bool:
    return one[page] != other[page]
