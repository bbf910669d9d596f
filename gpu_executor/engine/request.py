"""One sample being generated, and what it holds."""

from array import array
from enum import Enum, auto

from gpu_executor.engine.messages import Submit
from gpu_executor.engine.slots import Slot


class State(Enum):
    WAITING = auto()
    RUNNING = auto()
    # In these three it gets no further step, but holds its row, pages and slot until its last one is collected.
    PREEMPTED = auto()  # for its pages: it returns to the front of the queue
    DISPLACED = auto()  # for its slot: it returns to the back
    ENDED = auto()


class Request:
    def __init__(self, submit: Submit, now: float) -> None:
        self.id, self.adapter, self.sampling = submit.request_id, submit.adapter, submit.sampling
        self.tokens = list(submit.prompt)  # the prompt, then each collected token
        self.prompt_length = len(submit.prompt)
        self.max_length = self.prompt_length + self.sampling.max_tokens
        self.state = State.WAITING

        self.cache_salt = repr((submit.tenant, submit.adapter)).encode()
        self.cacheable_length = self.max_length if submit.cache_answer else self.prompt_length
        self.page_hashes: list[bytes] = []

        self.arrived = now
        self.slot_missing_until = now
        self.passed_over_at: float | None = None  # since when only the lack of a slot has kept it from running
        self.started = False
        # Collects the prompt's log-probabilities until they are sent.
        self.prompt_logprobs: list[float] | None = [] if self.sampling.prompt_logprobs else None

        # From admission to release:
        self.row = -1
        self.slot: Slot | None = None
        self.pages = array("i")
        self.num_published_pages = 0
        self.num_scheduled_tokens = 0  # positions whose keys and values are written, or will be by a step in flight
        self.steps_in_flight = 0
        self.has_drawn = False
