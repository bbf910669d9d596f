"""How a step's attention is shared out among programs."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from loradock_kernels.tuning import PAGE_TOKENS, AttentionTuning


class _Block(NamedTuple):
    """For the twin: requests with equally many new tokens, their contexts padded to the longest."""

    tokens: Tensor  # [requests * new tokens]
    places: Tensor  # [requests * context]
    distances: Tensor  # [requests, 1, new tokens, context]: how far each key lies behind each query


@dataclass(frozen=True)
class Contexts:
    """What each of a step's tokens attends to. A tile is up to `tuning.tile` consecutive tokens of one request.

    A tile's program scans its context. The host cuts a long context into spans, so that no program has much more to
    read than the others: the tile's own program takes the first span, and spare programs take the rest.
    """

    tiles: Tensor  # int32 [tiles, 4]: where its request starts in `pages`, first token, tokens, first position
    spans: Tensor  # int32 [tuning.spans, 2]: a spare program's tile, and which span of it (0 for padding)
    cuts: Tensor  # int32 [tokens, 2]: where a token's partial results start, and their number (0 if it is not cut)
    pages: Tensor  # int32: the requests' page numbers, one list after another
    tuning: AttentionTuning

    @cached_property
    def blocks(self) -> list[_Block]:
        """Worked out on the host, once for all layers."""
        requests: dict[int, list[int]] = {}
        for start, first, count, position in self.tiles.tolist():
            if count:
                requests.setdefault(start, [start, first, 0, position])[2] += count
        alike: dict[tuple[int, int], list[list[int]]] = {}
        for request in requests.values():
            alike.setdefault((request[2], (request[2] + request[3]).bit_length()), []).append(request)
        blocks = []
        for (count, _), members in alike.items():
            starts, firsts, _, positions = torch.tensor(members, device=self.pages.device).T[:, :, None]
            new = torch.arange(count, device=self.pages.device)
            keys = torch.arange(int(positions.max()) + count, device=self.pages.device)
            # Padding repeats the request's own last key: another's could be NaN, which no mask cancels.
            own = torch.minimum(keys, positions + count - 1)
            places = self.pages[starts + own // PAGE_TOKENS] * PAGE_TOKENS + own % PAGE_TOKENS
            blocks.append(
                _Block((firsts + new).flatten(), places.flatten(), (positions + new)[:, None, :, None] - keys)
            )
        return blocks
