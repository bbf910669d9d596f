"""Checks a GenerateRequest and fills in the model's defaults. What passes here, the engine can run."""

import hashlib
import secrets
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

from gpu_executor.front.service.prompts import PromptReader, TokenizedPrompt
from gpu_executor.front.service.structures import Structure, StructureReader, ends_by_itself, with_tool_as_text
from gpu_executor.front.service.tasks import check_task
from gpu_executor.front.text.chat import last_turn_start
from gpu_executor.front.text.detokenizer import AnswerStyle
from gpu_executor.front.text.handling import TextHandling
from gpu_executor.protocol import MAX_TOP_LOGPROBS, Image, Sampling
from loradock.errors import InvalidArgument
from loradock.names import quote
from loradock.settings import MIB
from loradock.text.generation import RANGES
from loradock.v1 import executor_pb2 as pb

MAX_SAMPLES = 64
MAX_STOPS = 32
MAX_STOP_LENGTH = 256
MAX_STOP_TOKENS = 256
MAX_BIASED_TOKENS = 1024
MAX_LOGIT_BIAS = 100
MAX_BAD_WORDS = 128
MAX_CACHE_SALT = 256
MAX_ECHO_BYTES = 3 * MIB  # it shares one message with the first tokens

_GREEDY_BELOW = 1e-5  # dividing logits by less could overflow
_HEADER_TOKENS = 16  # at most, of the header with which a template opens the assistant's turn
_CANDIDATE_BYTES = 32  # on the wire, with its text and its bytes


@dataclass(frozen=True)
class CheckedRequest:
    """Describes a request that has passed every check, with its prompt as tokens."""

    prompt: list[int]
    samples: list[Sampling]  # one for each of the n answers
    style: AnswerStyle | None = None  # None without a tokenizer
    token_texts: bool = False
    structure: Structure = Structure()
    echo: pb.Prompt | None = None
    continuous_usage: bool = False
    adapter_from: int = 0  # the position in the prompt at which an Activated LoRA takes over from the base
    cache_salt: str = ""
    priority: int = 0
    save_at: tuple[int, ...] = ()  # see `Submit`
    images: tuple[Image, ...] = ()


class RequestReader:
    def __init__(self, prompts: PromptReader, structures: StructureReader) -> None:
        self._prompts = prompts
        self._structures = structures

    async def read(self, request: pb.GenerateRequest, tenant: str, handling: TextHandling) -> CheckedRequest:
        check_task(handling, "generate")
        _check_stops(request, handling)
        options = _sampling_options(request, handling)
        forced_tool = await self._structures.tool_to_describe(request, handling)
        check_cache_salt(request.cache_salt)
        kept = self._tokens_to_keep(request)
        shown = with_tool_as_text(request, forced_tool) if forced_tool else request
        prompt = await self._prompts.read(shown, tenant, handling, must_fit=not kept)
        if 0 < kept < len(prompt.token_ids):
            check_may_be_cut(prompt, kept)
            prompt = replace(prompt, token_ids=prompt.token_ids[-kept:], text=None)
        length = len(prompt.token_ids)
        if not length:
            raise InvalidArgument("The prompt is empty. Send text, token ids or chat messages.", "EMPTY_PROMPT")
        self._prompts.check_length(length)
        check_prompt_ids(prompt.token_ids, handling)
        adapter_from = 0
        if handling.profile.invocation_tokens:
            adapter_from = await self._prompts.run_by_size(length, find_invocation, prompt.token_ids, handling)
        max_tokens = self._max_tokens(request, length)
        min_tokens = _within("min_tokens", request.min_tokens, 0, max_tokens)
        if forced_tool:
            structure = await self._structures.read_forced_tool(forced_tool, prompt, tenant, handling)
        else:
            structure = await self._structures.read(request, prompt, tenant, handling)
        options["stop_token_ids"] |= _stop_string_ids(request, structure, handling)
        if request.allowed_token_ids or request.bad_words:
            options |= await self._token_filter(request, structure, options["stop_token_ids"], tenant, handling)
        first = Sampling(max_tokens, min_length=length + min_tokens if min_tokens else 0, **options)
        others = [
            replace(first, seed=_sample_seed(first.seed, index), prompt_logprobs=False)
            for index in range(1, count_samples(request))
        ]
        return CheckedRequest(
            prompt=prompt.token_ids,
            samples=[first, *others],
            style=_style(request, structure, handling),
            token_texts=request.token_texts,
            structure=structure,
            echo=await self._prompts.run_by_size(length, _echo, request, prompt, first, handling)
            if request.echo
            else None,
            continuous_usage=request.continuous_usage,
            adapter_from=adapter_from,
            cache_salt=request.cache_salt,
            priority=request.priority,
            save_at=_likely_forks(prompt.token_ids, handling, has_siblings=bool(others)),
            images=prompt.images,
        )

    def _tokens_to_keep(self, request: pb.GenerateRequest) -> int:
        """Returns how many of the prompt's last tokens the request keeps, or 0 for all."""
        context = self._prompts.max_model_len
        kept = _within("truncate_prompt_tokens", request.truncate_prompt_tokens, -1, context)
        return max(context - max(request.max_tokens, 1), 1) if kept == -1 else kept

    async def _token_filter(
        self,
        request: pb.GenerateRequest,
        structure: Structure,
        stop_token_ids: frozenset[int],
        tenant: str,
        handling: TextHandling,
    ) -> dict[str, Any]:
        """Returns the allowed tokens and banned sequences. It refuses any that could leave no token to sample."""
        if structure.constraint is not None:
            raise InvalidArgument(
                "allowed_token_ids and bad_words cannot go with a constraint or with enforced tool calls, since "
                "together they might allow no token. Leave one of them out.",
                "BAD_TOKEN_FILTER",
            )
        _within("The number of allowed_token_ids", len(request.allowed_token_ids), 0, handling.vocab_size)
        _within("The number of bad_words", len(request.bad_words), 0, MAX_BAD_WORDS)
        allowed = set(request.allowed_token_ids)
        check_ids("allowed_token_ids", allowed, handling)
        banned = set()
        for word in map(str.lstrip, request.bad_words):
            _within("The length of a bad word", len(word), 1, MAX_STOP_LENGTH)
            for spelling in (word, f" {word}"):
                ids = await self._prompts.encode_word(spelling, tenant, handling)
                if ids and max(ids) < handling.vocab_size:  # the model cannot write any other
                    banned.add(tuple(ids))
        sometimes_ruled_out = {ids[-1] for ids in banned} | (stop_token_ids if request.min_tokens else set())
        if all(id in sometimes_ruled_out for id in allowed or range(handling.vocab_size)):
            raise InvalidArgument(
                "bad_words and min_tokens can rule out every allowed token. Allow another one.", "BAD_TOKEN_FILTER"
            )
        return {"allowed_token_ids": tuple(allowed), "banned_sequences": tuple(banned)}

    def _max_tokens(self, request: pb.GenerateRequest, prompt_length: int) -> int:
        context = self._prompts.max_model_len
        room = context - prompt_length
        if not request.HasField("max_tokens"):
            return room
        if request.max_tokens > room:
            raise InvalidArgument(
                f"The prompt's {prompt_length} tokens and max_tokens of {request.max_tokens} exceed the context of "
                f"{context} tokens. Ask for at most {room}, or shorten the prompt.",
                "TOO_LONG",
            )
        return _within("max_tokens", request.max_tokens, 1, room)


def count_samples(request: pb.GenerateRequest) -> int:
    return _within("n", request.n, 1, MAX_SAMPLES) if request.HasField("n") else 1


def check_cache_salt(salt: str) -> None:
    _within("The length of cache_salt", len(salt), 0, MAX_CACHE_SALT)


def check_may_be_cut(prompt: TokenizedPrompt, limit: int) -> None:
    if prompt.images:
        message = f"A chat with images is not truncated, and this one has {len(prompt.token_ids)} tokens, not {limit}."
        raise InvalidArgument(f"{message} Shorten it.", "TOO_LONG")


def check_ids(place: str, ids: Collection[int], handling: TextHandling) -> None:
    highest = max(ids, default=0)
    if highest >= handling.vocab_size:
        raise InvalidArgument(
            f"{place} has the token id {highest}, and the vocabulary of {handling.vocab_size} tokens ends at "
            f"{handling.vocab_size - 1}.",
            "BAD_TOKEN_ID",
        )


def check_prompt_ids(ids: list[int], handling: TextHandling) -> None:
    check_ids("The prompt", ids, handling)
    if handling.profile.ids_without_rows and (missing := set(handling.profile.ids_without_rows).intersection(ids)):
        raise InvalidArgument(
            f"The prompt has the token id {min(missing)}, whose embedding the adapter's folder did not hold.",
            "BAD_TOKEN_ID",
        )


def _likely_forks(ids: list[int], handling: TextHandling, has_siblings: bool) -> tuple[int, ...]:
    """Returns up to where later prompts will repeat this one.

    The next turn repeats it only up to the assistant's header if the template drops earlier thinking. That holds also
    for callers who apply the template themselves.
    """
    first = max(len(ids) - _HEADER_TOKENS, 0)
    header = last_turn_start(ids[first:], handling) if handling.tokenizer else None
    if header is None:
        return ()
    return (first + header, len(ids) - 1) if has_siblings else (first + header,)


def _sampling_options(request: pb.GenerateRequest, handling: TextHandling) -> dict[str, Any]:
    default_temperature = _within("default_temperature", request.default_temperature, *RANGES["temperature"])
    options = {"temperature": default_temperature, **handling.sampling}
    for name, (low, high) in RANGES.items():
        if request.HasField(name):  # type: ignore[arg-type]
            options[name] = _within(name, getattr(request, name), low, high)
    top_k = request.top_k if request.HasField("top_k") else int(options.get("top_k", 0))
    options["top_k"] = top_k if 0 < top_k < handling.vocab_size else 0
    if options["temperature"] < _GREEDY_BELOW or options.get("top_p") == 0:  # either leaves one token to sample
        options |= {"temperature": 0.0, "top_p": 1.0}
    top_logprobs = _within("top_logprobs", request.top_logprobs, 0, MAX_TOP_LOGPROBS)
    prompt_top_logprobs = top_logprobs
    if request.HasField("prompt_top_logprobs"):
        prompt_top_logprobs = _within("prompt_top_logprobs", request.prompt_top_logprobs, 0, MAX_TOP_LOGPROBS)
    return options | {
        "processed_logprobs": request.processed_logprobs,
        "seed": request.seed if request.HasField("seed") else secrets.randbits(63),
        "stop_token_ids": _stop_token_ids(request, handling),
        "logit_bias": _logit_bias(request, handling),
        "top_logprobs": top_logprobs,
        "prompt_logprobs": request.prompt_logprobs,
        "prompt_top_logprobs": prompt_top_logprobs if request.echo and request.prompt_logprobs else 0,
    }


def _check_stops(request: pb.GenerateRequest, handling: TextHandling) -> None:
    _within("The number of stop strings", len(request.stop), 0, MAX_STOPS)
    for stop in request.stop:
        handling.need_tokenizer("stop strings")
        _within("The length of a stop string", len(stop), 1, MAX_STOP_LENGTH)


def _stops(request: pb.GenerateRequest) -> tuple[str, ...]:
    return () if ends_by_itself(request) else tuple(request.stop)


def _stop_token_ids(request: pb.GenerateRequest, handling: TextHandling) -> frozenset[int]:
    _within("The number of stop_token_ids", len(request.stop_token_ids), 0, MAX_STOP_TOKENS)
    ids = set(request.stop_token_ids)
    check_ids("stop_token_ids", ids, handling)
    return frozenset(ids if request.ignore_eos else ids | handling.end_token_ids)


def _stop_string_ids(request: pb.GenerateRequest, structure: Structure, handling: TextHandling) -> set[int]:
    """Returns the special tokens among the stop strings. The markers around reasoning and calls are no answer."""
    if handling.tokenizer is None:
        return set()
    named = (handling.tokenizer.added_ids.get(stop) for stop in _stops(request) if stop not in structure.markers)
    return {id for id in named if id is not None and id in handling.tokenizer.special_ids and id < handling.vocab_size}


def _logit_bias(request: pb.GenerateRequest, handling: TextHandling) -> tuple[tuple[int, float], ...]:
    _within("The number of tokens in logit_bias", len(request.logit_bias), 0, MAX_BIASED_TOKENS)
    check_ids("logit_bias", request.logit_bias, handling)
    for bias in request.logit_bias.values():
        _within("A logit_bias", bias, -MAX_LOGIT_BIAS, MAX_LOGIT_BIAS)
    return tuple(sorted(request.logit_bias.items()))


def _style(request: pb.GenerateRequest, structure: Structure, handling: TextHandling) -> AnswerStyle | None:
    tokenizer = handling.tokenizer
    if tokenizer is None:
        return None
    hidden = handling.hidden_ids
    if request.HasField("skip_special_tokens"):
        hidden = tokenizer.special_ids if request.skip_special_tokens else frozenset()
    # Neither a stop string nor the parser could find a token that is left out of the text.
    if sought := "\0".join([*_stops(request), *structure.markers]):
        hidden = frozenset(id for id in hidden if tokenizer.added_tokens[id].content not in sought)
    chat = request.chat
    begins_turn = bool(chat.messages) and not chat.continue_final_message
    return AnswerStyle(
        tokenizer,
        hidden,
        stops=_stops(request),
        min_tokens=request.min_tokens,
        include_stops=request.include_stop_str_in_output,
        at_start=begins_turn and not structure.holds_text,  # a constraint decides about the first space too
    )


def _echo(
    request: pb.GenerateRequest, prompt: TokenizedPrompt, sampling: Sampling, handling: TextHandling
) -> pb.Prompt:
    ids = prompt.token_ids
    echo = pb.Prompt(text=prompt.text or "", token_ids=ids)
    if handling.tokenizer and prompt.text is None:
        echo.text = handling.tokenizer.decode(ids, at_start=True)
    if request.token_texts:
        echo.token_texts.extend(map(handling.tokenizer.piece, ids) if handling.tokenizer else [""] * len(ids))
        echo.token_bytes.extend(map(handling.tokenizer.piece_bytes, ids) if handling.tokenizer else [b""] * len(ids))
    if echo.ByteSize() + len(ids) * sampling.prompt_top_logprobs * _CANDIDATE_BYTES > MAX_ECHO_BYTES:
        raise InvalidArgument(
            f"The echo of {len(ids)} tokens would be over the limit of {MAX_ECHO_BYTES // MIB} MiB. Ask for fewer "
            "top_logprobs, or shorten the prompt.",
            "REPLY_TOO_LARGE",
        )
    return echo


def _within(name: str, value: Any, low: float, high: float) -> Any:
    if not low <= value <= high:  # NaN fails too
        raise InvalidArgument(f"{name} must be from {low:.10g} to {high:.10g}, not {value}.", "OUT_OF_RANGE")
    return value


def _sample_seed(seed: int, index: int) -> int:
    """Returns a further sample's seed. With seed + index, requests with neighbouring seeds would share samples."""
    return int.from_bytes(hashlib.sha256(f"{seed}/{index}".encode()).digest()[:8]) >> 1


def find_invocation(prompt: Sequence[int], handling: TextHandling) -> int:
    """Returns where in the prompt an Activated LoRA's invocation last starts.

    PEFT would answer a prompt without one from the base, and we refuse it.
    """
    invocation = handling.profile.invocation_tokens
    position = _as_text(prompt).rfind(_as_text(invocation))
    if position < 0:
        spelt = f" ({quote(handling.tokenizer.decode(invocation, True), 200)})" if handling.tokenizer else ""
        raise InvalidArgument(
            f"This is an Activated LoRA, and the prompt lacks its invocation, the token ids {list(invocation)}{spelt}. "
            "Add it, so that it is not tokenised together with its neighbours, or ask the base model.",
            "NO_INVOCATION",
        )
    return position


def _as_text(ids: Sequence[int]) -> str:
    """Returns one character for each token, which lets `str` do a search."""
    return "".join(map(chr, ids))
