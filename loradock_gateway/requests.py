"""Turns the bodies of completions and chats into arguments for the client."""

from abc import abstractmethod
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Discriminator, Field

from loradock.canary import MAX_KEY_LENGTH
from loradock.names import quote
from loradock_gateway import unserved
from loradock_gateway.constraints import ConstraintFields, ResponseFormatField
from loradock_gateway.messages import ChatMessage, ChatTool, TemplateOptions, plain_messages, tool_arguments
from loradock_gateway.parsing import Count, Entries, Items, Json, Positive, Shape, TokenIds, alternative, invalid

MAX_CHOICES = 2048  # prompts times n
_OPENAI_TEMPERATURE = 1.0
_OPENAI_COMPLETION_TOKENS = 16

Priority = Annotated[int, Field(ge=-(2**63), lt=2**63)]
Truncation = Annotated[int, Field(ge=-1, lt=2**31)]


def check_truncation(truncate_prompt_tokens: int | None) -> None:
    if truncate_prompt_tokens == 0:  # gRPC would keep all of the prompt
        raise invalid("truncate_prompt_tokens", "truncate_prompt_tokens must be at least 1, or -1 for what fits.")


def as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


class _Sampling(Shape):
    """Holds the fields that the client takes under the same names."""

    temperature: float | None = None
    top_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    seed: int | None = None
    stop: Annotated[Items[str], BeforeValidator(as_list)] | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    stop_token_ids: Items[Count] | None = None
    ignore_eos: bool | None = None
    min_tokens: Count | None = None
    skip_special_tokens: bool | None = None
    add_special_tokens: bool | None = None
    include_stop_str_in_output: bool | None = None
    truncate_prompt_tokens: Truncation | None = None
    allowed_token_ids: Annotated[TokenIds, Field(min_length=1)] | None = None  # gRPC takes none to mean all
    bad_words: Annotated[Items[str], BeforeValidator(as_list)] | None = None
    cache_salt: str | None = None
    priority: Priority | None = None


class _StreamOptions(Shape):
    LABELS: ClassVar = {"include_obfuscation"}

    include_usage: bool = False
    continuous_usage_stats: bool = False


class CanaryFields(Shape):
    """Holds the fields that can keep a caller on one side of a canary."""

    canary_key: str | None = None
    # OpenAI's names for the end user. They only stand in for the canary's key, so any value will do.
    safety_identifier: Any = None
    user: Any = None

    def end_user(self) -> str | None:
        """Returns the end user's id, in a form that a canary's key may have."""
        user = self.safety_identifier or self.user
        if not isinstance(user, str | int):
            return None
        return str(user)[:MAX_KEY_LENGTH].encode(errors="replace").decode()


class GenerationBody(_Sampling, ConstraintFields, CanaryFields):
    """Holds what every route that generates takes."""

    LABELS: ClassVar = {
        "metadata",
        "client_metadata",
        "prompt_cache_key",
        "prompt_cache_options",
        "prompt_cache_retention",
        "service_tier",
        "request_id",
        "session_id",
        "guided_decoding_backend",
    }
    NEUTRAL: ClassVar[dict[str, list[Any]]] = unserved.FIELDS | {"store": [False], "best_of": [1]}

    model: str
    stream: bool = False
    stream_options: _StreamOptions = Field(default_factory=_StreamOptions)
    top_k: Annotated[int, Field(ge=-1, lt=2**32)] | None = None
    logit_bias: Entries[float] = Field(default_factory=dict)

    @abstractmethod
    def prompts(self) -> list[Any]:
        """Returns the prompts, each of which is one call of the client."""

    def arguments(self) -> Json:
        """Returns the arguments of `AsyncClient.generate`, less the prompt and the adapter."""
        check_truncation(self.truncate_prompt_tokens)
        return self.model_dump(include=set(_Sampling.model_fields), exclude_none=True) | {
            "top_k": 0 if self.top_k == -1 else self.top_k,  # both spell "off"
            "logit_bias": {_token_id(key): bias for key, bias in self.logit_bias.items()},
            "default_temperature": _OPENAI_TEMPERATURE,
        }


def _token_id(key: str) -> int:
    if not (key.isascii() and key.isdigit() and len(key) < 10):
        raise invalid("logit_bias", f"The keys of logit_bias are token ids, and {quote(key)} is none.")
    return int(key)


class ChoicesBody(GenerationBody):
    """Holds a request whose reply has `choices`."""

    n: Positive = 1
    response_format: ResponseFormatField = Field(default_factory=lambda: ResponseFormatField(type="text"))
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    prompt_logprobs: Count | None = None
    logprobs_mode: Literal["raw_logprobs", "processed_logprobs"] | None = None

    @abstractmethod
    def reports_logprobs(self) -> bool:
        """Returns whether the reply has the answer's log-probabilities."""

    def arguments(self) -> Json:
        scores_prompt = self.prompt_logprobs is not None
        if scores_prompt and self.stream:
            raise invalid("prompt_logprobs", "A stream has no prompt_logprobs. Turn stream off.")
        return {
            **super().arguments(),
            **self.constraint("response_format", self.response_format.constraint()),
            "n": self.n,
            "echo": self.return_token_ids or scores_prompt,
            "token_texts": self.reports_logprobs() or scores_prompt,
            "prompt_logprobs": scores_prompt,
            "prompt_top_logprobs": self.prompt_logprobs,
            "processed_logprobs": self.reports_logprobs() and self.logprobs_mode == "processed_logprobs",
            "continuous_usage": self.stream and self.stream_options.continuous_usage_stats,
        }


def _prompt_form(prompt: Any) -> str:
    if not isinstance(prompt, list):
        return "[text]"
    first = prompt[0] if prompt else None
    if isinstance(first, str):
        return "[texts]"
    return "[id lists]" if isinstance(first, list) else "[ids]"


_Prompt = Annotated[
    Annotated[str, alternative("text")]
    | Annotated[Items[str], alternative("texts")]
    | Annotated[TokenIds, alternative("ids")]
    | Annotated[Items[TokenIds], alternative("id lists")],
    Discriminator(_prompt_form),
]


class CompletionBody(ChoicesBody):
    NULLABLE: ClassVar = {"max_tokens"}  # null is as many as fit

    prompt: _Prompt
    max_tokens: Count | None = _OPENAI_COMPLETION_TOKENS
    logprobs: Count | None = None
    echo: bool = False

    def prompts(self) -> list[Any]:
        if _prompt_form(self.prompt) in ("[text]", "[ids]"):
            return [self.prompt]
        if len(self.prompt) * self.n > MAX_CHOICES:
            message = f"{len(self.prompt)} prompts with n of {self.n} are over the limit of {MAX_CHOICES} choices."
            raise invalid("prompt", f"{message} Send them in several requests.")
        return list(self.prompt)

    def reports_logprobs(self) -> bool:
        return self.logprobs is not None

    def arguments(self) -> Json:
        arguments = super().arguments() | {
            "max_tokens": 1 if self.max_tokens == 0 else self.max_tokens,  # gRPC's least; the reply drops the token
            "top_logprobs": self.logprobs or 0,
        }
        if self.echo:
            arguments["echo"] = True
            if self.logprobs is not None:
                arguments["prompt_logprobs"] = True
                arguments["prompt_top_logprobs"] = max(self.logprobs, self.prompt_logprobs or 0)
        return arguments


class ChatBody(ChoicesBody, TemplateOptions):
    LABELS: ClassVar = ChoicesBody.LABELS | {"prediction"}  # a hint for speed
    NEUTRAL: ClassVar = ChoicesBody.NEUTRAL | {
        "functions": [[]],
        "function_call": ["none", "auto"],  # without functions, these mean nothing
        "modalities": [["text"]],
        "verbosity": ["medium"],
        "echo": [False],
    }

    messages: Items[ChatMessage]
    max_tokens: Positive | None = None
    max_completion_tokens: Positive | None = None
    logprobs: bool = False
    top_logprobs: Count = 0
    tools: Items[ChatTool] = Field(default_factory=list)
    tool_choice: Any = "auto"
    parallel_tool_calls: bool | None = None
    reasoning_effort: str | None = None

    def prompts(self) -> list[Any]:
        return [plain_messages(self.messages)]

    def reports_logprobs(self) -> bool:
        return self.logprobs

    def arguments(self) -> Json:
        if self.top_logprobs and not self.logprobs:
            raise invalid("top_logprobs", "top_logprobs needs logprobs to be true.")
        if len({self.max_tokens, self.max_completion_tokens} - {None}) > 1:
            raise invalid("max_tokens", "max_tokens and max_completion_tokens differ. Give one.")
        return {
            **super().arguments(),
            **self.template_arguments(self.reasoning_effort),
            **tool_arguments([tool.function for tool in self.tools], self.tool_choice, self.parallel_tool_calls),
            "separate_reasoning": True,
            "max_tokens": self.max_completion_tokens or self.max_tokens,
            "top_logprobs": self.top_logprobs,
        }
