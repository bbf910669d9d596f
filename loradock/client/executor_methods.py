"""The clients' methods that call an executor, and the conversion of their arguments into requests."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse

from loradock.client import comparing
from loradock.client.calls import Call, Message, build
from loradock.client.comparing import Comparison
from loradock.client.comparing_scores import ScoreComparison, compare_scores
from loradock.client.content import refusal
from loradock.client.declaring import blocking, streaming, unary
from loradock.client.prompts import Json, affinity, as_json, chat_fields, input_field, request_metadata
from loradock.client.results import Generation, Metrics, Status, Tokenized, Unloaded, read
from loradock.v1 import executor_pb2 as executor


class ExecutorMethods:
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
        processed_logprobs: bool = False,
        prompt_top_logprobs: int | None = None,
        cache_salt: str | None = None,
        include_stop_str_in_output: bool = False,
        truncate_prompt_tokens: int | None = None,
        allowed_token_ids: Sequence[int] = (),
        bad_words: str | Sequence[str] = (),
        priority: int = 0,
    ) -> Call[Generation]:
        """Continues text or token ids as they are, or answers chat messages through the model's chat template.

        Without `adapter` the base model answers. Sampling fields left at None take the model's own defaults.
        `timeout` is in seconds, for the whole answer. One of `json_schema`, `json_object`, `regex`, `choices` and
        `grammar` may constrain the answer. Messages, `tools` and `tool_choice` may be in OpenAI's form. While the
        adapter has a canary, all requests with the same `canary_key` get the same version.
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
            constraint=_constraint_field(json_schema, json_object, regex, choices, grammar),
            canary_key=canary_key,
            processed_logprobs=processed_logprobs,
            prompt_top_logprobs=prompt_top_logprobs,
            cache_salt=cache_salt,
            include_stop_str_in_output=include_stop_str_in_output,
            truncate_prompt_tokens=truncate_prompt_tokens,
            allowed_token_ids=allowed_token_ids,
            bad_words=[bad_words] if isinstance(bad_words, str) else bad_words,
            priority=priority,
        )
        metadata = request_metadata(adapter, request_id)
        answer = partial(read, Generation)
        return Call("executor", "Generate", request, answer, retry=True, timeout=timeout, metadata=metadata)

    stream = streaming(
        generate,
        lambda call: replace(
            call, method="GenerateStream", request=executor.GenerateStreamRequest(request=call.request)
        ),
        "Streams the answer that `generate` would return. The request is sent when you ask for the first part.",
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
        """Returns the token ids that `generate` would run on, given the same arguments."""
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
        return Call("executor", "Tokenize", request, partial(read, Tokenized), retry=True, metadata=affinity(adapter))

    @unary
    def detokenize(
        self,
        token_ids: Sequence[int],
        *,
        adapter: str | None = None,
        skip_special_tokens: bool = False,
        canary_key: str | None = None,
    ) -> Call[str]:
        """Returns the text of the tokens, in the vocabulary of the adapter, or of the base model if none is given."""
        request = build(
            executor.DetokenizeRequest,
            token_ids=token_ids,
            adapter=adapter,
            skip_special_tokens=skip_special_tokens,
            canary_key=canary_key,
        )
        metadata = affinity(adapter)
        return Call("executor", "Detokenize", request, lambda reply: reply.text, retry=True, metadata=metadata)

    @unary
    def status(self) -> Call[Status]:
        """Returns the executor's slots, memory, queue and hit rates. With Redis it also covers the other executors."""
        return Call("executor", "GetStatus", executor.GetStatusRequest(), partial(read, Status), retry=True)

    @unary
    def metrics(self) -> Call[Metrics]:
        """Returns what the executor serves on --metrics-port, with its status."""
        return Call("executor", "GetMetrics", executor.GetMetricsRequest(), partial(read, Metrics), retry=True)

    @unary
    def ready(self, *, timeout: float | None = 5) -> Call[bool]:
        """Returns False while the server starts or drains, and raises Unavailable if none answers. It needs no key."""
        serving = HealthCheckResponse.SERVING
        return Call("health", "Check", HealthCheckRequest(), lambda reply: reply.status == serving, timeout=timeout)

    @unary
    def pin(self, name: str) -> Call[None]:
        """Keeps the adapter's current version in a slot on every executor, across restarts."""
        return Call("executor", "PinAdapter", build(executor.PinAdapterRequest, name=name), lambda _: None)

    @unary
    def unpin(self, name: str) -> Call[None]:
        """Lets the adapter be evicted again."""
        return Call("executor", "UnpinAdapter", build(executor.UnpinAdapterRequest, name=name), lambda _: None)

    @unary
    def unload(self, name: str) -> Call[Unloaded]:
        """Frees the slots of the adapter's versions on one executor, unless they are pinned. It deletes nothing."""
        request = build(executor.UnloadAdapterRequest, name=name)
        return Call("executor", "UnloadAdapter", request, partial(read, Unloaded), retry=True, metadata=affinity(name))

    @unary
    def reset_prefix_cache(self) -> Call[None]:
        """Makes this tenant's later requests on one executor reuse no prefix that is cached now."""
        return Call("executor", "ResetPrefixCache", executor.ResetPrefixCacheRequest(), lambda _: None, retry=True)

    @blocking
    def compare(
        self: Any,
        first: str | None,
        second: str | None,
        prompts: Sequence[str | Sequence[int] | Sequence[Message]],
        *,
        max_tokens: int = comparing.DEFAULT_MAX_TOKENS,
        temperature: float = 0,
        seed: int = 0,
        prompt_name: str | None = None,
        truncate_prompt_tokens: int | None = None,
        concurrency: int = 8,
        timeout: float | None = None,
    ) -> Comparison | ScoreComparison:
        """Runs each prompt through two versions, and measures how far the answers differ. None is the base model.

        `first` and `second` are resolved once, at the start, and a bare name means its current version. `timeout` is
        for each call. Both must have the same task, and the result's `kind` says what was compared: `answers`,
        `labels`, `tokens`, `rewards` or `vectors`. The sampling options are for text generators, and `prompt_name` and
        `truncate_prompt_tokens` for the others.
        """
        comparing.check_limits(prompts, concurrency)
        model_id = self.status().executor.model_id
        one, other = (None if name is None else self.resolve(name, model_id=model_id) for name in (first, second))
        task = comparing.shared_task(one, other)
        if one and other and task != "generate":
            has_length = max_tokens != comparing.DEFAULT_MAX_TOKENS
            comparing.check_unused(task, max_tokens=has_length, temperature=temperature != 0, seed=seed != 0)
            method = self.embed if task == "embed" else self.classify
            call = partial(
                method, prompt_name=prompt_name, truncate_prompt_tokens=truncate_prompt_tokens, timeout=timeout
            )
            return compare_scores(call, one, other, prompts, concurrency)
        comparing.check_unused(
            task, prompt_name=prompt_name is not None, truncate_prompt_tokens=bool(truncate_prompt_tokens)
        )
        sampling = {"max_tokens": max_tokens, "temperature": temperature, "seed": seed}
        return comparing.compare(partial(self.generate, timeout=timeout), one, other, prompts, sampling, concurrency)


def _constraint_field(
    json_schema: Json | str | None,
    json_object: bool,
    regex: str | None,
    choices: Sequence[str] | None,
    grammar: str | None,
) -> dict[str, Any] | None:
    if isinstance(choices, str):
        raise refusal("choices is a list of strings.")
    kinds = {
        "json_schema": None if json_schema is None else as_json("json_schema", json_schema),
        "json_object": json_object or None,
        "regex": regex,
        "choices": None if choices is None else {"texts": choices},
        "grammar": grammar,
    }
    given = {kind: value for kind, value in kinds.items() if value is not None}
    if len(given) > 1:
        raise refusal(f"An answer has one constraint, not {' and '.join(given)}.")
    return given or None
