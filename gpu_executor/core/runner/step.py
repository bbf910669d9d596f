"""The plain data that passes between the engine and the device, and what the engine may ask of the device."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeVar

import numpy as np

from gpu_executor.protocol import Candidates, Sampling
from loradock_kernels.tuning import PAGE_TOKENS

NO_PAGE = -1


def pages_for(tokens: int) -> int:
    return (tokens + PAGE_TOKENS - 1) // PAGE_TOKENS


def window_pages_for(window: int) -> int:
    """What a request holds of a window as it decodes: one page may be half in it, and one wait to be released."""
    return pages_for(window) + 2


def first_page_in(window: int, position: int) -> int:
    """The first page of a request that the token at this position reads, in a layer with a window."""
    return max(position - window + 1, 0) // PAGE_TOKENS


def last_token_of(row: int) -> int:
    """Stands, among a chunk's ids, for the token that the step in flight is drawing for this row."""
    return -1 - row


class History(NamedTuple):
    prompt: Sequence[int]
    answer: Sequence[int]


class Chunk(NamedTuple):
    """One request's share of a step."""

    slot: int  # NO_SLOT for the base model
    row: int  # the request's own, for as long as it runs
    position: int  # of the first token
    ids: Sequence[int]  # token ids, or `last_token_of(row)`
    pages: "array[int]"  # of the whole request
    sampling: Sampling | None  # set if a token is to be drawn after the last of `ids`
    history: History | None = None  # for the penalties, with a row's first draw
    targets: Sequence[int] = ()  # prompt tokens whose log-probability is wanted; each follows its match in `ids`
    target_candidates: int = 0  # how many of the likeliest tokens are wanted beside each target
    # If the limits have a window: as long as `pages`, with NO_PAGE where this chunk neither reads nor writes.
    window_pages: "array[int] | None" = None
    rope_offset: int = 0  # from a position to its row in RoPE's table


class Step(NamedTuple):
    chunks: list[Chunk]  # sorted by slot
    extras: bool  # whether any of their adapters changes the vocabulary or a norm
    experts: bool = False  # whether any changes a router or an expert


class Masks(NamedTuple):
    """The tokens that constrained requests may draw."""

    rows: list[int]  # the requests' own
    bits: np.ndarray  # int32 [rows, mask_words]: bit `token % 32` of word `token // 32`


def mask_words(max_vocab_size: int) -> int:
    """One bit more than there are tokens, in which a matcher says that the answer may end."""
    return max_vocab_size // 32 + 1


class Result(NamedTuple):
    """Everything is keyed by request row."""

    # Each drawn token with its log-probability, which is not finite if the logits were not.
    tokens: dict[int, list[tuple[int, float]]]
    top: dict[int, Candidates]
    targets: dict[int, list[float]]
    target_candidates: dict[int, list[Candidates]]


class Launched(Protocol):
    @property
    def replayed(self) -> bool:
        """Whether the step came from a graph."""

    def done(self) -> bool: ...

    def result(self) -> Result:
        """Waits for the step."""


class Copy(Protocol):
    def query(self) -> bool:
        """Whether it has finished."""


class SlotMemory(Protocol):
    """The adapter pool. Calls return at once, and take effect in the order in which they were made."""

    @property
    def size(self) -> int: ...

    def load(self, slot: int, offset: int, size: int, host_offset: int) -> Copy: ...

    def clear(self, slot: int, offset: int, size: int) -> None:
        """No uncollected step may name the slot."""

    def move(self, slot: int, offset: int, size: int, new_offset: int) -> None:
        """Downwards. Steps already launched see the old place, and later ones the new."""


class StateMemory(Protocol):
    """Each request row's recurrent state. A step advances it, so a row must run each token once, from the first on."""

    def clear(self, row: int) -> None:
        """Returns at once. No uncollected step may name the row."""


@dataclass(frozen=True)
class EngineLimits:
    max_batch: int
    max_slots: int
    max_step_tokens: int
    max_model_len: int
    kv_pages: int
    # Layers with this sliding window have pages of their own, which are freed as they fall behind it. 0 if none have.
    window: int = 0
    window_pages: int = 0
    all_layers_slide: bool = False  # then `kv_pages` hold nothing, and only keep count
    rope_switch: int = 0  # a longer sequence has other angles, from its first token on. 0 if none has

    def slides(self, window: int) -> bool:
        """Whether a layer with this window keeps its keys and values in the window's pages."""
        return 0 < window == self.window

    @property
    def real_pages(self) -> int:
        return self.window_pages + (0 if self.all_layers_slide else self.kv_pages)


Forwarded = TypeVar("Forwarded")  # what a device hands from `forward` to `draw`; the engine never looks inside


class Device(Protocol[Forwarded]):
    """The real runner; in the benchmark of host work and in simulations, one that computes nothing."""

    @property
    def pool(self) -> SlotMemory: ...

    @property
    def states(self) -> StateMemory | None:
        """None if all that the model keeps of a request is in its KV pages."""

    @property
    def limits(self) -> EngineLimits: ...

    def forward(self, step: Step) -> Forwarded:
        """Starts the forward pass. Each is followed by its `draw` before the next, since they share the logits."""

    def draw(self, forwarded: Forwarded, masks: Masks | None = None) -> Launched:
        """Starts drawing the step's tokens. Neither call waits for the device."""
