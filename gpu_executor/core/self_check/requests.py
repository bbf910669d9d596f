"""Makes up requests within an executor's limits, and fills and restores the KV pages and states that they use."""

import random
from array import array
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import cycle

import torch
from torch import Tensor

from gpu_executor.core.runner.runtime import Runtime
from gpu_executor.core.runner.step import NO_PAGE, Chunk, History, StateRoute, first_page_in, pages_for
from gpu_executor.core.self_check.made_up import replaced_tokens
from gpu_executor.protocol import Sampling
from loradock_kernels.rope import LayerCache
from loradock_kernels.table import NO_SLOT
from loradock_kernels.tuning import PAGE_TOKENS

_SAMPLINGS = (
    Sampling(2),
    Sampling(2, temperature=0.8, top_k=50, top_p=0.9, min_p=0.01, seed=1),
    Sampling(2, temperature=1.0, seed=2),
    Sampling(2, temperature=0.7, top_p=0.8, repetition_penalty=1.2, seed=3),
)


class Requests:
    """Makes chunks whose pages are the last of the cache, in no order, where too narrow an offset would overflow."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._limits = limits = runtime.limits
        self._random = random.Random(0)
        self._samplings = cycle(_SAMPLINGS)
        self.most_pages = min(limits.kv_pages, limits.window_pages or limits.kv_pages)
        self.most = min(limits.max_batch, limits.max_step_tokens, self.most_pages)

    def prompts(self, slots: Sequence[int], vocab_sizes: Sequence[int], lengths: Sequence[int]) -> list[Chunk]:
        """Returns one for each slot, cut to what the limits leave, with room for one more token."""
        limits = self._limits
        slots = slots[: self.most]
        chunks = []
        tokens_left = limits.max_step_tokens
        pages_left = self.most_pages
        for row, (slot, vocab_size, length) in enumerate(zip(slots, vocab_sizes, cycle(lengths))):
            later = len(slots) - 1 - row
            context = min((pages_left - later) * PAGE_TOKENS, limits.max_model_len)
            length = min(length, tokens_left - later, context - 1)
            count = pages_for(length + 1)
            ids = self._ids(length)
            ids[-1] = self._random.choice(replaced_tokens(vocab_size))
            long_rope = bool(row % 2) or length >= limits.rope_switch
            chunks.append(self._chunk(slot, row, 0, ids, self._pages(pages_left, count), long_rope))
            tokens_left -= length
            pages_left -= count
        return sorted(chunks)

    def ending_at(self, slots: Sequence[int], tokens: int, end: int, stand_ins: int) -> list[Chunk]:
        """Returns the last `tokens` of a context of `end` for each slot, cut like `prompts`. Call `fill_pages` next.

        At most `stand_ins` pages hold the earlier tokens, each a run of neighbours, so that any length fits any cache.
        """
        limits = self._limits
        end = min(end, limits.max_model_len - 1)
        count = pages_for(end + 1)
        slots = slots[: max(min(self.most, self.most_pages // min(count, 3)), 1)]
        pages_each = self.most_pages // len(slots)
        tokens = min(tokens, end, limits.max_step_tokens // len(slots))
        if count > pages_each:
            tokens = min(tokens, (pages_each - 2) * PAGE_TOKENS)
        earlier = (end - tokens) // PAGE_TOKENS
        stand_ins = min(earlier, stand_ins, pages_each - (count - earlier))
        distinct = stand_ins + count - earlier
        chunks = []
        for row, slot in enumerate(slots):
            pages = self._pages(self.most_pages - row * distinct, distinct)
            pages = [pages[n * stand_ins // earlier] for n in range(earlier)] + pages[stand_ins:]
            chunks.append(self._chunk(slot, row, end - tokens, self._ids(tokens), pages, end >= limits.rope_switch))
        return sorted(map(self._without_old_pages, chunks))

    def next_token(self, prompt: Chunk) -> Chunk:
        return self._without_old_pages(prompt._replace(position=prompt.position + len(prompt.ids), ids=[~prompt.row]))

    def with_drafts(self, chunks: list[Chunk], count: int) -> list[Chunk]:
        """Returns decode chunks with up to so many drafts in all, as far as their pages and the limits allow."""
        limits = self._limits
        count = min(count, min(limits.max_samples, limits.max_step_tokens) - len(chunks))
        drafted = []
        for index, chunk in enumerate(chunks):
            end = min(len(chunk.page_table) * PAGE_TOKENS, limits.max_model_len)
            end = min(end, limits.rope_switch) if limits.rope_switch and not chunk.rope_offset else end
            own = max(min(-(-count // (len(chunks) - index)), end - chunk.position - 1), 0)
            drafted.append(chunk._replace(ids=self._ids(1), history=None).with_drafts(self._ids(own)))
            count -= own
        return drafted

    def saving_and_restoring(self) -> list[Chunk]:
        """Returns the chunks of three steps of one request. They save states, and start from saved ones."""
        (prompt,) = self.prompts([NO_SLOT], [self._runtime.model.vocab_size], [2 * PAGE_TOKENS + 5])
        count = len(prompt.ids)
        saves = {min(2, count): 1, min(PAGE_TOKENS + 3, count): 2}
        return [
            prompt._replace(states=StateRoute(0, 0, tuple(saves.items()))),
            prompt._replace(position=count // 2, ids=prompt.ids[count // 2 :], states=StateRoute(1, 0)),
            self.next_token(prompt)._replace(states=StateRoute(2, 0, ((1, 1),))),
        ]

    def copies_pages(self, chunk: Chunk) -> bool:
        """Returns whether the runner copies the chunk's first page onto its last, in every layer."""
        source, target = chunk.page_table[0], chunk.page_table[-1]
        self._runtime.runner.copy_page(source, target)
        caches = [tensor.view(torch.uint8).unflatten(0, (-1, PAGE_TOKENS)) for tensor in self.cache_tensors()]
        return all(torch.equal(pages[source], pages[target]) for pages in caches)

    def count_pages(self, chunks: list[Chunk]) -> int:
        return sum(len(set(chunk.page_table)) for chunk in chunks)

    def poison_pages(self, chunks: list[Chunk]) -> None:
        for pages in self._page_tensors(chunks):
            pages.view(torch.uint8).fill_(0xFF)  # NaN in every type, like the remains of a request that failed

    def fill_pages(self, chunks: list[Chunk]) -> None:
        """Writes random keys and values, as if the earlier tokens had run. Layers of one shape get the same."""
        random_values: dict[torch.Size, Tensor] = {}
        generator = torch.Generator().manual_seed(0)
        for pages in self._page_tensors(chunks):
            if pages.shape not in random_values:
                values = torch.randn(pages.shape, generator=generator).to(pages.device)
                # An FP8 cache's scales are powers of two, so that the 16-bit keys that cuDNN reads are not rounded.
                random_values[pages.shape] = values if pages.ndim == 3 else (values / 2).round().exp2()
            pages.copy_(random_values[pages.shape])
            random_values[pages.shape] = random_values[pages.shape].roll(1, 0)  # so that no key equals its value

    def states(self, chunks: list[Chunk]) -> list[Tensor]:
        """Returns the states that the chunks write."""
        states = self._runtime.states
        routes = [chunk.states for chunk in chunks if chunk.states]
        written = {state for route in routes for state in (route.live, *(target for _, target in route.saves))}
        return [tensor for state in sorted(written) for tensor in states.tensors_of(state)] if states else []

    @contextmanager
    def preserved(self, chunks: list[Chunk]) -> Iterator[None]:
        """Puts back all that steps of these requests hand on to the next: their pages, latest tokens and states."""
        pages = [tensor.view(torch.uint8) for tensor in self._page_tensors(chunks)]
        saved = [(tensor, tensor.clone()) for tensor in (*pages, self._runtime.runner.sampler.last_token_ids)]
        # States take gigabytes, for which the device has no room.
        saved += [(state, state.to("cpu", copy=True)) for state in self.states(chunks)]
        yield
        for tensor, before in saved:
            tensor.copy_(before)

    def cache_tensors(self) -> list[Tensor]:
        caches = [cache for cache in self._runtime.caches if isinstance(cache, LayerCache)]
        return [tensor for cache in caches for tensor in cache if tensor is not None]

    def _page_tensors(self, chunks: list[Chunk]) -> list[Tensor]:
        num_tokens = self.count_pages(chunks) * PAGE_TOKENS
        return [tensor[-num_tokens:] for tensor in self.cache_tensors()]

    def _ids(self, count: int) -> list[int]:
        return self._random.choices(range(self._runtime.model.vocab_size), k=count)

    def _pages(self, pages_left: int, count: int) -> list[int]:
        """Returns random pages, which count back from the end of either kind of page."""
        end = pages_left - self.most_pages
        return self._random.sample(range(end - count, end), count)

    def _chunk(self, slot: int, row: int, position: int, ids: list[int], pages: list[int], long_rope: bool) -> Chunk:
        limits = self._limits
        own = array("i", [limits.kv_pages + page for page in pages])
        chunk = Chunk(slot, row, position, ids, own, next(self._samplings), History(ids, []))
        if limits.states:
            chunk = chunk._replace(states=StateRoute(row, row))
        window_pages = array("i", [limits.window_pages + page for page in pages]) if limits.window else None
        return chunk._replace(window_page_table=window_pages, rope_offset=limits.rope_switch if long_rope else 0)

    def _without_old_pages(self, chunk: Chunk) -> Chunk:
        if chunk.window_page_table is None:
            return chunk
        first = first_page_in(self._limits.window, chunk.position)
        return chunk._replace(window_page_table=array("i", [NO_PAGE]) * first + chunk.window_page_table[first:])
