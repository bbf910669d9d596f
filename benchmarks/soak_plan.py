"""What the soak asks for, and its record of what happened meanwhile."""

import random
from dataclasses import dataclass, field
from typing import NamedTuple

from loradock.client import Generation
from loradock.errors import LoradockError
from testkit.faults import TENANTS, Fault

SCHEMA = {"type": "array", "items": {"enum": [1, 2, 3]}, "minItems": 1, "maxItems": 2}
_LONGEST_ARRAY = 200  # tokens: the grammar allows a line break and 40 spaces in each of its four gaps


class Name(NamedTuple):
    """Every tenant has the same names, with contents of its own."""

    tenant: str
    adapter: str | None


PINNED = Name(TENANTS[0], "adapter-0")


@dataclass
class Request:
    name: Name
    prompt: tuple[int, ...] | str  # a text is sent as a chat, in the template of the version that serves it
    max_tokens: int
    how: str  # whole, stream, cancel (after the first part) or deadline (of a few milliseconds)
    constrained: bool
    upload: bool  # its adapter is replaced at the same time: at once, after a delete, or by way of a canary
    oldest: int = 0  # the content that its adapter had when it began
    began: float = 0.0
    ended: float = 0.0
    parts: list[Generation] = field(default_factory=list)
    error: LoradockError | None = None


@dataclass
class History:
    contents: dict[str, tuple[Name, int]] = field(default_factory=dict)  # whose, and which number, by digest
    staged_until: dict[int, float] = field(default_factory=dict)  # by number; no request may get it before
    faults: list[tuple[Fault, float, float]] = field(default_factory=list)
    deletions: list[tuple[Name, float, float]] = field(default_factory=list)

    def faults_during(self, request: Request) -> list[Fault]:
        return [fault for fault, began, ended in self.faults if began <= request.ended and request.began <= ended]

    def was_deleted_during(self, request: Request) -> bool:
        spans = ((began, ended) for name, began, ended in self.deletions if name == request.name)
        return any(began <= request.ended and request.began <= ended for began, ended in spans)


def names(count: int) -> list[Name]:
    return [Name(TENANTS[n % len(TENANTS)], f"adapter-{n // len(TENANTS)}") for n in range(count)]


def plan(count: int, adapters: int) -> list[Request]:
    """A Zipf mix of adapters and the base, in which each adapter comes at least once."""
    draw = random.Random(0)
    bases = [Name(tenant, None) for tenant in TENANTS]
    weights = [0.2] * len(bases) + [1 / rank for rank in range(1, adapters + 1)]
    mix = names(adapters) + draw.choices(bases + names(adapters), weights, k=count - adapters)
    draw.shuffle(mix)
    prompts = [tuple(draw.randrange(256) for _ in range(length)) for length in (1, 5, 15, 16, 17, 40, 70, 130)]
    requests = []
    for name in mix:
        (how,) = draw.choices(["whole", "stream", "cancel", "deadline"], [45, 45, 5, 5])
        is_cut = how in ("cancel", "deadline")
        constrained = not is_cut and draw.random() < 0.05
        request = Request(
            name=name,
            prompt=draw.choice([*prompts, "Rain?", "Name a fruit."]),
            max_tokens=200 if is_cut else _LONGEST_ARRAY if constrained else draw.randint(1, 12),
            how=how,
            constrained=constrained,
            upload=name.adapter is not None and name != PINNED and draw.random() < 0.025,
        )
        requests.append(request)
    return requests
