"""Each RPC as data: what to send, how to read the reply, whether to try again. Both clients' methods are these."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Generic, Literal, TypeAlias, TypeVar

from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse

from loradock.client.results import Adapter, AdapterPage, AdapterVersion, Garbage, Generation, Status, read
from loradock.errors import InvalidArgument
from loradock.names import ADAPTER_METADATA, REQUEST_ID_METADATA, Reference
from loradock.v1 import adapter_store_pb2 as store
from loradock.v1 import executor_pb2 as executor

T = TypeVar("T")
M = TypeVar("M")

Message: TypeAlias = Mapping[str, str]  # {"role": "user", "content": "Hello"}
Metadata: TypeAlias = tuple[tuple[str, str], ...]


@dataclass(frozen=True)
class Call(Generic[T]):
    service: Literal["store", "executor", "health"]
    method: str
    request: Any
    read: Callable[[Any], T]
    retry: bool = False  # safe to repeat after UNAVAILABLE
    timeout: float | Literal["default"] | None = "default"
    metadata: Metadata = ()


def build(cls: Callable[..., M], **values: Any) -> M:
    """A protobuf message, or an error that names the value that it cannot hold."""
    message: Any = cls()
    for name, value in values.items():
        try:
            message.MergeFrom(cls(**{name: value}))
        except UnicodeError as error:
            raise InvalidArgument(f"{name} is not valid Unicode text.", "BAD_REQUEST") from error
        except (TypeError, ValueError, OverflowError) as error:
            raise InvalidArgument(f"{name} is not valid: {error}.", "BAD_REQUEST") from error
    return message


def header(key: str, value: str, what: str) -> Metadata:
    # The value may be a secret, so the message leaves it out.
    if not (value.isascii() and value.isprintable() and len(value) <= 1024):
        raise InvalidArgument(f"{what} must be at most 1,024 printable ASCII characters.", "BAD_REQUEST")
    return ((key, value),)


def generate(
    prompt: str | Sequence[int] | Sequence[Message],
    *,
    adapter: str | None = None,
    max_tokens: int | None = None,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    min_p: float | None = None,
    repetition_penalty: float | None = None,
    presence_penalty: float | None = None,
    frequency_penalty: float | None = None,
    seed: int | None = None,
    stop: str | Sequence[str] = (),
    stop_token_ids: Sequence[int] = (),
    ignore_eos: bool = False,
    top_logprobs: int = 0,
    prompt_logprobs: bool = False,
    token_texts: bool = False,
    n: int | None = None,
    timeout: float | None = None,
    request_id: str | None = None,
) -> Call[Generation]:
    """Continues text or token ids as they are, or answers chat messages through the model's chat template.

    Without `adapter` the base model answers. Sampling fields left at None take the model's own defaults. `timeout` is
    in seconds, for the whole answer.
    """
    request = build(
        executor.GenerateRequest,
        **_input(prompt),
        adapter=adapter,
        max_tokens=max_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        repetition_penalty=repetition_penalty,
        presence_penalty=presence_penalty,
        frequency_penalty=frequency_penalty,
        seed=seed,
        stop=[stop] if isinstance(stop, str) else stop,
        stop_token_ids=stop_token_ids,
        ignore_eos=ignore_eos,
        top_logprobs=top_logprobs,
        prompt_logprobs=prompt_logprobs,
        token_texts=token_texts,
        n=n,
    )
    metadata = header(REQUEST_ID_METADATA, request_id, "A request id") if request_id else ()
    if adapter:  # without the version, so that a proxy sends all of a name's versions to the same executors
        metadata += ((ADAPTER_METADATA, Reference.parse(adapter).name or adapter),)
    return Call("executor", "Generate", request, partial(read, Generation), True, timeout, metadata)


def _input(prompt: Any) -> dict[str, Any]:
    if isinstance(prompt, str):
        return {"prompt": prompt}
    if isinstance(prompt, bytes | Mapping):
        raise InvalidArgument("A prompt is a string, a list of token ids or a list of messages.", "BAD_REQUEST")
    items = list(prompt)
    if items and isinstance(items[0], Mapping):
        return {"chat": {"messages": items}}
    return {"prompt_ids": {"ids": items}}


def streamed(call: Call[Generation]) -> Call[Generation]:
    return replace(call, method="GenerateStream", request=executor.GenerateStreamRequest(request=call.request))


def status() -> Call[Status]:
    """The executor's slots, memory, queue and hit rates, and with Redis those of the rest of the fleet."""
    return Call("executor", "GetStatus", executor.GetStatusRequest(), partial(read, Status), retry=True)


def ready(*, timeout: float | None = 5) -> Call[bool]:
    """False while the server starts or drains. It needs no key, and raises Unavailable if nothing answers."""
    serving = HealthCheckResponse.SERVING
    return Call("health", "Check", HealthCheckRequest(), lambda reply: reply.status == serving, timeout=timeout)


def pin(name: str) -> Call[None]:
    """Keeps the name's current version in a slot on every executor, across restarts."""
    return Call("executor", "PinAdapter", build(executor.PinAdapterRequest, name=name), _nothing)


def unpin(name: str) -> Call[None]:
    """Lets the name be evicted again."""
    return Call("executor", "UnpinAdapter", build(executor.UnpinAdapterRequest, name=name), _nothing)


def resolve(adapter: str, *, model_id: str | None = None) -> Call[AdapterVersion]:
    """The version that `NAME`, `NAME@3` or a digest means now. `model_id` is for a store with several bases."""
    request = build(store.ResolveAdapterRequest, adapter=adapter, model_id=model_id)
    return Call("store", "ResolveAdapter", request, _version, retry=True)


def get(name: str, *, model_id: str | None = None) -> Call[Adapter]:
    """A name with all its versions."""
    request = build(store.GetAdapterRequest, name=name, model_id=model_id)
    return Call("store", "GetAdapter", request, lambda reply: read(Adapter, reply.adapter), retry=True)


def list_page(*, model_id: str | None = None, page_size: int = 0, page_token: str = "") -> Call[AdapterPage]:
    """One page of names. Pass its `next_page_token` to get the next."""
    request = build(store.ListAdaptersRequest, model_id=model_id, page_size=page_size, page_token=page_token)
    return Call("store", "ListAdapters", request, partial(read, AdapterPage), retry=True)


def rollback(name: str, version: int | None = None, *, model_id: str | None = None) -> Call[AdapterVersion]:
    """Points the name at `version`, or at the one before the current one."""
    if version is not None and version < 1:  # on the wire, 0 would mean "the one before"
        raise InvalidArgument(f"There is no version {version}: versions count from 1.", "BAD_REQUEST")
    request = build(store.RollbackAdapterRequest, name=name, version=version, model_id=model_id)
    return Call("store", "RollbackAdapter", request, _version)


def delete(name: str, *, model_id: str | None = None) -> Call[None]:
    """Removes the name with all its versions. Running requests finish."""
    return Call("store", "DeleteAdapter", build(store.DeleteAdapterRequest, name=name, model_id=model_id), _nothing)


def gc(*, dry_run: bool = False, timeout: float | None = 3600) -> Call[Garbage]:
    """Removes blobs that no version refers to. It reads every name, so it has a deadline of its own."""
    request = store.CollectGarbageRequest(dry_run=dry_run)
    return Call("store", "CollectGarbage", request, partial(read, Garbage), timeout=timeout)


def models() -> Call[tuple[str, ...]]:
    """The ids of the store's base models."""
    return Call("store", "ListModels", store.ListModelsRequest(), lambda reply: tuple(reply.model_ids), retry=True)


def _version(reply: Any) -> AdapterVersion:
    return read(AdapterVersion, reply.version)


def _nothing(reply: Any) -> None:
    return None
