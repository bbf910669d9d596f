"""Plans each step under one token budget, and applies its result. Running requests go first, oldest first."""

import math
from array import array
from typing import Literal, NamedTuple

from gpu_executor.engine.messages import AdapterKey, Counters, Ended, Event, PromptLogprobs, Started, Submit, Tokens
from gpu_executor.engine.pages import Pages, extend_hashes
from gpu_executor.engine.request import Request, State
from gpu_executor.engine.residency import Residency
from gpu_executor.engine.settings import EngineSettings
from gpu_executor.engine.slots import Slot
from gpu_executor.runtime.step import Chunk, History, Limits, Result, Step, pages_for
from loradock.errors import Internal, LoradockError
from loradock_kernels.table import NO_SLOT
from loradock_kernels.tuning import PAGE_TOKENS

# Requests beyond the free rows whose adapters are loaded ahead, so that a row never stands empty during a copy.
_LOOKAHEAD = 8
# For the loops that every token takes: in Python 3.11, looking up an enum's member costs as much as a call.
_RUNNING, _ENDED = State.RUNNING, State.ENDED


class Plan(NamedTuple):
    step: Step
    work: list[tuple[Request, Chunk]]


class Scheduler:
    def __init__(
        self, settings: EngineSettings, limits: Limits, residency: Residency, outbox: list[Event], counters: Counters
    ) -> None:
        self._settings, self._limits, self._outbox, self._counters = settings, limits, outbox, counters
        self._residency, self._slots = residency, residency.slots
        self.pages = Pages(limits.kv_pages)
        self.requests: dict[int, Request] = {}  # all that have not ended
        self.waiting: list[Request] = []
        self.running: list[Request] = []  # oldest first
        self._free_rows = list(reversed(range(limits.max_batch)))

    def submit(self, submit: Submit, now: float) -> None:
        request = self.requests[submit.request_id] = Request(submit, now)
        self.waiting.append(request)
        if submit.adapter is None:
            return
        if submit.adapter in self._slots.resident:
            self._counters.slot_hits += 1
            self._slots.touch(submit.adapter)
        else:
            self._counters.slot_misses += 1

    def cancel(self, request_id: int) -> None:
        if request := self.requests.get(request_id):
            self._end(request, "cancelled")

    def fail_waiting(self, adapter: AdapterKey, error: LoradockError) -> None:
        for request in [request for request in self.waiting if request.adapter == adapter]:
            self._end(request, "error", error)

    def schedule(self, now: float) -> Plan | None:
        self._displace(now)
        work: list[tuple[Request, Chunk]] = []
        budget = self._continue_running(work)
        self._residency.begin(now)
        self._admit_waiting(work, budget, now)
        for adapter, error in self._residency.end().items():
            self.fail_waiting(adapter, error)
        if not work:
            return None
        special = [slot for request, _ in work if (slot := request.slot) and (slot.extras or slot.experts)]
        extras = any(slot.extras for slot in special)
        experts = any(slot.experts for slot in special)
        # Chunks sort by slot, then by row, which is unique.
        return Plan(Step(sorted([chunk for _, chunk in work]), extras, experts), work)

    def collect(self, plan: Plan, result: Result) -> None:
        new = Tokens([], [], [], {})
        endings: list[tuple[Request, Literal["stop", "length", "error"]]] = []
        for request, chunk in plan.work:
            request.steps_in_flight -= 1
            # Whatever was computed past a request's end is dropped.
            if request.state is not _ENDED and (reason := self._apply(request, chunk, result, new)):
                endings.append((request, reason))
            elif request.state is not _RUNNING:
                self._release_if_due(request)
        if new.request_ids:
            self._outbox.append(new)
        for request, reason in endings:
            self._end(request, reason, _not_finite() if reason == "error" else None)

    def _apply(
        self, request: Request, chunk: Chunk, result: Result, new: Tokens
    ) -> Literal["stop", "length", "error"] | None:
        if chunk.targets and request.prompt_logprobs is not None:
            request.prompt_logprobs += result.targets[chunk.row]
        if chunk.sampling is None:
            self._publish(request, chunk)
            return None
        token, logprob = result.tokens[chunk.row]
        if not math.isfinite(logprob) or (request.prompt_logprobs and not math.isfinite(sum(request.prompt_logprobs))):
            self.pages.withdraw(request.pages)
            return "error"
        self._publish(request, chunk)
        if request.prompt_logprobs is not None:
            self._outbox.append(PromptLogprobs(request.id, request.prompt_logprobs))
            request.prompt_logprobs = None
        request.tokens.append(token)
        new.request_ids.append(request.id)
        new.token_ids.append(token)
        new.logprobs.append(logprob)
        if chunk.sampling.top_logprobs:
            new.top[request.id] = result.top[chunk.row]
        if token in chunk.sampling.stop_token_ids:
            return "stop"
        return "length" if len(request.tokens) == request.max_length else None

    def _publish(self, request: Request, chunk: Chunk) -> None:
        full = (chunk.position + len(chunk.ids)) // PAGE_TOKENS
        if full > request.num_published_pages and self._settings.prefix_cache:
            full = min(full, request.cacheable_length // PAGE_TOKENS)
            extend_hashes(request.page_hashes, request.cache_salt, request.tokens, full)
            for index in range(request.num_published_pages, full):
                self.pages.publish(request.pages[index], request.page_hashes[index])
            request.num_published_pages = full

    def _continue_running(self, work: list[tuple[Request, Chunk]]) -> int:
        """Returns the budget that is left for new requests: none while a running one lacks a page."""
        budget, short = self._limits.max_step_tokens, False
        for request in list(self.running):
            if budget == 0 or request.state is not _RUNNING:
                continue
            if request.num_scheduled_tokens == request.max_length - 1:  # its last token is being drawn
                continue
            if request.num_scheduled_tokens == len(request.pages) * PAGE_TOKENS:
                short |= self.pages.available == 0
                if not self._grow(request):
                    continue
            budget -= self._add_chunk(work, request, budget)
        return 0 if short else budget

    def _grow(self, request: Request) -> bool:
        """Gives the request one more page, preempting the youngest requests for it if need be."""
        while (page := self.pages.take(1)) is None:
            # A request that has left but is named by the step in flight will free its pages by the next round.
            if len(self.running) + len(self._free_rows) < self._limits.max_batch:
                return False
            self._counters.preemptions += 1
            self._leave(self.running[-1], State.PREEMPTED)
            if request.state is not State.RUNNING:
                return False
        request.pages.extend(page)
        return True

    def _add_chunk(self, work: list[tuple[Request, Chunk]], request: Request, budget: int) -> int:
        tokens, position = request.tokens, request.num_scheduled_tokens
        ids = tokens[position : position + budget] or [~request.row]
        end = request.num_scheduled_tokens = position + len(ids)
        sampling = history = None
        if end >= len(tokens):
            sampling = request.sampling
            if not request.has_drawn and sampling.penalizes:
                history = History(tokens[: request.prompt_length], tokens[request.prompt_length :])
            request.has_drawn = True
        targets = () if request.prompt_logprobs is None else tokens[position + 1 : end + 1]
        slot = request.slot.index if request.slot else NO_SLOT
        work.append((request, Chunk(slot, request.row, position, ids, request.pages, sampling, history, targets)))
        request.steps_in_flight += 1
        return len(ids)

    def _admit_waiting(self, work: list[tuple[Request, Chunk]], budget: int, now: float) -> None:
        """Rows, pages and budget go strictly in order. A request that lacks only its slot is passed over."""
        spare_rows = len(self._free_rows)
        admitting = spare_rows > 0 and budget > 0
        for request in list(self.waiting):
            if not admitting and spare_rows <= -_LOOKAHEAD:
                break
            slot = None
            if request.adapter is not None:
                since = request.passed_over_at
                overdue = since is not None and now - since >= self._settings.slot_wait
                slot = self._residency.claim(request.adapter, overdue, may_load=overdue or spare_rows > -_LOOKAHEAD)
                if slot is None or slot.loading:
                    request.slot_missing_until = now
                    if since is None and spare_rows > 0 and request.adapter not in self._slots.resident:
                        request.passed_over_at = now
                    spare_rows -= slot is not None or not admitting
                    continue
            spare_rows -= 1
            admitting = admitting and self._admit(request, slot, now)
            if admitting:
                budget -= self._add_chunk(work, request, budget)
                admitting = bool(self._free_rows) and budget > 0

    def _admit(self, request: Request, slot: Slot | None, now: float) -> bool:
        shared: list[int] = []
        if self._settings.prefix_cache and request.prompt_logprobs is None:
            reusable = (len(request.tokens) - 1) // PAGE_TOKENS  # the last token must run, for its logits
            extend_hashes(request.page_hashes, request.cache_salt, request.tokens, reusable)
            shared = self.pages.match(request.page_hashes[:reusable])
        # A page to spare for each running request, or this one would be preempted again at once.
        pages = self.pages.take(pages_for(len(request.tokens)) - len(shared), shared, spare=len(self.running))
        if pages is None:
            return False
        self.waiting.remove(request)
        self.running.append(request)
        request.state, request.row, request.pages = State.RUNNING, self._free_rows.pop(), array("i", pages)
        request.num_published_pages, request.num_scheduled_tokens = len(shared), len(shared) * PAGE_TOKENS
        request.slot, request.has_drawn, request.passed_over_at = slot, False, None
        if slot is not None:
            slot.holders += 1
            slot.closed_at = None  # it claimed first, so it gets the whole time to finish
            self._slots.touch(slot.key)
        if not request.started:
            request.started = True
            waits = now - request.arrived, request.slot_missing_until - request.arrived
            self._outbox.append(Started(request.id, request.num_scheduled_tokens, *waits))
        return True

    def _displace(self, now: float) -> None:
        """Preempts the requests of slots that have had their time to drain. Each first gets at least one token, or
        two long prompts could displace each other for ever."""
        for slot in self._residency.closed:
            if slot.closed_at is not None and now - slot.closed_at >= self._settings.slot_drain:
                for request in [request for request in self.running if request.slot is slot and request.has_drawn]:
                    self._counters.preemptions += 1
                    self._leave(request, State.DISPLACED)

    def _end(
        self,
        request: Request,
        reason: Literal["stop", "length", "cancelled", "error"],
        error: LoradockError | None = None,
    ) -> None:
        del self.requests[request.id]
        self._outbox.append(Ended(request.id, reason, error))
        if request.state is State.WAITING:
            self.waiting.remove(request)
            request.state = State.ENDED
        else:
            self._leave(request, State.ENDED)

    def _leave(self, request: Request, state: State) -> None:
        if request.state is State.RUNNING:
            self.running.remove(request)
        request.state = state
        self._release_if_due(request)

    def _release_if_due(self, request: Request) -> None:
        """The one place where a row, pages and a slot are given back."""
        if request.steps_in_flight:
            return
        self._free_rows.append(request.row)
        self.pages.release(request.pages)
        if request.slot is not None:
            request.slot.holders -= 1
            self._slots.touch(request.slot.key)
        request.row, request.pages, request.slot = -1, array("i"), None
        if request.state is not State.ENDED:
            self.waiting.insert(0 if request.state is State.PREEMPTED else len(self.waiting), request)
            request.state = State.WAITING
            if request.prompt_logprobs:
                request.prompt_logprobs = []


def _not_finite() -> LoradockError:
    return Internal(
        "The model's logits for this request are not finite. The adapter's weights may be too large; in float16, "
        "serving with --dtype bfloat16 may help.",
        "NOT_FINITE",
    )
