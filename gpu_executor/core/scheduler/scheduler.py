"""Plans each step under one token budget, and applies its result.

Requests that are decoding go first, oldest first. The rest of the budget goes to prompts, in the queue's order.
"""

import math
from bisect import insort
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple

from gpu_executor.core.constraints.matcher import Matcher
from gpu_executor.core.runner.step import Chunk, EngineLimits, Result, StateMemory, Step, last_token_of
from gpu_executor.core.scheduler import shares
from gpu_executor.core.scheduler.claims import Claims
from gpu_executor.core.scheduler.kv_cache import KvCache
from gpu_executor.core.scheduler.pacing import Pacing
from gpu_executor.core.scheduler.prefixes import Prefix
from gpu_executor.core.scheduler.prompt_chunks import next_chunk
from gpu_executor.core.scheduler.queue import Group, Queue, Tenant, least_served_first
from gpu_executor.core.scheduler.request import NO_ROW, Request, State
from gpu_executor.core.scheduler.residency import Residency
from gpu_executor.core.scheduler.results import EndReason, Results
from gpu_executor.core.scheduler.slots import Slot
from gpu_executor.protocol import (
    AdapterKey,
    Counters,
    Ended,
    Event,
    Started,
    Submit,
    Tokens,
)
from gpu_executor.settings import EngineSettings
from loradock.errors import Internal, LoradockError
from loradock_kernels.table import NO_SLOT
from loradock_kernels.tuning import PAGE_TOKENS

# For the loops that every token takes: in Python 3.11, looking up an enum's member costs as much as a call.
_RUNNING = State.RUNNING
_ENDED = State.ENDED

_by_slot_and_row = attrgetter("slot", "row")


class Plan(NamedTuple):
    step: Step
    work: list[tuple[Request, Chunk]]


@dataclass(slots=True)
class _Draft:
    """A step while it is being planned."""

    budget: int  # tokens left
    work: list[tuple[Request, Chunk]] = field(default_factory=list)
    # A tenant has at most one: it starts no prompt before the last one is scheduled to its end.
    prefilling: dict[Tenant, Request] = field(default_factory=dict)
    admitting: bool = True
    kept_rows: int = 0
    # A request that waits for pages is passed only by those that leave their tenants less served than it would its
    # own. So a short prompt does not wait behind it, and short prompts cannot keep it waiting for ever.
    pass_limit: float = math.inf
    passed: set[Tenant] = field(default_factory=set)


class Scheduler:
    def __init__(
        self,
        settings: EngineSettings,
        limits: EngineLimits,
        residency: Residency,
        outbox: list[Event],
        counters: Counters,
        states: StateMemory | None = None,
    ) -> None:
        self._settings = settings
        self._limits = limits
        self._outbox = outbox
        self._counters = counters
        self._states = states
        self._residency = residency
        self._slots = residency.slots
        self.kv = KvCache(limits, settings.prefix_cache, shareable=states is None)
        self.queue = Queue()
        self.requests: dict[int, Request] = {}  # all that have not ended
        self.running: list[Request] = []  # oldest first
        self.num_constrained = 0  # of the requests that have not ended
        self._leaving: set[Request] = set()  # no longer running, but named by a step in flight
        self._free_rows = list(reversed(range(limits.max_batch)))
        self._results = Results(self.kv, outbox)
        self._claims = Claims(self.queue, residency, settings.slot_wait)
        self.pacing = Pacing()
        self._now = 0.0  # of the latest round

    def submit(self, submit: Submit, now: float, matcher: Matcher | None = None) -> None:
        request = self.queue.open(submit, now)
        request.matcher = matcher
        self._choose_angles(request)
        self.requests[request.id] = request
        if matcher is not None:
            self.num_constrained += 1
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
        for request in self.queue.waiting_for(adapter):
            self._end(request, "error", error)

    def schedule(self, now: float) -> Plan | None:
        self._now = now
        draft = _Draft(self._limits.max_step_tokens)
        self._displace(now)
        self._continue_decoding(draft)
        only_decoding = draft.work and not draft.prefilling
        if not only_decoding or self._slots.copying:
            self.pacing.disturb()
        if not self.pacing.skips_round(now):
            self._run_round(draft, now)
        return _plan(draft.work) if draft.work else None

    def _run_round(self, draft: _Draft, now: float) -> None:
        self._residency.begin(now)
        draft.kept_rows = self._claims.for_parked(len(self._free_rows), now)
        tenants = self.queue.contenders(draft.prefilling)
        self._run_prompts(draft, tenants.copy())
        self._claims.look_ahead(tenants, len(self._free_rows), now)
        for adapter, error in self._residency.end().items():
            self.fail_waiting(adapter, error)

    def collect(self, plan: Plan, result: Result) -> None:
        new = Tokens([], [], [], {})
        endings: list[tuple[Request, EndReason]] = []
        for request, chunk in plan.work:
            request.steps_in_flight -= 1
            # Whatever was computed past a request's end is dropped.
            reason = None if request.state is _ENDED else self._results.apply(request, chunk, result, new)
            if reason:
                endings.append((request, reason))
            elif request.state is not _RUNNING:
                self._release_if_due(request)
        if new.request_ids:
            self._outbox.append(new)
        for request, reason in endings:
            self._end(request, reason, _failure(request) if reason == "error" else None)

    def _continue_decoding(self, draft: _Draft) -> None:
        """Every token passes through this loop, so it keeps the books itself and does not call `_add`."""
        rope_switch = self._limits.rope_switch
        for request in self.running.copy():
            if request.state is not _RUNNING:
                continue
            if not request.has_drawn:
                draft.prefilling[request.tenant] = request
                # With a window, a prompt runs out of pages if those behind it were shared, and did not come free.
                if not request.steps_in_flight and request.num_scheduled_tokens == self.kv.capacity(request):
                    self._grow(draft, request)
                continue
            position = request.num_scheduled_tokens
            last_token_in_flight = position == request.max_length - 1
            if last_token_in_flight or draft.budget == 0:
                continue
            if position == rope_switch and not request.rope_offset:  # all its keys must be made again
                self._preempt(request)
                continue
            if position == len(request.pages) * PAGE_TOKENS and not self._grow(draft, request):
                continue
            on_device = position == len(request.tokens)
            token = last_token_of(request.row) if on_device else request.tokens[position]
            slot = request.slot.index if request.slot else NO_SLOT
            chunk = Chunk(
                slot,
                request.row,
                position,
                (token,),
                request.pages,
                request.sampling,
                window_pages=request.window_pages,
                rope_offset=request.rope_offset,
            )
            draft.work.append((request, chunk))
            draft.budget -= 1
            request.num_scheduled_tokens += 1
            request.steps_in_flight += 1
            request.tenant.served += 1

    def _grow(self, draft: _Draft, request: Request) -> bool:
        """Gives the request one more page, preempting others for it if need be."""
        while not self.kv.can_grow(request):
            draft.admitting = False
            if self._leaving:  # they free their pages by the next round
                return False
            self._preempt(shares.victim_for_growth(self.running))
            if request.state is not _RUNNING:
                return False
        self.kv.grow(request)
        return True

    def _run_prompts(self, draft: _Draft, tenants: list[Tenant]) -> None:
        """Gives the budget, a prompt at a time, to whichever tenant was served least."""
        while tenants and (draft.admitting or draft.prefilling):
            tenant = tenants.pop(0)
            request = draft.prefilling.pop(tenant, None)
            if request is not None and request.state is _RUNNING:
                if draft.budget:
                    self._add_prompt_chunk(draft, request)
            elif draft.admitting and tenant.ready:
                self._try_to_admit(draft, tenant.ready[0])
            if draft.budget == 0:
                return
            if draft.admitting and tenant.ready and tenant not in draft.passed:
                insort(tenants, tenant, key=least_served_first)

    def _add_prompt_chunk(self, draft: _Draft, request: Request) -> None:
        limit = min(request.num_scheduled_tokens + draft.budget, self.kv.capacity(request))
        _add(draft, request, next_chunk(request, limit))
        # An Activated LoRA's own tokens follow the base's in the same step, in the place of a request that is not
        # there. Scores and recurrent states go by row, so with either they wait for the next.
        is_by_row = request.prompt_logprobs is not None or self._states is not None
        at_invocation = request.num_scheduled_tokens == request.adapter_from < limit
        if at_invocation and not is_by_row and len(self._free_rows) > draft.kept_rows:
            draft.kept_rows += 1
            _add(draft, request, next_chunk(request, limit))
        if not request.has_drawn:  # its tenant's other prompts wait behind it
            draft.passed.add(request.tenant)

    def _try_to_admit(self, draft: _Draft, group: Group) -> None:
        """A request that lacks a row or pages starts to take them from a tenant that has more than its share, and
        its own tenant's others wait behind it. One that lacks only its slot is passed over."""
        request = group.first
        if _served_after(request) >= draft.pass_limit:
            draft.passed.add(request.tenant)
            return
        # Each decoding request takes a token of every step, so a budget that they use up is like a full batch.
        has_row = len(self._free_rows) > draft.kept_rows and draft.budget > 0
        victim = None
        if not has_row and len(self.queue.tenants) > 1:
            victim = shares.victim_for_row(self.running, request.tenant)
        if not has_row and victim is None:
            draft.admitting = False
            return

        slot = None
        if group.adapter is not None:
            self._residency.claim(group.adapter)
            slot = self._slots.resident.get(group.adapter)
            if slot is None or not self._residency.admits(slot, group.has_slot_turn):
                self.queue.park(group, self._now)
                return

        if victim is not None:
            draft.admitting = False
            if not self._leaving:
                self._preempt(victim)
            return

        prefix = self.kv.prefixes.find(request)
        # A page to spare for each running request, or this one would be preempted again at once.
        if shortage := self.kv.shortage(request, prefix, spare=len(self.running)):
            self._wait_for_pages(draft, request, shortage)
            return
        self._admit(group, slot, prefix)
        self._add_prompt_chunk(draft, request)

    def _wait_for_pages(self, draft: _Draft, request: Request, shortage: shares.Shortage) -> None:
        if len(self.queue.tenants) == 1:
            draft.admitting = False
            return
        victims = shares.victims_for_pages(self.running, self._leaving, request.tenant, shortage)
        if victims is None:
            draft.pass_limit = min(draft.pass_limit, _served_after(request))
            draft.passed.add(request.tenant)
            return
        draft.admitting = False  # the pages that come free are this request's
        for victim in victims:
            self._preempt(victim)

    def _admit(self, group: Group, slot: Slot | None, prefix: Prefix) -> None:
        request = group.first
        self.kv.admit(request, prefix)
        self.queue.admit(group)
        self.pacing.disturb()
        self.running.append(request)
        request.state = State.RUNNING
        request.row = self._free_rows.pop()
        request.has_drawn = False
        request.slot = slot
        if slot is not None:
            slot.holders += 1
            self._slots.touch(slot.key)
        if not request.started:
            request.started = True
            queue_seconds = self._now - request.arrived
            slot_seconds = max(group.slot_missing_until - request.arrived, 0.0)
            self._outbox.append(Started(request.id, request.num_scheduled_tokens, queue_seconds, slot_seconds))

    def _displace(self, now: float) -> None:
        """Preempts the requests of slots that were seized, or have had their time to drain. In the second case each
        first gets at least one token, or two long prompts could displace each other for ever."""
        for slot in self._residency.closed:
            seized = slot in self._residency.seized
            drained = slot.closed_at is not None and now - slot.closed_at >= self._settings.slot_drain
            if not (seized or drained):
                continue
            self.queue.end_slot_turns(slot.key)
            for request in [request for request in self.running if request.slot is slot]:
                if seized or request.has_drawn:
                    self._preempt(request)

    def _preempt(self, request: Request) -> None:
        self._counters.preemptions += 1
        self._leave(request, State.PREEMPTED)

    def _end(self, request: Request, reason: EndReason, error: LoradockError | None = None) -> None:
        del self.requests[request.id]
        if request.matcher is not None:
            self.num_constrained -= 1
        self._outbox.append(Ended(request.id, reason, error))
        if request.state is State.WAITING:
            self.queue.remove(request)
            request.state = State.ENDED
        else:
            self._leave(request, State.ENDED)
        self.queue.close(request)

    def _leave(self, request: Request, state: State) -> None:
        if request.state is State.RUNNING:
            self.running.remove(request)
        request.state = state
        self._leaving.add(request)
        self._release_if_due(request)

    def _release_if_due(self, request: Request) -> None:
        """The one place where a row with its state, pages and a slot are given back."""
        if request.steps_in_flight:
            return
        self._leaving.remove(request)
        self.pacing.disturb()
        if self._states is not None:
            self._states.clear(request.row)
        self._free_rows.append(request.row)
        request.row = NO_ROW
        self.kv.release(request)
        slot = request.slot
        request.slot = None
        if slot is not None:
            slot.holders -= 1
            self._slots.touch(slot.key)
        if request.state is State.PREEMPTED:
            self._requeue(request, lost_slot=slot in self._residency.closed)

    def _requeue(self, request: Request, lost_slot: bool) -> None:
        request.state = State.WAITING
        if request.prompt_logprobs:
            request.prompt_logprobs = []
            request.prompt_candidates = []
        self._choose_angles(request)
        group = self.queue.add(request)
        if lost_slot:  # its wait for a slot starts now, and not when a row is next free
            self.queue.park(group, self._now)

    def _choose_angles(self, request: Request) -> None:
        switch = self._limits.rope_switch
        if 0 < switch < len(request.tokens) and not request.rope_offset:
            request.rope_offset = switch
            request.page_hashes = []


def _add(draft: _Draft, request: Request, chunk: Chunk) -> None:
    if not (num_tokens := len(chunk.ids)):
        return
    request.has_drawn = chunk.sampling is not None
    draft.work.append((request, chunk))
    draft.budget -= num_tokens
    request.num_scheduled_tokens += num_tokens
    request.steps_in_flight += 1
    request.tenant.served += num_tokens


def _served_after(request: Request) -> int:
    return request.tenant.served + len(request.tokens)


def _plan(work: list[tuple[Request, Chunk]]) -> Plan:
    special = [
        slot
        for request, chunk in work
        if (slot := request.slot) and (slot.extras or slot.experts) and chunk.slot != NO_SLOT
    ]
    extras = any(slot.extras for slot in special)
    experts = any(slot.experts for slot in special)
    chunks = sorted([chunk for _, chunk in work], key=_by_slot_and_row)
    return Plan(Step(chunks, extras, experts), work)


def _failure(request: Request) -> LoradockError:
    if request.matcher is not None and request.matcher.error:
        return request.matcher.error
    return Internal(
        "The model's logits for this request are not finite. The adapter's weights may be too large; in float16, "
        "serving with --dtype bfloat16 may help.",
        "NOT_FINITE",
    )
