"""OpenAI's request bodies, as arguments for the client. A parameter is served or refused, never ignored."""

import json
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from loradock.client import Message
from loradock.names import quote
from loradock_gateway.errors import ApiError

Count = Annotated[int, Field(ge=0, lt=2**32)]
Positive = Annotated[int, Field(ge=1, lt=2**32)]


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)


class _StreamOptions(_Strict):
    include_usage: bool | None = None
    include_obfuscation: Literal[False] | None = None


class _Sampling(_Strict):
    """The fields that the client takes under the same names. The last five go beyond OpenAI's API."""

    temperature: float | None = None
    top_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    seed: int | None = None
    n: Positive | None = None
    stop: str | list[str] | None = None
    top_k: Count | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    stop_token_ids: list[Count] | None = None
    ignore_eos: bool | None = None


class Body(_Sampling):
    # What we cannot do, with the values that ask for nothing. Null never asks for anything.
    NEUTRAL: ClassVar[dict[str, list[Any]]] = {"logit_bias": [{}]}

    model: str
    max_tokens: Positive | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    user: str | None = None  # the caller's label for its own user, with no bearing on the answer

    @classmethod
    def parse(cls, content: bytes) -> Self:
        try:
            fields = json.loads(content)
        except (ValueError, RecursionError) as error:
            raise ApiError(400, f"The body is not JSON: {error}.", "invalid_json") from error
        if not isinstance(fields, dict):
            raise ApiError(400, "The body must be a JSON object.", "invalid_json")
        for name, value in fields.items():
            if name not in cls.model_fields and value is not None and value not in cls.NEUTRAL.get(name, []):
                raise _unsupported(name)
        try:
            return cls.model_validate({name: value for name, value in fields.items() if name in cls.model_fields})
        except ValidationError as error:
            raise _invalid(error) from error

    def arguments(self) -> dict[str, Any]:
        """For `AsyncClient.generate`, less the adapter."""
        return self.model_dump(include=set(_Sampling.model_fields), exclude_none=True)

    @property
    def include_usage(self) -> bool:
        return bool(self.stream_options and self.stream_options.include_usage)


class CompletionBody(Body):
    NEUTRAL: ClassVar = Body.NEUTRAL | {"echo": [False], "best_of": [1], "suffix": [""]}

    prompt: str | list[Count] | list[str] | list[list[Count]]
    logprobs: Count | None = None

    def arguments(self) -> dict[str, Any]:
        prompt: Any = self.prompt
        if isinstance(prompt, list) and prompt and not isinstance(prompt[0], int):
            if len(prompt) > 1:
                message = "Several prompts in one request are not supported. Send one each; the server batches them."
                raise ApiError(400, message, "unsupported_value", "prompt")
            prompt = prompt[0]
        return super().arguments() | {
            "prompt": prompt,
            "max_tokens": self.max_tokens if "max_tokens" in self.model_fields_set else 16,  # OpenAI's default
            "top_logprobs": self.logprobs or 0,
            "token_texts": self.logprobs is not None,
        }


class _TextPart(_Strict):
    type: Literal["text"]
    text: str


class _Message(_Strict):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[_TextPart]
    # Empty, these come with an answer that is sent back as history.
    name: None = None
    refusal: None = None
    audio: None = None
    function_call: None = None
    tool_calls: Annotated[list[Any], Field(max_length=0)] | None = None
    annotations: Annotated[list[Any], Field(max_length=0)] | None = None

    def plain(self) -> Message:
        content = self.content if isinstance(self.content, str) else "\n".join(part.text for part in self.content)
        return {"role": "system" if self.role == "developer" else self.role, "content": content}


class ChatBody(Body):
    NEUTRAL: ClassVar = Body.NEUTRAL | {
        "tools": [[]],
        "functions": [[]],
        "tool_choice": ["none", "auto"],  # without tools, these three mean nothing
        "function_call": ["none", "auto"],
        "parallel_tool_calls": [True, False],
        "response_format": [{"type": "text"}],
        "modalities": [["text"]],
        "reasoning_effort": ["none"],
        "service_tier": ["auto", "default"],
        "store": [False],
        "metadata": [{}],
    }

    messages: Annotated[list[_Message], Field(min_length=1)]
    max_completion_tokens: Positive | None = None
    logprobs: bool | None = None
    top_logprobs: Count | None = None

    def arguments(self) -> dict[str, Any]:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true.", "invalid_value", "top_logprobs")
        if len({self.max_tokens, self.max_completion_tokens} - {None}) > 1:
            raise ApiError(400, "max_tokens and max_completion_tokens differ. Give one.", "invalid_value", "max_tokens")
        return super().arguments() | {
            "prompt": [message.plain() for message in self.messages],
            "max_tokens": self.max_completion_tokens or self.max_tokens,
            "top_logprobs": self.top_logprobs or 0,
            "token_texts": bool(self.logprobs),
        }


def _unsupported(name: str) -> ApiError:
    message = f"Unsupported parameter: {quote(name)}. loradock cannot do what it asks for; leave it out."
    return ApiError(400, message, "unsupported_parameter", name[:120])


def _invalid(error: ValidationError) -> ApiError:
    # Of a union's alternatives, the one that got furthest says most.
    problems = error.errors(include_input=False)
    first = problems[0]["loc"][:1]
    problem = max((one for one in problems if one["loc"][:1] == first), key=lambda one: len(one["loc"]))
    steps = [step for step in problem["loc"] if isinstance(step, int) or not ("[" in step or step == "str")]
    param = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in steps).lstrip(".")[:120]
    if problem["type"] in ("extra_forbidden", "none_required", "too_long"):
        return _unsupported(param)
    code = "missing_required_parameter" if problem["type"] == "missing" else "invalid_value"
    return ApiError(400, f"{param}: {problem['msg']}.", code, param)
