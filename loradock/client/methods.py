"""The one place where the clients' RPCs are declared. Each declaration is a method of both."""

from collections.abc import Callable, Generator, Mapping, Sequence
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, Protocol, TypeVar

from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse

from loradock.client.calls import Call, Message, Metadata, build, header
from loradock.client.declaring import streaming, transfer, unary
from loradock.client.inputs import Json, chat_fields, constraint_field, input_field
from loradock.client.results import (
    Adapter,
    AdapterPage,
    AdapterVersion,
    Garbage,
    Generation,
    Status,
    Tokenized,
    Upload,
    read,
)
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
        min_tokens: int = 0,
        logit_bias: Mapping[int, float] | None = None,
        default_temperature: float | None = None,
        add_special_tokens: bool | None = None,
        skip_special_tokens: bool | None = None,
        echo: bool = False,
        continuous_usage: bool = False,
        json_schema: Json | str | None = None,
        json_object: bool = False,
        regex: str | None = None,
        choices: Sequence[str] | None = None,
        grammar: str | None = None,
        tools: Sequence[Json] = (),
        tool_choice: Json | str | None = None,
        parallel_tool_calls: bool | None = None,
        chat_template_kwargs: Json | None = None,
        continue_final_message: bool = False,
        add_generation_prompt: bool | None = None,
        separate_reasoning: bool = False,
    ) -> Call[Generation]:
        """Continues text or token ids as they are, or answers chat messages through the model's chat template.

        Without `adapter` the base model answers. Sampling fields left at None take the model's own defaults.
        `timeout` is in seconds, for the whole answer. One of `json_schema`, `json_object`, `regex`, `choices` and
        `grammar` may constrain the answer. Messages, `tools` and `tool_choice` may be in OpenAI's form.
        """
        chat = chat_fields(
            tools=tools,
            tool_choice=tool_choice,
            parallel_tool_calls=parallel_tool_calls,
            template_kwargs=chat_template_kwargs,
            continue_final_message=continue_final_message,
            add_generation_prompt=add_generation_prompt,
            separate_reasoning=separate_reasoning,
        )
        request = build(
            executor.GenerateRequest,
            **input_field(prompt, chat),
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
            min_tokens=min_tokens,
            logit_bias=logit_bias,
            default_temperature=default_temperature,
            add_special_tokens=add_special_tokens,
            skip_special_tokens=skip_special_tokens,
            echo=echo,
            continuous_usage=continuous_usage,
            constraint=constraint_field(json_schema, json_object, regex, choices, grammar),
        )
        metadata = header(REQUEST_ID_METADATA, request_id, "A request id") if request_id else ()
        metadata += _affinity(adapter)
        answer = partial(read, Generation)
        return Call("executor", "Generate", request, answer, retry=True, timeout=timeout, metadata=metadata)

    stream = streaming(
        generate, "Like `generate`, but yields the answer in parts. The request is sent when the first is asked for."
    )

    @unary
    def tokenize(
        self,
        prompt: str | Sequence[Message],
        *,
        adapter: str | None = None,
        add_special_tokens: bool | None = None,
        token_texts: bool = False,
        tools: Sequence[Json] = (),
        chat_template_kwargs: Json | None = None,
        continue_final_message: bool = False,
        add_generation_prompt: bool | None = None,
    ) -> Call[Tokenized]:
        """The token ids that `generate` would run on, given the same arguments."""
        chat = chat_fields(
            tools=tools,
            template_kwargs=chat_template_kwargs,
            continue_final_message=continue_final_message,
            add_generation_prompt=add_generation_prompt,
        )
        request = build(
            executor.TokenizeRequest,
            **input_field(prompt, chat),
            adapter=adapter,
            add_special_tokens=add_special_tokens,
            token_texts=token_texts,
        )
        return Call("executor", "Tokenize", request, partial(read, Tokenized), retry=True, metadata=_affinity(adapter))

    @unary
    def detokenize(
        self, token_ids: Sequence[int], *, adapter: str | None = None, skip_special_tokens: bool = False
    ) -> Call[str]:
        """The text of the tokens, in the adapter's vocabulary or the base's."""
        request = build(
            executor.DetokenizeRequest, token_ids=token_ids, adapter=adapter, skip_special_tokens=skip_special_tokens
        )
        metadata = _affinity(adapter)
        return Call("executor", "Detokenize", request, lambda reply: reply.text, retry=True, metadata=metadata)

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
        base_text: bool = False,
    ) -> Upload:
        """Stores a new version of `name`.

        `source` is a folder, a file in it, an archive, a Hugging Face id or `s3://bucket/prefix`. `max_expanded_size`
        bounds what an archive or a pickle may grow to. `progress(sent, total)` is called from another thread.
        `base_text` keeps the base's tokenizer, chat template, end tokens and sampling defaults.
        """
        from loradock.client.sources import open_source
        from loradock.client.transfer import UploadBody

        options = build(store.PackOptions, fp8=fp8, pad=pad, expert_layout=expert_layout, base_text=base_text)
        fields = {"name": check_name(name), "model_id": model_id, "options": options}
        if isinstance(source, str) and source.startswith("s3://"):
            request = build(store.ImportAdapterRequest, url=source, **fields)
            return self._call(Call("store", "ImportAdapter", request, partial(read, Upload), timeout=timeout))
        with open_source(source, max_expanded_size) as files:
            unused = [name.encode(errors="replace").decode() for name in files.unused]  # a file's name may be any bytes
            body = UploadBody(build(store.UploadHeader, **fields, unused_files=unused), files, progress)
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


def _affinity(adapter: str | None) -> Metadata:
    """Without the version, so that a proxy sends all of a name's versions to the same executors."""
    return ((ADAPTER_METADATA, Reference.parse(adapter).name or adapter),) if adapter else ()


def _version(reply: Any) -> AdapterVersion:
    return read(AdapterVersion, reply.version)


def _nothing(reply: Any) -> None:
    return None
