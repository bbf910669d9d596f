"""Declares the clients' calls to an executor, and inherits the others. Each declaration is a method of both clients."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse

from loradock.client.calls import Call, Message, Metadata, build, header, read_nothing
from loradock.client.comparing import Comparison, compare
from loradock.client.declaring import streaming, transfer, unary
from loradock.client.inputs import Json, chat_fields, constraint_field, input_field
from loradock.client.results import Generation, Status, Tokenized, Unloaded, read
from loradock.client.store_methods import StoreMethods
from loradock.client.transfer_methods import TransferMethods
from loradock.names import ADAPTER_METADATA, REQUEST_ID_METADATA, Reference
from loradock.v1 import executor_pb2 as executor


class Methods(StoreMethods, TransferMethods):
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
        canary_key: str | None = None,
    ) -> Call[Generation]:
        """Continues text or token ids as they are, or answers chat messages through the model's chat template.

        Without `adapter` the base model answers. Sampling fields left at None take the model's own defaults.
        `timeout` is in seconds, for the whole answer. One of `json_schema`, `json_object`, `regex`, `choices` and
        `grammar` may constrain the answer. Messages, `tools` and `tool_choice` may be in OpenAI's form. While the
        adapter has a canary, requests with one `canary_key` get one version.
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
            canary_key=canary_key,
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
        canary_key: str | None = None,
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
            canary_key=canary_key,
        )
        return Call("executor", "Tokenize", request, partial(read, Tokenized), retry=True, metadata=_affinity(adapter))

    @unary
    def detokenize(
        self,
        token_ids: Sequence[int],
        *,
        adapter: str | None = None,
        skip_special_tokens: bool = False,
        canary_key: str | None = None,
    ) -> Call[str]:
        """The text of the tokens, in the adapter's vocabulary or the base's."""
        request = build(
            executor.DetokenizeRequest,
            token_ids=token_ids,
            adapter=adapter,
            skip_special_tokens=skip_special_tokens,
            canary_key=canary_key,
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
        return Call("executor", "PinAdapter", build(executor.PinAdapterRequest, name=name), read_nothing)

    @unary
    def unpin(self, name: str) -> Call[None]:
        """Lets the name be evicted again."""
        return Call("executor", "UnpinAdapter", build(executor.UnpinAdapterRequest, name=name), read_nothing)

    @unary
    def unload(self, name: str) -> Call[Unloaded]:
        """Frees the slots that the name's versions have on one executor, unless they are pinned. It deletes nothing."""
        request = build(executor.UnloadAdapterRequest, name=name)
        return Call("executor", "UnloadAdapter", request, partial(read, Unloaded), retry=True, metadata=_affinity(name))

    @transfer
    def compare(
        self: Any,
        first: str | None,
        second: str | None,
        prompts: Sequence[str | Sequence[Message]],
        *,
        max_tokens: int = 128,
        temperature: float = 0,
        seed: int = 0,
        concurrency: int = 8,
        timeout: float | None = None,
    ) -> Comparison:
        """Runs each prompt through two references, and says how far the answers differ. None is the base model.

        Each reference is fixed to one version first, and a name means its current one. `timeout` is for each answer.
        """
        options = {"max_tokens": max_tokens, "temperature": temperature, "seed": seed, "timeout": timeout}
        return compare(self, first, second, prompts, options, concurrency)


def _affinity(adapter: str | None) -> Metadata:
    """Without the version, so that a proxy sends all of a name's versions to the same executors."""
    return ((ADAPTER_METADATA, Reference.parse(adapter).name or adapter),) if adapter else ()
