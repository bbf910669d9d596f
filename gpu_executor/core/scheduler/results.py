"""Hands a finished step's tokens and scores to their requests, and its full pages to the prefix cache."""

import math
from typing import Literal

from gpu_executor.core.runner.step import Chunk, Result
from gpu_executor.core.scheduler.kv_cache import KvCache
from gpu_executor.core.scheduler.request import Request
from gpu_executor.protocol import Event, PromptLogprobs, Tokens
from loradock_kernels.tuning import PAGE_TOKENS

EndReason = Literal["stop", "length", "cancelled", "error"]


class Results:
    def __init__(self, kv: KvCache, outbox: list[Event]) -> None:
        self._kv = kv
        self._outbox = outbox

    def apply(self, request: Request, chunk: Chunk, result: Result, new: Tokens) -> EndReason | None:
        """Returns why the request ends, if it does."""
        sampling = chunk.sampling
        if request.prompt_logprobs is not None and not self._apply_scores(request, chunk, result):
            self._kv.prefixes.withdraw(request)
            return "error"
        num_computed_tokens = chunk.position + len(chunk.ids)
        if num_computed_tokens // PAGE_TOKENS > request.num_published_pages:
            self._kv.advance(request, num_computed_tokens)
        if sampling is None:
            return None
        if request.matcher is not None and request.matcher.error:  # no mask held this draw
            return "error"
        for token, logprob in result.tokens[chunk.row]:
            if not math.isfinite(logprob):
                self._kv.prefixes.withdraw(request)
                return "error"
            request.tokens.append(token)
            new.request_ids.append(request.id)
            new.token_ids.append(token)
            new.logprobs.append(logprob)
            if sampling.top_logprobs:
                new.top[request.id] = result.top[chunk.row]
            if token in sampling.stop_token_ids:
                return "stop"
            if request.matcher is not None and not request.matcher.consume(token):
                return "error" if request.matcher.error else "stop"
            if len(request.tokens) == request.max_length:
                return "length"
        return None

    def _apply_scores(self, request: Request, chunk: Chunk, result: Result) -> bool:
        """Gathers the prompt's log-probabilities, and sends them after its last chunk. False if one is not finite."""
        assert request.prompt_logprobs is not None
        if chunk.targets:
            request.prompt_logprobs += result.targets[chunk.row]
            request.prompt_candidates += result.target_candidates.get(chunk.row, ())
        if chunk.sampling is None:
            return True
        if not math.isfinite(sum(request.prompt_logprobs)):
            return False
        self._outbox.append(PromptLogprobs(request.id, request.prompt_logprobs, request.prompt_candidates))
        request.prompt_logprobs = None
        request.prompt_candidates = []
        return True
