"""Checks a GenerateRequest and fills in the model's defaults. What passes here, the engine can run."""

import asyncio
import hashlib
import secrets
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

from gpu_executor.engine.messages import MAX_TOP_LOGPROBS, Sampling
from gpu_executor.service.tokenizer import Tokenizer
from loradock.errors import FailedPrecondition, InvalidArgument
from loradock.model_files import ModelFiles
from loradock.names import Reference
from loradock.v1 import executor_pb2 as pb

MAX_SAMPLES = 64
MAX_STOPS = 32
MAX_STOP_LENGTH = 256
MAX_STOP_TOKENS = 256
MAX_CHAT_MESSAGES = 4096
PROMPT_BYTES_PER_TOKEN = 32  # ordinary text has about four

_RANGES = {
    "temperature": (0.0, 100.0),
    "top_p": (0.0, 1.0),
    "min_p": (0.0, 1.0),
    "repetition_penalty": (0.01, 100.0),
    "presence_penalty": (-2.0, 2.0),
    "frequency_penalty": (-2.0, 2.0),
}
_MODEL_DEFAULTS: tuple[str, ...] = ("top_k", "top_p", "min_p", "repetition_penalty")
_GREEDY_BELOW = 1e-5  # dividing logits by less could overflow
_INLINE_BYTES = 1024  # tokenising more would hold up the streams for longer than a hop to a thread takes


@dataclass(frozen=True)
class Job:
    """A request that has passed every check."""

    prompt: list[int]
    samples: list[Sampling]
    stops: tuple[str, ...]
    token_texts: bool


@dataclass(frozen=True)
class ModelDefaults:
    sampling: Mapping[str, Any]
    eos_token_ids: frozenset[int]

    @classmethod
    def read(cls, files: ModelFiles, tokenizer: Tokenizer | None) -> "ModelDefaults":
        """As transformers reads generation_config.json, except that an absent top_k is off rather than 50."""
        config = {key: value for key, value in files.read_json("generation_config.json").items() if value is not None}
        sampling = {name: config[name] for name in _MODEL_DEFAULTS if name in config}
        sampling["temperature"] = config.get("temperature", 1.0) if config.get("do_sample") else 0.0
        for name, value in sampling.items():
            low, high = _RANGES.get(name, (-1, 2**32))  # some models write a top_k of -1 for off
            if not isinstance(value, int | float) or not low <= value <= high:
                raise FailedPrecondition(
                    f"generation_config.json of {files}: {name} must be from {low:g} to {high:g}, not {value!r}."
                )
        ends: list[object] = []
        tokenizers_end = tokenizer.eos_token_id if tokenizer else None
        for end in (config.get("eos_token_id"), files.config().get("eos_token_id"), tokenizers_end):
            ends += end if isinstance(end, list) else [end]
        return cls(sampling, frozenset(end for end in ends if isinstance(end, int)))


class RequestReader:
    def __init__(
        self,
        tokenizer: Tokenizer | None,
        defaults: ModelDefaults,
        vocab_size: int,
        max_model_len: int,
        max_prompt_size: int | None,
    ) -> None:
        self._tokenizer = tokenizer
        self._defaults = defaults
        self._vocab_size = vocab_size
        self._max_model_len = max_model_len
        self._max_prompt_size = max_prompt_size or PROMPT_BYTES_PER_TOKEN * max_model_len
        self._threads = ThreadPoolExecutor(2, "tokenise")  # its own, so that long prompts never delay a pull

    async def read(self, request: pb.GenerateRequest) -> Job:
        if request.adapter:
            Reference.parse(request.adapter)
        stops = self._stops(request)
        options = self._options(request)
        prompt = await self._prompt(request)
        first = Sampling(max_tokens=self._max_tokens(request, len(prompt)), **options)
        others = [
            replace(first, seed=_sample_seed(first.seed, index), prompt_logprobs=False)
            for index in range(1, count_samples(request))
        ]
        return Job(prompt, [first, *others], stops, request.token_texts)

    def _options(self, request: pb.GenerateRequest) -> dict[str, Any]:
        options = dict(self._defaults.sampling)
        for name, (low, high) in _RANGES.items():
            if request.HasField(name):  # type: ignore[arg-type]
                options[name] = _within(name, getattr(request, name), low, high)
        top_k = request.top_k if request.HasField("top_k") else int(options.get("top_k", 0))
        options["top_k"] = top_k if 0 < top_k < self._vocab_size else 0
        if options["temperature"] < _GREEDY_BELOW or options.get("top_p") == 0:  # either leaves one token to draw
            options |= {"temperature": 0.0, "top_p": 1.0}
        return options | {
            "seed": request.seed if request.HasField("seed") else secrets.randbits(63),
            "stop_token_ids": self._stop_token_ids(request),
            "top_logprobs": _within("top_logprobs", request.top_logprobs, 0, MAX_TOP_LOGPROBS),
            "prompt_logprobs": request.prompt_logprobs,
        }

    def _stops(self, request: pb.GenerateRequest) -> tuple[str, ...]:
        _within("The number of stop strings", len(request.stop), 0, MAX_STOPS)
        for stop in request.stop:
            self._need_tokenizer("stop strings")
            _within("The length of a stop string", len(stop), 1, MAX_STOP_LENGTH)
        return tuple(request.stop)

    def _stop_token_ids(self, request: pb.GenerateRequest) -> frozenset[int]:
        _within("The number of stop_token_ids", len(request.stop_token_ids), 0, MAX_STOP_TOKENS)
        ids = set(request.stop_token_ids)
        self._check_ids("stop_token_ids", max(ids, default=0))
        if self._tokenizer:  # special tokens are left out of the text, where a stop string would never find them
            ids |= {self._tokenizer.special_ids[stop] for stop in request.stop if stop in self._tokenizer.special_ids}
        return frozenset(ids if request.ignore_eos else ids | self._defaults.eos_token_ids)

    async def _prompt(self, request: pb.GenerateRequest) -> list[int]:
        if request.prompt_ids.ids:
            self._check_length(len(request.prompt_ids.ids))
            prompt = list(request.prompt_ids.ids)
        elif text := request.prompt:
            prompt = await self._encode(len(text.encode()), self._need_tokenizer("text").encode, text)
        elif request.chat.messages:
            _within("The number of chat messages", len(request.chat.messages), 1, MAX_CHAT_MESSAGES)
            messages = [(message.role, message.content) for message in request.chat.messages]
            if not all(role for role, _ in messages):
                raise InvalidArgument("Every chat message needs a role, such as user.", "BAD_CHAT")
            size = sum(len(role.encode()) + len(content.encode()) for role, content in messages)
            prompt = await self._encode(size, self._need_tokenizer("chat").encode_chat, messages)
        else:
            prompt = []
        if not prompt:
            raise InvalidArgument("The prompt is empty. Send text, token ids or chat messages.", "EMPTY_PROMPT")
        self._check_length(len(prompt))
        self._check_ids("The prompt", max(prompt))
        return prompt

    async def _encode(self, size: int, encode: Callable[[Any], list[int]], source: object) -> list[int]:
        if size > self._max_prompt_size:
            raise InvalidArgument(
                f"The prompt has {size} bytes, and the limit is {self._max_prompt_size} (--max-prompt-size) for a "
                f"context of {self._max_model_len} tokens. Shorten it.",
                "TOO_LONG",
            )
        if size <= _INLINE_BYTES:
            return encode(source)
        return await asyncio.get_running_loop().run_in_executor(self._threads, encode, source)

    def _max_tokens(self, request: pb.GenerateRequest, prompt_length: int) -> int:
        room = self._max_model_len - prompt_length
        if not request.HasField("max_tokens"):
            return room
        if request.max_tokens > room:
            raise InvalidArgument(
                f"The prompt's {prompt_length} tokens and max_tokens of {request.max_tokens} exceed the context of "
                f"{self._max_model_len} tokens. Ask for at most {room}, or shorten the prompt.",
                "TOO_LONG",
            )
        return _within("max_tokens", request.max_tokens, 1, room)

    def _check_length(self, length: int) -> None:
        if length >= self._max_model_len:
            raise InvalidArgument(
                f"The prompt has {length} tokens, and the context of {self._max_model_len} tokens must hold the "
                "answer too. Shorten it.",
                "TOO_LONG",
            )

    def _check_ids(self, place: str, highest: int) -> None:
        if highest >= self._vocab_size:
            raise InvalidArgument(
                f"{place} has the token id {highest}, and the vocabulary of {self._vocab_size} tokens ends at "
                f"{self._vocab_size - 1}.",
                "BAD_TOKEN_ID",
            )

    def _need_tokenizer(self, feature: str) -> Tokenizer:
        if self._tokenizer is None:
            raise InvalidArgument(
                f"This model has no tokenizer, so it cannot take {feature}. Use token ids.", "NO_TOKENIZER"
            )
        return self._tokenizer


def count_samples(request: pb.GenerateRequest) -> int:
    return _within("n", request.n, 1, MAX_SAMPLES) if request.HasField("n") else 1


def _within(name: str, value: Any, low: float, high: float) -> Any:
    if not low <= value <= high:  # NaN fails too
        raise InvalidArgument(f"{name} must be from {low:.10g} to {high:.10g}, not {value}.", "OUT_OF_RANGE")
    return value


def _sample_seed(seed: int, index: int) -> int:
    """Not seed + index, or requests with neighbouring seeds would share samples."""
    return int.from_bytes(hashlib.sha256(f"{seed}/{index}".encode()).digest()[:8]) >> 1
