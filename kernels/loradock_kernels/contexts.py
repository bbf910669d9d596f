"""How a step's attention is divided among programs."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from loradock_kernels.tuning import PAGE_TOKENS, AttentionTuning

_BLOCK_KEYS = 1 << 16  # the torch fallback gathers this many at once, or one request's


class _Request(NamedTuple):
    """The tiles of one request, joined for the torch fallback."""

    pages_start: int
    first: int
    tokens: int
    position: int


class _Block(NamedTuple):
    """Requests with equally many new tokens, whose contexts the torch fallback pads to the longest."""

    tokens: Tensor  # [requests, new tokens]
    positions: Tensor  # likewise
    kv_indices: Tensor  # [requests * context]
    key_positions: Tensor  # [requests, context]


class Prefix(NamedTuple):
    """Consecutive tokens of one request, and the first keys of their context, which each of them sees in full."""

    pages_start: int
    first: int
    tokens: int
    keys: int


@dataclass(frozen=True)
class Contexts:
    """What each of a step's tokens attends to. A tile is up to `tuning.tile` consecutive tokens of one request.

    A tile's program scans its context. The host divides a long context into KV splits, so that no program has much
    more to read than the others. The grid has a fixed number of spare programs, and so can be captured in a graph: the
    tile's own program takes the first split, and spare programs take the rest. That holds in steps with prefill too.
    """

    tiles: Tensor  # int32 [tiles, 4]: where its request starts in `pages`, first token, tokens, first position
    kv_splits: Tensor  # int32 [tuning.kv_splits, 2]: a spare program's tile, and which split of it (0 for padding)
    token_splits: Tensor  # int32 [tokens, 2]: where a token's partial results start, and their number (0 for no split)
    pages: Tensor  # int32: the requests' page numbers, one list after another
    tuning: AttentionTuning
    window: int = 0  # a token sees this many, itself included, and older pages are not read; 0 for all
    prefixes: Sequence[Prefix] = ()  # that cuDNN attends to; each covers whole tiles

    @cached_property
    def blocks(self) -> list[_Block]:
        """Groups the requests for the torch fallback, on the host and once for all layers."""
        requests: dict[int, _Request] = {}
        for start, first, count, position in self.tiles.tolist():
            if count:
                earlier = requests.get(start, _Request(start, first, 0, position))
                requests[start] = earlier._replace(tokens=earlier.tokens + count)
        alike: dict[tuple[int, int], list[_Request]] = {}
        for request in requests.values():
            length_class = (request.position + request.tokens - self.oldest(request.position)).bit_length()
            alike.setdefault((request.tokens, length_class), []).append(request)
        blocks = []
        for (count, length_class), members in alike.items():
            most = max(_BLOCK_KEYS >> length_class, 1)
            blocks += [self._block(members[start : start + most], count) for start in range(0, len(members), most)]
        return blocks

    def oldest(self, position: int) -> int:
        """Returns the first position that a token at this one sees."""
        return max(position - self.window + 1, 0) if self.window else 0

    def _block(self, requests: list[_Request], count: int) -> _Block:
        device = self.pages.device
        starts, firsts, _, positions = torch.tensor(requests, device=device).T[:, :, None]
        new = torch.arange(count, device=device)
        oldest = positions.new_tensor([[self.oldest(request.position)] for request in requests])
        keys = oldest + torch.arange(int((positions - oldest).max()) + count, device=device)
        # Padding repeats the request's own last key: another's could be NaN, which no mask cancels.
        own = torch.minimum(keys, positions + count - 1)
        kv_indices = self.pages[starts + own // PAGE_TOKENS] * PAGE_TOKENS + own % PAGE_TOKENS
        return _Block(firsts + new, positions + new, kv_indices.flatten(), keys)
