"""One sample being generated, and what it holds."""

from array import array
from enum import Enum, auto
from typing import TYPE_CHECKING

from gpu_executor.core.constraints.matcher import Matcher
from gpu_executor.core.scheduler.slots import Slot
from gpu_executor.protocol import Candidates, Submit

if TYPE_CHECKING:
    from gpu_executor.core.scheduler.queue import Tenant

NO_ROW = -1


class State(Enum):
    WAITING = auto()
    RUNNING = auto()
    # In these two it gets no further step, but holds its row, pages and slot until its last one is collected.
    PREEMPTED = auto()  # it then returns to its place in the queue
    ENDED = auto()


class Request:
    def __init__(self, submit: Submit, tenant: "Tenant", place: int, now: float) -> None:
        self.id = submit.request_id
        self.tenant = tenant
        self.adapter = submit.adapter
        self.adapter_from = submit.adapter_from
        self.sampling = submit.sampling
        self.prompt_id = submit.prompt_id
        self.tokens = list(submit.prompt)  # the prompt, then each collected token
        self.prompt_length = len(submit.prompt)
        self.max_length = self.prompt_length + self.sampling.max_tokens
        self.state = State.WAITING

        self.cache_answer = submit.cache_answer
        self.page_hashes: list[bytes] = []
        self.rope_offset = 0  # set as it enters the queue: see `EngineLimits.rope_switch`

        self.place = place  # in the order of arrival; it never changes
        self.arrived = now
        self.started = False
        # Collects the prompt's log-probabilities until they are sent.
        self.prompt_logprobs: list[float] | None = [] if self.sampling.prompt_logprobs else None
        self.prompt_candidates: list[Candidates] = []
        # It has seen every collected token, so it holds through a preemption.
        self.matcher: Matcher | None = None

        # From admission to release:
        self.row = NO_ROW
        self.slot: Slot | None = None
        self.pages = array("i")
        self.window_pages: array[int] | None = None  # see windows.py
        self.window_run = range(0)
        self.num_published_pages = 0
        self.num_scheduled_tokens = 0  # positions whose keys and values are written, or will be by a step in flight
        self.steps_in_flight = 0
        self.has_drawn = False
