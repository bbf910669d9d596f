"""Declares the contract between the scheduler and the device: a step, its result, and the calls that run it.

A step is a list of chunks, and a chunk is some consecutive tokens of one request. A chunk says which of its positions
give output, and of what kind:

    sample  the next token after each of its last `num_sampled` positions
    score   the log-probability of a given token after each of some positions
    pool    what the adapter's task head makes of some positions' hidden states

The last two are readouts, which readouts.py computes after the forward pass. One chunk can have a readout and also
sample, as the last chunk of a prompt whose log-probabilities are wanted does.
"""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from gpu_executor.protocol import Candidates, PixelFile, Pooling, Sampling
from loradock.formats.device_adapter import TowerTensor
from loradock.model.description import Vision
from loradock_kernels.tuning import PAGE_TOKENS, STATE_STORES

NO_PAGE = -1
MAX_SAVES = STATE_STORES - 1  # of one chunk
SPARE_STATES = MAX_SAVES


def pages_for(tokens: int) -> int:
    return (tokens + PAGE_TOKENS - 1) // PAGE_TOKENS


def window_pages_for(window: int) -> int:
    """Returns a window's pages in a decode step. One may be half in the window, and one may await its release."""
    return pages_for(window) + 2


def first_page_in(window: int, position: int) -> int:
    """Returns the first page of a request that the token at this position reads, in a layer with a window."""
    return max(position - window + 1, 0) // PAGE_TOKENS


def last_token_of(row: int) -> int:
    """Returns the id that stands for the token which the step in flight is sampling for this row."""
    return -1 - row


class History(NamedTuple):
    """The tokens that penalties count."""

    prompt: Sequence[int]
    answer: Sequence[int]


class Score(NamedTuple):
    """Asks for the log-probability of `targets[n]` after the chunk's token `first + n`. It gives `Scores`."""

    targets: Sequence[int]
    num_candidates: int = 0  # how many of the likeliest tokens are wanted beside each target
    first: int = 0


class StateRoute(NamedTuple):
    """Which recurrent states a chunk reads and writes."""

    source: int  # the request's live state, or a saved one that its first chunk starts from
    live: int  # it gets the state after the chunk, without the drafts
    saves: tuple[tuple[int, int], ...] = ()  # after how many of the chunk's tokens, and into which state


Features = Any  # the tower's output for some image tokens, on the host. The scheduler only slices and measures it


class ChunkImages(NamedTuple):
    """The image tokens of one chunk."""

    runs: list[tuple[int, Features]]  # the index of each run's first token in the chunk, and what replaces the run
    rope_positions: np.ndarray | None  # int32 [3, tokens] for the whole chunk, if positions have three axes


class Chunk(NamedTuple):
    slot: int  # NO_SLOT for the base model
    row: int  # the request's index in the device's per-request arrays, for as long as it runs
    position: int  # of the first token
    ids: Sequence[int]  # token ids, or `last_token_of(row)`
    page_table: "array[int]"  # of the whole request
    sampling: Sampling | None  # None if the chunk samples nothing
    history: History | None = None  # for the penalties, with a row's first sample
    # If the limits have a window: as long as `page_table`, with NO_PAGE where this chunk neither reads nor writes.
    window_page_table: "array[int] | None" = None
    rope_offset: int = 0  # from a position to its row in RoPE's table
    images: ChunkImages | None = None
    states: StateRoute | None = None  # if the limits have states
    # Each chunk that has some of a `Pooling`'s positions carries it. An adapter that pools never samples.
    readout: Score | Pooling | None = None
    # With more than one, all but one of its last so many tokens are drafts, and its next chunk cannot use
    # `last_token_of`. A step samples at most `max_batch` positions, or else has at most `max_samples` tokens.
    num_sampled: int = 1

    @property
    def drafts(self) -> Sequence[int]:
        return self.ids[len(self.ids) + 1 - self.num_sampled :]

    def with_drafts(self, drafts: Sequence[int]) -> "Chunk":
        return self.with_ids([*self.ids, *drafts], 1 + len(drafts))

    def with_ids(self, ids: Sequence[int], num_sampled: int) -> "Chunk":
        return tuple.__new__(Chunk, (*self[:3], ids, *self[4:-1], num_sampled))  # `_replace` takes twice as long

    @property
    def pools_last_token(self) -> bool:
        """Returns whether the readout needs only the last token. That is then an output, as a sampled token is, so the
        step keeps its graph and its shortcut in the last layer."""
        return isinstance(self.readout, Pooling) and self.readout.mode == "last"


class Step(NamedTuple):
    chunks: list[Chunk]  # sorted by slot
    extras: bool  # whether any of their adapters changes the vocabulary or a norm
    experts: bool = False  # whether any changes a router or an expert
    images: bool = False  # whether any chunk has image tokens


class Masks(NamedTuple):
    """The tokens that constrained requests may sample."""

    rows: list[int]  # of the requests; one stands here once for each position that it samples, in their order
    bits: np.ndarray  # int32 [rows, mask_words]: bit `token % 32` of word `token // 32`


def mask_words(max_vocab_size: int) -> int:
    """Returns a mask's length. It has one more bit than there are tokens, which says that the answer may end."""
    return max_vocab_size // 32 + 1


class Scores(NamedTuple):
    logprobs: list[float]
    ranks: list[int]  # 1 for a target that was the likeliest token
    candidates: list[Candidates]  # for each target, if any were wanted


class Result(NamedTuple):
    """A finished step's outputs, each by the row of its request."""

    # The sampled tokens, each with its log-probability, which is not finite if the logits were not.
    tokens: dict[int, list[tuple[int, float]]]
    top: dict[int, list[Candidates]]  # for each of those tokens, if the request wants them
    readouts: dict[int, Scores | np.ndarray]


class Launched(Protocol):
    @property
    def replayed(self) -> bool:
        """Returns whether the step came from a graph."""

    def done(self) -> bool: ...

    def result(self) -> Result:
        """Waits for the step, and returns its outputs."""


class Copy(Protocol):
    def query(self) -> bool:
        """Returns whether the copy has finished."""


class SlotMemory(Protocol):
    """The adapter pool. Calls return at once, and take effect in the order in which they were made."""

    @property
    def size(self) -> int: ...

    def load(self, slot: int, offset: int, size: int, host_offset: int) -> Copy: ...

    def clear(self, slot: int, offset: int, size: int) -> None:
        """Zeroes the slot's bytes and its row of the slot table. No uncollected step may name the slot."""

    def move(self, slot: int, offset: int, size: int, new_offset: int) -> None:
        """Moves the adapter to a lower offset. Steps already launched see the old place, and later ones the new."""


class StateMemory(Protocol):
    """The recurrent states, live and saved."""

    def clear(self, state: int) -> None:
        """Zeroes the state, and returns at once. No uncollected step may name it."""


class ImageEncoder(Protocol):
    """The vision tower. Both calls raise LoradockError for what fails only the requests that need it."""

    @property
    def vision(self) -> Vision: ...

    def is_loaded(self) -> bool:
        """Returns at once. The first call starts loading the tower."""

    def encode(self, pixels: PixelFile, slot: int, changes: Sequence[TowerTensor]) -> Features:
        """Runs the tower on one image, with these changes from the slot, and waits for it."""


@dataclass(frozen=True)
class EngineLimits:
    """The sizes that the memory plan has settled."""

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
    states: int = 0  # recurrent ones, live and saved: none, or at least SPARE_STATES more than `max_batch`
    spare_samples: int = 0  # rows of logits beyond `max_batch`, for drafted tokens

    @property
    def max_samples(self) -> int:
        return self.max_batch + self.spare_samples

    @property
    def longest_chunk(self) -> int:
        """Returns how many tokens a request that runs alone is sure to get into one step."""
        if not self.window:
            return self.max_step_tokens
        return min(self.max_step_tokens, (self.window_pages - window_pages_for(self.window)) * PAGE_TOKENS)

    def slides(self, window: int) -> bool:
        """Returns whether a layer with this window keeps its keys and values in the window's pages."""
        return 0 < window == self.window

    @property
    def real_pages(self) -> int:
        return self.window_pages + (0 if self.all_layers_slide else self.kv_pages)


Forwarded = TypeVar("Forwarded")  # what a device hands from `forward` to `sample`; the engine never looks inside


class Device(Protocol[Forwarded]):
    """What the engine asks of a device: the runner, all ranks together, or a simulation in tests and benchmarks."""

    @property
    def pool(self) -> SlotMemory: ...

    @property
    def states(self) -> StateMemory | None:
        """Returns None if all that the model keeps of a request is in its KV pages."""

    @property
    def limits(self) -> EngineLimits: ...

    @property
    def tower(self) -> ImageEncoder | None:
        """Returns None if images are not served."""

    def copy_page(self, source: int, target: int) -> None:
        """Copies a KV page, after the steps that were launched and before the next. It returns at once."""

    def forward(self, step: Step) -> Forwarded:
        """Starts the forward pass, which needs nothing from the host about the step before."""

    def sample(self, forwarded: Forwarded, masks: Masks | None = None) -> Launched:
        """Starts sampling the step's tokens. It must come before the next `forward`, which overwrites the logits.

        Neither call waits for the device.
        """
