"""The clients' methods that run the model without generating: classify, embed, rerank and choose."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias, TypeVar

from loradock.client.calls import Call, Message, as_list, build
from loradock.client.content import refusal
from loradock.client.declaring import unary
from loradock.client.prompts import Json, chat_fields, input_field, request_metadata
from loradock.client.scores import (
    Classification,
    Decision,
    Embedding,
    Ranking,
    read_classification,
    read_decision,
    read_embedding,
    read_ranking,
)
from loradock.v1 import executor_pb2 as executor

T = TypeVar("T")

Input: TypeAlias = str | Sequence[int] | Sequence[Message]

_INPUT_FIELDS = {"prompt": "text", "prompt_ids": "ids", "chat": "chat"}


class ScoringMethods:
    @unary
    def classify(
        self,
        prompt: Input | Sequence[Input],
        *,
        adapter: str,
        query: str | Sequence[str] | None = None,
        prompt_name: str | None = None,
        instruction: str | None = None,
        truncate_prompt_tokens: int | None = None,
        add_special_tokens: bool | None = None,
        tools: Sequence[Json] = (),
        chat_template_kwargs: Json | None = None,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool = False,
        canary_key: str | None = None,
        cache_salt: str | None = None,
        priority: int = 0,
        timeout: float | None = None,
        request_id: str | None = None,
    ) -> Call[Classification]:
        """Runs a classifier or a reward model on text, token ids or chat messages, or on a list of those.

        With `query`, each text is the second of a pair, and the query or its item of the same index is the first.
        `prompt_name` chooses one of a sentence-transformers folder's prompts, and `instruction` gives another. An
        input that is too long is refused, unless `truncate_prompt_tokens` is a length, or -1 for the longest.
        """
        chat = chat_fields(
            tools=tools,
            template_kwargs=chat_template_kwargs,
            continue_final_message=continue_final_message,
            add_generation_prompt=add_generation_prompt,
        )
        prompts, is_many = _listed(prompt)
        inputs = _inputs(prompts, chat) if query is None else [{"pair": pair} for pair in _pairs(query, prompts)]
        options = _options(
            prompt_name, instruction, truncate_prompt_tokens, add_special_tokens, cache_salt, priority, canary_key
        )
        request = build(executor.ClassifyRequest, inputs=inputs, adapter=adapter, options=options)
        return _call("Classify", request, partial(read_classification, is_many=is_many), timeout, request_id)

    @unary
    def embed(
        self,
        prompt: Input | Sequence[Input],
        *,
        adapter: str,
        dimensions: int | None = None,
        normalize: bool | None = None,
        prompt_name: str | None = None,
        instruction: str | None = None,
        truncate_prompt_tokens: int | None = None,
        add_special_tokens: bool | None = None,
        chat_template_kwargs: Json | None = None,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool = False,
        cache_salt: str | None = None,
        priority: int = 0,
        timeout: float | None = None,
        request_id: str | None = None,
    ) -> Call[Embedding]:
        """Returns an embedding adapter's vector for a prompt, or for each of a list. It takes them as `classify` does.

        `dimensions` keeps a vector's first numbers. `normalize` says whether vectors have the length 1, which by
        default they do unless the adapter's folder has no normalising module.
        """
        chat = chat_fields(
            tools=(),
            template_kwargs=chat_template_kwargs,
            continue_final_message=continue_final_message,
            add_generation_prompt=add_generation_prompt,
        )
        request = build(
            executor.EmbedRequest,
            inputs=_inputs(_listed(prompt)[0], chat),
            adapter=adapter,
            options=_options(
                prompt_name, instruction, truncate_prompt_tokens, add_special_tokens, cache_salt, priority
            ),
            dimensions=dimensions,
            normalize=normalize,
        )
        return _call("Embed", request, read_embedding, timeout, request_id)

    @unary
    def rerank(
        self,
        query: str | Sequence[str],
        documents: Sequence[str],
        *,
        adapter: str,
        logits: bool = False,
        prompt_name: str | None = None,
        instruction: str | None = None,
        truncate_prompt_tokens: int | None = None,
        canary_key: str | None = None,
        cache_salt: str | None = None,
        priority: int = 0,
        timeout: float | None = None,
        request_id: str | None = None,
    ) -> Call[Ranking]:
        """Scores how well each document matches the query, or the query of the same index.

        A classifier with one label gives its probability, or with `logits` its logit. An embedding adapter gives the
        cosine of the two vectors.
        """
        request = build(
            executor.RerankRequest,
            pairs=_pairs(query, as_list(documents)),
            adapter=adapter,
            options=_options(prompt_name, instruction, truncate_prompt_tokens, None, cache_salt, priority, canary_key),
            logits=logits,
        )
        return _call("Rerank", request, read_ranking, timeout, request_id)

    @unary
    def choose(
        self,
        prompt: str | Sequence[Message],
        questions: Mapping[str, Sequence[str]] | Sequence[tuple[str, Sequence[str]]],
        *,
        adapter: str | None = None,
        tools: Sequence[Json] = (),
        chat_template_kwargs: Json | None = None,
        canary_key: str | None = None,
        cache_salt: str | None = None,
        priority: int = 0,
        timeout: float | None = None,
        request_id: str | None = None,
    ) -> Call[Decision]:
        """Says how likely a chat model is to answer each question about the prompt with each of its labels.

        `questions` pairs each question's text with its labels. The text follows the prompt as a user's message, so it
        should name the labels. It may be empty if the prompt is the question. A string as `prompt` is a user's message.
        """
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
        chat = chat_fields(
            tools=tools, template_kwargs=chat_template_kwargs, continue_final_message=False, add_generation_prompt=None
        )
        if not all(isinstance(message, Mapping) for message in messages):
            raise refusal("The prompt is a string or a list of messages.")
        asked = questions.items() if isinstance(questions, Mapping) else questions
        request = build(
            executor.ChooseRequest,
            chat=input_field(messages, chat)["chat"] if messages else chat,
            questions=[{"text": text, "labels": as_list(labels)} for text, labels in asked],
            adapter=adapter,
            cache_salt=cache_salt,
            priority=priority,
            canary_key=canary_key,
        )
        return _call("Choose", request, partial(read_decision, questions=request.questions), timeout, request_id)


def _call(
    method: str, request: Any, read: Callable[[Any], T], timeout: float | None, request_id: str | None
) -> Call[T]:
    metadata = request_metadata(request.adapter, request_id)
    return Call("executor", method, request, read, retry=True, timeout=timeout, metadata=metadata)


def _listed(prompt: Any) -> tuple[list[Any], bool]:
    """Returns the prompts, and whether they came as a list."""
    if isinstance(prompt, str | bytes | Mapping):
        return [prompt], False
    items = prompt.tolist() if hasattr(prompt, "tolist") else list(prompt)  # numpy's, torch's or pandas'
    is_one = bool(items) and (isinstance(items[0], Mapping) or not hasattr(items[0], "__len__"))
    return ([items], False) if is_one else (items, True)


def _inputs(prompts: Sequence[Any], chat: dict[str, Any]) -> list[dict[str, Any]]:
    return [{_INPUT_FIELDS[name]: value for name, value in input_field(prompt, chat).items()} for prompt in prompts]


def _pairs(query: str | Sequence[str], documents: Sequence[Any]) -> list[dict[str, str]]:
    queries = [query] * len(documents) if isinstance(query, str) else list(query)
    if len(queries) != len(documents) or not all(isinstance(text, str) for text in (*queries, *documents)):
        raise refusal("Pairs are made of texts: one query for all documents, or one for each.")
    return [{"query": one, "document": other} for one, other in zip(queries, documents, strict=True)]


def _options(
    prompt_name: str | None,
    instruction: str | None,
    truncate_prompt_tokens: int | None,
    add_special_tokens: bool | None,
    cache_salt: str | None,
    priority: int,
    canary_key: str | None = None,
) -> executor.InputOptions:
    if prompt_name is not None and instruction is not None:
        raise refusal("Give either prompt_name or instruction.")
    return build(
        executor.InputOptions,
        prompt_name=prompt_name,
        instruction=instruction,
        truncate_prompt_tokens=truncate_prompt_tokens,
        add_special_tokens=add_special_tokens,
        cache_salt=cache_salt,
        priority=priority,
        canary_key=canary_key,
    )
