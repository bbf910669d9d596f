"""Compiles requests' grammars beside the step loop, and gathers their masks for a step."""

import json
import os
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from secrets import token_hex
from typing import NamedTuple

import numpy as np
from llguidance import LLExecutor, LLMatcher, LLParserLimits, LLTokenizer
from llguidance.numpy import fill_next_token_bitmask_par

from gpu_executor.core.constraints.matcher import Matcher, OwnTokens, constraint_failed
from gpu_executor.core.runner.step import Masks, mask_words
from gpu_executor.grammar.string_limits import GrammarLimits, ListedLimits
from gpu_executor.grammar.token_lengths import PROBE, TokenLengths
from gpu_executor.protocol import Constraint, Submit
from loradock.errors import FailedPrecondition, LoradockError

_LEXER_STATES = 50_000  # one takes up to 2 KiB
_STATES_PER_COUNTED_CHARACTER = 10  # as measured for a string that is written one character at a time
_ITEMS_IN_ROW = 6000  # an optional key takes four
_MAX_MASK_THREADS = 8
# Timing each mask costs more than a usual mask does, so it is done only for a while after a step's masks were slow.
_SLOW_STEP_SECONDS = 0.03
_TIMED_STEPS = 64


class _Compiled(NamedTuple):
    matcher: LLMatcher
    own: OwnTokens
    limits: GrammarLimits | None


class _Compilation(NamedTuple):
    future: Future[_Compiled | LoradockError]
    samples: dict[int, Submit]  # of one prompt, by request id


class GrammarCompiler:
    def __init__(self, tokenizer_json: str | None, max_vocab_size: int) -> None:
        self.compiling: dict[int, int] = {}  # each request's prompt id
        self._compilations: dict[int, _Compilation] = {}  # by prompt id
        self._end_mark = max_vocab_size
        self.mask_words = mask_words(max_vocab_size)
        self._threads = ThreadPoolExecutor(2, "grammar")  # llguidance lets other threads run while it compiles
        self._steps_to_time = 0
        self._tokenizer: LLTokenizer | None = None
        self._why_not = "it has no tokenizer"
        if tokenizer_json is not None:
            try:
                self._tokenizer = _tokenizer(tokenizer_json, self._end_mark)
            except ValueError as error:
                self._why_not = f"llguidance cannot read its tokenizer ({str(error)[:200]})"

    def compile(self, submit: Submit) -> None:
        """Starts compiling the request's grammar. `take_compiled` yields the request later, unless it is cancelled."""
        assert submit.constraint
        prompt_id = submit.request_id if submit.prompt_id is None else submit.prompt_id
        if prompt_id not in self._compilations:
            self._compilations[prompt_id] = _Compilation(self._threads.submit(self._compile, submit.constraint), {})
        self._compilations[prompt_id].samples[submit.request_id] = submit
        self.compiling[submit.request_id] = prompt_id

    def cancel(self, request_id: int) -> None:
        prompt_id = self.compiling.pop(request_id)
        compilation = self._compilations[prompt_id]
        del compilation.samples[request_id]
        if not compilation.samples:
            compilation.future.cancel()
            del self._compilations[prompt_id]

    def take_compiled(self) -> Iterator[tuple[Submit, Matcher | LoradockError]]:
        for prompt_id in [id for id, compilation in self._compilations.items() if compilation.future.done()]:
            future, samples = self._compilations.pop(prompt_id)
            compiled = future.result()
            for submit in samples.values():
                del self.compiling[submit.request_id]
                if isinstance(compiled, LoradockError):
                    yield submit, compiled
                else:
                    yield submit, self._start(compiled, submit.sampling.stop_token_ids)

    def matcher(self, constraint: Constraint, stop_token_ids: frozenset[int]) -> Matcher:
        """Compiles a grammar for one sample, and blocks meanwhile. It is for callers that have no step loop."""
        compiled = self._compile(constraint)
        if isinstance(compiled, LoradockError):
            raise compiled
        return self._start(compiled, stop_token_ids)

    def _start(self, compiled: _Compiled, stop_token_ids: frozenset[int]) -> Matcher:
        return Matcher(compiled.matcher.deep_copy(), compiled.own, self._end_mark, stop_token_ids, compiled.limits)

    def masks(self, rows: list[int], matchers: list[Matcher]) -> Masks:
        """Returns the masks of these matchers, for these request rows."""
        bits = np.empty((len(matchers), self.mask_words), np.int32)
        start = time.perf_counter()
        self._fill(matchers, bits)
        if time.perf_counter() - start > _SLOW_STEP_SECONDS:
            self._steps_to_time = _TIMED_STEPS
        for matcher, mask in zip(matchers, bits, strict=True):
            matcher.complete(mask)
        return Masks(rows, bits)

    def _fill(self, matchers: list[Matcher], bits: np.ndarray) -> None:
        if self._steps_to_time:
            self._steps_to_time -= 1
            jobs = [self._timed_threads.submit(each.fill_timed, bits, index) for index, each in enumerate(matchers)]
            for job in jobs:
                job.result()
        else:
            inner = [(matcher.inner, index) for index, matcher in enumerate(matchers)]
            fill_next_token_bitmask_par(self._mask_threads, inner, bits)

    @cached_property
    def _mask_threads(self) -> LLExecutor:
        return LLExecutor(_count_mask_threads())

    @cached_property
    def _timed_threads(self) -> ThreadPoolExecutor:
        return ThreadPoolExecutor(_count_mask_threads(), "mask")

    def _compile(self, constraint: Constraint) -> _Compiled | LoradockError:
        if self._tokenizer is None:
            return FailedPrecondition(f"This model's answers cannot be constrained: {self._why_not}.", "NO_CONSTRAINTS")
        listed = ListedLimits.read(constraint.grammar)
        states = _LEXER_STATES + _STATES_PER_COUNTED_CHARACTER * listed.counted_length
        room = LLParserLimits(max_lexer_states=states, max_items_in_row=_ITEMS_IN_ROW, verbose_errors=False)
        matcher = LLMatcher(self._tokenizer, constraint.grammar, log_level=0, limits=room)
        matcher.compute_bitmask()  # the first mask builds the most states, and the samples' copies inherit them
        if matcher.is_error():
            return constraint_failed("The constraint cannot be served", matcher.get_error())
        limits = GrammarLimits.of(listed, self._lengths) if listed.roots else None
        if limits and PROBE[0] not in self._lengths.byte_tokens:
            return FailedPrecondition(
                "This model's strings cannot be held to a `maxLength`, since its tokenizer lacks the byte 0x01. "
                "Leave the keyword out.",
                "NO_CONSTRAINTS",
            )
        return _Compiled(matcher, OwnTokens(self._tokenizer, constraint.own_tokens), limits)

    @cached_property
    def _lengths(self) -> TokenLengths:
        assert self._tokenizer
        return TokenLengths(self._tokenizer)


def _count_mask_threads() -> int:
    return min(len(os.sched_getaffinity(0)), _MAX_MASK_THREADS)


def _tokenizer(tokenizer_json: str, end_mark: int) -> LLTokenizer:
    """Returns the tokenizer for llguidance.

    Every id that the base lacks becomes a special token, so that a grammar can name an adapter's token by its id.

    Each request has its own end tokens, so llguidance gets one that is beyond all real ids.
    """
    content = json.loads(tokenizer_json)
    added = content["added_tokens"]
    first_free = max([len(content["model"]["vocab"]), *(token["id"] + 1 for token in added)])
    options = {"special": True, "normalized": False, "single_word": False, "lstrip": False, "rstrip": False}
    prefix = token_hex(8)
    added += [{"id": id, "content": f"<{prefix}:{id}>", **options} for id in range(first_free, end_mark + 1)]
    if first_free > end_mark:
        raise ValueError(f"it has {first_free} tokens, more than the model")
    return LLTokenizer(json.dumps(content), eos_token=end_mark)
