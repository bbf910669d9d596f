"""The one place where the clients' RPCs are declared. Each declaration is a method of both."""

from collections.abc import Callable, Generator, Mapping, Sequence
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, Protocol, TypeVar

from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse

from loradock.client.calls import Call, Message, build, header
from loradock.client.declaring import streaming, transfer, unary
from loradock.client.results import Adapter, AdapterPage, AdapterVersion, Garbage, Generation, Status, Upload, read
from loradock.errors import InvalidArgument
from loradock.names import ADAPTER_METADATA, REQUEST_ID_METADATA, Reference, check_name
from loradock.v1 import adapter_store_pb2 as store
from loradock.v1 import executor_pb2 as executor

T = TypeVar("T")


class _Blocking(Protocol):
    def _call(self, call: Call[T]) -> T: ...

    def _stream(self, call: Call[T]) -> Generator[T, None, None]: ...


class Methods:
    @unary
    def generate(
        self,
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

        Without `adapter` the base model answers. Sampling fields left at None take the model's own defaults.
        `timeout` is in seconds, for the whole answer.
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
        answer = partial(read, Generation)
        return Call("executor", "Generate", request, answer, retry=True, timeout=timeout, metadata=metadata)

    stream = streaming(
        generate, "Like `generate`, but yields the answer in parts. The request is sent when the first is asked for."
    )

    @unary
    def status(self) -> Call[Status]:
        """The executor's slots, memory, queue and hit rates, and with Redis those of the rest of the fleet."""
        return Call("executor", "GetStatus", executor.GetStatusRequest(), partial(read, Status), retry=True)

    @unary
    def ready(self, *, timeout: float | None = 5) -> Call[bool]:
        """False while the server starts or drains. It needs no key, and raises Unavailable if nothing answers."""
        serving = HealthCheckResponse.SERVING
        return Call("health", "Check", HealthCheckRequest(), lambda reply: reply.status == serving, timeout=timeout)

    @unary
    def pin(self, name: str) -> Call[None]:
        """Keeps the name's current version in a slot on every executor, across restarts."""
        return Call("executor", "PinAdapter", build(executor.PinAdapterRequest, name=name), _nothing)

    @unary
    def unpin(self, name: str) -> Call[None]:
        """Lets the name be evicted again."""
        return Call("executor", "UnpinAdapter", build(executor.UnpinAdapterRequest, name=name), _nothing)

    @unary
    def resolve(self, adapter: str, *, model_id: str | None = None) -> Call[AdapterVersion]:
        """The version that `NAME`, `NAME@3` or a digest means now. `model_id` is for a store with several bases."""
        request = build(store.ResolveAdapterRequest, adapter=adapter, model_id=model_id)
        return Call("store", "ResolveAdapter", request, _version, retry=True)

    @unary
    def get(self, name: str, *, model_id: str | None = None) -> Call[Adapter]:
        """A name with all its versions."""
        request = build(store.GetAdapterRequest, name=name, model_id=model_id)
        return Call("store", "GetAdapter", request, lambda reply: read(Adapter, reply.adapter), retry=True)

    @unary
    def list_page(self, *, model_id: str | None = None, page_size: int = 0, page_token: str = "") -> Call[AdapterPage]:
        """One page of names. Pass its `next_page_token` to get the next."""
        request = build(store.ListAdaptersRequest, model_id=model_id, page_size=page_size, page_token=page_token)
        return Call("store", "ListAdapters", request, partial(read, AdapterPage), retry=True)

    @unary
    def rollback(self, name: str, version: int | None = None, *, model_id: str | None = None) -> Call[AdapterVersion]:
        """Points the name at `version`, or at the one before the current one."""
        if version is not None and version < 1:  # on the wire, 0 would mean "the one before"
            raise InvalidArgument(f"There is no version {version}: versions count from 1.", "BAD_REQUEST")
        request = build(store.RollbackAdapterRequest, name=name, version=version, model_id=model_id)
        return Call("store", "RollbackAdapter", request, _version)

    @unary
    def delete(self, name: str, *, model_id: str | None = None) -> Call[None]:
        """Removes the name with all its versions. Running requests finish."""
        return Call("store", "DeleteAdapter", build(store.DeleteAdapterRequest, name=name, model_id=model_id), _nothing)

    @unary
    def gc(self, *, dry_run: bool = False, timeout: float | None = 3600) -> Call[Garbage]:
        """Removes blobs that no version refers to. It reads every name, so it has a deadline of its own."""
        request = store.CollectGarbageRequest(dry_run=dry_run)
        return Call("store", "CollectGarbage", request, partial(read, Garbage), timeout=timeout)

    @unary
    def models(self) -> Call[tuple[str, ...]]:
        """The ids of the store's base models."""
        return Call("store", "ListModels", store.ListModelsRequest(), lambda reply: tuple(reply.model_ids), retry=True)

    @transfer
    def upload(
        self: _Blocking,
        name: str,
        source: str | PathLike[str],
        *,
        fp8: bool = False,
        pad: bool = False,
        expert_layout: str | None = None,
        model_id: str | None = None,
        max_expanded_size: int | None = None,
        progress: Callable[[int, int], None] | None = None,
        timeout: float | None = None,
    ) -> Upload:
        """Stores a new version of `name`.

        `source` is a folder, a file in it, an archive, a Hugging Face id or `s3://bucket/prefix`. `max_expanded_size`
        bounds what an archive or a pickle may grow to. `progress(sent, total)` is called from another thread.
        """
        from loradock.client.sources import open_source
        from loradock.client.transfer import UploadBody

        options = build(store.PackOptions, fp8=fp8, pad=pad, expert_layout=expert_layout)
        fields = {"name": check_name(name), "model_id": model_id, "options": options}
        if isinstance(source, str) and source.startswith("s3://"):
            request = build(store.ImportAdapterRequest, url=source, **fields)
            return self._call(Call("store", "ImportAdapter", request, partial(read, Upload), timeout=timeout))
        with open_source(source, max_expanded_size) as files:
            body = UploadBody(build(store.UploadHeader, **fields), files, progress)
            with body.failures():
                return self._call(Call("store", "UploadAdapter", iter(body), partial(read, Upload), timeout=timeout))

    @transfer
    def pull(
        self: _Blocking,
        adapter: str,
        destination: str | PathLike[str],
        *,
        model_id: str | None = None,
        timeout: float | None = None,
    ) -> AdapterVersion:
        """Saves a version's packed file. `destination` appears only once the bytes match the digest."""
        from loradock.client.transfer import save

        request = build(store.PullAdapterRequest, adapter=adapter, model_id=model_id)
        replies = self._stream(Call("store", "PullAdapter", request, lambda reply: reply, retry=True, timeout=timeout))
        try:
            return read(AdapterVersion, save(replies, Path(destination)))
        finally:
            replies.close()


def _input(prompt: Any) -> dict[str, Any]:
    if isinstance(prompt, str):
        return {"prompt": prompt}
    if isinstance(prompt, bytes | Mapping):
        raise InvalidArgument("A prompt is a string, a list of token ids or a list of messages.", "BAD_REQUEST")
    items = list(prompt)
    if items and isinstance(items[0], Mapping):
        return {"chat": {"messages": items}}
    return {"prompt_ids": {"ids": items}}


def _version(reply: Any) -> AdapterVersion:
    return read(AdapterVersion, reply.version)


def _nothing(reply: Any) -> None:
    return None
