"""Declares every message between the gRPC front and the engine, which runs in the process of `core/`.

Each direction keeps its order, except that other commands may pass a `Submit`: see front/service/outbox.py.

An adapter reaches a slot like this: the engine sends `Fetch`; the front answers exactly once, with `Offer` or
`FetchFailed`; the engine answers each `Offer` exactly once with `Release`, when its copy has finished or it no longer
wants the adapter. Until then the front must leave those bytes of the host cache alone.
"""

import hashlib
import math
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from loradock.errors import LoradockError
from loradock.formats.device_adapter import TowerTensor
from loradock.formats.task_head import HeadLayer, PoolingMode
from loradock.model.description import Model

MAX_TOP_LOGPROBS = 20
ALL_KERNELS = "all kernels"  # as the `kernel` of a `Replacement`
_FINDING_CHARACTERS = 300
_LARGEST_TOP_K = 2**24  # fp32 counts exactly up to here, far beyond any vocabulary

EndReason = Literal["stop", "length", "cancelled", "error"]
Candidates = list[tuple[int, float]]  # the likeliest tokens, each with its log-probability


class AdapterKey(NamedTuple):
    tenant: str
    digest: str


class BaseTokenizer(NamedTuple):
    """The front's second message, after the settings. Masks are made for this tokenizer."""

    tokenizer_json: str | None  # None for a model without one


@dataclass(frozen=True)
class Sampling:
    """How a request's tokens are sampled. The front has checked these values, and the engine trusts them."""

    max_tokens: int  # 0 for a request that only scores or pools its prompt
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    seed: int = 0  # any integer; the front picks one for a request that has none
    stop_token_ids: frozenset[int] = frozenset()  # with the end-of-sequence tokens, unless they are ignored
    top_logprobs: int = 0
    prompt_logprobs: bool = False
    prompt_top_logprobs: int = 0  # with `prompt_logprobs`
    prompt_logprobs_from: int = 1  # the position of the first token that gets one
    logit_bias: tuple[tuple[int, float], ...] = ()
    min_length: int = 0  # of prompt and answer together; until then no stop token is sampled
    processed_logprobs: bool = False  # those after temperature, penalties and filters, in place of the model's own
    # These two leave at least one token at every position, and never come with a `Constraint`.
    allowed_token_ids: tuple[int, ...] = ()  # empty allows all
    banned_sequences: tuple[tuple[int, ...], ...] = ()  # the answer holds none of them

    @cached_property
    def key(self) -> int:
        """Returns 64 random bits that are made from the seed."""
        return int.from_bytes(hashlib.blake2b(b"%d" % self.seed, digest_size=8).digest())

    @cached_property
    def safe_temperature(self) -> float:
        """Returns the temperature within fp32's range.

        Below it, noise cannot change the winner, and above it the noise would overflow.
        """
        return min(max(self.temperature, 1e-30), 1e30) if self.temperature else 0.0

    @cached_property
    def penalizes(self) -> bool:
        return self.repetition_penalty != 1 or self.presence_penalty != 0 or self.frequency_penalty != 0

    @cached_property
    def copies_logits(self) -> bool:
        """Returns whether sampling makes several copies of each of the request's rows of logits."""
        return self.penalizes or self.processed_logprobs or self.top_logprobs > 0

    @cached_property
    def biases(self) -> bool:
        return bool(self.logit_bias or self.min_length)

    @cached_property
    def bias_table(self) -> np.ndarray:
        """Returns [2, tokens]: the ids of `logit_bias`, and below them its values."""
        return np.array(self.logit_bias, np.float64).reshape(-1, 2).T

    @cached_property
    def filters(self) -> bool:
        return self.temperature > 0 and (self.top_k > 0 or self.top_p < 1 or self.min_p > 0)

    @cached_property
    def filter_values(self) -> tuple[float, float, float]:
        """Returns top-k, top-p and min-p, as `find_thresholds` takes them."""
        return (min(self.top_k, _LARGEST_TOP_K), self.top_p, self.min_p) if self.filters else (0, 1, 0)


@dataclass(frozen=True, slots=True)
class Constraint:
    grammar: str  # for llguidance; the front has checked it
    # The ids that mean something else to the adapter than to the base: their bytes, which for a special token are none.
    own_tokens: tuple[tuple[int, bytes], ...] = ()


class Pooling(NamedTuple):
    """Asks for the output of the adapter's task head, which gives a `Pooled`. See loradock/formats/task_head.py."""

    mode: PoolingMode
    layers: tuple[HeadLayer, ...]
    positions: range  # whose hidden states it reads. They end with the prompt; for the mode `last` there is one


class PixelFile(NamedTuple):
    """Names a safetensors file in the front's memory. The front keeps it open until the request has ended."""

    path: str  # under /proc. Once the file is closed, another may take its path
    inode: int


@dataclass(frozen=True, slots=True)
class Image:
    """An image of a prompt, as its processor has prepared it."""

    key: bytes  # a hash of its content and of the processor's settings
    pixels: PixelFile  # the tower's inputs
    runs: tuple[range, ...]  # the positions of its tokens in the prompt
    columns: int = 0  # of the grid that those form, if the model has positions on three axes

    @property
    def start(self) -> int:
        return self.runs[0].start

    @property
    def stop(self) -> int:
        return self.runs[-1].stop


@dataclass(frozen=True, slots=True)
class Submit:
    """Asks for one sequence to be generated, scored or pooled. It gets exactly one `Ended`."""

    request_id: int
    tenant: str
    adapter: AdapterKey | None
    prompt: list[int]
    sampling: Sampling
    cache_answer: bool = True  # False with stop strings: only the front knows where such an answer ends
    # Requests with one id share the pages of their common start, as the samples of a prompt do. It is never used again.
    prompt_id: int | None = None
    constraint: Constraint | None = None
    adapter_from: int = 0  # a position in the prompt; the base alone computes the tokens before it
    cache_salt: str = ""  # only requests with the same salt share cached prefixes
    priority: int = 0  # among its own tenant's requests, lower goes first
    pooling: Pooling | None = None  # exactly if the adapter has a task head
    # Positions in the prompt up to which later prompts will probably repeat it, so that a recurrent state is worth
    # saving there. With none, that is its last token.
    save_at: tuple[int, ...] = ()
    images: tuple[Image, ...] = ()  # in the prompt's order


@dataclass(frozen=True, slots=True)
class Cancel:
    """Ends a request. It does nothing if the request has ended."""

    request_id: int
    answer_length: int = 0  # if the front has found the answer complete after so many tokens, as at a stop string


@dataclass(frozen=True, slots=True)
class Offer:
    """Says where in the host cache the device adapter lies (see loradock/formats/device_adapter.py)."""

    key: AdapterKey
    offset: int
    size: int
    extras: bool  # the adapter changes the vocabulary or a norm
    experts: bool = False  # it changes a router or an expert
    tower: tuple[TowerTensor, ...] = ()  # what it changes in the vision tower


@dataclass(frozen=True, slots=True)
class FetchFailed:
    """Ends the requests that wait for the adapter with this error."""

    key: AdapterKey
    error: LoradockError


@dataclass(frozen=True, slots=True)
class SetPins:
    """Lists all pins, oldest first. The engine holds as many as leave one slot free, and tries a failed one again
    when this message is repeated."""

    keys: tuple[AdapterKey, ...]


@dataclass(frozen=True, slots=True)
class Preload:
    """Fills free slots with these adapters, hottest first. It evicts nothing."""

    keys: tuple[AdapterKey, ...]


@dataclass(frozen=True, slots=True)
class Drop:
    """Frees the adapter's slot, if it has one, as soon as no request needs it. Forgets what it has cached for it."""

    key: AdapterKey


@dataclass(frozen=True, slots=True)
class Ping:
    """Makes an idle engine show that it is alive, with a `Snapshot`. A busy one sends those unasked."""


Command = Submit | Cancel | Offer | FetchFailed | SetPins | Preload | Drop | Ping


class StartupStage(StrEnum):
    LOADING = "loading the weights"
    COMPILING = "compiling the kernels"
    MEASURING = "measuring the memory of the graphs"
    CAPTURING = "capturing the graphs"
    CHECKING = "running the self-check"
    WAITING = "finishing the start"

    @property
    def runs_kernels(self) -> bool:
        """Returns whether a crash in this stage may be a kernel's fault."""
        return self not in (StartupStage.LOADING, StartupStage.WAITING)


class Replacement(NamedTuple):
    kernel: str
    by: str
    reason: str


@dataclass(frozen=True, slots=True)
class Ready:
    """Ends the engine's start. Only a `StartupStage` or a `Failed` comes before it."""

    model: Model
    device: str
    dtype: str  # `bfloat16`, `float16` or `float32`
    fp8: bool  # False where the device cannot read E4M3, so that adapters must be widened
    max_model_len: int  # any request of at most this many tokens, prompt plus answer, fits
    max_vocab_size: int  # with the headroom for added tokens
    pool_bytes: int
    kv_pages: int
    max_batch: int  # below the setting if too few recurrent states fit
    states: int
    host_cache_pinned: bool  # if so, the host cache's pages must never be handed back to the system
    self_check_seconds: float | None = None  # None if it was off; an engine that fails it is never ready
    ranks: int = 1  # `model` is the whole one, and `pool_bytes` are those of all ranks together
    step_seconds: float = math.inf  # for which the engine may be silent
    replacements: tuple[Replacement, ...] = ()
    tuning_file: str = ""  # the path of the one that it uses
    image_refusal: str = ""  # why it takes no images; empty if it does
    max_image_tokens: int | None = None


@dataclass(frozen=True, slots=True)
class Failed:
    """The engine's last message before it exits."""

    reason: str
    refusal: bool = False  # it has stopped on purpose, and has not crashed


class Fetch(NamedTuple):
    key: AdapterKey


class Release(NamedTuple):
    key: AdapterKey


class Started(NamedTuple):
    """The request entered its first step."""

    request_id: int
    cached_tokens: int
    queue_seconds: float
    slot_seconds: float  # the part of `queue_seconds` that its adapter was in no slot


class PromptLogprobs(NamedTuple):
    """The log-probabilities of a request's prompt. They come once, before its first token."""

    request_id: int
    logprobs: list[float]
    ranks: list[int]  # 1 for a token that was the likeliest
    candidates: list[Candidates]  # for each token, if wanted


class Pooled(NamedTuple):
    """A task head's output. It comes once, before the request's `Ended`."""

    request_id: int
    values: np.ndarray  # fp32 [rows, width]: a row for each position if the mode is `none`, and otherwise one


class Tokens(NamedTuple):
    """One step's new tokens, as parallel lists. A request may have several. `top` is by the index in those lists."""

    request_ids: list[int]
    token_ids: list[int]
    logprobs: list[float]
    top: dict[int, Candidates]


class Drafted(NamedTuple):
    """How many drafted tokens one step has checked and accepted, as parallel lists. It comes before the `Tokens`."""

    request_ids: list[int]
    drafted: list[int]
    accepted: list[int]


class Ended(NamedTuple):
    """Says that a request has had its last token. With `stop`, that is a stop token or completes the constraint."""

    request_id: int
    reason: EndReason
    error: LoradockError | None = None


class Loaded(NamedTuple):
    """An adapter's copy from the host cache to its slot has finished."""

    key: AdapterKey
    seconds: float


class SlotView(NamedTuple):
    slot: int
    key: AdapterKey
    size: int
    loading: bool
    pinned: bool
    requests: int


@dataclass(slots=True)
class Counters:
    """Totals since the start."""

    steps: int = 0
    graph_steps: int = 0
    slot_hits: int = 0
    slot_misses: int = 0
    slot_loads: int = 0
    evictions: int = 0
    compactions: int = 0
    preemptions: int = 0
    stateless_tokens: int = 0  # that ran again although their KV pages were cached, because no state was saved there
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    encoded_images: int = 0


@dataclass(frozen=True, slots=True)
class Snapshot:
    """The engine's state: sent 20 times a second while it works, and when it goes idle."""

    slots: list[SlotView] = field(default_factory=list)  # next to be evicted first
    running: int = 0
    queued: int = 0
    kv_used_pages: int = 0
    saved_states: int = 0
    counters: Counters = field(default_factory=Counters)


RequestEvent = Started | PromptLogprobs | Pooled | Drafted | Tokens | Ended
Event = StartupStage | Ready | Failed | Fetch | Release | RequestEvent | Loaded | Snapshot


def shortened(message: str) -> str:
    """Returns one line, with both ends of the message: a compiler quotes the source first, and gives the cause last."""
    line = " ".join(message.split()).rstrip(".")
    half = _FINDING_CHARACTERS // 2
    return line if len(line) <= _FINDING_CHARACTERS else f"{line[:half]} ... {line[-half:]}"
