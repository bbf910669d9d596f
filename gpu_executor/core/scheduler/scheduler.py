"""Plans each step under one token budget, and applies the step's result.

Decoding requests go first, oldest first. The rest of the budget goes to prefills, in the queue's order. What is left
may go to drafted tokens. A step is planned while the one before it is still on the device, so a request can have tokens
in flight.
"""

import math
from bisect import insort
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, islice
from operator import attrgetter
from typing import NamedTuple

from gpu_executor.core.constraints.matcher import Matcher
from gpu_executor.core.constraints.token_filter import TokenFilter
from gpu_executor.core.runner.step import Chunk, EngineLimits, Result, Step, last_token_of
from gpu_executor.core.scheduler import preemption
from gpu_executor.core.scheduler.cache_groups import Shortage
from gpu_executor.core.scheduler.image_features import ImageFeatures
from gpu_executor.core.scheduler.kv_manager import CachedPrefix, KvManager
from gpu_executor.core.scheduler.prompt_images import PromptImages
from gpu_executor.core.scheduler.queue import Group, Queue, least_served_first
from gpu_executor.core.scheduler.request import NO_ROW, Request, State, Tenant, not_finite
from gpu_executor.core.scheduler.slot_manager import LOOKAHEAD, SlotManager
from gpu_executor.core.scheduler.slot_pool import Slot
from gpu_executor.core.speculation.speculator import Speculator
from gpu_executor.protocol import AdapterKey, Counters, Drafted, Ended, EndReason, Event, Started, Submit, Tokens
from loradock.errors import FailedPrecondition, LoradockError
from loradock_kernels.table import NO_SLOT
from loradock_kernels.tuning import PAGE_TOKENS

# For the loops that every token takes: in Python 3.11, looking up an enum's member costs as much as a call.
_RUNNING = State.RUNNING
_ENDED = State.ENDED

_by_slot_and_row = attrgetter("slot", "row")


class ScheduledStep(NamedTuple):
    step: Step
    work: list[tuple[Request, Chunk]]
    has_prefill: bool
    has_drafts: bool
    num_tokens: int


@dataclass(slots=True)
class _StepBuilder:
    """A step while it is being planned."""

    budget: int  # tokens left
    has_prefill: bool = False
    has_drafts: bool = False
    has_images: bool = False
    work: list[tuple[Request, Chunk]] = field(default_factory=list)
    # A tenant has at most one prefill under way: it starts none before the last one is scheduled to its end.
    prefilling: dict[Tenant, Request] = field(default_factory=dict)
    admitting: bool = True
    reserved_rows: int = 0  # free rows that no request may be admitted to
    # A request that waits for pages is passed only by those that leave their tenants less served than it would leave
    # its own. So a short prompt does not wait behind it, and short prompts cannot keep it waiting for ever.
    pass_limit: float = math.inf
    passed: set[Tenant] = field(default_factory=set)

    def add_prefill(self, request: Request, chunk: Chunk) -> None:
        if num_tokens := len(chunk.ids):
            self.work.append((request, chunk))
            self.has_prefill = True
            self.has_images |= chunk.images is not None
            self.budget -= num_tokens
            request.is_decoding = chunk.position + num_tokens == len(request.tokens)
            request.num_in_flight_tokens += num_tokens
            request.tenant.num_served_tokens += num_tokens

    def build(self, max_step_tokens: int) -> ScheduledStep:
        special = [
            slot
            for request, chunk in self.work
            if (slot := request.slot) and (slot.extras or slot.experts) and chunk.slot != NO_SLOT
        ]
        extras = any(slot.extras for slot in special)
        experts = any(slot.experts for slot in special)
        chunks = sorted([chunk for _, chunk in self.work], key=_by_slot_and_row)
        step = Step(chunks, extras, experts, self.has_images)
        return ScheduledStep(step, self.work, self.has_prefill, self.has_drafts, max_step_tokens - self.budget)


class _RoundPacer:
    """Lets a step skip its round of admissions. With a long queue and a full batch, most would repeat the last."""

    # A round may need one more to act on what it found, as when it parks a request that the next one claims for.
    QUIET_ROUNDS = 2
    # Waits run out and tenants' quotas shift with no event to say so. These two bound how late that is noticed.
    MAX_SKIPPED = 3
    MAX_SKIPPED_SECONDS = 0.05

    def __init__(self) -> None:
        self.quiet_rounds = 0
        self._skipped = 0
        self._last_round_at = 0.0

    def skips_round(self, now: float) -> bool:
        is_recent = self._skipped < self.MAX_SKIPPED and now - self._last_round_at < self.MAX_SKIPPED_SECONDS
        if self.quiet_rounds >= self.QUIET_ROUNDS and is_recent:
            self._skipped += 1
            return True
        self.quiet_rounds += 1
        self._skipped = 0
        self._last_round_at = now
        return False


class Scheduler:
    def __init__(
        self,
        limits: EngineLimits,
        queue: Queue,
        slots: SlotManager,
        kv: KvManager,
        outbox: list[Event],
        counters: Counters,
        images: ImageFeatures | None = None,
    ) -> None:
        self.images = images
        self.queue = queue
        self.slots = slots
        self.kv = kv
        self.speculator = Speculator(limits.rope_switch, kv.states is not None) if limits.spare_samples else None
        self.requests: dict[int, Request] = {}  # all that have not ended
        self.running: list[Request] = []  # oldest first
        self.num_masked = 0  # how many of `requests` need a token mask
        self._limits = limits
        self._outbox = outbox
        self._counters = counters
        self._leaving: set[Request] = set()  # no longer running, but named by a step in flight
        self._free_rows = list(reversed(range(limits.max_batch)))
        self._pacer = _RoundPacer()
        self._last_filter: TokenFilter | None = None  # of the latest request
        self._now = 0.0  # when the latest step was planned

    def submit(self, submit: Submit, now: float, matcher: Matcher | None = None) -> None:
        request = self.queue.open(submit, now)
        request.matcher = matcher
        request.token_filter = self._last_filter = TokenFilter.of(submit.sampling, self._last_filter)
        if submit.images and self.images:
            request.images = PromptImages(submit.images, request.prompt_length, self.images.tower.vision)
            request.answer_rope_offset = request.images.rope_shift(request.prompt_length)
        self._choose_rope_table(request)
        if self.speculator:
            self.speculator.open(request)
        self.requests[request.id] = request
        self.num_masked += request.is_masked
        if submit.adapter is not None:
            self.slots.count_request(submit.adapter)
        if request.images and request.images.longest_two_way_run > self._limits.longest_chunk:
            self._end(request, "error", _run_too_long(request.images.longest_two_way_run, self._limits))
        self.wake()

    def cancel(self, request_id: int, answer_length: int) -> None:
        if request := self.requests.get(request_id):
            if self.speculator:
                self.speculator.learn(request, answer_length)
            self._end(request, "cancelled")

    def fail_waiting(self, adapter: AdapterKey, error: LoradockError) -> None:
        """Ends the requests that wait for this adapter."""
        for request in self.queue.waiting_for(adapter):
            self._end(request, "error", error)

    def wake(self) -> None:
        """Makes the next steps run their rounds of admissions, because something has happened."""
        self._pacer.quiet_rounds = 0

    # Planning a step

    def schedule(self, now: float) -> ScheduledStep | None:
        """Returns the next step, or None if no request can advance."""
        self._now = now
        step = _StepBuilder(self._limits.max_step_tokens)
        if self.images:
            self.images.start_step()
        for request in self.slots.displaced(self.running, now):
            self._preempt(request)
        self._schedule_decodes(step)
        num_decodes = len(step.work)
        if not step.work or step.prefilling or self.slots.is_copying:
            self.wake()
        if not self._pacer.skips_round(now):
            refused = self.slots.run_round(now, len(self._free_rows), partial(self._schedule_prefills, step))
            for adapter, error in refused.items():
                self.fail_waiting(adapter, error)
        if self.speculator and num_decodes:
            self._schedule_drafts(step, self.speculator, num_decodes)
        return step.build(self._limits.max_step_tokens) if step.work else None

    def _schedule_decodes(self, step: _StepBuilder) -> None:
        """Adds one token of each decoding request. Every token passes through this loop, so it makes few calls."""
        rope_switch = self._limits.rope_switch
        for request in self.running.copy():
            if request.state is not _RUNNING:  # an earlier request has just preempted it
                continue
            kv = request.kv
            position = request.num_computed_tokens + request.num_in_flight_tokens
            if not request.is_decoding:
                step.prefilling[request.tenant] = request
                # With a window, a prefill runs out of pages if those behind it were shared and did not come free.
                if position == kv.capacity and not request.num_in_flight_tokens:
                    self._grow(step, request)
                continue
            # A recurrent state has not taken in the drafts that the last step accepted, so those come again.
            ids = request.tokens[position:] or (last_token_of(request.row),)
            last = position + len(ids) - 1
            is_last_token_in_flight = last >= request.max_length - 1
            if is_last_token_in_flight or step.budget < len(ids):
                continue
            if last == rope_switch and not request.rope_offset:  # all its keys must be computed again
                self._preempt(request)
                continue
            if last == kv.capacity and not self._grow(step, request):
                continue
            slot = request.slot.index if request.slot else NO_SLOT
            chunk = Chunk(
                slot,
                request.row,
                position,
                ids,
                kv.page_table,
                request.sampling,
                None,
                kv.window_page_table,
                request.answer_rope_offset,
                None,
                kv.state_route,
            )
            step.work.append((request, chunk))
            step.budget -= len(ids)
            request.num_in_flight_tokens += len(ids)
            request.tenant.num_served_tokens += 1

    def _schedule_drafts(self, step: _StepBuilder, speculator: Speculator, num_decodes: int) -> None:
        """Lengthens the step's first chunks, which decode, by drafts. No request is preempted for their pages."""
        limits = self._limits
        narrow_room = min(limits.max_batch - len(step.work), step.budget)
        num_tokens = limits.max_step_tokens - step.budget
        room = max(narrow_room, min(limits.max_samples - num_tokens, step.budget))
        drafts = speculator.plan([request for request, _ in step.work[:num_decodes]], room, narrow_room)
        for index, (request, chunk) in enumerate(step.work[:num_decodes] if drafts else ()):
            if (tokens := drafts.get(request)) is None or request.state is not _RUNNING:
                continue
            del tokens[self.kv.grow_for_drafts(request, len(tokens), spare=len(self.running)) :]
            if request.matcher is not None:
                request.matchers_ahead = request.matcher.after_each(tokens)
                del tokens[len(request.matchers_ahead) :]
            step.work[index] = request, chunk.with_drafts(tokens)
            step.has_drafts |= bool(tokens)
            step.budget -= len(tokens)
            request.num_in_flight_tokens += len(tokens)

    def _grow(self, step: _StepBuilder, request: Request) -> bool:
        """Gives the request one more page, and preempts others for it if need be. Returns whether it has one."""
        while not self.kv.grow(request):
            step.admitting = False
            if self._leaving:  # they free their pages by the next step
                return False
            self._preempt(preemption.victim_for_growth(self.running))
            if request.state is not _RUNNING:
                return False
        return True

    def _schedule_prefills(self, step: _StepBuilder, reserved_rows: int) -> Iterable[Group]:
        """Spends the budget, one prompt at a time, on the tenant that was served least. Returns who is next in line."""
        step.reserved_rows = reserved_rows
        contenders = self.queue.contenders(step.prefilling)
        queues = contenders.copy()
        while queues and (step.admitting or step.prefilling):
            queue = queues.pop(0)
            request = step.prefilling.pop(queue.tenant, None)
            if request is not None and request.state is _RUNNING:
                if step.budget:
                    self._add_prefill(step, request)
            elif step.admitting and queue.ready:
                self._try_to_admit(step, queue.ready[0])
            if step.budget == 0:
                break
            if step.admitting and queue.ready and queue.tenant not in step.passed:
                insort(queues, queue, key=least_served_first)
        return islice(chain.from_iterable(queue.ready for queue in contenders), len(self._free_rows) + LOOKAHEAD)

    def _add_prefill(self, step: _StepBuilder, request: Request) -> None:
        limit = min(request.num_scheduled_tokens + step.budget, request.kv.capacity)
        if request.images and (limit := self._limit_by_images(step, request, limit)) <= request.num_scheduled_tokens:
            step.passed.add(request.tenant)
            self.wake()
            return
        step.add_prefill(request, self.kv.next_prefill_chunk(request, limit))
        # An Activated LoRA's own tokens follow the base's in the same step, as a second chunk in the place of a free
        # row. Readouts are kept by row and a state is read before it is written, so those wait for the next step.
        is_at_invocation = request.num_scheduled_tokens == request.adapter_from < limit
        takes_one_chunk = request.prompt_output is not None or self.kv.states is not None
        if is_at_invocation and not takes_one_chunk and len(self._free_rows) > step.reserved_rows:
            step.reserved_rows += 1
            step.add_prefill(request, self.kv.next_prefill_chunk(request, limit))
        if not request.is_decoding:  # its tenant's other prompts wait behind it
            step.passed.add(request.tenant)

    def _limit_by_images(self, step: _StepBuilder, request: Request, limit: int) -> int:
        """Returns how far the request's chunk can go: up to an image that has to wait for a later step."""
        assert self.images is not None and request.images is not None
        start = request.num_scheduled_tokens
        if run := request.images.run_cut_at(limit):
            limit = run.start
            if run.start == start and len(run) > step.budget:
                step.admitting = False  # so that some step has room for it
            elif run.start == start and not request.num_in_flight_tokens:  # it lacks a window's pages
                while request.kv.capacity < run.stop and self._grow(step, request):
                    pass
                limit = run.stop if request.state is _RUNNING and request.kv.capacity >= run.stop else 0
        try:
            return self.images.hold_until(request, limit)
        except LoradockError as error:
            self._end(request, "error", error)
            return 0

    def _try_to_admit(self, step: _StepBuilder, group: Group) -> None:
        """Starts the group's first request if it can have a row, a slot and pages.

        A request that lacks a row or pages begins to take them from a tenant that holds more than its quota, and its
        own tenant's other requests wait behind it. A request that lacks only its slot is passed over.
        """
        request = group.first
        if _served_after(request) >= step.pass_limit:
            step.passed.add(request.tenant)
            return
        # Each decoding request takes a token of every step, so a budget that they use up is like a full batch.
        has_row = len(self._free_rows) > step.reserved_rows and step.budget > 0
        victim = None
        if not has_row and len(self.queue.tenants) > 1:
            victim = preemption.victim_for_row(self.running, request.tenant)
        if not has_row and victim is None:
            step.admitting = False
            return

        slot = None
        if group.adapter is not None and (slot := self.slots.slot_for(group)) is None:
            self.queue.park(group, self._now)
            return

        if victim is not None:
            step.admitting = False
            if not self._leaving:
                self._preempt(victim)
            return

        if (prefix := self.kv.find_prefix(request)) is None:
            step.passed.add(request.tenant)
            self.wake()
            return
        # A page must stay spare for each running request, or this one would be preempted again at once.
        if shortage := self.kv.shortage(request, prefix, spare=len(self.running)):
            self._wait_for_pages(step, request, shortage)
            return
        self._admit(group, slot, prefix)
        self._add_prefill(step, request)

    def _wait_for_pages(self, step: _StepBuilder, request: Request, shortage: Shortage) -> None:
        if len(self.queue.tenants) == 1:
            step.admitting = False
            return
        victims = preemption.victims_for_pages(self.running, self._leaving, request.tenant, shortage)
        if victims is None:
            step.pass_limit = min(step.pass_limit, _served_after(request))
            step.passed.add(request.tenant)
            return
        step.admitting = False  # the pages that come free are this request's
        for victim in victims:
            self._preempt(victim)

    def _admit(self, group: Group, slot: Slot | None, prefix: CachedPrefix) -> None:
        request = group.first
        self.queue.admit(group)
        self.running.append(request)
        self.wake()
        request.state = State.RUNNING
        request.row = self._free_rows.pop()
        request.slot = slot
        if slot is not None:
            self.slots.hold(slot)
        self.kv.allocate(request, prefix)
        request.num_computed_tokens = prefix.num_tokens
        if not request.started:
            request.started = True
            queue_seconds = self._now - request.arrived_at
            slot_seconds = max(group.slot_missing_until - request.arrived_at, 0.0)
            self._outbox.append(Started(request.id, request.num_computed_tokens, queue_seconds, slot_seconds))

    # Applying a step's result

    def collect(self, scheduled: ScheduledStep, result: Result) -> None:
        """Hands a finished step's outputs to their requests, and its full pages to the prefix cache."""
        new = Tokens([], [], [], {})
        drafted = Drafted([], [], [])
        endings: list[tuple[Request, EndReason]] = []
        for request, chunk in scheduled.work:
            num_tokens = len(chunk.ids)
            request.num_in_flight_tokens -= num_tokens
            request.num_computed_tokens += num_tokens + 1 - chunk.num_sampled  # without its drafts
            if request.state is not _ENDED:  # whatever was sampled past a request's end is dropped
                reason = request.take_readout(chunk, result, self._outbox) if request.prompt_output else None
                if chunk.num_sampled > 1:
                    reason = self._take_drafted(request, chunk, result, new, drafted)
                elif chunk.sampling is not None and reason is None:
                    reason = request.take_tokens(chunk, result, new)
                kv = request.kv
                if request.num_computed_tokens // PAGE_TOKENS > kv.num_published_pages or kv.restored_state is not None:
                    self.kv.advance(request)
                if reason:
                    endings.append((request, reason))
                    continue
            if request.state is not _RUNNING:
                self._release_if_collected(request)
        if self.speculator:
            requests = 0 if scheduled.has_prefill else len(scheduled.work)
            self.speculator.on_collected(requests, scheduled.num_tokens - requests)
        if drafted.request_ids:
            self._counters.drafted_tokens += sum(drafted.drafted)
            self._counters.accepted_tokens += sum(drafted.accepted)
            self._outbox.append(drafted)
        if new.request_ids:
            self._outbox.append(new)
        for request, reason in endings:
            error = None
            if reason == "error" and (error := request.grammar_error) is None:
                error = not_finite()
                self.kv.withdraw(request)
            elif self.speculator and error is None:
                self.speculator.learn(request, len(request.tokens) - request.prompt_length)
            self._end(request, reason, error)

    def _take_drafted(
        self, request: Request, chunk: Chunk, result: Result, new: Tokens, drafted: Drafted
    ) -> EndReason | None:
        before = request.num_accepted_tokens
        reason = request.take_tokens(chunk, result, new)
        accepted = request.num_accepted_tokens - before
        request.tenant.num_served_tokens += accepted
        if self.kv.states is None:
            request.num_computed_tokens += accepted
        drafted.request_ids.append(request.id)
        drafted.drafted.append(chunk.num_sampled - 1)
        drafted.accepted.append(accepted)
        return reason

    # Ending and preempting

    def _preempt(self, request: Request) -> None:
        self._counters.preemptions += 1
        self._leave(request, State.PREEMPTED)

    def _end(self, request: Request, reason: EndReason, error: LoradockError | None = None) -> None:
        del self.requests[request.id]
        self.num_masked -= request.is_masked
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
        self._release_if_collected(request)

    def _release_if_collected(self, request: Request) -> None:
        """Gives back the request's row, state, pages and slot once no step names it. Nothing else releases them."""
        if request.num_in_flight_tokens:
            return
        self._leaving.remove(request)
        self.wake()
        self.kv.release(request)
        self._free_rows.append(request.row)
        lost_slot = request.slot is not None and self.slots.let_go(request.slot)
        request.row = NO_ROW
        request.slot = None
        request.is_decoding = False
        if request.images:
            request.images.held.clear()
        request.num_computed_tokens = 0
        if request.state is State.PREEMPTED:
            self._requeue(request, lost_slot)

    def _requeue(self, request: Request, lost_slot: bool) -> None:
        request.state = State.WAITING
        if request.prompt_output:
            request.prompt_output.start_again()
        self._choose_rope_table(request)
        group = self.queue.add(request)
        if lost_slot:  # its wait for a slot starts now, and not when a row is next free
            self.queue.park(group, self._now)

    def _choose_rope_table(self, request: Request) -> None:
        switch = self._limits.rope_switch
        if 0 < switch < len(request.tokens) and not request.rope_offset:
            request.rope_offset = request.answer_rope_offset = switch
            self.kv.forget_hashes(request)


def _run_too_long(tokens: int, limits: EngineLimits) -> LoradockError:
    flag = "--max-step-tokens" if limits.longest_chunk == limits.max_step_tokens else "--kv-cache-size"
    return FailedPrecondition(
        f"This model runs an image's {tokens} tokens in one step, and a step holds {limits.longest_chunk}. Raise the "
        f"executor's {flag}.",
        "IMAGE_TOO_LARGE",
    )


def _served_after(request: Request) -> int:
    """Returns how many tokens the request's tenant will have been served after the request's prefill."""
    return request.tenant.num_served_tokens + len(request.tokens)
