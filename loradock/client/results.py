"""What the client returns. Fields have the names and meanings of those in protos/loradock/v1."""

from collections.abc import AsyncGenerator, AsyncIterator, Callable, Generator, Iterable, Iterator
from dataclasses import asdict, dataclass, field, fields
from datetime import UTC, datetime
from functools import cache, partial
from itertools import chain
from typing import Any, Literal, Self, TypeVar

from loradock.v1 import executor_pb2

T = TypeVar("T")
FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class OriginalFile:
    name: str
    size_bytes: int
    sha256: str


@dataclass(frozen=True)
class Original:
    """The files that a version was made from, which `export(original=True)` returns."""

    source: str
    files: tuple[OriginalFile, ...]


@dataclass(frozen=True)
class AdapterVersion:
    name: str
    version: int
    digest: str
    size_bytes: int
    dtype: str
    ranks: tuple[int, ...]
    modules: tuple[str, ...]
    create_time: datetime
    model_id: str
    tenant: str
    profile_digest: str = ""  # empty if it prepares text as the base does
    text_changes: tuple[str, ...] = ()
    base_fingerprint: str = ""
    original: Original | None = None  # None if the uploaded files were not kept
    ignored: tuple[str, ...] = ()  # what the uploader allowed to be left unapplied
    task: str = "generate"  # or `classify`, `classify_tokens` or `embed`


@dataclass(frozen=True)
class Canary:
    version: AdapterVersion
    share: float


@dataclass(frozen=True)
class ReleaseEvent:
    action: str  # `upload`, `promote` and `rollback` made the version current; the others are `alias` and `canary`
    version: int  # 0 where an alias or the canary was removed
    time: datetime | None
    key_id: str
    alias: str
    share: float


@dataclass(frozen=True)
class Adapter:
    name: str
    current: AdapterVersion  # its `version` is 0 while all versions are only staged
    versions: tuple[AdapterVersion, ...]  # oldest first; empty in a listing
    pinned: bool
    aliases: dict[str, int] = field(default_factory=dict, hash=False)
    canary: Canary | None = None
    labels: dict[str, str] = field(default_factory=dict, hash=False)
    history: tuple[ReleaseEvent, ...] = ()  # oldest first; empty in a listing


@dataclass(frozen=True)
class AdapterPage:
    adapters: tuple[Adapter, ...]
    next_page_token: str  # empty on the last page
    tenant: str = ""
    model_id: str = ""
    location: str = ""  # the store's data folder or bucket; empty without the role executor


@dataclass(frozen=True)
class UploadReport:
    module_count: int
    notes: tuple[str, ...]
    warnings: tuple[str, ...]
    fp8_error: float | None
    fp8_error_module: str


@dataclass(frozen=True)
class Upload:
    version: AdapterVersion
    report: UploadReport
    unchanged: bool
    removed_versions: tuple[int, ...] = ()  # by `keep`
    is_current: bool = False  # the version is the name's current one
    is_deleted: bool = False  # with `once`: the name had this version, which was deleted and is not stored again


@dataclass(frozen=True)
class Unloaded:
    unloaded_versions: tuple[int, ...]
    pinned_versions: tuple[int, ...]  # these keep their slots


@dataclass(frozen=True)
class Export:
    version: AdapterVersion
    files: tuple[str, ...]
    notes: tuple[str, ...]  # what to know when loading the folder


@dataclass(frozen=True)
class Latency:
    """Percentiles in seconds, each within 9.1% of the true one."""

    p50: float
    p90: float
    p99: float


@dataclass(frozen=True)
class UsageRecord:
    tenant: str
    name: str  # empty for the base model
    version: int
    requests: int  # the attempts that generated a token
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int
    last_used: datetime | None  # None only in a CanaryReport, for a version without attempts
    attempts: int = 0
    server_errors: int = 0
    client_errors: int = 0
    cancelled: int = 0
    first_token: Latency | None = None
    duration: Latency | None = None  # of the attempts that succeeded


@dataclass(frozen=True)
class UsageReport:
    records: tuple[UsageRecord, ...]
    since: datetime
    until: datetime
    unresolved: tuple[UsageRecord, ...] = ()  # each tenant's attempts that ended before a version was chosen


@dataclass(frozen=True)
class CanaryReport:
    """The usage of two versions, counting only the requests that were split between them."""

    current: UsageRecord
    canary: UsageRecord
    share: float  # the fraction that the canary is set to get now
    since: datetime


@dataclass(frozen=True)
class Garbage:
    removed_blobs: int
    removed_bytes: int
    recent_blobs: int


@dataclass(frozen=True)
class Candidate:
    token_id: int
    logprob: float
    text: str
    token_bytes: bytes = b""


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: str  # a JSON object


@dataclass(frozen=True)
class ToolCallDelta:
    """A piece of a call that the model is writing. A call's pieces add up to its arguments. Run only whole calls."""

    id: str
    name: str
    arguments: str
    abandoned: bool = False  # the call was cut off or is malformed, and will never be whole


@dataclass(frozen=True)
class Choice:
    """One sample of an answer. In a stream, it holds only what was added since the previous part."""

    index: int
    text: str
    token_ids: tuple[int, ...]
    logprobs: tuple[float, ...]
    top_logprobs: tuple[tuple[Candidate, ...], ...]
    finish_reason: FinishReason | None
    token_texts: tuple[str, ...]
    token_bytes: tuple[bytes, ...] = ()
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_deltas: tuple[ToolCallDelta, ...] = ()  # only in a stream's parts

    @property
    def message(self) -> dict[str, Any]:
        """Returns this sample as an assistant message, to append to the chat's next request."""
        calls = [asdict(call) for call in self.tool_calls]
        return {"role": "assistant", "content": self.text, "reasoning": self.reasoning, "tool_calls": calls}


@dataclass(frozen=True)
class Prompt:
    text: str
    token_ids: tuple[int, ...]
    token_texts: tuple[str, ...]
    top_logprobs: tuple[tuple[Candidate, ...], ...]  # for each token after the first
    token_bytes: tuple[bytes, ...] = ()
    ranks: tuple[int, ...] = ()  # likewise; 1 for a token that was the likeliest


@dataclass(frozen=True)
class Tokenized:
    token_ids: tuple[int, ...]
    token_texts: tuple[str, ...]
    max_model_len: int
    adapter_version: int = 0


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int
    reasoning_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0  # of the drafted ones


@dataclass(frozen=True)
class Generation:
    """A whole answer, or one part of a stream. A stream's first part names the adapter, and its last has the usage."""

    choices: tuple[Choice, ...]
    usage: Usage | None
    adapter_digest: str
    adapter_version: int
    prompt_logprobs: tuple[float, ...]
    adapter_stale: bool = False  # the store was unreachable, so the last known version answered
    prompt: Prompt | None = None  # with `echo`
    adapter_name: str = ""
    prompt_tokens: int = 0  # as in `usage`, but a stream has it in its first part
    first_token_seconds: float | None = field(default=None, compare=False)  # after its arrival at the executor

    @property
    def text(self) -> str:
        """Returns the first sample's text. The other properties also describe the first sample."""
        return self._first.text

    @property
    def token_ids(self) -> tuple[int, ...]:
        return self._first.token_ids

    @property
    def logprobs(self) -> tuple[float, ...]:
        return self._first.logprobs

    @property
    def finish_reason(self) -> FinishReason | None:
        return self._first.finish_reason

    @property
    def reasoning(self) -> str:
        return self._first.reasoning

    @property
    def tool_calls(self) -> tuple[ToolCall, ...]:
        return self._first.tool_calls

    @property
    def message(self) -> dict[str, Any]:
        return self._first.message

    @property
    def _first(self) -> Choice:
        return _join_choice(0, self.choices)

    @classmethod
    def join(cls, parts: Iterable["Generation"]) -> "Generation":
        """Joins a stream's parts into the whole answer."""
        parts = list(parts)
        choices = [choice for part in parts for choice in part.choices]
        return cls(
            choices=tuple(_join_choice(index, choices) for index in sorted({choice.index for choice in choices})),
            usage=next((part.usage for part in reversed(parts) if part.usage), None),
            adapter_digest="".join(part.adapter_digest for part in parts),
            adapter_version=max((part.adapter_version for part in parts), default=0),
            prompt_logprobs=tuple(chain.from_iterable(part.prompt_logprobs for part in parts)),
            adapter_stale=any(part.adapter_stale for part in parts),
            prompt=next((part.prompt for part in parts if part.prompt), None),
            adapter_name="".join(part.adapter_name for part in parts),
            prompt_tokens=sum(part.prompt_tokens for part in parts),
            first_token_seconds=parts[0].first_token_seconds if parts else None,
        )


def _join_choice(index: int, choices: Iterable[Choice]) -> Choice:
    parts = [choice for choice in choices if choice.index == index]
    return Choice(
        index=index,
        text="".join(part.text for part in parts),
        token_ids=tuple(chain.from_iterable(part.token_ids for part in parts)),
        logprobs=tuple(chain.from_iterable(part.logprobs for part in parts)),
        top_logprobs=tuple(chain.from_iterable(part.top_logprobs for part in parts)),
        finish_reason=parts[-1].finish_reason if parts else None,
        token_texts=tuple(chain.from_iterable(part.token_texts for part in parts)),
        token_bytes=tuple(chain.from_iterable(part.token_bytes for part in parts)),
        reasoning="".join(part.reasoning for part in parts),
        tool_calls=tuple(chain.from_iterable(part.tool_calls for part in parts)),
    )


class Stream(Iterator[Generation]):
    """Yields an answer's parts as they come. Closing it, or leaving its `with` block, cancels the request."""

    def __init__(self, parts: Generator[Generation, None, None]) -> None:
        self._parts = parts

    def __next__(self) -> Generation:
        return next(self._parts)

    def close(self) -> None:
        self._parts.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class AsyncStream(AsyncIterator[Generation]):
    """Yields an answer's parts as they come. Closing it, or leaving its `async with` block, cancels the request."""

    def __init__(self, parts: AsyncGenerator[Generation, None]) -> None:
        self._parts = parts

    async def __anext__(self) -> Generation:
        return await anext(self._parts)

    async def aclose(self) -> None:
        await self._parts.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()


@dataclass(frozen=True)
class SlotStatus:
    index: int
    tenant: str
    name: str
    version: int
    digest: str
    size_bytes: int
    loading: bool
    pinned: bool
    running_requests: int


@dataclass(frozen=True)
class ReplacedKernel:
    kernel: str
    by: str  # what runs in its place
    reason: str


@dataclass(frozen=True)
class WaitingAdapter:
    tenant: str
    name: str


@dataclass(frozen=True)
class ExecutorStatus:
    executor_id: str
    ready: bool
    model_id: str
    device: str
    dtype: str
    max_model_len: int
    max_slots: int
    used_slots: int
    slots: tuple[SlotStatus, ...]  # the next to be evicted first
    pool_bytes: int
    pool_used_bytes: int
    host_cache_bytes: int
    host_cache_used_bytes: int
    kv_pages: int
    kv_used_pages: int
    running_requests: int
    queued_requests: int
    slot_hits: int
    slot_misses: int
    host_cache_hits: int
    host_cache_misses: int
    slot_loads: int
    evictions: int
    preemptions: int
    steps: int
    graph_steps: int
    store_reachable: bool
    redis_reachable: bool | None  # None without Redis
    self_check_passed: bool = False  # False if it was off
    ranks: int = 1
    replaced_kernels: tuple[ReplacedKernel, ...] = ()
    tuned: bool = False  # whether it uses a file of `loradock tune`
    max_batch: int = 0
    max_rank: int = 0
    kv_page_tokens: int = 0
    prefix_cache: bool = False
    waiting_adapters: tuple[WaitingAdapter, ...] = ()  # they have open requests, none of which is running


@dataclass(frozen=True)
class Status:
    executor: ExecutorStatus
    fleet: tuple[ExecutorStatus, ...]  # the other executors on the same Redis
    tenant: str = ""  # the caller's own


@dataclass(frozen=True)
class Metrics:
    text: str  # in Prometheus's text format
    executor: ExecutorStatus
    tenant: str  # the caller's own


def read(cls: type[T], message: Any) -> T:
    """Fills one of the dataclasses above from the protobuf message's fields of the same names."""
    unset, maps, converters = _reader(cls, type(message))  # type: ignore[arg-type]
    values = unset.copy()
    for name in maps:
        values[name] = {}
    for one, value in message.ListFields():  # only those that are set, which in a stream's part are few
        if convert := converters.get(one.name):
            values[one.name] = convert(value)
    return cls(**values)


_FINISH_REASONS = {executor_pb2.FINISH_REASON_STOP: "stop", executor_pb2.FINISH_REASON_LENGTH: "length"}
_NESTED = {
    cls.__name__: cls
    for cls in (
        Adapter,
        AdapterVersion,
        Canary,
        Candidate,
        Choice,
        ExecutorStatus,
        Latency,
        Original,
        OriginalFile,
        Prompt,
        ReleaseEvent,
        ReplacedKernel,
        SlotStatus,
        ToolCall,
        ToolCallDelta,
        UploadReport,
        Usage,
        UsageRecord,
        WaitingAdapter,
    )
}
_UNWRAPPED: dict[str, Callable[[Any], Any]] = {
    "Timestamp": lambda message: message.ToDatetime(UTC),
    "TopLogprobs": lambda message: tuple(read(Candidate, one) for one in message.candidates),
}


@cache
def _reader(cls: Any, message_type: Any) -> tuple[dict[str, Any], list[str], dict[str, Callable[[Any], Any]]]:
    """Returns each field's value when it is unset, the names of the maps, and how each field is converted."""
    empty = message_type()
    described = [empty.DESCRIPTOR.fields_by_name[one.name] for one in fields(cls)]
    converters = {one.name: _converter(one) for one in described}
    unset = dict.fromkeys(converters)
    unset |= {one.name: converters[one.name](getattr(empty, one.name)) for one in described if not one.has_presence}
    return unset, [name for name, value in unset.items() if isinstance(value, dict)], converters


def _converter(described: Any) -> Callable[[Any], Any]:
    kind = described.message_type
    if described.name == "finish_reason":
        return _FINISH_REASONS.get
    if kind is None:
        return tuple if described.is_repeated else lambda value: value
    if kind.GetOptions().map_entry:
        return lambda value: dict(sorted(value.items()))
    nested = _UNWRAPPED.get(kind.name) or partial(read, _NESTED[kind.name])
    return (lambda values: tuple(map(nested, values))) if described.is_repeated else nested
