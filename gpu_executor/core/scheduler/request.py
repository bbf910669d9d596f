"""Tracks one sequence that is being generated or scored: its tokens, its progress, and what it holds on the device."""

import math
from array import array
from dataclasses import dataclass, field
from enum import Enum, auto

from gpu_executor.core.constraints.matcher import Matcher
from gpu_executor.core.constraints.token_filter import TokenFilter
from gpu_executor.core.runner.step import Chunk, History, Result, StateRoute
from gpu_executor.core.scheduler.prompt_images import PromptImages
from gpu_executor.core.scheduler.prompt_outputs import prompt_output_for
from gpu_executor.core.scheduler.slot_pool import Slot
from gpu_executor.core.speculation.drafter import Drafter
from gpu_executor.core.speculation.habits import Habits
from gpu_executor.protocol import EndReason, Event, Submit, Tokens
from loradock.errors import Internal, LoradockError
from loradock_kernels.table import NO_SLOT

NO_ROW = -1


class State(Enum):
    WAITING = auto()
    RUNNING = auto()
    # In these two states a request gets no further step, but holds everything until its last step is collected.
    PREEMPTED = auto()  # it then returns to its place in the queue
    ENDED = auto()


@dataclass(eq=False, slots=True)
class Tenant:
    """What one tenant has been served and holds. It exists while the tenant has a request that has not ended."""

    name: str
    arrival: int  # breaks ties between tenants
    num_served_tokens: int  # of prompts and answers; only the difference from other tenants means anything
    num_requests: int = 0
    num_pages: int = 0  # a page that its requests share counts once, and no other tenant shares it


@dataclass(eq=False, slots=True)
class PlannedSave:
    """A place in a request's prefill at which its recurrent state is to be saved."""

    position: int
    page_hash: bytes  # of the page that ends there
    worth: int  # see `StatePool`
    state: int | None = None  # once a chunk is scheduled that writes it


@dataclass(eq=False, slots=True)
class Allocation:
    """A request's KV pages and states. Only the KV manager and its groups write it."""

    page_table: "array[int]" = field(default_factory=lambda: array("i"))
    # For layers with a sliding window: as long as `page_table`, with NO_PAGE outside of `window_run`.
    window_page_table: "array[int] | None" = None
    window_run: range = range(0)
    capacity: int = 0  # the first position that lacks a page
    num_published_pages: int = 0  # so many of its first pages have been offered to the prefix cache
    page_hashes: list[bytes] = field(default_factory=list)  # they outlast a preemption
    is_damaged: bool = False

    # For a model with recurrent states.
    state_route: StateRoute | None = None  # of its next chunk
    restored_state: int | None = None  # the saved one that it starts from, which it holds until that has been read
    restored_hash: bytes = b""
    planned_saves: list[PlannedSave] = field(default_factory=list)  # in order; none is collected yet
    last_saved_at: int = 0  # a position


class Request:
    def __init__(self, submit: Submit, tenant: Tenant, arrival: int, now: float) -> None:
        self.id = submit.request_id
        self.tenant = tenant
        self.adapter = submit.adapter
        self.adapter_from = submit.adapter_from  # where an Activated LoRA's invocation starts; 0 for all others
        self.sampling = submit.sampling
        self.prompt_id = submit.prompt_id
        self.cache_answer = submit.cache_answer
        self.cache_salt = submit.cache_salt
        self.save_at = submit.save_at
        self.tokens = list(submit.prompt)  # the prompt, and then each collected token
        self.prompt_length = len(submit.prompt)
        self.max_length = self.prompt_length + self.sampling.max_tokens

        self.state = State.WAITING
        self.arrival = arrival
        self.order = (submit.priority, arrival)  # its place in its tenant's queue, which a preemption does not change
        self.priority = submit.priority
        self.arrived_at = now
        self.started = False  # it has been admitted once, even if it waits again now
        self.rope_offset = 0  # see `EngineLimits.rope_switch`
        self.images: PromptImages | None = None
        self.answer_rope_offset = 0  # `rope_offset`, and what its images shift all later positions by
        self.matcher: Matcher | None = None  # it has seen every collected token, so it outlasts a preemption
        self.matchers_ahead: list[Matcher] = []  # one after each of the drafts in flight
        self.token_filter: TokenFilter | None = None
        self.habits: Habits | None = None  # None if it gets no drafts
        self.drafter: Drafter | None = None
        self.num_accepted_tokens = 0
        self.prompt_output = prompt_output_for(submit)  # until it is sent
        # A later request like this one would compute the pooled positions again, so caching them would be a waste.
        pooling = submit.pooling
        self.max_cached_tokens = pooling.positions.start + (pooling.mode == "last") if pooling else self.max_length

        # These hold from admission to release.
        self.row = NO_ROW
        self.slot: Slot | None = None
        self.kv = Allocation()
        self.is_decoding = False  # its prefill is scheduled to the end
        self.num_computed_tokens = 0  # positions whose keys and values are in the cache for good
        self.num_in_flight_tokens = 0  # positions after those, in steps that are not collected yet

    @property
    def is_masked(self) -> bool:
        return self.matcher is not None or self.token_filter is not None

    @property
    def num_scheduled_tokens(self) -> int:
        return self.num_computed_tokens + self.num_in_flight_tokens

    @property
    def has_last_token(self) -> bool:
        """Returns whether the step being planned takes a token that the host knows, and not one still being sampled."""
        return self.num_scheduled_tokens == len(self.tokens)

    @property
    def num_reusable_tokens(self) -> int:
        """Returns how many of its first tokens need not run if their keys and values exist. The others give output."""
        return self.prompt_output.first_position if self.prompt_output else len(self.tokens) - 1

    def next_prefill_chunk(self, limit: int) -> Chunk:
        """Returns the unscheduled tokens before position `limit`, which may be none.

        After a preemption, the prefill includes the answer so far. A chunk has one slot, so an Activated LoRA's chunk
        ends at its invocation.
        """
        tokens = self.tokens
        start = self.num_scheduled_tokens
        is_adapted = start >= self.adapter_from
        end = min(limit, len(tokens) if is_adapted else self.adapter_from)
        sampling = self.sampling if end == len(tokens) and self.sampling.max_tokens else None
        history = None
        if sampling and sampling.penalizes:
            history = History(tokens[: self.prompt_length], tokens[self.prompt_length :])
        images = self.images
        return Chunk(
            slot=self.slot.index if self.slot and is_adapted else NO_SLOT,
            row=self.row,
            position=start,
            ids=tokens[start:end],
            page_table=self.kv.page_table,
            sampling=sampling,
            history=history,
            window_page_table=self.kv.window_page_table,
            rope_offset=self.rope_offset + (images.rope_shift(end - 1) if images else 0),
            images=images.for_chunk(start, end) if images else None,
            readout=self.prompt_output.readout(start, end) if self.prompt_output else None,
        )

    def take_readout(self, chunk: Chunk, result: Result, outbox: list[Event]) -> EndReason | None:
        """Gathers the prompt's output, and sends it after the last chunk. Returns why the request ends, if it does."""
        output = self.prompt_output
        assert output is not None
        if chunk.readout and chunk.row in result.readouts and not output.take(result.readouts[chunk.row]):
            return "error"
        if chunk.position + len(chunk.ids) < self.prompt_length:
            return None
        outbox.append(output.event())
        self.prompt_output = None
        return None if self.sampling.max_tokens else "length"

    def take_tokens(self, chunk: Chunk, result: Result, new: Tokens) -> EndReason | None:
        """Appends the chunk's sampled tokens to the request and to `new`. Returns why the request ends, if it does.

        A sample that equals the draft at its position accepts that draft, and so makes the next sample count too.
        """
        sampling = self.sampling
        drafts = chunk.drafts if chunk.num_sampled > 1 else ()
        for index, (token, logprob) in enumerate(result.tokens[chunk.row]):
            matcher = self.matcher
            if matcher is not None and matcher.error:  # no mask held this sample to the grammar
                return "error"
            if not math.isfinite(logprob):
                return "error"
            self.tokens.append(token)
            if sampling.top_logprobs:
                new.top[len(new.token_ids)] = result.top[chunk.row][index]
            new.request_ids.append(self.id)
            new.token_ids.append(token)
            new.logprobs.append(logprob)
            if token in sampling.stop_token_ids:
                return "stop"
            if index == len(drafts) or token != drafts[index]:
                break
            self.num_accepted_tokens += 1
            if matcher is not None:
                self.matcher = self.matchers_ahead[index]
        if matcher is not None and not matcher.consume(token):
            return "error" if matcher.error else "stop"
        return "length" if len(self.tokens) == self.max_length else None

    @property
    def grammar_error(self) -> LoradockError | None:
        return None if self.matcher is None else self.matcher.error


def not_finite() -> LoradockError:
    return Internal(
        "The model's outputs for this request are not finite. The adapter's weights may be too large; in float16, "
        "serving with --dtype bfloat16 may help.",
        "NOT_FINITE",
    )
